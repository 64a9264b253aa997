"""Measuring the rounding noise of a replayed module's own code, and storing it beside the float64 reference."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from numdiff.capture.noise.measuring import Around, Wanted, measure_noise
from numdiff.recording.call import ModuleCall
from numdiff.recording.tensor_store import TensorStore
from numdiff.snapshot.manifest import Entry

# A model has hundreds of modules, so each gets a smaller budget than a kernel's case does. That leaves out large
# linear layers, whose single product the rule for assumed noise judges well.
_SHARE_OF_THE_BUDGET = 1 / 16


class Replayed(NamedTuple):
    """One result of a replay. It may be stored with a child, as that child's input."""

    call: ModuleCall
    name: str
    entry: Entry
    old: Entry | None

    @property
    def key(self) -> str:
        return result_key(self.call, self.name)

    @property
    def changed(self) -> bool:
        return self.old is not None and self.old.digest != self.entry.digest


def result_key(call: ModuleCall, name: str) -> str:
    return f"{call.case.id}/{name}"


def add_noise(
    results: Sequence[Replayed], run: Callable[[Around], dict[str, torch.Tensor]], store: TensorStore
) -> None:
    """Add noise, or the reason why there is none, to the reference of each result. ``run`` returns them by key."""
    wanted, holders = {}, {}
    for each in results:
        reference = each.call.case.reference
        true = reference and reference.tensors.get(each.name)
        if (
            reference
            and true
            and true.layout == "strided"
            and true.shape == each.entry.shape
            and all(true.shape)
        ):
            values = store.load(true, torch.device(true.device or "cpu"))
            wanted[each.key] = Wanted(values, getattr(torch, each.entry.dtype))
            holders[each.key] = each, reference.tensors
    wanted = {
        key: each for key, each in wanted.items() if each.dtype.is_floating_point or each.dtype.is_complex
    }
    for key, measured in measure_noise(run, wanted, share=_SHARE_OF_THE_BUDGET).items() if wanted else ():
        result, entries = holders[key]
        if isinstance(measured, str):
            entries[result.name] = replace(entries[result.name], no_noise=measured)
        else:
            entries[result.name] = store.put_with_noise(result.call.case, entries[result.name], measured)
