"""Writing a snapshot to a folder or a URL, so that an interruption loses nothing."""
