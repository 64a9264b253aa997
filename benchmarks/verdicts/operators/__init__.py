"""The generated corpus' operators. Importing this package registers them."""

from . import attention, blocks, losses, norms, pointwise, reductions

__all__ = ["attention", "blocks", "losses", "norms", "pointwise", "reductions"]
