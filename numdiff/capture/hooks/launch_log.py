"""The log of the kernels that one backend launches. The hooks in Triton and Inductor report to it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from numdiff.snapshot.manifest import CODE, KernelLaunch, LaunchedCode, Stage
from numdiff.snapshot.storage.code_texts import encode_text, text_name

_MAX_KERNELS = 1000  # In one run. Past it, a constant changes from launch to launch.
_SUBJECTS = {"triton": "Triton kernels", "inductor": "Inductor's code", "library": "library kernels"}


@dataclass
class LoggedKernel:
    """A kernel at its first launch, with its texts in place of their names."""

    kernel: KernelLaunch
    events: dict[str, str]  # The source for each name that it has in a trace.
    held: Any = None  # The objects whose ids are in its key.
    is_ptx: bool = False  # Any other generated code is stored as plain text.
    count: int = 0


@dataclass
class LaunchLog:
    """Collects the launches of one backend. Only the first run of each stage is recorded."""

    tracing: bool = False  # Kernels that the profiler would not see get an event.
    stage: Stage = "fwd"
    finished: list[Stage] = field(default_factory=list)
    seen: dict[Any, LoggedKernel] = field(default_factory=dict)
    gaps: dict[str, str] = field(default_factory=dict)

    @contextmanager
    def during(self, stage: Stage) -> Iterator[None]:
        if stage in self.finished:
            yield
            return
        self.stage = stage
        with _reporting_to(self):
            yield
        self.finished.append(stage)

    def add(self, kind: str, key: Any, describe: Callable[[], LoggedKernel]) -> None:
        """Count a launch. ``describe`` is called only for the first launch with this key."""
        key = (self.stage, kind, key)
        if key not in self.seen:
            if len(self.seen) >= _MAX_KERNELS:
                self.lacks(kind, f"there are more than {_MAX_KERNELS:,}")
                return
            self.seen[key] = describe()
        self.seen[key].count += 1

    def lacks(self, kind: str, why: str) -> None:
        self.gaps.setdefault(kind, f"{_SUBJECTS[kind]} could not be recorded: {why}")

    @contextmanager
    def guarded(self, kind: str) -> Iterator[None]:
        """Turn an error in the block into a gap that the capture reports. Recording must never fail the kernel."""
        try:
            yield
        except Exception as error:
            self.lacks(kind, brief(error))

    def event(self, name: str) -> AbstractContextManager[Any]:
        return torch.profiler.record_function(name) if self.tracing else nullcontext()

    def code(self, files: dict[str, bytes], *, stored: bool) -> LaunchedCode:
        """Return the launches as a manifest stores them. If ``stored`` is true, add their texts to ``files``."""

        def named(text: str | None, extension: str) -> str | None:
            if text is None:
                return None
            name = text_name(data := encode_text(text), extension)
            if stored:
                files[f"{CODE}/{name}"] = data
            return name

        ptx = {each.kernel.generated for each in self.seen.values() if each.is_ptx}
        kernels = [
            replace(
                kernel,
                # Not ".py": a project's formatter would rewrite those in a committed baseline.
                source=named(kernel.source, "txt"),
                generated=named(kernel.generated, "ptx" if kernel.generated in ptx else "txt"),
            )
            for kernel in self._distinct()
        ]
        return LaunchedCode(list(self.finished), kernels, stored=stored, gaps=dict(self.gaps))

    def _distinct(self) -> list[KernelLaunch]:
        """Return the launches, without those of the broadcast pass that the other backward pass made too."""
        kernels = [replace(each.kernel, count=each.count) for each in self.seen.values()]
        backward = [replace(each, stage="bwd_broadcast") for each in kernels if each.stage == "bwd"]
        return [each for each in kernels if each not in backward]


_logs: list[LaunchLog | None] = [None]  # For all threads: a GPU's backward pass has its own.


def active_log() -> LaunchLog | None:
    """Return the log that launches now go to, if there is one."""
    return _logs[-1]


def pause_logging() -> AbstractContextManager[None]:
    """Return a context in which launches are not logged."""
    return _reporting_to(None)


@contextmanager
def _reporting_to(target: LaunchLog | None) -> Iterator[None]:
    _logs.append(target)
    try:
        yield
    finally:
        _logs.pop()


def brief(error: BaseException) -> str:
    """Return the first line of an exception."""
    return f"{type(error).__name__}: {error}".splitlines()[0][:200]
