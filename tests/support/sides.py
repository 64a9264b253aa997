"""Tensors as the measuring and judging code takes them."""

import torch

from numdiff.arrays import Array, MemorySource
from numdiff.dtypes import DTYPES
from numdiff.judge.tolerance.assessment import ArrayPair
from numdiff.judge.tolerance.values import assess


def array(tensor):
    data = tensor.detach().contiguous().reshape(-1).clone().view(torch.uint8).numpy()
    return Array(DTYPES[str(tensor.dtype).removeprefix("torch.")], tuple(tensor.shape), MemorySource(data))


def judged(old, new, reference=None, *, noise=(), **options):
    reference = None if reference is None else array(reference)
    return assess(
        [ArrayPair(array(old), array(new), reference, repeats=tuple(map(array, noise)), **options)]
    )[0]


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
