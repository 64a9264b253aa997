"""Seeded jobs of every kind for the compiled engines, and the check that holds them to the definition."""

import math
import random
from dataclasses import replace

import numpy as np
import torch

from numdiff.arrays import Array
from numdiff.capture.tensors import DeviceSource, flat_bytes, to_array
from numdiff.judge.tolerance import assumed_noise
from numdiff.measure import numpy_engine
from numdiff.measure.stats import StatsRequest

FLOATS = ["float32", "bfloat16", "float16", "float64"]
FLOATS += ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]
SHAPES = [(32, 512), (35, 600), (9000,), (3, 2100), (2, 3, 1, 7, 40), (700, 3, 1, 2), (5, 4, 90, 3), (7,), ()]
KINDS = ["plain", "far", "sparse", "rows", "nonfinite", "subnormal", "huge", "masked", "patterns", "wiped"]
LIMITS = [
    {},
    {"floor": 0.25},
    {"cap": 1.5},
    {"local": None, "tolerance": (2.0**-7, 1e-3)},
    {"local": None, "tolerance": (0.0, 0.0)},
    {"local": None, "ulps": 2},
    {"local": None, "bitwise": True},
]


def _values(kind, shape, dtype, rng):
    """True values, and a changed copy."""
    info, true = torch.finfo(dtype), rng.standard_normal(shape)
    eps = info.eps * (128 if info.bits >= 32 else 1)

    def some(share):
        return rng.random(shape) < share

    if kind == "rows" and len(shape) > 1:
        true = (
            true
            * np.exp(2 * rng.standard_normal((*shape[:-1], 1)))
            * (rng.random((*shape[:-1], 1)) < 0.8)
            / 9
        )
    true = true * {"subnormal": info.smallest_normal, "huge": info.max / 8}.get(kind, 1)
    new = true * (1 + (30 if kind == "far" else 0.7) * eps * rng.standard_normal(shape))
    if kind in ("sparse", "rows"):
        true, new = true * some(0.99), np.where(some(0.001), -new, new) * some(0.999)
    if kind == "masked":
        mask = some(0.3)
        true, new = np.where(mask, info.min, true), np.where(mask, info.min, new)
    if kind == "nonfinite":
        for value in (math.nan, math.inf, -math.inf):
            both = some(0.02)
            true, new = np.where(both | some(0.001), value, true), np.where(both | some(0.001), value, new)
    return torch.tensor(true), torch.tensor(new * (kind != "wiped"))


def tensors(dtype_name, shape, kind, seed=0):
    """Old, new and a float64 reference."""
    dtype, rng = getattr(torch, dtype_name), np.random.default_rng(seed)
    with np.errstate(all="ignore"):
        true, new = _values(kind, shape, dtype, rng)
    if kind != "patterns":
        return true.to(dtype), new.to(dtype), true
    raw = torch.from_numpy(rng.integers(0, 256, (2, math.prod(shape) * dtype.itemsize), dtype=np.uint8))
    old, new = (side.view(dtype).reshape(shape) for side in raw)
    return old, new, old.double() * (1 + 2.0**-30)


def make_job(old, new, reference=None, **limits):
    old, new = to_array(old), to_array(new)
    dtype = min(old.dtype, new.dtype, key=lambda each: each.mantissa)
    smallest = 2.0 ** max(old.dtype.min_exponent, new.dtype.min_exponent)
    reference = None if reference is None else to_array(reference)
    limits = {"local": assumed_noise.local_limit(dtype, 1)} | limits
    return StatsRequest(old, new, reference, dtype, assumed_noise.step(dtype), smallest, **limits)


def moved(job, move):
    arrays = {name: getattr(job, name) for name in ("old", "new", "reference", "noise")}
    return replace(job, **{name: array and move(array) for name, array in arrays.items()})


def with_noise(job, seed=0):
    """The job with a cap, and a noise near each reference value's size. Some of it is infinite, and some the least."""
    rng, least = np.random.default_rng(seed), 2.0**-126
    with np.errstate(all="ignore"):
        noise = (
            np.abs(job.reference.values().astype(np.float64)) * np.exp(rng.standard_normal(job.old.size)) / 2
        )
    noise = np.where(noise >= least, np.minimum(noise, 1e38), least if seed % 2 else 1.0)
    noise[rng.random(job.old.size) < 0.01] = math.inf
    return replace(job, noise=to_array(torch.tensor(noise).bfloat16().reshape(job.old.shape)), cap=2.0)


