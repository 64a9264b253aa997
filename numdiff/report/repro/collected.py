"""The lines with which a script finds and makes a call that was collected from a program."""

import os
import sys
from pathlib import Path
from typing import Any

from numdiff.capture.calls.targets import is_function, parse_target
from numdiff.errors import NumdiffError
from numdiff.report.repro.call import literal
from numdiff.snapshot.manifest import Case, ProgramCall

_CALLING = Path(__file__).parents[2] / "capture" / "calls" / "calling.py"
_ON_FILES = ("aten.from_file", "aten.save")


def collected_code(case: Case, target: str, script: Path) -> dict[str, Any]:
    """Return the template's settings: where the code is, and under ``collected`` how to call it."""
    assert case.call is not None
    module, _, name = case.kernel.rpartition(":")
    parts = name.split(".")
    source = parse_target(target).source if target else "torch"
    place = source if source.endswith(".py") else module or source
    is_foreign = place.partition(".")[0] in sys.stdlib_module_names and not place.endswith(".py")
    is_plain = all(part.isascii() and part.isidentifier() for part in parts)
    if is_foreign or not is_plain or case.kernel.startswith(_ON_FILES) or not case.inputs.tensors:
        raise NumdiffError(f"a script will not call {case.kernel}, which is no kernel")
    operator = f"torch.ops.{name}" + ".default" * (len(parts) == 2)
    function = f"code.{name}" if is_function(case.kernel) else operator
    text = _CALLING.read_text(encoding="utf-8")
    lines = {"function": function, "make_call": text[text.index("def make_call") :], "how": _how(case.call)}
    if not place.endswith(".py"):
        return {"collected": lines, "modules": [place]}
    relative = os.path.relpath(place, script.parent) if os.path.isfile(place) else place
    return {"collected": lines, "modules": [], "file": os.path.basename(place), "place": relative}


def _how(call: ProgramCall) -> str:
    """Return the arguments of ``make_call`` that follow the call's own."""
    usual = ProgramCall()
    options = {name: getattr(call, name) for name in ("grad", "autocast", "on_host", "written", "only")}
    unusual = (f"{name}={literal(value)}" for name, value in options.items() if value != getattr(usual, name))
    return ", ".join([str(call.positional), *unusual])
