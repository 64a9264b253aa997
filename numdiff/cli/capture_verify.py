"""``capture --verify``: the policy is read before the capture, and the report follows it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from numdiff.api.snapshots import policy_of
from numdiff.capture.case.verify import verified_cases, verify_folder
from numdiff.cli.output import progress_bar
from numdiff.cli.reports import report
from numdiff.formats.opening import open_snapshot
from numdiff.judge.modes.verify import verify_snapshot
from numdiff.judge.policy.rules import Policy


@dataclass(frozen=True)
class Verifier:
    policy: Policy
    folder: str

    def report(self, location: str, *, everything: bool) -> int:
        """Print the report, and return its exit status."""
        snapshot, known = open_snapshot(location), verified_cases(self.folder)
        with progress_bar("verifying") as progress:
            comparison = verify_snapshot(snapshot, self.policy, progress=progress, known=known)
        return report(comparison, {}, everything=everything)


@contextmanager
def verifier(*, strict: bool, allow_inconclusive: bool) -> Iterator[Verifier]:
    policy = policy_of(None, None, (), strict=strict, allow_inconclusive=allow_inconclusive)
    with verify_folder(policy) as folder:
        yield Verifier(policy, folder)