def on_device(job, device, *, skew=0):
    """With ``skew``, the data starts that many elements after an aligned address."""

    def move(array):
        lead = skew * array.dtype.bits // 8
        data = torch.cat([torch.zeros(lead, dtype=torch.uint8), flat_bytes(array)]).to(device)
        return Array(array.dtype, array.shape, DeviceSource(data[lead:]))

    return moved(job, move)


def defined(job):
    return numpy_engine.measure_alike([job], lambda elements: None)[0]


def differences(found, job):
    """The totals that are not the definition's, each with both values."""
    true = defined(job)
    # A signed sum is as precise as the sum of its terms' sizes allows.
    sizes = {"sum_ulps": true.max_ulp * true.measured, "cosine": 1}
    wrong = _unequal(found._asdict(), true._asdict(), sizes)
    if found.negative and true.negative:
        wrong.pop("negative", None)
    for name in ("new", "old"):
        if (side := getattr(true, name)) is not None:
            del wrong[name]
            sizes = {"weighted": side.abs_weighted or side.abs_z, "drift": _drift_size(job, name)}
            parts = _unequal(getattr(found, name)._asdict(), side._asdict(), sizes)
            if true.negative:
                parts.pop("zeroed", None)
            wrong |= {f"{name}.{key}": values for key, values in parts.items()}
    if "worst_at" in wrong and math.isfinite(true.worst) and _is_as_bad(found, true, job):
        del wrong["worst_at"]
        wrong.pop("worst_allowed", None)
    return wrong


def _drift_size(job, name):
    """At least the sum of the magnitudes of the terms of one side's drift."""
    with np.errstate(all="ignore"):
        side, base = (
            array.values().astype(np.float64) for array in (getattr(job, name), job.reference or job.old)
        )
        return np.nansum(np.minimum(np.abs((side - base) / base), 1 / 8))


def _is_as_bad(found, true, job):
    """Whether the element that was named uses the same share of its limit, to float32's precision."""
    base = job.old if job.tolerance else job.reference or job.old
    old, new = (float(array.values(found.worst_at, found.worst_at + 1)[0]) for array in (base, job.new))
    share = abs(new - old) / found.worst_allowed
    return math.isclose(min(share, 2.0**60 / job.local) if job.local else share, true.worst, rel_tol=1e-5)


def _unequal(found, true, sizes):
    def agrees(name):
        if isinstance(true[name], float) and not (name == "max_abs" and "box" in true):
            slack = 1e-6 * sizes.get(name, 0) + 1e-30 * (name in ("weight", "abs_weighted", "weighted"))
            return math.isclose(found[name], true[name], rel_tol=1e-5, abs_tol=max(slack, 4 * math.ulp(0)))
        return found[name] == true[name] and not hasattr(true[name], "_fields")

    return {name: (found[name], true[name]) for name in true if not agrees(name)}


def seeded_job(number, *, dtype=None, shape=None, limits=None, referenced=None, noisy=False):
    """What is not given is drawn from the seed; the kinds of values come in turn."""
    rng = random.Random(number)
    dtype, kind = dtype or rng.choice(FLOATS + FLOATS[:3]), KINDS[number % len(KINDS)]
    old, new, true = tensors(dtype, rng.choice(SHAPES) if shape is None else shape, kind, number)
    referenced = rng.random() < 0.5 if referenced is None else referenced
    limits = rng.choice(LIMITS) if limits is None else limits
    if noisy:  # As in a snapshot, a narrow result has a float32 reference.
        return with_noise(
            make_job(old, new, true if old.itemsize > 2 else true.float(), **limits), number // len(KINDS)
        )
    return make_job(old, new, true if referenced else None, **limits)


def job_at_the_limit(unit=1.0):
    """In bfloat16, 3 in 192 is exactly 2 steps, though 1/192 has no exact value."""
    old = torch.full((48, 512), unit, dtype=torch.bfloat16)
    new = old.clone()
    old[5, 7], new[5, 7] = 192 * unit, 195 * unit
    return make_job(old, new, local=2.0)
