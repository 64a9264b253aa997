"""A standalone script that shows one fault, with its tensors beside it. Nothing from a snapshot is run here."""

import os
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from numdiff.capture.plan.catalogue import EVERYTHING, built_in_names, is_built_in
from numdiff.errors import NumdiffError
from numdiff.judge.measure import arrays_behind
from numdiff.judge.pairs import runs_behind
from numdiff.judge.results import Comparison, Finding
from numdiff.judge.verdicts import VERDICTS
from numdiff.report.repro.call import ScriptCall, literal
from numdiff.report.repro.check import check_of, condition_check
from numdiff.report.repro.collected import collected_code
from numdiff.report.repro.properties import condition_of
from numdiff.snapshot.ids import OUTPUT, case_identity, case_key, role, seed_of
from numdiff.snapshot.manifest import RECORDING, Case, Run, timeout_of
from numdiff.snapshot.reader import Snapshot, stored_options
from numdiff.snapshot.settings import flatten_settings
from numdiff.snapshot.storage.safetensors_io import write_tensors

_TEMPLATE = Path(__file__).parents[1] / "templates" / "repro.py.txt"
_PACKAGE = Path(__file__).parents[2]
# A package of which only some files are copied must not hide the others from an installed numdiff's rule.
_EXTEND_PATH = "\nimport pkgutil\n\n__path__ = pkgutil.extend_path(__path__, __name__)\n"
_HELPERS = ("placed", "weights", "objects", "nested", "layouts", "bits", "other_calls")
# A snapshot may come from anyone: only settings of precision are taken from it, never paths or options.
_VARIABLES = re.compile(
    r"NVIDIA_TF32_OVERRIDE|TORCH_ALLOW_TF32_CUBLAS_OVERRIDE|HIPBLASLT_ALLOW_TF32|ATEN_CPU_CAPABILITY|TRITON_F32_DEFAULT"
    r"|TRITON_(DEFAULT|FORCE_DISABLE)_FP_FUSION|(ONE)?DNNL?_DEFAULT_FPMATH_MODE|TRITON_INTERPRET|DISABLE_MMA_V\d"
    r"|TORCHINDUCTOR_(EMULATE_PRECISION_CASTS|USE_FAST_MATH|MAX_AUTOTUNE(_GEMM)?)"
)
_FLAG_DEFAULTS = {
    "float32_matmul_precision": "highest",
    "deterministic_algorithms": False,
    "default_dtype": "float32",
    "cuda.matmul.allow_tf32": False,
    "cuda.matmul.allow_fp16_accumulation": False,
    "cuda.matmul.allow_fp16_reduced_precision_reduction": True,
    "cuda.matmul.allow_bf16_reduced_precision_reduction": True,
    "cuda.matmul.fp32_precision": "none",
    **{f"cuda.{kind}_sdp_enabled": True for kind in ("flash", "mem_efficient", "math", "cudnn")},
    "cudnn.allow_tf32": True,
    "cudnn.conv.fp32_precision": "tf32",
    "cudnn.rnn.fp32_precision": "tf32",
    "mkldnn.matmul.fp32_precision": "none",
    **{f"{library}.enabled": True for library in ("cudnn", "mkldnn")},
    **dict.fromkeys(("cudnn.benchmark", "cudnn.deterministic", "mkldnn.deterministic"), False),
}


def write_repro(comparison: Comparison, finding: Finding, path: str, *, force: bool = False) -> list[Path]:
    """Returns the files written. Without ``force``, none may exist."""
    script = Path(path).expanduser()
    if script.suffix != ".py":
        raise NumdiffError(f"--repro needs a file name that ends in .py, not {path!r}")
    case, run, target = _reproducible(finding, comparison.new)
    data, folder = script.with_suffix(".safetensors"), script.with_name(f"{script.stem}_code")
    sources = {folder / name: text for name, text in _built_in_sources("" if case.call else target).items()}
    kernel_file = Path(target.partition(".py:")[0].removesuffix(".py") + ".py")
    _check_free([script, data, *sources], kernel_file, force)
    settings = _settings(finding, case, run, comparison.new)
    settings |= collected_code(case, target, script) if case.call else _code(target, script)
    call = ScriptCall(comparison.new, case, settings["device"])
    settings |= _body(comparison, finding, case, run, call)
    text = _rendered(settings | {"data": data.name, "copied": folder.name * bool(sources)})
    try:
        write_tensors(data, call.arrays)
        for file, content in {**sources, script: text}.items():
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(content, encoding="utf-8")
    except OSError as error:
        raise NumdiffError(f"cannot write {error.filename or script}: {error.strerror}") from error
    return [script, data, *[folder] * bool(sources)]


