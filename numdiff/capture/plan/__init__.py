"""Deciding what a capture runs: finding the kernels, and expanding their sweeps into cases."""
