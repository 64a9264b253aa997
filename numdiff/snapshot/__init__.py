"""The snapshot format, and everything that reads, checks and writes it. Nothing here imports torch to read."""
