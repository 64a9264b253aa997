"""Reductions, scans, scatters and transforms."""

import torch
import torch.nn.functional as F

from ..recipe import WITH_DOUBLE, narrower, operator, through

DOUBLE_AND_SINGLE = (torch.float32, torch.float64)


def _running_sum(parts):
    total = 0
    for part in parts:
        total = narrower(total + part)
    return total


@operator(
    x=(6, 320),
    data="normal lognormal outlier_rows",
    grads="x",
    correct="blocked",
    faults="carry_lost narrow_carry exclusive",
    dtypes=DOUBLE_AND_SINGLE,
)
def cumsum(variant, x):
    if variant in ("library", "exclusive"):
        return x.cumsum(-1) - x * (variant == "exclusive")
    inner = x.view(6, 10, 32).cumsum(-1)
    carry = F.pad(inner[:, :-1, -1].cumsum(-1), (1, 0))
    carry = F.pad(carry[:, :-1], (0, 1)) if variant == "carry_lost" else carry
    carry = narrower(carry) if variant == "narrow_carry" else carry
    return (inner + carry[..., None]).view_as(x)


@operator(
    x=(24, 64),
    a=(24, 64),
    data="normal heavy outlier_columns",
    grads="x a",
    correct="doubling",
    faults="state_reset narrow_state",
)
def gated_scan(variant, x, a):
    dtype, wide = x.dtype, torch.promote_types(x.dtype, torch.float32)
    x, a = x.to(wide), (a.to(wide) + 2).sigmoid()
    if variant == "doubling":
        for shift in (1, 2, 4, 8, 16, 32):
            x, a = x + a * F.pad(x, (shift, -shift)), a * F.pad(a, (shift, -shift), value=1.0)
        return x
    states = [x[:, 0]]
    for t in range(1, 64):
        state = x[:, t] + a[:, t] * states[-1] * (variant != "state_reset" or t != 48)
        states.append(narrower(state) if variant == "narrow_state" else state)
    return torch.stack(states, 1).to(dtype)


SUMS = {"correct": "blocked reversed", "faults": "tail_dropped narrow_accumulator"}


@operator(x=(20000, 1), data="normal offset heavy tiny", suffix="_1", dtypes=WITH_DOUBLE, **SUMS)
@operator(x=(8000, 3), data="normal sparse lognormal", suffix="_3", **SUMS)
@operator(x=(4000, 12), data="normal small outlier_columns", suffix="_12", **SUMS)
@operator(x=(2000, 300), data="heavy outlier_rows offset", suffix="_300", **SUMS)
def column_mean(variant, x):
    if variant == "library":
        return x.mean(0)
    if variant == "reversed":
        return x.flip(0).T.contiguous().sum(1) / len(x)
    parts = x.view(100, -1, x.shape[1]).sum(1) / len(x)
    if variant == "narrow_accumulator":
        return _running_sum(parts)
    return sum(parts[:-3] if variant == "tail_dropped" else parts)


@operator(
    x=(50, 40),
    data="normal offset heavy small",
    grads="x",
    correct="two_pass",
    faults="biased mean_in_bfloat16",
    dtypes=WITH_DOUBLE,
)
def variance(variant, x):
    if variant == "library":
        return x.var(-1)
    mean = x.mean(-1, keepdim=True)
    mean = narrower(mean) if variant == "mean_in_bfloat16" else mean
    return (x - mean).square().sum(-1) / (40 if variant == "biased" else 39)


@operator(
    x=(1500, 32),
    data="normal heavy outlier_rows",
    correct="atomics atomics_again",
    faults="duplicates_lost last_tokens_dropped narrow_accumulator",
)
def embedding_gradient(variant, x):
    ids = (torch.arange(1500, device=x.device) * 37 % 1500 / 1500).pow(4).mul(50).long() * 9 // 8
    if variant == "library":
        return torch.ops.aten.embedding_dense_backward(x, ids, 60, -1, False)
    table = x.new_zeros(60, 32)
    if variant == "duplicates_lost":
        return table.index_copy(0, ids, x)
    if variant == "narrow_accumulator":
        return _running_sum(map(table.index_add, [0] * 150, ids.chunk(150), x.chunk(150)))
    end = 1496 if variant == "last_tokens_dropped" else None
    return table.index_add(0, ids[:end], x[:end])


@operator(
    x=(5, 200),
    suffix="_200",
    data="normal offset heavy",
    correct="matrix full",
    faults="twiddles_in_half conjugated",
    dtypes=DOUBLE_AND_SINGLE,
)
@operator(
    x=(3, 509),
    suffix="_509",
    data="outlier_rows lognormal",
    correct="matrix full",
    faults="twiddles_in_half conjugated",
    dtypes=DOUBLE_AND_SINGLE,
)
def rfft(variant, x):
    n = x.shape[1]
    if variant in ("library", "full"):
        return torch.fft.rfft(x) if variant == "library" else torch.fft.fft(x + 0j)[:, : n // 2 + 1]
    turns = (torch.arange(n)[:, None] * torch.arange(n // 2 + 1) % n).double() / n
    angles = turns.to(x.device) * (2 if variant == "conjugated" else -2) * torch.pi
    kept = torch.float16 if variant == "twiddles_in_half" else x.dtype
    return torch.complex(*(x @ through(f(angles), kept).to(x.dtype) for f in (torch.cos, torch.sin)))


@operator(
    x=(4, 21, 21),
    data="normal offset lognormal",
    grads="x",
    correct="separable",
    faults="padding_counted window_shifted",
)
def average_pool(variant, x):
    if variant == "separable":
        rows = F.avg_pool2d(x, (3, 1), 1, (1, 0), count_include_pad=False)
        return F.avg_pool2d(rows, (1, 3), 1, (0, 1), count_include_pad=False)
    x = x.roll(1, -1) if variant == "window_shifted" else x
    return F.avg_pool2d(x, 3, 1, 1, count_include_pad=variant == "padding_counted")
