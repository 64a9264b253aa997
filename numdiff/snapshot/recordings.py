"""How a recorded model is laid out in a snapshot. A case is one call of one module, or one dumped value."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

from numdiff.errors import NumdiffError
from numdiff.snapshot.ids import UPSTREAM, params_of, role
from numdiff.snapshot.manifest import Case
from numdiff.snapshot.reader import Snapshot

ROOT = "(model)"  # The name of the module that was given to ``record``.

# Among a call's inputs, besides ``param`` and ``upstream``.
INPUT = "input"  # By position or keyword: ``input.0``, ``input.mask``.
HELD = (
    "held"  # What an argument holds, such as the keys in a cache. A call's writes there are ``mutated.held``.
)
BUFFER = "buffer"
SETTING = "setting"  # A plain attribute, such as ``eps``.
DUMP = "dump"  # Among the results of a dump's case.

# A parameter's part in an optimizer's step is a case too, with this axis in the place of ``call``. Its inputs are
# ``param``, its settings, and these two. Its results are the update and ``mutated.state``.
STEP = "optimizer_step"
GRADIENT, STATE = "gradient", "state"
UPDATE = "update"

NO_FILTERS: Mapping[str, Any] = {"include": [], "exclude": [], "depth": None}


@dataclass(slots=True)
class Timing:
    """Says when a call ran and who made it. It is stored in the case's ``params``. The clock ticks in forward
    passes only.
    """

    enter: int
    exit: int = 0
    backward: int = 0  # The clock when its backward pass ran; 0 if it did not.
    parent: int = 0  # When the call that made this one was entered; 0 for the user's own code.
    rank: int = 0

    def as_params(self) -> dict[str, str]:
        return {name: str(value) for name, value in asdict(self).items()}


def timing_of(case: Case, snapshot: Snapshot) -> Timing:
    """Return the timing that is stored with a call."""
    try:
        return Timing(*(int(case.params[each.name]) for each in fields(Timing)))
    except (KeyError, ValueError):
        raise NumdiffError(
            f"the manifest of {snapshot.location} is damaged: it does not say when {case.id!r} ran"
        ) from None


def passed_through(case: Case, output: str) -> str | None:
    """Return the name of the input that an output merely hands on, if it could have had its own gradient and has
    none.
    """
    entry = case.backends[""].tensors.get(output)
    if entry is None or not entry.requires_grad or f"{UPSTREAM}.{output}" in case.inputs.tensors:
        return None
    inputs = ((name, each) for name, each in case.inputs.tensors.items() if role(name) == INPUT)
    return next(
        (name for name, each in inputs if (each.digest, each.shape) == (entry.digest, entry.shape)), None
    )


def prefix_of(module: str) -> str:
    """Return what the state dict puts before the names of a module's weights."""
    return "" if module == ROOT else f"{module}."


def is_step(key: str) -> bool:
    """Return whether the case with this key is a parameter's part in an optimizer's step."""
    return STEP in params_of(key)


def filters_of(snapshot: Snapshot) -> dict[str, Any]:
    """Return the options that chose a recording's modules."""
    return {name: snapshot.manifest.request.get(name, default) for name, default in NO_FILTERS.items()}


def has_optimizer(snapshot: Snapshot) -> bool:
    """Return whether a recording watched an optimizer."""
    return bool(snapshot.manifest.request.get("optimizer"))


def why_no_noise(snapshot: Snapshot) -> str | None:
    """Return why a recording's noise was not measured throughout, if it says so."""
    reason = snapshot.manifest.request.get("no_noise")
    return reason if isinstance(reason, str) else None


def never_called(snapshot: Snapshot) -> list[str]:
    """Return the modules that a recording watched, but saw no call of."""
    names = snapshot.manifest.request.get("never_called")
    return list(map(str, names)) if isinstance(names, list) else []


def has_argument_writes(snapshot: Snapshot) -> bool:
    """Return whether a recording has what its calls wrote into objects. Those of the first release do not."""
    return bool(snapshot.manifest.request.get("argument_writes"))


def replayed_from(snapshot: Snapshot) -> str | None:
    """Return the id of the recording whose inputs this one replayed, or None if it is no replay."""
    source = snapshot.manifest.request.get("inputs_from")
    return source if isinstance(source, str) else None
