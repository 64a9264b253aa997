"""The case and the run that a finding came from, and what their records say."""

from functools import cached_property
from typing import Any

from numdiff.judge.finding import Finding
from numdiff.snapshot.ids import case_identity
from numdiff.snapshot.manifest import Case, Run, runs_of
from numdiff.snapshot.reader import Snapshot
from numdiff.snapshot.settings import flatten_settings

_TF32_SETTINGS = {
    "flags.cuda.matmul.allow_tf32": (True,),
    "flags.cuda.matmul.fp32_precision": ("tf32",),
    "flags.float32_matmul_precision": ("high", "medium"),
    "variables.TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": ("1",),
    "variables.TRITON_F32_DEFAULT": ("tf32",),
}


def key_of(finding: Finding) -> str:
    return finding.case.removeprefix(finding.kernel).removeprefix("/")


class Origins:
    """One snapshot's records, by finding."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot

    @cached_property
    def _cases(self) -> dict[str, Case]:
        return {case_identity(case.kernel, case.key): case for case in self.snapshot.manifest.cases}

    @cached_property
    def settings(self) -> dict[str, Any]:
        return flatten_settings(self.snapshot.manifest.environment)

    def case(self, finding: Finding) -> Case | None:
        return self._cases.get(case_identity(finding.kernel, key_of(finding)))

    def run(self, finding: Finding) -> Run | None:
        case = self.case(finding)
        return dict(runs_of(case)).get(finding.backend or "") if case else None

    def unwritten(self, finding: Finding) -> int:
        run = self.run(finding)
        entry = run.tensors.get(finding.name or "") if run else None
        return max(each.unwritten for each in (entry, *entry.repeats)) if entry else 0

    def constants(self, finding: Finding) -> list[Any]:
        """The values in the launch configurations of the finding's run."""
        run = self.run(finding)
        kernels = run.code.kernels if run and run.code else ()
        return [value for kernel in kernels for value in flatten_settings(kernel.config).values()]

    def allows_tf32(self, finding: Finding) -> bool:
        run = self.run(finding)
        settings = self.settings | flatten_settings(run.flags if run else {}, "flags.")
        allowed = any(settings.get(path) in values for path, values in _TF32_SETTINGS.items())
        return allowed or "tf32" in self.constants(finding)
