"""Running a backend once more under torch's profiler, for the names of library kernels and for ``--trace``.

The profiler is on only while the backend runs, so numdiff's own copies are not seen. Its results are dropped.
"""

import json
import os
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from numdiff.capture import devices
from numdiff.capture.hooks.launch_log import LaunchLog
from numdiff.compat import torch_private
from numdiff.snapshot.manifest import Failure, KernelLaunch, LaunchedCode, Run, Stage, StoredNote

TraceEvent = dict[str, Any]

_MARKER = "spin_kernel"  # What ``launch_marker_kernel`` launches.
# The profiler drops kernels that the GPU's clock puts outside its window, so the window gets a margin.
MARGINS = (0.002, 0.05)  # Seconds; the second for another try.
_WITH_SOURCE = ("kernel", "user_annotation", "cpu_op")


@dataclass
class ProfiledRun:
    """The profiler's events from one run of one backend."""

    backend: str
    device: torch.device
    log: LaunchLog
    margin: float = MARGINS[0]
    events: dict[Stage, list[TraceEvent]] = field(default_factory=dict)
    whole: bool = True  # No kernel was lost.

    @contextmanager
    def during(self, stage: Stage) -> Iterator[None]:
        with _profiler(self.device) as events:
            self._mark()
            with torch.profiler.record_function(f"{self.backend} {stage}"), self.log.during(stage):
                yield
            self._mark()
        self.events[stage] = [each for each in events if _MARKER not in str(each.get("name"))]
        self.whole &= self.device.type != "cuda" or len(events) - len(self.events[stage]) >= 2

    def _mark(self) -> None:
        """Launch a marker kernel. If it is not reported, the profiler cannot see the GPU, and it gives no error for
        that.
        """
        devices.synchronize(self.device)
        if self.device.type == "cuda":
            time.sleep(self.margin)
            with self.log.guarded("library"):
                torch_private.launch_marker_kernel()
            devices.synchronize(self.device)
            time.sleep(self.margin)

    def added_to(self, run: Run, failure: Failure | None) -> Run:
        """Return the run with its library kernels, or with the reason why they or its trace are missing."""
        code = run.code or LaunchedCode()
        why = failure and f"the profiled run failed ({failure.message.splitlines()[0][:200]})"
        if self.device.type == "cuda" and not why and not (self.whole and self.events):
            why = "torch's profiler did not report the GPU's kernels"
        if why and self.log.tracing:
            run = replace(run, notes=[*run.notes, StoredNote.TRACE_INCOMPLETE.sentence(why)])
        if self.device.type != "cuda":
            return run
        if why:
            self.log.lacks("library", why)
            return replace(run, code=replace(code, gaps=self.log.gaps | code.gaps))
        return replace(run, code=replace(code, kernels=code.kernels + self._libraries(), libraries=True))

    def _libraries(self) -> list[KernelLaunch]:
        """Return the GPU's kernels that are neither Triton's nor Inductor's. They are sorted, as streams may
        overlap.
        """
        found = []
        for stage, events in self.events.items():
            counts = Counter(each["name"] for each in events if each.get("cat") == "kernel")
            known = self._sources(stage)
            found += [
                KernelLaunch("library", name, stage, counts[name]) for name in sorted(counts.keys() - known)
            ]
        return found

    def trace(self, *, with_source: bool) -> Iterator[TraceEvent]:
        for stage, events in self.events.items():
            sources = self._sources(stage) if with_source else {}
            for event in events:
                arguments = {
                    name: each for name, each in event.get("args", {}).items() if name != "kernel_file"
                }
                if event.get("cat") in _WITH_SOURCE and event.get("name") in sources:
                    arguments["source"] = sources[event["name"]]
                yield {**event, "args": arguments} if "args" in event or arguments else event

    def _sources(self, stage: Stage) -> dict[str, str]:
        """Return the source for each event name. Kernels that share a name get each other's source too."""
        texts: dict[str, dict[str, None]] = {}
        for seen in self.log.seen.values():
            for name, source in seen.events.items() if seen.kernel.stage == stage else ():
                texts.setdefault(name, {})[source] = None
        return {name: "\n\n# Another kernel of this name:\n\n".join(each) for name, each in texts.items()}


@contextmanager
def _profiler(device: torch.device) -> Iterator[list[TraceEvent]]:
    """Profile the block. The list that it yields is filled with the events when the block ends."""
    traced = device.type if device.type in ("cuda", "xpu") else None
    events: list[TraceEvent] = []
    devices.synchronize(device)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="torch.autograd.profiler")
        # ``torch.profiler.profile`` wraps this, and takes seconds to import Inductor.
        with torch.autograd.profiler.profile(use_device=traced, use_kineto=True) as profile:
            yield events
    with tempfile.TemporaryDirectory(prefix="numdiff-") as folder:
        path = os.path.join(folder, "trace.json")
        profile.export_chrome_trace(path)
        with open(path, encoding="utf-8", errors="replace") as file:
            events += json.load(file, strict=False, parse_constant=str)["traceEvents"]


def trace_file(events: list[TraceEvent]) -> bytes:
    """Return the bytes of a Chrome trace."""
    return json.dumps({"displayTimeUnit": "ms", "traceEvents": events}).encode()
