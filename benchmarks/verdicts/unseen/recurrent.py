"""State-space models, linear attention and recurrent cells."""

import torch
import torch.nn.functional as F

from ..recipe import narrower, through
from .parts import SINGLE_AND_DOUBLE, held_out, indices, product, stored_as, wide


def _decays(logs):
    """From cumulative log decays along the first axis, what is left at step t of step s: [t, s, ...]."""
    at = indices(len(logs), logs)
    later = (at > at[:, None]).view(len(at), len(at), *[1] * (logs.ndim - 1))
    return (logs[:, None] - logs).masked_fill(later, -torch.inf).exp()


def _chunked_states(logs, inputs):
    state, chunks = 0, []
    for part, fed in zip(logs.split(16), inputs.split(16), strict=True):
        total = part.cumsum(0)
        chunks.append((_decays(total) * fed).sum(1) + total.exp() * state)
        state = chunks[-1][-1]
    return torch.cat(chunks)


@held_out(
    u=(72, 16),
    dt=(72, 16),
    a=(16, 8),
    b=(72, 8),
    c=(72, 8),
    data="normal outlier_columns",
    grads="u dt a",
    correct="chunked",
    faults="narrow_state decay_of_previous_step gradient_stops_at_chunk exp_for_softplus last_chunk_restarted",
)
def selective_scan(variant, u, dt, a, b, c):
    raw = wide(dt) - 3
    step = F.softplus(raw)
    step = torch.where(raw < -2, raw.exp(), step) if variant == "exp_for_softplus" else step
    logs, inputs = -step[..., None] * (wide(a) / 2 - 1).exp(), (step * u)[..., None] * b[:, None]
    if variant == "chunked":
        return (_chunked_states(logs, inputs) * c[:, None]).sum(-1)
    decays = (logs.roll(1, 0) if variant == "decay_of_previous_step" else logs).exp()
    states = [inputs[0]]
    for t in range(1, 72):
        state = states[-1].detach() if variant == "gradient_stops_at_chunk" and t % 32 == 0 else states[-1]
        state = inputs[t] + decays[t] * state * (variant != "last_chunk_restarted" or t != 64)
        states.append(stored_as(state, torch.bfloat16) if variant == "narrow_state" else state)
    return (torch.stack(states).to(u.dtype) @ c[..., None])[..., 0]


def _delta_chunk(variant, state, q, k, v, beta, logs, *, dtype):
    """One chunk's output and last state. Operands of products are kept in `dtype`, as tensor cores need."""
    total = logs.cumsum(0)
    decays, left = _decays(total), total.exp()[:, None]
    keys = k.detach() if variant == "key_gradient_term_missing" else k
    overlap = (beta * product(variant, k, keys.T) * decays).tril(-1)
    eye = torch.eye(len(k), dtype=k.dtype, device=k.device)
    inverse = torch.linalg.solve_triangular(eye + overlap, eye, upper=False)
    inverse = eye - overlap + overlap @ overlap if variant == "inverse_series_cut" else inverse
    read = stored_as(state, dtype)
    news = product(variant, stored_as(inverse, dtype), stored_as(beta * (v - left * (k @ read)), dtype))
    news = stored_as(news, dtype)
    out = left * product(variant, q, read) + stored_as(product(variant, q, k.T) * decays, dtype) @ news
    kept = left[-2 if variant == "chunk_decay_one_short" else -1]
    return out, kept * state + product(variant, (k * decays[-1, :, None]).T, news)


@held_out(
    v=(56, 24),
    q=(56, 24),
    k=(56, 24),
    beta=(56, 1),
    g=(56,),
    data="normal heavy",
    grads="v k g",
    correct="chunked",
    native="tensor_cores",
    faults="key_gradient_term_missing inverse_series_cut chunk_decay_one_short tf32",
)
def gated_delta_rule(variant, v, q, k, beta, g):
    dtype, logs = v.dtype, F.logsigmoid(wide(g) + 3)
    q, k, v, beta = map(wide, (F.normalize(q, dim=-1), F.normalize(k, dim=-1), v, beta.sigmoid()))
    state, rows = v.new_zeros(24, 24), []
    if variant == "library":
        for t in range(56):
            state = state * logs[t].exp()
            state = state + k[t, :, None] * (beta[t] * (v[t] - k[t] @ state))
            rows.append(q[t] @ state)
        return torch.stack(rows).to(dtype)
    for chunk in zip(*(x.split(16) for x in (q, k, v, beta, logs)), strict=True):
        out, state = _delta_chunk(variant, state, *chunk, dtype=dtype)
        rows.append(out)
    return torch.cat(rows)


