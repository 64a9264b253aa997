"""A standalone script that shows one fault, with its tensors beside it. Nothing from a snapshot is run here."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from numdiff.arrays import Array
from numdiff.diagnosis.origins import Origins
from numdiff.diagnosis.subject import sides_of
from numdiff.dtypes import DTYPES
from numdiff.errors import NumdiffError
from numdiff.judge.comparison import Comparison
from numdiff.judge.default_rule import step
from numdiff.judge.finding import Finding
from numdiff.judge.runs import View
from numdiff.rule import stated
from numdiff.snapshot.keys import PARAM, case_identity, case_key, role
from numdiff.snapshot.manifest import Case, Entry, Run
from numdiff.snapshot.reading import Snapshot
from numdiff.snapshot.tensorfile import write_tensors

_TEMPLATE = Path(__file__).parent / "templates" / "repro.py.txt"
_BUILT_IN = Path(__file__).parents[1] / "kernels"
_PLACING = (
    "stride",
    "offset",
    "storage",
    "storage_bytes",
    "same_as",
    "requires_grad",
    "conj",
    "neg",
    "full_shape",
)
# A snapshot may come from anyone: only settings of precision are taken from it, never paths or options.
_VARIABLES = re.compile(
    r"NVIDIA_TF32_OVERRIDE|TORCH_ALLOW_TF32_CUBLAS_OVERRIDE|HIPBLASLT_ALLOW_TF32|ATEN_CPU_CAPABILITY|TRITON_F32_DEFAULT"
    r"|TRITON_(DEFAULT|FORCE_DISABLE)_FP_FUSION|(ONE)?DNNL?_DEFAULT_FPMATH_MODE|TRITON_INTERPRET|DISABLE_MMA_V\d"
    r"|TORCHINDUCTOR_(EMULATE_PRECISION_CASTS|USE_FAST_MATH|MAX_AUTOTUNE(_GEMM)?)"
)
_FLAGS = re.compile(
    r"float32_matmul_precision|deterministic_algorithms|(cuda\.matmul|cudnn)\.allow_\w+|cuda\.\w+_sdp_enabled"
    r"|(cuda\.matmul|cudnn\.conv|cudnn\.rnn|mkldnn\.matmul)\.fp32_precision|(cudnn|mkldnn)\.(enabled|benchmark|deterministic)"
)
_RUNS_OF_A_RACE = 20
_SECTION = re.compile(r"^#if (\w+)\n(.*?)^#end\n", re.MULTILINE | re.DOTALL)
_LINE = 105


@dataclass
class _Tensors:
    """Those that go into the file beside the script."""

    arrays: dict[str, Array] = field(default_factory=dict)

    def add(self, key: str, entry: Entry, snapshot: Snapshot, *, placed: bool = False) -> dict[str, Any]:
        """How the script makes the tensor again."""
        array = self.arrays[key] = snapshot.store.array(entry)
        spec: dict[str, Any] = {"key": key, "dtype": array.dtype.name}
        for name in _PLACING if placed else ("full_shape",):
            if getattr(entry, name) or (name == "storage" and entry.storage is not None):
                spec[name] = getattr(entry, name)
        if entry.layout != "strided":
            parts = {name: self.add(f"{key}:{name}", part, snapshot) for name, part in entry.parts.items()}
            spec |= {"layout": entry.layout, "parts": parts}
        return spec

    def result(self, key: str, view: View | None, name: str | None) -> dict[str, Any] | None:
        if view is None or name is None or name not in view:
            return None
        if name in view.run.tensors:
            return self.add(key, view.run.tensors[name], view.snapshot)
        return {"value": view.run.values.get(name)}


def write_repro(comparison: Comparison, finding: Finding, path: str, *, force: bool = False) -> list[Path]:
    """Returns the files written. Without ``force``, none may exist."""
    script = Path(path).expanduser()
    if script.suffix != ".py":
        raise NumdiffError(f"--repro needs a file name that ends in .py, not {path!r}")
    origins = Origins(comparison.new)
    case, run, target = _reproducible(finding, origins)
    tensors, data, folder = (
        _Tensors(),
        script.with_suffix(".safetensors"),
        script.with_name(f"{script.stem}_code"),
    )
    sources = {folder / "kernels" / name: text for name, text in _built_in_sources(target).items()}
    _check_free(
        [script, data, *sources], Path(target.partition(".py:")[0].removesuffix(".py") + ".py"), force
    )
    settings = {
        **_call(finding, case, run, origins),
        "code": _code(target, script, built_in=bool(sources)),
        "files": {"tensors": data.name, "code": folder.name},
        "inputs": _inputs(case, comparison.new, tensors),
        "fault": _fault(comparison, finding, run, origins, tensors),
    }
    text = _script(settings, case, run)
    write_tensors(data, tensors.arrays)
    for file, content in {**sources, script: text}.items():
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(content, encoding="utf-8")
    return [script, data, *[folder] * bool(sources)]


def _script(settings: dict[str, Any], case: Case, run: Run) -> str:
    """The template, less the parts that this fault does not need, with the settings as one literal."""
    fault, inputs = settings["fault"], case.inputs
    objects = any(isinstance(each, dict) and "object" in each for each in inputs.values.values())
    objects = objects or '"type":' in json.dumps(inputs.tree)
    limited = bool(fault["limits"].keys() - {"unordered", "outliers"})
    tensors = (*inputs.tensors.values(), *run.tensors.values())
    needed = {
        "autotuned": settings["autotuned"]
        or (run.triton and not run.code)
        or (run.failure and run.interpreted),
        "timeout": fault["timeout"],
        "unwritten": fault["unwritten"],
        "objects": objects,
        "weights": objects or any(role(name) == PARAM for name in inputs.tensors),
        "layouts": any(each.parts for each in tensors) or "parts" in (fault["good"] or ()),
        "limits": limited,
        "default": not limited,
    }
    text = _SECTION.sub(
        lambda found: found[2] if needed[found[1]] else "", _TEMPLATE.read_text(encoding="utf-8")
    )
    return text.replace("CASE = {}", f"CASE = {_literal(settings, '')}", 1)


def _literal(value: Any, indent: str) -> str:
    """Python's own spelling, in ASCII, with a long dict's items on lines of their own."""
    if not isinstance(value, dict) or len(ascii(value)) <= _LINE or len(indent) > 8:
        return ascii(value)
    inner, lines = indent + "    ", [""]
    for key, each in value.items():
        item = f"{key!a}: {_literal(each, inner)},"
        lines[-1:] = (
            [f"{lines[-1]} {item}".lstrip()] if len(lines[-1]) + len(item) < _LINE else [lines[-1], item]
        )
    return "{\n" + "".join(f"{inner}{line}\n" for line in lines if line) + indent + "}"


def _reproducible(finding: Finding, origins: Origins) -> tuple[Case, Run, str]:
    manifest, case, run = origins.snapshot.manifest, origins.case(finding), origins.run(finding)
    info = manifest.kernels.get(finding.kernel)
    if manifest.kind != "capture" or (run is not None and not (info and info.target)):
        why = f"{origins.snapshot.location} holds no kernel's inputs; only 'numdiff capture' stores them"
    elif finding.passed is not False:
        why = f"the finding does not fail: it is {finding.verdict}"
    elif case is None or run is None or not isinstance(case.inputs.tree, dict) or not (info and info.target):
        why = f"{origins.snapshot.location} holds no run of one backend, with its inputs, under this id"
    elif finding.verdict in ("inputs", "corrupt"):
        why = f"the verdict {finding.verdict!r} is about the snapshots, not the kernel"
    else:
        return case, run, info.target
    raise NumdiffError(f"there is nothing to reproduce: {why}")


def _check_free(paths: list[Path], kernel_file: Path, force: bool) -> None:
    for path in filter(os.path.lexists, paths):
        if path.exists() and os.path.exists(kernel_file) and path.samefile(kernel_file):
            raise NumdiffError(f"{path} is the kernel's own file: give the script another name")
        if not force:
            raise NumdiffError(f"{path} exists: choose another name for --repro, or give --force")


def _built_in_sources(target: str) -> dict[str, str]:
    """The files of the catalogue that the target needs; none unless it is a built-in kernel."""
    known = {path.stem: path for path in _BUILT_IN.glob("*.py")}
    pending = list(known) if target == "all" else ["torch_ops" if target.startswith("torch_ops.") else target]
    sources: dict[str, str] = {}
    while pending and not target.endswith(".py"):
        name = pending.pop()
        if name in known and f"{name}.py" not in sources:
            text = sources[f"{name}.py"] = known[name].read_text(encoding="utf-8")
            pending += ["__init__", *re.findall(r"^from numdiff\.kernels\.(\w+) import", text, re.MULTILINE)]
    return sources


def _code(target: str, script: Path, *, built_in: bool) -> list[str]:
    """Where the script looks for the kernel: files or modules."""
    if built_in:
        names = sorted(_built_in_sources(target)) if target == "all" else [target]
        return [f"numdiff.kernels.{name.partition('.')[0]}" for name in names if not name.startswith("_")]
    source = re.sub(r"::?[^/\\:]*\Z", "", target)
    if not source.endswith(".py"):
        return [source]
    here = [os.path.relpath(source, script.parent)] if os.path.isfile(source) else []
    return list(dict.fromkeys([*here, source, os.path.basename(source)]))


def _call(finding: Finding, case: Case, run: Run, origins: Origins) -> dict[str, Any]:
    def chosen(section: str, allowed: re.Pattern[str]) -> dict[str, Any]:
        named = ((path.removeprefix(section), value) for path, value in origins.settings.items())
        return {name: value for name, value in named if allowed.fullmatch(name) and str(value).isalnum()}

    identity = case_identity(case.kernel, case_key(case.params)).encode()
    return {
        "id": finding.id,
        "kernel": case.kernel,
        "backend": finding.backend,
        "params": case.params,
        "device": re.sub(r"\W.*", "", case.device or "cpu", flags=re.DOTALL),
        "captured_with": {
            path: str(value)
            for path, value in origins.settings.items()
            if path.endswith(("version", "device.name"))
        },
        "flags": _once_each(chosen("flags.", _FLAGS)),
        "variables": chosen("variables.", _VARIABLES),
        "autotuned": dict(_autotuned(run)),
        "seed": int.from_bytes(hashlib.sha256(identity).digest()[:7], "little"),  # As capture seeds dropout.
    }


def _once_each(flags: dict[str, Any]) -> dict[str, Any]:
    """torch has several names for the TF32 switches. With one left for each, one edit turns it off."""
    aliases = {
        "cuda.matmul.allow_tf32": ["cuda.matmul.fp32_precision"],
        "cudnn.allow_tf32": ["cudnn.conv.fp32_precision", "cudnn.rnn.fp32_precision"],
    }
    dropped = [alias for name in aliases if name in flags for alias in aliases[name]]
    if "cuda.matmul.allow_tf32" in flags and flags.get("float32_matmul_precision") != "medium":
        dropped.append("float32_matmul_precision")
    return {name: value for name, value in flags.items() if name not in dropped and value != "none"}


def _autotuned(run: Run) -> Iterator[tuple[str, dict[str, Any]]]:
    for kernel in run.code.kernels if run.code else ():
        if kernel.kind == "triton" and kernel.tuned:
            yield kernel.name, {name: str(kernel.config.get(name)) for name in kernel.tuned}


def _inputs(case: Case, snapshot: Snapshot, tensors: _Tensors) -> dict[str, Any]:
    stored = case.inputs.tensors.items()
    specs = {name: tensors.add(f"input.{name}", entry, snapshot, placed=True) for name, entry in stored}
    return {"arguments": case.inputs.tree, "values": case.inputs.values, "tensors": specs}


def _fault(
    comparison: Comparison, finding: Finding, run: Run, origins: Origins, tensors: _Tensors
) -> dict[str, Any]:
    sides, pair, name = sides_of(comparison, finding), finding.pair, finding.name
    referenced = finding.assessment is not None and finding.assessment.reference_used
    dtypes = [DTYPES[side.dtype].part for side in (finding.old, finding.new) if side and side.dtype in DTYPES]
    coarser = min(dtypes or [DTYPES["float32"]], key=lambda dtype: dtype.mantissa)
    failure, rule = run.failure, finding.tolerance.rule if finding.tolerance else None
    timeout = re.search(r"--timeout ([\d.]+)", failure.message) if failure and name is None else None
    limits = {key: value for key, value in stated(rule).items() if not isinstance(value, str)} if rule else {}
    return {
        "was": (finding.reason or finding.verdict)[:1000],
        "problems": list(finding.problems),
        "result": name,
        "stage": failure.stage if failure and name is None else None,
        "timeout": float(timeout[1]) if timeout else None,
        "unwritten": bool(origins.unwritten(finding)),
        "runs": _RUNS_OF_A_RACE if "nondeterministic" in finding.problems else 1,
        "good": tensors.result("good", sides.old, name),
        "bad": tensors.result("bad", sides.new, name),
        "reference": tensors.result("reference", sides.reference if referenced else None, name),
        "limits": limits,
        "eps": coarser.eps,
        "step": step(coarser) if coarser.inexact else 0,
        "floor": max(pair.floor if pair else 0.0, 2.0**coarser.min_exponent),
    }
