"""``--inputs-from``: which of an old snapshot's cases a job replays, and the options that it inherits."""

from dataclasses import replace

from numdiff.capture.catalogue import is_built_in
from numdiff.capture.request import Job, Request
from numdiff.errors import NumdiffError
from numdiff.formats.opening import open_snapshot
from numdiff.snapshot.folder import LocalFolder
from numdiff.snapshot.keys import case_identity, case_key
from numdiff.snapshot.manifest import Case, with_companions
from numdiff.snapshot.reading import Snapshot
from numdiff.snapshot.records import RecordError, from_json


def open_inputs(location: str) -> Snapshot:
    snapshot = open_snapshot(location)
    if snapshot.manifest.kind != "capture":
        raise NumdiffError(
            f"--inputs-from needs a snapshot that 'numdiff capture' wrote, and {location} is not one"
        )
    return snapshot


def request_of(snapshot: Snapshot) -> Request:
    try:
        return from_json(Request, snapshot.manifest.request)
    except RecordError as error:
        raise NumdiffError(f"the manifest of {snapshot.location} is damaged: request.{error}") from None


def inheriting(request: Request, old: Snapshot, *, size_given: bool) -> Request:
    """The request, with the old capture's choice of cases wherever it makes none of its own."""
    before = request_of(old)
    if not request.targets and not all(map(is_built_in, before.targets)):
        theirs = ", ".join(target for target in before.targets if not is_built_in(target))
        raise NumdiffError(
            f"{old.location} holds kernels from {theirs}: name the files or modules to capture"
        )
    return replace(
        request,
        targets=request.targets or before.targets,
        inherited_axes={**before.inherited_axes, **before.axes},
        size=request.size if size_given else before.size,
        num_inputs=request.num_inputs or before.num_inputs,
        layouts=request.layouts or before.layouts,
        inputs_from=old.manifest.id,
    )


def slot(work: Job | Case) -> str:
    """What matches a job to a stored case, also where the key waits for the inputs' shapes."""
    return case_identity(work.kernel, case_key(work.params))


def with_stored_inputs(jobs: list[Job], old: Snapshot) -> list[Job]:
    """A job whose inputs ``old`` lacks makes its own."""
    usable = (case for case in old.manifest.cases if isinstance(case.inputs.tree, dict))
    stored = {slot(case): case.inputs for case in usable}
    if jobs and not any(slot(job) in stored for job in jobs):
        raise NumdiffError(f"{old.location} holds the inputs of none of these cases: see 'numdiff show'")
    for job in jobs if isinstance(old.folder, LocalFolder) else ():  # A damaged file is no fault of a kernel.
        for entry in stored[slot(job)].tensors.values() if slot(job) in stored else ():
            old.store.array(entry)
    root = old.folder.describe("")
    return [replace(job, stored_inputs=stored.get(slot(job)), stored_root=root) for job in jobs]


def input_files(job: Job) -> set[str]:
    """The old snapshot's files that the job replays."""
    entries = job.stored_inputs.tensors.values() if job.stored_inputs else ()
    return {each.file for entry in entries for each in with_companions(entry)}
