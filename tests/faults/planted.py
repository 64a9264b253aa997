"""The kinds of fault that kernel authors report, each in three versions.

VERSION picks one: `old` is right, `twin` is right in another way, and `fault` has the bug.
"""

import itertools
import os

import torch
import triton
import triton.language as tl
from torch.nn import functional

import numdiff

VERSION = os.environ["VERSION"]
KERNELS = []


def plant(name, inputs, old, twin, fault, *, reference=None, **options):
    backend = {"old": old, "twin": twin, "fault": fault}[VERSION]
    KERNELS.append(
        numdiff.Kernel(
            name, inputs=inputs, backends={"kernel": backend}, reference=reference or old, **options
        )
    )


def matrix(rows=32, cols=100, dtype=torch.float32, *, grad=False, **draw):
    return lambda rng: {"x": rng.normal((rows, cols), dtype=dtype, **draw).requires_grad_(grad)}


def factors(k=96, dtype=torch.float32, *, grad=False):
    return lambda rng: {
        "a": rng.normal((24, k), dtype=dtype).requires_grad_(grad),
        "b": rng.normal((k, 32), dtype=dtype).requires_grad_(grad),
    }


def product(a, b):
    return a @ b


def split_product(a, b):
    half = len(b) // 2
    return (a[:, half:].float() @ b[half:].float() + a[:, :half].float() @ b[:half].float()).to(a.dtype)


def softmax(x):
    return x.softmax(-1)


def spelled_softmax(x):
    weights = (x.float() - x.float().amax(-1, keepdim=True).detach()).exp()
    return (weights / weights.sum(-1, keepdim=True)).to(x.dtype)


def with_backward(x, change):
    """`x`, whose gradient passes through `change`."""

    class Through(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: change(grad))

    return Through.apply(x)


def zero_every_fourth(grad):
    return grad * (torch.arange(grad.shape[-1], device=grad.device) % 4 != 0)


# A miscompiled backward, and a miscompile in one configuration.
plant(
    "periodic_gradient",
    factors(grad=True),
    product,
    split_product,
    lambda a, b: a @ with_backward(b, zero_every_fourth),
)


