"""Reaching the bytes inside a file, a zip archive or a compressed file."""
