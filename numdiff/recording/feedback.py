"""Choosing which values of the user's own run a replay stores, so that the code between calls is still compared.

A replay gives each call old's inputs. That would hide a loop which picks the wrong token from the right logits.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch

from numdiff.recording.tensor_store import fingerprint, load
from numdiff.snapshot.manifest import Case, Entry
from numdiff.snapshot.tensors import Store


class Feedback:
    """Knows the values that the model itself made. One that is fed back unchanged was tested where it was made."""

    def __init__(self, old: Iterable[Case]) -> None:
        self._old = {entry.digest for case in old for entry in case.backends[""].tensors.values()}
        self._new: set[str | None] = set()
        self._same_start: bool | None = None

    def has_olds_data(self) -> bool:
        """Return whether the user's own run began from the same data as old's."""
        return bool(self._same_start)

    def add(self, tensors: Iterable[Any], apart: Collection[str | None] = ()) -> None:
        """Remember results of the user's own run, except those whose digests are in ``apart``."""
        self._new.update(each for each in map(fingerprint, tensors) if each not in apart)

    def not_fed_back(self, tensors: Mapping[str, Any], old: Case) -> dict[str, Any]:
        """Return those of a call's inputs that are not, on both sides, an earlier result as it was."""
        stored = old.inputs.tensors
        return {
            name: each
            for name, each in tensors.items()
            if not (name in stored and stored[name].digest in self._old and fingerprint(each) in self._new)
        }

    def arguments(self, tensors: Mapping[str, Any], old: Case, store: Store) -> dict[str, Any]:
        """Return the model's arguments to compare. There are none if the run began from other data than old's."""
        stored = old.inputs.tensors
        shared = {name: each for name, each in tensors.items() if name in stored}
        if self._same_start is None:
            self._same_start = all(_is_same_data(each, stored[name], store) for name, each in shared.items())
        return self.not_fed_back(shared, old) if self._same_start else {}


def _is_same_data(tensor: Any, entry: Entry, store: Store) -> bool:
    """Return whether a tensor is the stored one. Floats of two dtypes are compared in the coarser one."""
    if fingerprint(tensor) == entry.digest:
        return True
    if not (isinstance(tensor, torch.Tensor) and tensor.is_floating_point()):
        return False
    olds = load(entry, store, tensor.device)
    if olds.dtype == tensor.dtype or not olds.is_floating_point():
        return False
    coarser = max(olds.dtype, tensor.dtype, key=lambda dtype: torch.finfo(dtype).eps)
    return fingerprint(olds.to(coarser)) == fingerprint(tensor.detach().to(coarser))
