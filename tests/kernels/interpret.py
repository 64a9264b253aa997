"""Run the Triton backends in the interpreter, and print their errors as JSON.

This is a process of its own because the interpreter must be chosen before Triton is imported.
"""

import json
import os
import sys
from pathlib import Path

import torch

os.environ["TRITON_INTERPRET"] = "1"
sys.path.insert(0, str(Path(__file__).parents[1] / "support"))
import catalogue
from catalogue import cases_of, errors_of, kernel_named, relative_error, results_of

import numdiff
from numdiff.kernels.matmul import matmul_tiles


def swept(name):
    """Every quick case but bfloat16, which the interpreter gets wrong, and those with no elements."""
    kernel = kernel_named(name)
    empty = [case for case in cases_of(kernel.full) if 0 in (case.get("rows"), case.get("m"))]
    for case in cases_of(kernel.sweep) + empty:
        if case["dtype"] != torch.bfloat16:
            yield case, errors_of(kernel, "triton", case)


def laid_out(name):
    kernel = kernel_named(name)
    case = [case for case in cases_of(kernel.sweep) if case["dtype"] == torch.float32][-1]
    yield (
        case,
        errors_of(kernel, "triton", case, layout=catalogue.scattered, upstream=catalogue.scattered_upstream),
    )
    # Not all ones, for which softmax has no gradient: each column of a result shares one value.
    yield (
        case,
        errors_of(kernel, "triton", case, upstream=lambda y: catalogue.random_upstream(y[0]).expand_as(y)),
    )


def float8_on_whole_numbers():
    """The interpreter rounds to float8 wrongly, but whole numbers up to 7 need no rounding once scaled."""

    def whole(shape):
        return numdiff.Rng(str(shape)).integers(shape, low=-7, high=8).float()

    kernel = kernel_named("float8_linear")
    inputs = {"x": catalogue.scattered(whole((67, 97))), "weight": whole((35, 97))}
    inputs = {name: value.requires_grad_() for name, value in inputs.items()}
    results, reference = (
        results_of(backend, inputs, lambda y: whole(y.shape))
        for backend in (kernel.backends["triton"], kernel.reference)
    )
    return {name: relative_error(results[name], reference[name]) for name in reference}


def softmax_past_int32():
    """The last row starts at element 2^31. The pages between the rows are never touched."""
    x = torch.empty(2**31 + 64, dtype=torch.float16).as_strided((3, 64), (2**30, 1))
    x.copy_(numdiff.Rng().normal(x.shape, dtype=x.dtype))
    return relative_error(kernel_named("softmax").backends["triton"](x=x).double(), x.double().softmax(-1))


def main():
    del matmul_tiles.configs[1:]  # The interpreter cannot autotune.
    report = {"past_int32": softmax_past_int32(), "float8": float8_on_whole_numbers()}
    torch.use_deterministic_algorithms(True)  # Fills torch.empty with NaN.
    for runs in (swept, laid_out):
        report[runs.__name__] = {name: list(runs(name)) for name in catalogue.UNQUANTISED}
    print(json.dumps(report, default=str))


if __name__ == "__main__":
    main()