def _rendered(settings: dict[str, Any]) -> str:
    import jinja2

    def repeated(lines: str, runs: int) -> str:
        loop = f"for attempt in range({runs}):  # The fault does not show in every run.\n"
        return lines if runs == 1 else loop + textwrap.indent(lines, "    ")

    def indented(lines: str, wanted: object) -> str:
        return textwrap.indent(lines, "    " * bool(wanted))

    templates = jinja2.Environment(
        trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined
    )
    templates.filters |= {"py": literal, "repeated": repeated, "indented": indented}
    return templates.from_string(_TEMPLATE.read_text(encoding="utf-8")).render(settings)


def _body(comparison: Comparison, finding: Finding, case: Case, run: Run, call: ScriptCall) -> dict[str, Any]:
    """The call, the check, and the helpers that they need."""
    sides, arrays = runs_behind(comparison, finding), arrays_behind(comparison, finding)
    condition = condition_of(finding, sides, call)
    check = check_of(finding, sides, call, arrays) if condition is None else condition_check(finding)
    runs = [view.run for view in (sides.old, sides.new, sides.reference) if view]
    names = {name for each in runs for name in (*each.tensors, *each.values) if role(name) == OUTPUT}
    if any(entry.layout != "strided" for each in runs for entry in each.tensors.values()):
        call.needs.add("layouts")
    lines = call.lines(
        finding.backend or "",
        finding.name
        or (run.failure.stage if run.failure else "bwd" if run.tensors.keys() - names else "fwd"),
        _seed(case, comparison.new),
        nested=names != {OUTPUT},
    )
    if condition:
        lines[-1:] = [lines[-1].replace("return", "result =", 1), f"return {condition}"]
    return check | {"run": lines} | {helper: helper in call.needs for helper in _HELPERS}


def _seed(case: Case, snapshot: Snapshot) -> int:
    """Return the seed that capture used. A case that an option added has that of the case that it varies."""
    sweeps = [sweep for each in stored_options(snapshot) for sweep in (each, *each.choices)]
    siblings = (each for each in snapshot.manifest.cases if each.kernel == case.kernel)
    # A kernel may have an axis called "layout" itself.
    axis = (
        "input_layout"
        if any({"layout", "input_layout"} <= each.params.keys() for each in siblings)
        else "layout"
    )
    added = axis if any(sweep.layouts for sweep in sweeps) else None
    varied = case.inputs.variation.axis if case.inputs.variation else None
    params = {name: text for name, text in case.params.items() if name not in (added, varied)}
    return seed_of(case_identity(case.kernel, case_key(params)))


def _reproducible(finding: Finding, snapshot: Snapshot) -> tuple[Case, Run, str]:
    manifest, case = snapshot.manifest, snapshot.case(finding.origin)
    run = case.run(finding.backend or "") if case else None
    info = manifest.kernels.get(finding.kernel)
    target = (info and info.target) or ("" if case and case.call else None)  # ATen needs no import.
    if manifest.kind == RECORDING:
        why = "a recording holds no code to run; declare the module as a numdiff.Kernel, and capture that"
    elif manifest.kind != "capture" or (run is not None and target is None):
        why = f"{snapshot.location} holds no kernel's inputs; only 'numdiff capture' stores them"
    elif finding.passed is not False:
        why = f"the finding does not fail: it is {finding.verdict}"
    elif case is None or run is None or not isinstance(case.inputs.tree, dict) or target is None:
        why = f"{snapshot.location} holds no run of one backend, with its inputs, under this id"
    elif not VERDICTS[finding.verdict].about_kernel:
        why = f"the verdict {finding.verdict!r} is about the snapshots, not the kernel"
    else:
        return case, run, target
    raise NumdiffError(f"there is nothing to reproduce: {why}")


def _check_free(paths: list[Path], kernel_file: Path, force: bool) -> None:
    for path in filter(os.path.lexists, paths):
        if path.exists() and os.path.exists(kernel_file) and path.samefile(kernel_file):
            raise NumdiffError(f"{path} is the kernel's own file: give the script another name")
        if not force:
            raise NumdiffError(f"{path} exists: choose another name for --repro, or give --force")


def _built_in_modules(target: str) -> list[str]:
    """Return the modules of the catalogue that a target names, or [] unless it is built in."""
    names = built_in_names() if target == EVERYTHING else [target.partition(".")[0]]
    return [f"numdiff.kernels.{name}" for name in names if is_built_in(target)]


def _built_in_sources(target: str) -> dict[str, str]:
    """Return the files that a built-in target imports, by their paths in the package."""
    pending = _built_in_modules(target)
    sources: dict[str, str] = {}
    while pending:
        module = pending.pop()
        path = module.removeprefix("numdiff.").replace(".", "/")
        name = f"{path}/__init__.py" if (_PACKAGE / path).is_dir() else f"{path}.py"
        if module != "numdiff" and name not in sources:
            text = sources[name] = (_PACKAGE / name).read_text(encoding="utf-8")
            if name.endswith("__init__.py") and not module.startswith("numdiff.kernels"):
                sources[name] += _EXTEND_PATH
            pending += [
                module.rpartition(".")[0],
                *re.findall(r"^from (numdiff\S+) import", text, re.MULTILINE),
            ]
    return sources


