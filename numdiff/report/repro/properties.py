"""A script's check for those findings of ``--thorough`` that are about something other than a result's distance."""

from numdiff.judge.pairs import RunPair
from numdiff.judge.properties import element_at
from numdiff.judge.results import Finding
from numdiff.report.repro.call import ScriptCall, literal
from numdiff.snapshot.ids import OUTPUT, role


def condition_of(finding: Finding, sides: RunPair, call: ScriptCall) -> str | None:
    """Return an expression in ``result`` that is true once the fault is gone, or None for an ordinary finding."""
    name, true = finding.name or "", sides.reference or sides.old
    if finding.cause == "aliasing":
        was, now = ((side.run.aliases or {}).get(name) for side in (sides.old, sides.new))
        other = now or was or ""
        holder = f"{'outputs' if role(other) == OUTPUT else 'inputs'}[{literal(other)}]"
        memory = ".untyped_storage().data_ptr()"
        return f"result{memory} {'!=' if now else '=='} {holder}{memory}"
    if finding.cause == "zero_sign":
        good = call.tensor("good", sides.old.run.tensors[name], sides.old.snapshot)
        return f"not ((result == 0) & ({good} == 0) & (result.signbit() != {good}.signbit())).any()"
    if finding.cause == "finite_differences" and (slope := true.run.tensors[name].slope):
        parts = (
            "torch.view_as_real(result)" if len(slope.index) > len(true.run.tensors[name].shape) else "result"
        )
        element = f"float({parts}[{literal(tuple(slope.index))}])"
        room = abs((element_at(true, name, slope) or 0) - slope.value) / 2
        return f"abs({element} - {literal(slope.value)}) < {literal(room)}"
    return None
