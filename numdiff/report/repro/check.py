"""What a script's check needs to know: the results to compare with, and the limits."""

import math
from collections.abc import Iterator
from typing import Any

from numdiff.dtypes import DTYPES, DType
from numdiff.judge.pairs import RunPair
from numdiff.judge.results import Finding
from numdiff.judge.tolerance.assessment import ArrayPair
from numdiff.judge.tolerance.assumed_noise import step
from numdiff.report.repro.call import ScriptCall, literal
from numdiff.rule import stated
from numdiff.snapshot.ids import MUTATED, role
from numdiff.snapshot.manifest import NOISE, Entry
from numdiff.snapshot.reader import RunRef
from numdiff.snapshot.serde import to_json

_RUNS_OF_A_RACE = 20


def check_of(finding: Finding, sides: RunPair, call: ScriptCall, arrays: ArrayPair | None) -> dict[str, Any]:
    """``check`` names the template's branch."""
    name, racing = finding.name, "nondeterministic" in finding.problems
    check = {
        "check": "runs",
        "name": name,
        "good": None,
        "judge": None,
        "runs": _RUNS_OF_A_RACE if racing else 1,
    }
    if name is None:
        return check
    good = sides.old if name in sides.old else sides.new if racing else None
    if good is None:
        return check | {"check": "absent"}
    if name in good.run.tensors:
        entry = good.run.tensors[name]
        return check | _of_numbers(finding, sides, call, _result("good", good, name, call), entry, arrays)
    value = good.run.values.get(name)
    if isinstance(value, dict) and "object" in value:
        return check | {"check": "present"}
    if _is_number(value):
        return check | _of_numbers(finding, sides, call, _result("good", good, name, call), None, arrays)
    absent = value is None or role(name) == MUTATED
    return check | ({"check": "absent"} if absent else {"check": "plain", "good": call.plain(value)})


def condition_check(finding: Finding) -> dict[str, Any]:
    """Return the check for a script whose ``run`` says itself whether the fault is gone."""
    return {"check": "holds", "name": finding.name, "good": None, "runs": 1, "reason": finding.reason}


def _is_number(value: Any) -> bool:
    return isinstance(value, float) or (isinstance(value, dict) and bool(value.keys() & {"float", "complex"}))


def _result(key: str, view: RunRef, name: str, call: ScriptCall, entry: Entry | None = None) -> str:
    if name not in view.run.tensors:
        value = view.run.values[name]
        dtype = "complex128" if isinstance(value, dict) and "complex" in value else "float64"
        return f"torch.tensor({call.plain(value)}, dtype=torch.{dtype})"
    entry = entry or view.run.tensors[name]
    return call.tensor(key, entry, view.snapshot) + ".to_dense()" * ("indices" in entry.parts)


def _alike(key: str, view: RunRef | None, name: str, good: Entry | None, call: ScriptCall) -> str | None:
    """Another side's result, if it has the good one's shape. Of a result that varied, its furthest run."""
    if view is None or name not in view:
        return None
    entry = view.run.tensors.get(name)
    if good is None or entry is None:
        same = good is entry and _is_number(view.run.values[name])
        return _result(key, view, name, call) if same else None
    if (entry.full_shape or entry.shape, entry.layout) != (good.full_shape or good.shape, good.layout):
        return None
    if "offsets" in entry.parts and entry.shape != good.shape:
        return None
    if key == "bad" and entry.repeats and entry.digest == good.digest:
        entry = entry.repeats[0]
    return _result(key, view, name, call, entry)


