"""A kernel that does nothing but return a large tensor."""

import torch

import numdiff


def inputs(rows, seed):
    return {"x": torch.randn(4096), "rows": rows}


def spread(x, rows):
    return torch.linspace(1, 2, rows, device=x.device)[:, None] * x


outputs = numdiff.Kernel(
    "outputs", inputs=inputs, backends={"eager": spread}, sweep={"rows": [16], "seed": [0]}, reference=False
)
