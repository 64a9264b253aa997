"""Recording one launch of a Triton kernel, compiled or interpreted."""

import functools
from typing import Any

from numdiff.capture.canonical import canonical_ptx
from numdiff.capture.recording import Recorder, Seen, recorder
from numdiff.capture.triton_source import constants_of, options_of, plain, source_of
from numdiff.snapshot.manifest import Launched

_canonical = functools.lru_cache(256)(canonical_ptx)


def launch(run: Any, kernel: Any, args: Any, kwargs: Any, *, tuned: list[str], interpreted: bool) -> Any:
    """Call ``run``. A launch that raises is recorded too: its source may be why."""
    active = recorder()
    if active is None or kwargs.get("warmup"):
        return run(kernel, *args, **kwargs)
    grids = [kwargs.get("grid")]
    if callable(grids[0]):
        kwargs = {**kwargs, "grid": functools.partial(_noting, grids[0], grids)}
    result = None
    try:
        with active.event(getattr(getattr(kernel, "fn", None), "__name__", "triton")):
            result = run(kernel, *args, **kwargs)
        return result
    finally:
        with active.guarded("triton"):
            _record(active, kernel, None if interpreted else result, args, kwargs, grids[-1], tuned)


def _noting(grid: Any, grids: list[Any], arguments: Any) -> Any:
    grids.append(grid(arguments))
    return grids[-1]


def _record(
    active: Recorder, kernel: Any, compiled: Any, args: Any, kwargs: Any, grid: Any, tuned: list[str]
) -> None:
    constants = constants_of(kernel, args, kwargs)
    config = {name: plain(value) for name, value in (constants | options_of(compiled, kwargs)).items()}

    def describe() -> Seen:
        name, source = kernel.fn.__name__, source_of(kernel, constants.values())
        sizes = {"grid": [int(size) for size in grid]} if isinstance(grid, tuple | list) else {}
        ptx = None if compiled is None else compiled.asm.get("ptx")
        chosen = [setting for setting in tuned if setting in config]
        launched = Launched(
            "triton", name, active.stage, 1, config | sizes, chosen, source, ptx and _canonical(ptx)
        )
        events = dict.fromkeys([name, getattr(compiled, "name", name)], source)
        return Seen(launched, events, held=(kernel, compiled))

    active.add("triton", (id(kernel), id(compiled), repr(config)), describe)
