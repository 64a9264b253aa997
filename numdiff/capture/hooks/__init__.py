"""Hooks in Triton, Inductor and the profiler that record which kernels a backend launches."""