def _code(target: str, script: Path) -> dict[str, Any]:
    """Where the script looks for the kernel: modules; or a file, where it is now or else beside the script."""
    if modules := _built_in_modules(target):
        return {"modules": modules}
    source = re.sub(r"::?[^/\\:]*\Z", "", target)
    if not source.endswith(".py"):
        return {"modules": [source]}
    place = os.path.relpath(source, script.parent) if os.path.isfile(source) else source
    return {"modules": [], "file": os.path.basename(source), "place": place}


def _settings(finding: Finding, case: Case, run: Run, snapshot: Snapshot) -> dict[str, Any]:
    settings, device = snapshot.settings, re.sub(r"\W.*", "", case.device or "cpu", flags=re.DOTALL)
    if case.call:  # The program's own flags were in force.
        settings = settings | flatten_settings(run.flags, "flags.")
    named = ((path.removeprefix("variables."), str(value)) for path, value in settings.items())
    variables = {name: value for name, value in named if _VARIABLES.fullmatch(name) and value.isalnum()}
    interpreted = device not in ("cuda", "xpu") or settings.get("triton.interpreter") is True
    versions = [
        f"{path.removesuffix('.version')} {settings[path]}".removeprefix("device.name ")
        for path in ("torch.version", "triton.version", "cuda.version", "device.name")
        if path in settings
    ]
    tuned = dict(_autotuned(run))
    unseen = interpreted and (run.interpreted or run.triton) and (run.failure or not run.code)
    return {
        "heading": [
            ("Result:", finding.id),
            ("Fault: ", (finding.reason or finding.verdict)[:300]),
            ("With:  ", ", ".join(versions)),
        ],
        "kernel": case.kernel,
        "collected": None,
        "backend": snapshot.manifest.declared_backend(case.kernel, finding.backend or ""),
        "params": case.params,
        "device": device,
        "variables": variables | ({"TRITON_INTERPRET": "1"} if interpreted else {}),
        "flags": list(_flag_lines(settings)),
        "interpreted": interpreted,
        "autotuned": tuned if tuned or unseen else None,
        "timeout": timeout_of(run.failure) if run.failure and finding.name is None else None,
        "unwritten": bool(snapshot.run(finding.origin).unwritten(finding.name or "")),
    }


def _flag_lines(settings: dict[str, Any]) -> Iterator[str]:
    """Those that are not at torch's default."""
    flags = {name: settings[f"flags.{name}"] for name in _FLAG_DEFAULTS if f"flags.{name}" in settings}
    for name, value in _once_each(flags).items():
        if value == _FLAG_DEFAULTS[name]:
            continue
        if name == "float32_matmul_precision":
            yield f"torch.set_float32_matmul_precision({literal(value)})"
        elif name == "deterministic_algorithms":
            yield f"torch.use_deterministic_algorithms({literal(value)})"
        elif name == "default_dtype":
            yield f"torch.set_default_dtype(getattr(torch, {literal(value)}))"
        elif name.endswith("_sdp_enabled"):
            yield f"torch.backends.cuda.enable_{name[len('cuda.') : -len('_enabled')]}({literal(value)})"
        else:
            yield f"torch.backends.{name} = {literal(value)}"


def _once_each(flags: dict[str, Any]) -> dict[str, Any]:
    """torch has several names for the TF32 switches. With one left for each, one edit turns it off."""
    aliases = {
        "cuda.matmul.allow_tf32": ["cuda.matmul.fp32_precision"],
        "cudnn.allow_tf32": ["cudnn.conv.fp32_precision", "cudnn.rnn.fp32_precision"],
    }
    dropped = [alias for name in aliases if name in flags for alias in aliases[name]]
    if "cuda.matmul.allow_tf32" in flags and flags.get("float32_matmul_precision") != "medium":
        dropped.append("float32_matmul_precision")
    if (
        flags.get("mkldnn.matmul.fp32_precision") == "tf32"
        and flags.get("float32_matmul_precision") == "high"
    ):
        dropped.append("mkldnn.matmul.fp32_precision")
    return {name: value for name, value in flags.items() if name not in dropped and value != "none"}


def _autotuned(run: Run) -> Iterator[tuple[str, dict[str, Any]]]:
    for kernel in run.code.kernels if run.code else ():
        if kernel.kind == "triton" and kernel.tuned:
            yield kernel.name, {name: str(kernel.config.get(name)) for name in kernel.tuned}
