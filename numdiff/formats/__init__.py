"""Plain tensor files and other tools' dumps, read as snapshots, without torch."""
