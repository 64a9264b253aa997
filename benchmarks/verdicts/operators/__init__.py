"""The generated corpus' operators. Importing this package registers them."""

from . import attention, blocks, layers, libraries, losses, norms, pointwise, reductions, shipped

__all__ = [
    "attention",
    "blocks",
    "layers",
    "libraries",
    "losses",
    "norms",
    "pointwise",
    "reductions",
    "shipped",
]
