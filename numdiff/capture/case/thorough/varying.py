"""Making the inputs of a variation from those of the case that it varies, and saying how its runs differ."""

from collections.abc import Callable
from dataclasses import replace

import torch

from numdiff.capture.case.forward_backward import BackendCall
from numdiff.capture.case.inputs import CaseInputs
from numdiff.capture.case.thorough.editing import (
    Inapplicable,
    arguments,
    copied,
    values_of,
    with_details,
    with_entries,
)
from numdiff.capture.case.thorough.exact_operators import ExactOperators
from numdiff.capture.case.thorough.history import with_other_calls
from numdiff.capture.case.thorough.integers import with_huge_integers
from numdiff.capture.case.thorough.memory import contiguous, in_other_layout, with_shared_memory
from numdiff.capture.case.thorough.sizes import with_other_size
from numdiff.capture.case.thorough.trials import PlainCode
from numdiff.capture.case.thorough.values import meaning_of, with_other_values
from numdiff.capture.materialize import dense_values
from numdiff.capture.noise.measuring import plainly
from numdiff.capture.noise.operands import FLOATS
from numdiff.capture.tensors import to_array
from numdiff.capture_options import CaptureOptions
from numdiff.errors import IncompatibleError
from numdiff.snapshot.ids import GRAD, role
from numdiff.snapshot.manifest import Entry, Failure, Run, Variation
from numdiff.snapshot.tensors import MemoryStore
from numdiff.snapshot.variations import is_long, is_torch_code


def _with_gradients(plain: PlainCode, name: str) -> CaseInputs:
    """Ask for the gradients of a case that asks for none, so that finite differences can check its derivatives."""
    base = plain.base
    entries = {
        name: replace(entry, requires_grad=True)
        for name, entry in arguments(base).items()
        if entry.layout == "strided" and name not in plain.written and meaning_of(values_of(base, name))
    }
    if plain.backward and entries and not any(each.requires_grad for each in base.run.tensors.values()):
        inputs = with_entries(base, entries)
        with plain.rejections():
            if GRAD in map(role, plain.run(inputs, backward=True).results):
                return with_details(inputs, torch_only=True)
    raise Inapplicable("the case has gradients already, or can have none")


def _with_values(plain: PlainCode, name: str) -> CaseInputs:
    return with_huge_integers(plain) if name == "huge_integers" else with_other_values(plain, name)


_MAKERS: dict[str, Callable[[PlainCode, str], CaseInputs]] = {
    "values": _with_values,
    "layout": in_other_layout,
    "overlap": with_shared_memory,
    "size": with_other_size,
    "history": with_other_calls,
    "gradients": _with_gradients,
}


def varied(inputs: CaseInputs, device: torch.device, options: CaptureOptions) -> CaseInputs:
    """Return the inputs of the task's variation, unless it has none or they are replayed. Raises ``Skip``."""
    wanted = inputs.task.variation
    if wanted is not None and inputs.run.variation is None:
        base = copied(inputs)
        base = replace(base, run=replace(base.run, variation=wanted))
        try:
            plain = PlainCode(
                base, device, backward=options.mode != "fwd", noise=options.noise and options.reference
            )
        except (IncompatibleError, torch.OutOfMemoryError):
            raise
        except Exception:  # The case itself reports that.
            raise Inapplicable("the plain code does not run on the case's own inputs") from None
        inputs = _MAKERS[wanted.kind](plain, wanted.name)
    if inputs.run.variation and not inputs.run.variation.backward and options.mode == "bwd":
        raise Inapplicable("it has no backward pass")
    return inputs


def options_in(variation: Variation | None, options: CaptureOptions) -> CaptureOptions:
    """Return the options with only those passes that a variation's inputs were tried in.

    The broadcast gradient is a layout, and its sums cancel in ways that other values or sizes may make far worse.
    """
    if variation is None:
        return options
    broadcast = options.broadcast and variation.kind in ("layout", "gradients")
    return replace(options, mode=options.mode if variation.backward else "fwd", broadcast=broadcast)


def has_slopes_checked(inputs: CaseInputs) -> bool:
    """Return whether finite differences check a case's gradients. Most variations would only repeat that."""
    variation = inputs.run.variation
    if variation is None:
        return inputs.task.layout is None
    return variation.kind == "gradients" or (variation.kind == "size" and not is_long(variation))


def held_in_own_range(entry: Entry, store: MemoryStore, dtype_name: str) -> None:
    """Replace the true values that a result's dtype cannot hold by the infinities that they round to."""
    dtype = getattr(torch, dtype_name, None)
    # Measuring the noise does so too.
    if entry.dtype == "float64" and dtype in FLOATS and entry.noise is None:
        true = dense_values(store.array(entry), torch.device("cpu"))
        rounded = true.to(dtype).double()
        is_mask = true.abs() == torch.finfo(torch.float64).max
        store.add(entry.file, {entry.key: to_array(rounded.where(rounded.isinf() & ~is_mask, true))})


def as_reference(call: BackendCall) -> BackendCall:
    """Return the call that gives a variation's true values, which no fault about memory can reach."""
    variation = call.inputs.run.variation
    if variation is None:
        return call
    if variation.kind == "overlap":
        mode = ExactOperators()
        return replace(call, around=lambda stage: plainly(mode))
    return replace(call, inputs=contiguous(call.inputs)) if variation.kind == "layout" else call


def _is_rejection(failure: Failure | None, variation: Variation | None) -> bool:
    """Return whether a failure only says that the kernel does not take a variation's inputs."""
    if failure is None or variation is None:
        return False
    # While the inputs are made, only the plain code runs. On a GPU, it checks its arguments by asserting.
    kinds = ("device_error", "timeout", "out_of_memory") if failure.stage == "inputs" else ()
    # These inputs are ordinary, so the other calls are to blame.
    if variation.kind == "history" and not kinds:
        return False
    return failure.kind in ("exception", *kinds)


def with_rejection_as_skip(run: Run, variation: Variation | None) -> Run:
    """Return the outcome of a step as a skip, if it rejected a variation's inputs."""
    if run.failure is None or not _is_rejection(run.failure, variation):
        return run
    return Run(skipped=f"it rejects these inputs: {run.failure.message}".partition("\n")[0])


def is_exempt(name: str, run: Run, variation: Variation | None) -> bool:
    """Return whether a backend need not get a variation right, since it is not made of PyTorch's own operators."""
    return (
        variation is not None
        and variation.torch_only
        and run.skipped is None
        and not is_torch_code(name, run)
    )