@triton.autotune([triton.Config({"BLOCK": 32}), triton.Config({"BLOCK": 64})], key=["n"])
@triton.jit
def halve_kernel(x_ptr, y_ptr, n, BROKEN: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    source = at % 32 + tl.program_id(0) * BLOCK if BROKEN else at
    tl.store(y_ptr + at, tl.load(x_ptr + source, mask=at < n) * 0.5, mask=at < n)


def halve(x, broken=False):
    y = torch.empty_like(x)
    halve_kernel[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, y, x.numel(), broken)
    return y


plant(
    "one_configuration",
    matrix(4, 64),
    halve,
    lambda x: halve(x.flip(0)).flip(0),
    lambda x: halve(x, True),
    reference=lambda x: x / 2,
)


def junk_byte(x):
    rounded = x.to(torch.float8_e4m3fn)
    rounded.view(torch.uint8)[5, 7] = 0x7F
    return rounded


plant(
    "float8_junk",
    matrix(),
    lambda x: x.to(torch.float8_e4m3fn),
    lambda x: x.half().to(torch.float8_e4m3fn),
    junk_byte,
)

# Strides that are ignored.
plant(
    "strided_input",
    lambda rng: {"x": rng.normal((100, 32)).T},
    softmax,
    spelled_softmax,
    lambda x: softmax(x.as_strided(x.shape, (100, 1))),
)
plant(
    "transposed_int8",
    lambda rng: {name: rng.integers((17, 17), -128, 128, dtype=torch.int8).T for name in "ab"},
    lambda a, b: (a.double() @ b.double()).int(),
    lambda a, b: (a.int()[:, :, None] * b.int()).sum(1).int(),
    lambda a, b: (a.double() @ b.T.double()).int(),
)


# The last partial tile: on the reduced axis, and stored without its mask.
def padded_softmax(x, padding):
    return functional.pad(x, (0, -x.shape[1] % 64), value=padding).softmax(-1)[:, : x.shape[1]]


plant(
    "padding_in_reduction",
    matrix(32, 1000, torch.float16),
    softmax,
    lambda x: padded_softmax(x, -torch.inf),
    lambda x: padded_softmax(x, 0.0),
)


@triton.jit
def double_rows(x_ptr, y_ptr, rows, cols, MASKED: tl.constexpr, BLOCK: tl.constexpr):
    col = tl.arange(0, BLOCK)
    at = (rows - 1 - tl.program_id(0)) * cols + col
    doubled = tl.load(x_ptr + at, mask=col < cols, other=0.0) * 2
    tl.store(y_ptr + at, doubled, mask=col < (cols if MASKED else BLOCK))


def doubled(x, masked=True, block=128):
    y = x.new_empty(x.numel() + block)
    double_rows[(len(x),)](x, y, *x.shape, masked, block)
    return y[: x.numel()].view(x.shape)


plant(
    "unmasked_store",
    matrix(),
    doubled,
    lambda x: doubled(x, block=256),
    lambda x: doubled(x, masked=False),
    reference=lambda x: x * 2,
)


# An offset that wraps, here at 2^15 so that the case stays small.
def gathered(x, index_type):
    return x.flatten()[torch.arange(x.numel(), device=x.device).to(index_type).long()].view(x.shape)


plant(
    "wrapped_offset",
    matrix(33, 1000),
    lambda x: gathered(x, torch.int64),
    lambda x: gathered(x, torch.int32),
    lambda x: gathered(x, torch.int16),
)


# Memory that is never written, where the allocator would hand back an earlier, right result.
def copied(grad, rows):
    result = torch.empty_like(grad, memory_format=torch.contiguous_format)
    result[:rows] = grad[:rows]
    return result


plant(
    "unwritten_gradient",
    matrix(grad=True),
    lambda x: x.clone(),
    lambda x: with_backward(x, lambda grad: copied(grad, 32)),
    lambda x: with_backward(x, lambda grad: copied(grad, 31)),
)


# A race, beside the harmless noise of atomics.
def racing_sum(harm):
    calls = itertools.count()

    def backend(x):
        call = next(calls)
        return x.roll(7 * call, 1)[:, harm * call :].sum(1)

    return backend


plant("race", matrix(), lambda x: x.sum(1), racing_sum(0), racing_sum(1))


# Precision and rounding.
def tf32(x):
    return ((x.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


def rms_norm(x):
    return x.float() * x.float().square().mean(-1, keepdim=True).rsqrt()


def narrow_product(a, b):
    total = a.new_zeros(len(a), b.shape[1])
    for start in range(0, len(b), 16):
        total += a[:, start : start + 16] @ b[start : start + 16]
    return total


plant("tf32", factors(), product, split_product, lambda a, b: tf32(a) @ tf32(b))
plant(
    "truncating_cast",
    matrix(dtype=torch.bfloat16),
    lambda x: rms_norm(x).to(x.dtype),
    lambda x: (x.double() / x.double().square().mean(-1, keepdim=True).sqrt()).to(x.dtype),
    lambda x: (rms_norm(x).view(torch.int32) & ~0xFFFF).view(torch.float32).to(x.dtype),
)
plant("narrow_accumulator", factors(4096, torch.bfloat16), product, split_product, narrow_product)


# NaN on particular values.
def masked_rows(rng):
    x = rng.normal((32, 100))
    x[3] = -torch.inf
    return {"x": x}


plant(
    "fully_masked_row",
    masked_rows,
    lambda x: softmax(x).nan_to_num(),
    lambda x: spelled_softmax(x).nan_to_num(),
    softmax,
)
plant(
    "overflow_at_scale",
    matrix(grad=True, std=30),
    functional.softplus,
    lambda x: torch.logaddexp(x, torch.zeros_like(x)),
    lambda x: torch.where(x > 20, x, x.exp().log1p()),
)


# Backward logic: each of the two upstream gradients hides one of these.
def losses(x):
    return x.logsumexp(-1)


def spelled_losses(x):
    return x.exp().sum(-1).log()


plant(
    "first_upstream_only",
    matrix(grad=True),
    losses,
    spelled_losses,
    lambda x: with_backward(losses(x), lambda grad: grad[0].expand_as(grad)),
)
plant(
    "broadcast_upstream",
    matrix(grad=True),
    losses,
    spelled_losses,
    lambda x: with_backward(losses(x), lambda grad: grad * grad.stride(0)),
)


# The contract.
def overwriting(x):
    result = softmax(x)
    x.data.copy_(result)
    return result


plant("overwritten_input", matrix(), softmax, spelled_softmax, overwriting)
plant("promoted_dtype", matrix(dtype=torch.float16), softmax, spelled_softmax, lambda x: softmax(x.float()))
plant("changed_stride", matrix(), softmax, spelled_softmax, lambda x: softmax(x).T.contiguous().T)


# What other comparators have passed.
def one_wrong(x):
    result = softmax(x)
    result[17, 40] *= 1.5
    return result


plant("tiny_values", matrix(), lambda x: x * 1e-12, lambda x: x / 1e12, torch.zeros_like)
plant("dropped_output", matrix(), softmax, spelled_softmax, lambda x: None)
plant("lost_gradient", matrix(grad=True), softmax, spelled_softmax, lambda x: softmax(x.detach()))
plant("one_element", matrix(), softmax, spelled_softmax, one_wrong)
plant("all_nan", matrix(), softmax, spelled_softmax, lambda x: x * torch.nan)
plant(
    "tied_top_k",
    lambda: {"x": torch.tensor([[3.0, 3.0, 1.0, 2.0]])},
    lambda x: x.argsort(descending=True, stable=True)[:, :2],
    lambda x: x.argsort(stable=True).flip(1)[:, :2],
    lambda x: x.argsort(descending=True, stable=True)[:, 1:3],
    tolerance=numdiff.Rule(unordered=True),
)
