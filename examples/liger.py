"""Three of Liger's Triton kernels, each beside the plain torch that it replaces.

    pip install liger-kernel
    numdiff capture examples/liger.py --verify    # on a GPU: two of them fail in the interpreter

Liger saves memory by writing gradients over its inputs and over the upstream gradient. The clones and
`in_place=False` below prevent that. Without the clones, `verify` reports a `mutation`.
"""

import torch
from liger_kernel.transformers.functional import liger_cross_entropy, liger_rms_norm, liger_swiglu
from torch.nn import functional as F

import numdiff

SWEEP = {"cols": [1000, 2048], "dtype": [torch.float32, torch.float16, torch.bfloat16]}
ROWS, EPS = 33, 1e-6


def llama_rms_norm(x, weight):
    """Llama rounds the normalised values before it applies the weight, and so does Liger."""
    return F.rms_norm(x, weight.shape, eps=EPS) * weight


rms_norm = numdiff.Kernel(
    "liger.rms_norm",
    inputs=lambda cols, dtype, rng: {
        "x": rng.normal((ROWS, cols), dtype=dtype).requires_grad_(),
        "weight": rng.uniform((cols,), dtype=dtype, low=0.5, high=1.5).requires_grad_(),
    },
    backends={
        "eager": llama_rms_norm,
        "liger": lambda x, weight: liger_rms_norm(x, weight, EPS, in_place=False),
    },
    sweep=SWEEP,
)

swiglu = numdiff.Kernel(
    "liger.swiglu",
    inputs=lambda cols, dtype, rng: {
        "gate": rng.normal((ROWS, cols), dtype=dtype).requires_grad_(),
        "up": rng.normal((ROWS, cols), dtype=dtype).requires_grad_(),
    },
    backends={
        "eager": lambda gate, up: F.silu(gate) * up,
        "liger": lambda gate, up: liger_swiglu(gate.clone(), up.clone()),
    },
    sweep=SWEEP,
)

cross_entropy = numdiff.Kernel(
    "liger.cross_entropy",
    inputs=lambda cols, dtype, rng: {
        "logits": rng.normal((ROWS, cols), dtype=dtype).requires_grad_(),
        "target": rng.integers((ROWS,), high=cols),
    },
    backends={
        "eager": lambda logits, target: F.cross_entropy(logits, target, reduction="none"),
        "liger": lambda logits, target: liger_cross_entropy(logits.clone(), target, reduction="none"),
    },
    sweep=SWEEP,
)
