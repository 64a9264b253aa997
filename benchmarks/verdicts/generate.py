"""Generate a corpus of correct and faulty results, labelled by construction.

    python -m benchmarks.verdicts.generate FOLDER [--device cuda] [--processes 8] [--compile]

Writes one safetensors file an operator under FOLDER/tuning and FOLDER/held-out, with the keys
`<group>/reference`, `<group>/ok.<implementation>` and `<group>/bad.<fault>`. The measured noise is in
`<group>/spread` and the file's metadata. Liger is used if it is installed.
"""

import argparse
import json
import multiprocessing
import zlib
from contextlib import nullcontext
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file

from numdiff.capture.materialize import dense_values
from numdiff.capture.noise.measuring import Wanted, measure_noise

from . import operators, unseen  # noqa: F401
from .damage import damaged
from .recipe import OPERATORS, Operator, draw

Results = dict[str, torch.Tensor]
COMPLEX = {torch.float32: torch.complex64, torch.float64: torch.complex128}


def run(
    op: Operator, function, inputs: Results, *, dtype, stored, device: str, around=nullcontext
) -> Results:
    """The output and gradients, computed in `dtype` from values that `stored` can hold."""
    given = {
        name: value.to(device, dtype, copy=True).requires_grad_(name in op.grads)
        for name, value in inputs.items()
    }
    with around():
        out = function(**given)
    results = {"out": out}
    if op.grads:
        upstream = draw("normal", out.shape, torch.Generator().manual_seed(1)).to(stored).to(out)
        with around():
            grads = torch.autograd.grad(out, [given[name] for name in op.grads], upstream)
        results |= {f"d{name}": grad for name, grad in zip(op.grads, grads, strict=True)}
    return {name: value.detach().cpu().contiguous() for name, value in results.items()}


def correct_runs(op: Operator, dtype, device: str, *, compiled: bool) -> dict[str, tuple]:
    """Each correct implementation's function, working dtype and device."""
    wide = torch.float64 if dtype == torch.float64 else torch.float32
    library = partial(op.function, "library")
    runs = {name: (partial(op.function, name), wide, device) for name in op.correct}
    runs["fused"] = (library, wide, device)
    own = wide if dtype.itemsize == 1 else dtype
    runs |= {name: (partial(op.function, name), own, device) for name in op.native}
    runs |= {"eager": (library, own, device), "cpu": (library, own, "cpu")}
    if compiled and op.compiled and dtype in (torch.float32, torch.bfloat16):
        runs["inductor"] = (torch.compile(library, dynamic=False), dtype, device)
    return runs


def case_of(op: Operator, data: str, dtype) -> partial:
    """Return `run` with the inputs of one case."""
    generator = torch.Generator().manual_seed(zlib.crc32(f"{op.name}{data}{dtype}".encode()))
    stored = torch.bfloat16 if dtype.itemsize == 1 else dtype
    inputs = {
        name: draw("normal" if position else data, shape, generator).to(stored)
        for position, (name, shape) in enumerate(op.shapes.items())
    }
    return partial(run, op, inputs=inputs, stored=stored)


