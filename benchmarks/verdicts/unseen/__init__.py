"""The held-out operators, written without sight of the rule. Importing this package registers them."""

from . import attention, experts, layers, losses, optimisers, quantisation, recurrent, solvers, vision

__all__ = [
    "attention",
    "experts",
    "layers",
    "losses",
    "optimisers",
    "quantisation",
    "recurrent",
    "solvers",
    "vision",
]
