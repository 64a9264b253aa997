"""Adding measured noise to a case's reference: that of the snapshot which is replayed, or else a new measurement."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from numdiff.capture import devices
from numdiff.capture.case.forward_backward import BackendCall, PassResult, run_forward_backward
from numdiff.capture.case.widening import run_in_float64
from numdiff.capture.hooks.triton_launches import TritonActivity, watch_triton
from numdiff.capture.materialize import dense_values
from numdiff.capture.noise.measuring import Around, Measured, Wanted, allowed_tf32, measure_noise, plainly
from numdiff.capture.noise.operands import parts_of
from numdiff.capture.noise.random_draws import RandomDraws
from numdiff.capture.noise.random_rounding import CannotMeasure
from numdiff.capture.noise.spread import as_held_in
from numdiff.capture.tensors import to_array
from numdiff.dtypes import DTYPES
from numdiff.errors import DamagedError
from numdiff.snapshot.ids import EAGER, GRAD_BROADCAST, role
from numdiff.snapshot.manifest import NO_RUN, NOISE, Entry, Run
from numdiff.snapshot.reader import SafetensorsStore
from numdiff.snapshot.storage.folder import LocalFolder
from numdiff.snapshot.tensors import MeasuredNoise, MemoryStore
from numdiff.snapshot.variations import is_long

_LAUNCHES_TRITON = "the reference launches a Triton kernel, whose roundings cannot be changed"
_UNSTEADY = "the plain code gives other results from call to call, in float64 too"
# About the root of float32's epsilon. Reordering a sum changes a float64 run far less, even if the sum is in float32.
_MOST_REORDERED = 2.0**-12
# An earlier reference is the same if no element moved by more than this share of its spread.
_SAME_REFERENCE = 1 / 8
# From an upstream gradient of ones, many terms are equal, so their errors add up where random ones would cancel.
_BROADCAST_MARGIN = 2.0
# A correct kernel may add its terms one by one in float32, with an error that grows as the root of their number.
# Along the long axis of ``--thorough``, such sums took up to 35 times the noise that PyTorch's own sums show.
_LONG_MARGIN = 64.0


def with_noise(
    reference: dict[str, Entry],
    store: MemoryStore,
    backends: Mapping[str, Run],
    functions: Iterable[Callable[..., Any]],
    call: BackendCall,
) -> dict[str, Entry]:
    """Return the reference's entries with their noise, or with the reason why they have none.

    A result's noise is that of the first of ``functions`` in which it can be measured.
    """
    if call.device.type == "mps":
        return {
            name: replace(entry, no_noise="the device has no float64") for name, entry in reference.items()
        }
    runs = [*reversed(list(backends.values())), backends.get(EAGER, NO_RUN)]  # The last one's dtypes count.
    dtypes = {name: entry.dtype for run in runs for name, entry in run.tensors.items()}
    found: dict[str, Measured | str] = {}
    wanted: dict[str, Wanted] = {}
    for name, entry in reference.items():
        dtype, array = DTYPES[dtypes.get(name, "bool")], store.array(entry)
        if not (dtype.inexact and array.dtype.inexact and array.size):
            continue
        if "indices" in entry.parts or dtype.mantissa < 2:
            found[name] = "it is sparse" if "indices" in entry.parts else f"{dtype.name} has too few values"
        else:
            margin = _BROADCAST_MARGIN if role(name) == GRAD_BROADCAST else 1.0
            margin *= _LONG_MARGIN if is_long(call.inputs.run.variation) and dtype.part.bits >= 32 else 1.0
            wanted[name] = Wanted(dense_values(array, call.device), getattr(torch, dtype.name), margin)
    found |= _stored_noise(call, wanted)
    found = dict.fromkeys(wanted, _LAUNCHES_TRITON) | found
    varied = {name for run in runs for name, entry in run.tensors.items() if entry.repeats}
    for function in functions:
        if wanted := {name: each for name, each in wanted.items() if isinstance(found[name], str)}:
            run = partial(_results, _with_inputs_on_the_device(replace(call, backend=function)))
            unsteady = _unsteady(replace(call, backend=function), varied & wanted.keys())
            found |= dict.fromkeys(unsteady, _UNSTEADY)
            steady = {name: each for name, each in wanted.items() if name not in unsteady}
            found |= measure_noise(run, steady) if steady else {}
            devices.synchronize(
                call.device
            )  # A fault on the device is raised here, and not in the next case.
    return {name: _with(entry, found.get(name), store) for name, entry in reference.items()}


def with_draws_of(call: BackendCall) -> BackendCall:
    """Return the float64 call, made to draw the random numbers that its function draws in the inputs' own dtypes."""
    draws = RandomDraws()

    def around(stage: str) -> Any:
        return plainly(draws)

    with suppress(Exception):  # A function that needs float64 draws its own.
        run_forward_backward(replace(call, wide=False, around=around), PassResult())
    draws.replay()
    return replace(call, around=around)