@held_out(
    state=(4, 12, 32),
    x=(4, 12, 1),
    b=(2, 1, 32),
    dt=(4, 1, 1),
    a=(4, 1, 1),
    data="normal small outlier_rows",
    correct="base_2",
    native="float_gates",
    faults="groups_tiled decay_linearised step_clamped decay_in_bfloat16",
)
def state_update(variant, state, x, b, dt, a):
    """One decoding step of a state-space layer, whose four heads share two groups of `b`."""
    dt, a = (wide(dt), wide(a)) if variant == "float_gates" else (dt, a)
    step = F.softplus(dt - 2)
    step = step.clamp(max=0.1) if variant == "step_clamped" else step
    b = b.repeat(2, 1, 1) if variant == "groups_tiled" else b.repeat_interleave(2, 0)
    log = -step * (a / 2).exp()
    if variant == "base_2":
        return torch.addcmul(state * (log * 1.4426950408889634).exp2(), step * x, b)
    decay = 1 + log if variant == "decay_linearised" else log.exp()
    return state * (narrower(decay) if variant == "decay_in_bfloat16" else decay) + step * b * x


@held_out(
    x=(16, 4, 16),
    wx=(72, 16),
    wh=(72, 24),
    bias=(2, 72),
    data="normal wide",
    grads="x wh",
    correct="split_k",
    native="packaged",
    faults="bias_outside_reset hard_sigmoid gradient_truncated tf32",
)
def gru_sequence(variant, x, wx, wh, bias):
    wx, wh, (bx, bh), h, rows = wx / 4, wh / 4, bias / 4, x.new_zeros(4, 24), []
    if variant == "packaged":
        weights = [wx, wh, bx.clone(), bh.clone()]
        return torch.gru(x, h[None], weights, True, 1, 0.0, True, False, False)[0]
    gate = F.hardsigmoid if variant == "hard_sigmoid" else torch.sigmoid
    for t, fed in enumerate(product(variant, x, wx.T) + bx):
        h = h.detach() if variant == "gradient_truncated" and t == 8 else h
        (xr, xz, xn), (hr, hz, hn) = fed.chunk(3, -1), (product(variant, h, wh.T) + bh).chunk(3, -1)
        reset = gate(xr + hr)
        recalled = reset * (hn - bh[48:]) + bh[48:] if variant == "bias_outside_reset" else reset * hn
        h = torch.lerp((xn + recalled).tanh(), h, gate(xz + hz))
        rows.append(h)
    return torch.stack(rows)


@held_out(
    rewards=(150, 8),
    values=(151, 8),
    data="normal sparse lognormal",
    dtypes=SINGLE_AND_DOUBLE,
    correct="doubling",
    faults="ends_off_by_one bootstrap_missing discount_in_single discount_in_half",
)
def advantages(variant, rewards, values):
    """Generalised advantage estimation over episodes that end now and then."""
    alive = ((indices(1200, rewards) % 331 != 200).view(150, 8)).to(rewards.dtype)
    alive = alive.roll(1, 0) if variant == "ends_off_by_one" else alive
    kept = {"discount_in_single": torch.float32, "discount_in_half": torch.float16}.get(variant, alive.dtype)
    following = F.pad(values[1:-1], (0, 0, 0, 1)) if variant == "bootstrap_missing" else values[1:]
    errors = rewards + through(0.99 * alive, kept) * following - values[:-1]
    decay = through(0.9405 * alive, kept)
    if variant == "doubling":
        for shift in (1, 2, 4, 8, 16, 32, 64, 128):
            errors = errors + decay * F.pad(errors[shift:], (0, 0, 0, shift))
            decay = decay * F.pad(decay[shift:], (0, 0, 0, shift))
        return errors
    rows = [errors[-1]]
    for t in range(148, -1, -1):
        rows.append(errors[t] + decay[t] * rows[-1])
    return torch.stack(rows[::-1])
