"""Declaring kernels, and running them in worker processes."""
