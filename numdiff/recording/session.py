"""One ``with numdiff.record(...)`` block, from its checks to its manifest."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from numdiff.capture.environment import describe_environment
from numdiff.errors import NumdiffError
from numdiff.formats.opening import open_snapshot
from numdiff.recording.choosing import ModuleSelection, choose
from numdiff.recording.dumps import dumping_to
from numdiff.recording.ranks import require_replayable, world_size
from numdiff.recording.recorder import Recorder
from numdiff.recording.steps import optimizers_of
from numdiff.recording.target import RecordingTarget, open_target
from numdiff.recording.tensor_store import TensorStore, writing_to
from numdiff.recording.totals import store_totals, with_gradients
from numdiff.snapshot.manifest import RECORDING, Manifest
from numdiff.snapshot.reader import SafetensorsStore, Snapshot
from numdiff.snapshot.recordings import NO_FILTERS, filters_of, replayed_from
from numdiff.snapshot.storage.folder import LocalFolder
from numdiff.snapshot.writing.local import new_manifest

_busy: set[torch.nn.Module] = set()


@contextlib.contextmanager
def recording(
    model: Any,
    path: Path,
    filters: dict[str, Any],
    *,
    inputs_from: str | None,
    force: bool,
    noise: bool | None,
    optimizer: Any,
) -> Iterator[None]:
    """``filters`` has ``include``, ``exclude`` and ``depth``. A replay that gives none takes old's."""
    old = None if inputs_from is None else _open_old(inputs_from, path)
    if old and filters == NO_FILTERS:
        filters = filters_of(old)
    if isinstance(model, torch.nn.Module) and not _busy.isdisjoint(model.modules()):
        raise NumdiffError("this model is already being recorded: use one 'with numdiff.record' at a time")
    choice, optimizers = choose(model, **filters), optimizers_of(optimizer)
    if old:
        require_replayable(model, old)
        _require_repeatable_steps(optimizers)
    accumulating = with_gradients(choice)
    request = filters | {"inputs_from": old.manifest.id if old else None, "argument_writes": True}
    request |= {"optimizer": True} if optimizers else {}
    manifest = new_manifest(kind=RECORDING, request=request)
    with open_target(path, manifest, force=force) as destination:
        tensor_store = TensorStore(destination.root)
        recorder = Recorder(choice, tensor_store, rank=destination.rank, old=old, noise=noise)
        _busy.update(choice.names)
        try:
            with recorder.watching(optimizers), dumping_to(recorder.dump):
                yield
                _require_calls(recorder, old)
                if not old:
                    store_totals(recorder.calls, choice, tensor_store, accumulating)
                no_noise = recorder.measure_noise(SafetensorsStore(LocalFolder(str(destination.root))))
        except BaseException:
            with contextlib.suppress(NumdiffError):  # The block's own exception says more.
                _close(destination, tensor_store, _filled(manifest, recorder, choice), whole=False)
            raise
        finally:
            _busy.difference_update(choice.names)
        if no_noise:
            manifest.request["no_noise"] = no_noise
        _close(destination, tensor_store, _filled(manifest, recorder, choice), whole=True)


def _require_repeatable_steps(optimizers: Sequence[torch.optim.Optimizer]) -> None:
    if any(isinstance(each, torch.optim.LBFGS) for each in optimizers):
        raise NumdiffError("a step of LBFGS calls the model, so it cannot be replayed: leave out optimizer")
    if optimizers and world_size() > 1:
        raise NumdiffError(
            "the ranks of a job cannot replay an optimizer, whose step may communicate: "
            "leave out inputs_from or optimizer"
        )


def _open_old(location: str, path: Path) -> Snapshot:
    old = open_snapshot(location)
    if old.manifest.kind != RECORDING:
        raise NumdiffError(
            f"inputs_from needs a snapshot that numdiff.record wrote, and {old.location} is not one"
        )
    if replayed_from(old):
        raise NumdiffError(
            f"{old.location} is itself a replay: give inputs_from the recording that it was made from"
        )
    if old.incomplete:
        raise NumdiffError(old.incomplete)
    if os.path.realpath(location) == os.path.realpath(path):
        raise NumdiffError(f"a replay cannot replace {old.location}, which it is to be compared with")
    return old


def _require_calls(recorder: Recorder, old: Snapshot | None) -> None:
    if not recorder.calls:
        raise NumdiffError(
            "nothing was recorded: call the model inside the 'with' block, and if it is compiled, "
            "record the object that torch.compile returned"
        )
    if old and not any(call.old for call in recorder.calls):
        raise NumdiffError(f"{old.location} holds none of these calls: it needs the same model and ranks")


def _filled(manifest: Manifest, recorder: Recorder, choice: ModuleSelection) -> Manifest:
    recorder.mark_stepped()
    called = {call.module for call in recorder.calls}
    idle: Sequence[str] = [name for module, name in choice.names.items() if module not in called]
    return replace(
        manifest,
        environment=describe_environment(recorder.device or torch.device("cpu")),
        request=manifest.request
        | {"never_called": [*idle, *choice.compiled], "compiled": bool(choice.compiled)},
        cases=[call.finished() for call in recorder.calls],
    )


def _close(
    destination: RecordingTarget, tensor_store: TensorStore, manifest: Manifest, *, whole: bool
) -> None:
    with writing_to(destination.root):
        tensor_store.drop_unlisted(manifest.cases)
        destination.close(manifest, whole)