def _as_real(value: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(value).flatten(-2) if value.is_complex() else value


def noise(op: Operator, compute: partial, references: Results, dtype, device: str) -> dict:
    """Measure the noise of the library's code, as capture does."""
    own = torch.float32 if dtype.itemsize == 1 else dtype

    def plain(around) -> Results:
        results = compute(partial(op.function, "library"), dtype=own, device=device, around=around)
        return {name: _as_real(value).to(device) for name, value in results.items()}

    return measure_noise(
        plain, {name: Wanted(_as_real(each).to(device), dtype) for name, each in references.items()}
    )


def groups(op: Operator, compute: partial, dtype, device: str, *, compiled: bool) -> dict[str, Results]:
    """The variants of each result of one case, still in their working dtypes."""
    exact = partial(compute, dtype=torch.float64, device=device)
    reference = exact(partial(op.function, "library"))
    found = {result: {"reference": value} for result, value in reference.items()}
    runs = correct_runs(op, dtype, device, compiled=compiled)
    for name, (function, working, where) in runs.items():
        try:
            results = compute(function, dtype=working, device=where)
        except Exception as error:  # A backend may be missing, or lack this dtype or device.
            print(f"{op.name} {dtype} {name}: {str(error)[:100]!r}")
            continue
        for result, value in results.items():
            found[result][f"ok.{name}"] = value
    for name in op.faults:
        if name == "tf32" and dtype.itemsize <= 2:  # No coarser than the result itself.
            continue
        # One intermediate kept in the result's own dtype is how eager code works: no fault.
        label = "ok" if name.endswith("_in_bfloat16") and dtype == torch.bfloat16 else "bad"
        function = partial(op.function, name)
        effect = exact(function)
        for result, value in compute(function, dtype=runs["fused"][1], device=device).items():
            # A fault that leaves this result alone in exact arithmetic is no fault of it.
            if not (effect[result] - reference[result]).norm() <= 1e-12 * reference[result].norm():
                found[result][f"{label}.{name}"] = value
    return found


def rounded(variants: Results, dtype, seed: int) -> Results:
    """Round a group, damage its output, and drop the faults that change no bit."""
    reference = variants.pop("reference")
    dtype = COMPLEX[dtype] if reference.is_complex() else dtype
    kept = {name: value.to(dtype) for name, value in variants.items()}
    kept |= {f"bad.{name}": value for name, value in damaged(variants["ok.fused"], dtype, seed)}
    correct = [value.to(reference.dtype) for name, value in kept.items() if name[:3] == "ok."]
    kept = {
        name: value
        for name, value in kept.items()
        if name[:3] == "ok." or not any(value.to(reference.dtype).equal(ok) for ok in correct)
    }
    kept["reference"] = reference.float() if dtype.itemsize <= 2 else reference
    if reference.is_complex():  # safetensors has no complex128
        kept = {name: _as_real(value) for name, value in kept.items()}
    return kept


def write(name: str, *, folder: Path, device: str, compiled: bool) -> None:
    """Generate one operator's file."""
    torch.set_num_threads(1)
    torch.compiler.reset()  # Past its limit of recompilations, Dynamo would quietly run eager code.
    torch.backends.cudnn.allow_tf32 = False
    op, tensors, figures = OPERATORS[name], {}, {}
    for dtype in op.dtypes:
        for data in op.data:
            compute = case_of(op, data, dtype)
            found = groups(op, compute, dtype, device, compiled=compiled)
            noises = noise(
                op, compute, {name: each["reference"] for name, each in found.items()}, dtype, device
            )
            for result, variants in found.items():
                group = f"{name}-{str(dtype).removeprefix('torch.')}-{data}.{result}"
                for variant, value in rounded(variants, dtype, zlib.crc32(group.encode())).items():
                    tensors[f"{group}/{variant}"] = value.clone()
                if isinstance(measured := noises[result], str):
                    print(f"{group} has no noise: {measured}")
                else:
                    tensors[f"{group}/spread"] = dense_values(
                        measured.noise.spread, torch.device("cpu")
                    ).clone()
                    figures[group] = asdict(measured.noise.figures)
    path = folder / ("held-out" if op.held_out else "tuning") / f"{name}.safetensors"
    path.parent.mkdir(parents=True, exist_ok=True)
    machine = torch.cuda.get_device_name() if device == "cuda" else device
    save_file(
        tensors, path, {"made_with": f"torch {torch.__version__} on {machine}", "noise": json.dumps(figures)}
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--compile", action="store_true", help="add Inductor's results")
    args = parser.parse_args()
    task = partial(write, folder=args.folder, device=args.device, compiled=args.compile)
    names = sorted(OPERATORS, key=lambda name: not OPERATORS[name].compiled)
    with multiprocessing.get_context("spawn").Pool(args.processes) as pool:
        for name, job in [(name, pool.apply_async(task, (name,))) for name in names]:
            try:
                job.get()
            except Exception as error:  # One operator must not cost the others their results.
                print(f"{name} was not generated: {error!r}")


if __name__ == "__main__":
    main()
