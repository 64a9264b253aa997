"""Optimiser steps that reduce over their tensors, and gradient clipping."""

import torch

from ..recipe import WITH_DOUBLE, narrower
from .parts import held_out, narrow_sum, product, wide


@held_out(
    g=(24, 64),
    data="normal outlier_rows tiny",
    correct="split_k factored",
    compiled=True,
    faults="step_missing coefficient_mistyped ragged_columns_dropped tf32",
)
def orthogonalised_update(variant, g):
    """Five Newton-Schulz steps, as Muon takes them."""
    x = (wide(g) / wide(g).norm()).to(g.dtype)
    a, b, c = 3.4445, -4.775, 2.0135 if variant == "coefficient_mistyped" else 2.0315
    for _ in range(4 if variant == "step_missing" else 5):
        seen = x[:, :60] if variant == "ragged_columns_dropped" else x
        gram = product(variant, seen, seen.T)
        if variant == "factored":
            x = a * x + gram @ (b * x + c * (gram @ x))
        else:
            x = a * x + product(variant, b * gram + c * product(variant, gram, gram), x)
    return x


@held_out(
    g=(36, 50),
    rows=(36, 1),
    columns=(50,),
    data="normal outlier_rows heavy",
    correct="outer_product",
    faults="padded_mean clip_missing decay_of_previous_step moments_in_bfloat16",
)
def factored_update(variant, g, rows, columns):
    """Adafactor's update, from running means of the squared gradient along each axis."""
    square, share = wide(g).square(), (9 if variant == "decay_of_previous_step" else 10) ** -0.8
    across = square.sum(1, keepdim=True) / (64 if variant == "padded_mean" else 50)
    rows = torch.lerp(wide(rows).abs() / 4 + 0.25, across, share)
    columns = torch.lerp(wide(columns).abs() / 4 + 0.25, square.mean(0), share)
    rows, columns = (
        (narrower(rows), narrower(columns)) if variant == "moments_in_bfloat16" else (rows, columns)
    )
    if variant == "outer_product":
        update = g / (rows * columns / rows.mean()).sqrt()
    else:
        update = g * (rows / rows.mean()).rsqrt().to(g.dtype) * columns.rsqrt().to(g.dtype)
    return update if variant == "clip_missing" else update / (update.norm() / 1800**0.5).clamp(min=1)


@held_out(
    p=(1700,),
    g=(1700,),
    m=(1700,),
    v=(1700,),
    data="normal small",
    dtypes=WITH_DOUBLE,
    correct="folded",
    faults="ratio_before_decay step_count_off last_chunk_not_updated moment_not_updated",
)
def trust_ratio_step(variant, p, g, m, v):
    """LAMB's new parameters: Adam's direction, scaled to a share of the parameters' norm."""
    step = 2 if variant == "step_count_off" else 3
    first, second = 1 - 0.9**step, 1 - 0.99**step
    m = m / 4 if variant == "moment_not_updated" else torch.lerp(m / 4, g, 0.1)
    v = 0.99 * (v * v + 0.25) / 64 + 0.01 * g * g
    if variant == "folded":
        update = m * (second**0.5 / first) / (v.sqrt() + 1e-6 * second**0.5) + 0.1 * p
        return p - update * (0.05 * (p.square().sum() / update.square().sum()).sqrt())
    direction = m / first / ((v / second).sqrt() + 1e-6)
    update = direction + 0.1 * p
    new = p - 0.05 * p.norm() / (direction if variant == "ratio_before_decay" else update).norm() * update
    return torch.cat([new[:1664], p[1664:]]) if variant == "last_chunk_not_updated" else new


@held_out(
    a=(30, 50),
    b=(9000,),
    c=(150,),
    data="normal heavy outlier_rows",
    correct="one_sum",
    native="foreach",
    faults="small_tensor_left_out norms_added narrow_accumulator factor_in_bfloat16",
)
def clipped_gradient(variant, a, b, c):
    """The first of three gradients, after their joint norm is limited to 10."""
    gradients = [a, b] if variant == "small_tensor_left_out" else [a, b, c]
    squares = wide(torch.cat([x.flatten() for x in gradients])).square()
    if variant == "one_sum":
        norm = squares.sum().sqrt()
    elif variant == "narrow_accumulator":
        norm = narrow_sum(part.sum() for part in squares.split(32)).sqrt()
    else:
        norms = torch._foreach_norm(gradients) if variant == "foreach" else [x.norm() for x in gradients]
        norm = torch.stack(norms).sum() if variant == "norms_added" else torch.stack(norms).norm()
    factor = (10 / (norm + 1e-6)).clamp(max=1)
    return a * (narrower(factor) if variant == "factor_in_bfloat16" else factor)