def _unsteady(call: BackendCall, names: set[str]) -> set[str]:
    """Return those results that two float64 runs disagree on. Their spread would be a state's, and not rounding's."""
    if not names:
        return set()
    results = [PassResult() for _ in range(3)]
    call = replace(call, around=lambda stage: plainly(nullcontext()))
    with suppress(Exception), watch_triton(TritonActivity()):
        run_forward_backward(call, results[0])
        for result in results[1:]:
            run_in_float64(replace(call, wide=True), result)

    def differs(name: str) -> bool:
        arrays = (each.store.array(each.run.tensors[name]) for each in results)
        own, one, other = (
            parts_of(dense_values(each, call.device)).double().nan_to_num(0, 0, 0) for each in arrays
        )
        size = max(
            own.norm(), one.norm()
        )  # What cancels to zero is all rounding in float64 too, but far smaller.
        return one.shape != other.shape or bool((one - other).norm() > _MOST_REORDERED * size)

    return set(filter(differs, names.intersection(*(each.run.tensors for each in results))))


def _results(call: BackendCall, around: Around) -> dict[str, torch.Tensor]:
    """Make the call, and return its dense results."""
    result, launches = PassResult(), TritonActivity()
    with watch_triton(launches):
        run_forward_backward(replace(call, around=lambda stage: around()), result)
    if launches.triton:
        raise CannotMeasure(_LAUNCHES_TRITON)
    entries = result.run.tensors.items()
    return {name: dense_values(result.store.array(entry), call.device) for name, entry in entries}


def _with_inputs_on_the_device(call: BackendCall) -> BackendCall:
    """Return the call with its stored inputs moved once, since each copy to a shared device waits for its turn."""
    store = MemoryStore()
    for file, arrays in call.inputs.store.files.items():
        store.add(file, {key: to_array(dense_values(array, call.device)) for key, array in arrays.items()})
    return replace(call, inputs=replace(call.inputs, store=store))


def _stored_noise(call: BackendCall, wanted: Mapping[str, Wanted]) -> dict[str, Measured]:
    """Return the replayed snapshot's noise for each result whose dtype, reference and precision flags are unchanged."""
    job = call.inputs.task.job
    if job.stored_reference is None:
        return {}
    store, found, tf32 = SafetensorsStore(LocalFolder(job.stored_root or ".")), {}, allowed_tf32(call.device)
    for name, (reference, dtype, _) in wanted.items():
        entry = job.stored_reference.tensors.get(name)
        if not (entry and entry.noise and NOISE in entry.parts and entry.shape == list(reference.shape)):
            continue
        if f"torch.{entry.noise.dtype}" != str(dtype) or entry.noise.tf32 != tf32:
            continue
        with suppress(DamagedError):  # It is measured again.
            was, spread = (
                dense_values(store.array(each), call.device) for each in (entry, entry.parts[NOISE])
            )
            now = as_held_in(reference, was, dtype)
            # A reference that ends in a cast to float8 has that dtype, which has no arithmetic.
            one, other = (each if each.is_complex() else each.double() for each in (now, was))
            same = (one - other).abs() <= _SAME_REFERENCE * entry.noise.unit * spread.double()
            if (same | (one == other) | (one.isnan() & other.isnan())).all():
                found[name] = Measured(MeasuredNoise(to_array(spread, copy=True), entry.noise), now)
    return found


def _with(entry: Entry, measured: Measured | str | None, store: MemoryStore) -> Entry:
    if not isinstance(measured, Measured):
        return replace(entry, no_noise=measured)
    store.add(entry.file, {entry.key: to_array(measured.reference)})
    store.add(NOISE, {entry.key: measured.noise.spread})
    spread = Entry(NOISE, entry.key, "bfloat16", entry.shape)
    return replace(entry, parts=entry.parts | {NOISE: spread}, noise=measured.noise.figures)
