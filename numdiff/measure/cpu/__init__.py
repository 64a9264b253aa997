"""The compiled engine for tensors in files or host memory, written with Numba."""