def _of_numbers(
    finding: Finding,
    sides: RunPair,
    call: ScriptCall,
    good: str,
    entry: Entry | None,
    arrays: ArrayPair | None,
) -> dict[str, Any]:
    limits = _limits(finding)
    limited = bool(limits.keys() - {"unordered", "outliers"})
    names = [side.dtype for side in (finding.old, finding.new, entry) if side and side.dtype in DTYPES]
    dtypes = [DTYPES[name] for name in names] or [DTYPES["float32"]]
    dtype = min((each.part for each in dtypes if each.inexact), key=lambda each: each.mantissa, default=None)
    sort = ".sort().values" * bool(limits.get("unordered"))
    wide = "each.detach().cpu()" + (
        ".cdouble()" if any(each.part != each for each in dtypes) else ".double()"
    )
    check = {
        "good": good,
        "number": entry is None,
        "dtype": "dtype" in finding.problems
        or bool(entry and finding.new and finding.new.dtype == entry.dtype),
        "sort": sort,
        "wide": f"torch.view_as_real({wide}.resolve_conj())" if wide.endswith(".cdouble()") else wide + sort,
        "sides": ["got", "good"],
        "judge": ", ".join(_judge_arguments(finding, sides, call, entry, arrays)),
    }
    if entry is not None and (finding.assessment is None or not math.prod(entry.shape)):
        return check | {"check": "shape"}
    floor = arrays.floor if arrays and finding.values_fail else 0.0
    floor = max(floor, 2.0**dtype.min_exponent if dtype else 1.0)
    if limited and not limits.get("exact"):
        return check | {"check": "limits", "limits": limits, "beyond": _beyond(limits, dtype, floor)}
    if limited or dtype is None:
        call.needs.add("bits")
        return check | {"check": "exact"}
    referenced = sides.reference if finding.assessment and finding.assessment.reference_used else None
    others = {"bad": sides.new, "reference": referenced}
    shape = (entry.full_shape if "indices" in entry.parts else None) or entry.shape if entry else []
    return check | {
        "check": "default",
        "sides": ["got", "good"]
        + [_alike(key, view, finding.name or "", entry, call) or "good" for key, view in others.items()],
        "step": float(f"{step(dtype):.6g}"),
        "floor": float(f"{floor:.6g}"),
        "rows": bool(shape) and shape[-1] >= 16 and not wide.endswith(".cdouble()"),
        "bias": 0.05 + math.prod(shape) ** -0.5,
        "still": "values" in finding.problems,
    }


def _judge_arguments(
    finding: Finding, sides: RunPair, call: ScriptCall, entry: Entry | None, arrays: ArrayPair | None
) -> Iterator[str]:
    """Yield the arguments of ``rule.judge``: all that the finding was judged by, except new's values."""
    name, old = finding.name or "", sides.old
    # A Python float is held in float64, and may have been judged as the float32 that it came from.
    got = ".float()" if entry is None and arrays and arrays.new.dtype.name == "float32" else ""
    good = ".float()" if entry is None and arrays and arrays.old.dtype.name == "float32" else ""
    yield f"got{got}, good{good}"
    if reference := _alike("reference", sides.reference, name, entry, call):
        yield f"reference={reference}"
    repeats = enumerate(entry.repeats if entry and name in old else ())
    runs = [_result(f"good.{number}", old, name, call, each) for number, each in repeats]
    if name in old.run.repeats:
        runs.append(f"good.new_tensor({call.plain(old.run.repeats[name])}){good}")
    if runs:
        yield f"repeats=[{', '.join(runs)}]"
    true = old if finding.against == "reference" else sides.reference
    if arrays and arrays.noise and true and (reference or true is old):
        spread = true.run.tensors[name].parts[NOISE]
        yield f"spread={call.tensor('spread', spread, true.snapshot)}"
        yield f"measured={literal(to_json(arrays.noise.figures))}"
    if arrays and arrays.floor:
        yield f"floor={literal(arrays.floor)}"
    if arrays and arrays.floor_peak:
        yield f"floor_peak={literal(arrays.floor_peak)}"
    limits, applied = _limits(finding), finding.assessment.limits if finding.assessment else {}
    if "rel_rms_error" in applied or (finding.against == "reference" and not finding.assessment):
        yield "by_dtype=True"
    if "rel_rms_error" in applied and "atol" not in applied:
        yield f"max_rel_error={literal(applied['rel_rms_error'])}"
    if finding.operands and finding.operands.unordered:
        limits["unordered"] = True
    yield from (f"{key}={literal(value)}" for key, value in limits.items())


def _limits(finding: Finding) -> dict[str, Any]:
    rule = finding.tolerance.rule if finding.tolerance else None
    return {key: value for key, value in stated(rule).items() if not isinstance(value, str)} if rule else {}


def _beyond(limits: dict[str, Any], dtype: DType | None, floor: float) -> list[str]:
    """The conditions under which an element fails."""
    beyond = []
    if "rtol" in limits or "atol" in limits:
        beyond.append(f"(error > {literal(limits.get('atol', 0))} + {literal(limits.get('rtol', 0))} * size)")
    if "ulps" in limits:
        binade = f"size.maximum(now.abs()).clamp(min={floor!r}).log2().floor().exp2()"
        beyond.append(f"(error > {literal(limits['ulps'])}{f' * {dtype.eps!r} * {binade}' if dtype else ''})")
    return beyond
