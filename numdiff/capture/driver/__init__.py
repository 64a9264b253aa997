"""The supervising process, which starts workers and stores their cases. Nothing here imports torch."""
