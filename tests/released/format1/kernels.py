"""The kernels of the stored captures, as a user of the first release declared them.

Each result is exact, or one correctly rounded operation, so every CPU gives the same bits. The variable
``EDITION`` stands for the state of the user's code: ``old``, ``new`` with a fault of each kind, ``first``
and ``second`` with the changes that the baseline accepted, or ``today`` for a run in a test.
"""

import itertools
import os
import time
from pathlib import Path

import torch
import triton
import triton.language as tl

import numdiff

EDITION = os.environ.get("EDITION", "today")
NEW = EDITION == "new"


def nudged(x, steps):
    """The first element moves by so many representable values. The gradient stays as it was."""
    moved = x.detach().clone(memory_format=torch.contiguous_format)
    moved.view(torch.int32).view(-1)[0] += steps
    return x + (moved - x.detach())


class ForwardOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        raise numdiff.Skip("it has no backward kernel")


def custom(x):
    if EDITION == "stuck" and x.shape[1] == 33:
        Path("stuck").touch()
        time.sleep(120)
    if NEW and x.shape[1] == 33:
        return x * 2 * (torch.arange(33) < 32)
    steps = {"new": 1, "first": 64, "second": 256}.get(EDITION)
    return nudged(x * 2, steps) if steps else x * 2


def skipped(x):
    raise numdiff.Skip("needs another device")


double = numdiff.Kernel(
    "double",
    inputs=lambda cols, dtype, rng: {"x": rng.normal((4, cols), dtype=dtype).requires_grad_()},
    backends={
        "eager": lambda x: x * 2,
        "custom": custom,
        "skipped": skipped,
        "forward_only": lambda x: ForwardOnly.apply(x),
        "late": lambda x: ForwardOnly.apply(x) if NEW else x * 2,
    },
    sweep={"cols": [16, 33], "dtype": [torch.float32]},
)


class Tagged(torch.Tensor):
    pass


class Options:
    pass


def view_inputs(rng):
    base = rng.normal((6, 8))
    strided = base[1:, ::2].T
    return {
        "strided": strided,
        "again": strided,
        "alias": base[2],
        "conj": rng.normal(3, dtype=torch.complex64).conj(),
        "neg": rng.normal(3, dtype=torch.complex64).conj().imag,
        "tagged": rng.normal(2).as_subclass(Tagged),
        "options": Options(),
        "nested": {"pair": (2, "text")},
    }


def seen(strided, again, alias, conj, neg, tagged, options, nested):
    """What a replay must restore, as results."""
    return {
        "copy": strided.clone(),
        "stride": list(strided.stride()),
        "offset": strided.storage_offset(),
        "same": strided is again,
        "distance": alias.data_ptr() - strided.data_ptr(),
        "lazy": (conj.is_conj(), neg.is_neg()),
        "resolved": (conj.resolve_conj(), neg.resolve_neg()),
        "pair": nested["pair"],
    }


views = numdiff.Kernel("views", inputs=view_inputs, backends={"eager": seen}, reference=False)


def layout_inputs(label, rng):
    dense = rng.normal((4, 4)) * torch.eye(4)
    offsets, lengths = torch.tensor([0, 2, 5]), torch.tensor([1, 3])
    return {
        "coo": dense.to_sparse(),
        "csr": dense.to_sparse_csr(),
        "bsr": dense.to_sparse_bsr((2, 2)),
        "jagged": torch.nested.nested_tensor_from_jagged(rng.normal((5, 3)), offsets),
        "holes": torch.nested.nested_tensor_from_jagged(rng.normal((5, 3)), offsets, lengths),
    }


layouts = numdiff.Kernel(
    "layouts",
    inputs=layout_inputs,
    backends={"eager": lambda **given: given | {"coo": given["coo"] * (3 if NEW else 2)}},
    sweep={"label": ["a/b,c=d"]},
    reference=False,
)


def leaves(x):
    kinds = (torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.complex128, torch.int8, torch.bool)
    tensors = {str(kind).removeprefix("torch."): x.to(kind) for kind in kinds}
    plain = [0.5, float("inf"), 1j, b"bytes", torch.float16, x.device, None, Options()]
    return tensors | {"scalar": x[0].clone(), "empty": x[:0].clone(), "plain": plain}


kinds = numdiff.Kernel(
    "kinds",
    inputs=lambda rng: {"x": rng.integers(4, high=8).float()},
    backends={"eager": leaves},
    reference=False,
)


class Gain(torch.nn.Module):
    def __init__(self, shift):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.arange(1.0, 5.0))
        self.register_buffer("shift", torch.full((4,), shift))

    def forward(self, x, unused):
        return x * self.weight + self.shift


weights = numdiff.Kernel(
    "weights",
    inputs=lambda rng: {"x": rng.integers(4, high=8).float(), "unused": torch.nn.Parameter(torch.ones(1))},
    backends={"eager": Gain(0.0), "other": Gain(1.0)},
    tolerance=numdiff.Rule(match="*/grad.*", min_sqnr=40, reason="its own rule"),
)

noisy_calls, racy_calls = itertools.count(), itertools.count()


def noisy(x):
    call = next(noisy_calls) % 2
    return nudged(x, call), 1 + call * 2.0**-23, call


def raises(x):
    raise ValueError("it is broken")


def crashes(x):
    if EDITION in ("old", "new"):
        os._exit(7)
    raises(x)  # A test need not wait for a second worker.


faults = numdiff.Kernel(
    "faults",
    inputs=lambda rng: {"x": rng.uniform(16, 1, 2)},
    backends={
        "eager": lambda x: x.clone(),
        "crashes": crashes,
        "raises": raises,
        "noisy": noisy,
        "unwritten": lambda x: torch.empty_like(x),
        "in_place": lambda x: x.neg_().neg(),
        "improved": lambda x: x.clone() if NEW else x.half().float(),
        "error": lambda x: raises(x) if NEW else x.clone(),
        "missing": lambda x: skipped(x) if NEW else x.clone(),
        "added": lambda x: x.clone() if NEW else skipped(x),
        "shape": lambda x: x[None].clone() if NEW else x.clone(),
        "dtype": lambda x: x.double() if NEW else x.clone(),
        "nonfinite": lambda x: x.index_fill(0, torch.tensor(3), torch.nan) if NEW else x.clone(),
        "mutation": lambda x: x.neg_().neg() if NEW else x.clone(),
        "nondeterministic": lambda x: x + next(racy_calls) % 2 if NEW else x.clone(),
    },
)

redrawn = numdiff.Kernel(
    "redrawn",
    # Only a replay of the stored inputs can give old's results today.
    inputs=lambda: {"x": torch.full((4,), 1.0 if EDITION == "old" else 2.0)},
    backends={"eager": lambda x: x * 2},
)

detached = numdiff.Kernel(
    "detached",
    inputs=lambda rng: {"x": rng.normal(4).requires_grad_()},
    backends={"eager": lambda x: x.detach() * 2},
)


@triton.jit
def add_one(source, target, count, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(target + at, tl.load(source + at, mask=at < count) + 1, mask=at < count)


def launch(x):
    result = torch.zeros_like(x)
    add_one[(1,)](x, result, x.numel(), BLOCK=8 if NEW else 16)
    return result


launched = numdiff.Kernel(
    "launched",
    inputs=lambda rng: {"x": rng.integers(12, high=100).float()},
    backends={"eager": lambda x: x + 1, "triton": launch},
)
