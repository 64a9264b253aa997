"""Linear algebra and iterations in single and double precision."""

import torch

from ..recipe import through
from .parts import SINGLE_AND_DOUBLE, held_out, product


@held_out(
    x=(90, 24),
    y=(90, 16),
    data="normal outlier_columns lognormal",
    dtypes=SINGLE_AND_DOUBLE,
    grads="y",
    correct="lu inverse split_k",
    faults="ridge_missing last_rows_dropped factor_in_single tf32",
)
def ridge_regression(variant, x, y):
    seen = x[:88] if variant == "last_rows_dropped" else x
    eye = torch.eye(24, dtype=x.dtype, device=x.device)
    gram = product(variant, seen.T, seen) + eye * (0 if variant == "ridge_missing" else 0.1)
    target = product(variant, x.T, y)
    if variant in ("lu", "inverse"):
        return torch.linalg.solve(gram, target) if variant == "lu" else torch.linalg.inv(gram) @ target
    factor = torch.linalg.cholesky(gram)
    factor = through(factor, torch.float32) if variant == "factor_in_single" else factor
    return torch.cholesky_solve(target, factor)


@held_out(
    x=(30, 20),
    y=(36, 20),
    data="normal heavy",
    dtypes=SINGLE_AND_DOUBLE,
    grads="x",
    correct="expanded scaling",
    faults="iteration_missing last_feature_dropped potentials_detached cost_in_single tf32",
)
def transport_plan(variant, x, y):
    """Six Sinkhorn iterations on the squared distances between two sets of points."""
    x, y = (x[:, :-1], y[:, :-1]) if variant == "last_feature_dropped" else (x, y)
    if variant in ("expanded", "tf32"):
        cost = x.square().sum(-1, keepdim=True) + y.square().sum(-1) - 2 * product(variant, x, y.T)
    else:
        cost = (x[:, None] - y).square().sum(-1)
    logs = (through(cost, torch.float32) if variant == "cost_in_single" else cost) / -8
    if variant == "scaling":
        plan = (logs - logs.detach().amax(1, keepdim=True)).exp()
        for _ in range(6):
            plan = plan / plan.sum(1, keepdim=True)
            plan = plan / plan.sum(0, keepdim=True)
        return plan
    for axis in (1, 0) * (5 if variant == "iteration_missing" else 6):
        potential = logs.logsumexp(axis, keepdim=True)
        logs = logs - (potential.detach() if variant == "potentials_detached" else potential)
    return logs.exp()
