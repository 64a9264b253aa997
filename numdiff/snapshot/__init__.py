"""The snapshot format: keys, the manifest, reading and writing."""
