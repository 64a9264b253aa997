"""Judging a large case for ``capture --verify`` while its results are still on the device.

The supervisor and its workers exchange the policy and the findings through a private folder. Only cases without a
failure come back that way. Every other case is verified from its files, which a report of a failure needs anyway.
"""

import pickle
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from numdiff.judge.modes.verify import verify_snapshot
from numdiff.judge.policy.rules import Policy
from numdiff.judge.results import Finding
from numdiff.snapshot.manifest import FORMAT, Case, KernelInfo, Manifest, Run
from numdiff.snapshot.reader import Snapshot
from numdiff.snapshot.storage.folder import LocalFolder
from numdiff.snapshot.summary import summarise
from numdiff.snapshot.tensors import Store

_POLICY = "policy"
_FINDINGS = ".findings"


@contextmanager
def verify_folder(policy: Policy) -> Iterator[str]:
    """Yield the folder through which workers get the policy and return findings. Only this user can write to it."""
    with tempfile.TemporaryDirectory(prefix="numdiff-", ignore_cleanup_errors=True) as folder:
        Path(folder, _POLICY).write_bytes(pickle.dumps(policy))
        yield folder


def verified_cases(folder: str) -> dict[str, list[Finding]]:
    """Return the findings that the workers left in the folder, by case id."""
    return dict(pickle.loads(file.read_bytes()) for file in Path(folder).glob(f"*{_FINDINGS}"))


def verify_on_device(case: Case, kernel: KernelInfo, store: Store, folder: str, index: int) -> Case:
    """Verify a case. Return it with its results' summaries, so that they need not be computed again from the files."""

    def summarised(run: Run) -> Run:
        entries = run.tensors.items()
        return replace(
            run, tensors={name: replace(each, summary=summarise(store.array(each))) for name, each in entries}
        )

    backends = {name: summarised(run) for name, run in case.backends.items()}
    case = replace(case, reference=case.reference and summarised(case.reference), backends=backends)
    manifest = Manifest(FORMAT, complete=True, kernels={case.kernel: kernel}, cases=[case])
    policy = pickle.loads(Path(folder, _POLICY).read_bytes())
    comparison = verify_snapshot(
        Snapshot(case.id, manifest, store, LocalFolder(folder)), replace(policy, waivers=())
    )
    if not comparison.failures:
        written = Path(folder, str(index))
        written.write_bytes(pickle.dumps((case.id, comparison.findings)))
        written.rename(written.with_suffix(_FINDINGS))
    return case


def forget_findings(folder: str, index: int) -> None:
    """Delete a job's findings before it runs again after a crash, since they say nothing of its new results."""
    Path(folder, f"{index}{_FINDINGS}").unlink(missing_ok=True)
