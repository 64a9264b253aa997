"""Declaring kernels, and running them in worker processes to make a snapshot."""
