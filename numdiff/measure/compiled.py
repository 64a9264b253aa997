"""The import path that the manual gives for compiling the CPU kernels ahead of time. It must keep working."""

from numdiff.measure.cpu.kernel_cache import kernel

__all__ = ["kernel"]
