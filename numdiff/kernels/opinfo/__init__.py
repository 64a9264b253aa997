"""Every operator in `op_db`, the database of the torch under test, as a kernel such as `opinfo.fmod`.

A case's key never depends on how many samples a version of torch has, and its inputs hold the whole call. So
another version replays it without looking at its own samples.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

import numdiff
from numdiff.compat.op_database import is_untraceable, operator_entries
from numdiff.kernels.opinfo.arguments import decoded, leaves_of, mapped
from numdiff.kernels.opinfo.exceptions import NO_REFERENCE, SKIPPED, STRUCTURED, WELL_DEFINED
from numdiff.kernels.opinfo.samples import sample_inputs

QUICK_SAMPLES, FULL_SAMPLES = 2, 12
LONG = 67  # Two 512-bit vectors of a 16-bit dtype, and a remainder.
# The quick size takes the first of these that an operator supports.
DTYPES = (torch.float32, torch.int64, torch.complex64, torch.bfloat16, torch.float16, torch.float8_e4m3fn)
FULL_DTYPES = (torch.float32, torch.int64, torch.bfloat16, torch.float16)


def sweep(entry: Any, samples: int, dtypes: list[torch.dtype]) -> Iterator[dict[str, Any]]:
    length = {} if entry.full_name in STRUCTURED else {"n": LONG}
    variants = ["plain"] * bool(length) + ["out"] * bool(entry.supports_out)
    variants += ["inplace"] * (entry.inplace_variant is not None)
    for dtype in dtypes:
        yield from ({"sample": sample, "variant": "plain", "dtype": dtype} for sample in range(samples))
        yield from ({"sample": 0, **length, "variant": variant, "dtype": dtype} for variant in variants)


def caller(entry: Any) -> Callable[..., Any]:
    """Return the function that makes a case's call, and gives its result in a form with one right answer."""
    function, in_place = entry.op, entry.inplace_variant
    well_defined = WELL_DEFINED.get(entry.full_name)

    def call(variant: str, input: Any, args: Any, kwargs: dict[str, Any], out: Any = None) -> Any:
        if variant == "inplace":
            result = in_place(input, *args, **kwargs)
        else:
            result = function(input, *args, **kwargs, **({} if out is None else {"out": out}))
        result = tuple(result) if isinstance(result, tuple) else result
        return well_defined(result, input, *args, **kwargs) if well_defined else result

    return call


def eager(call: Callable[..., Any], /, **inputs: Any) -> Any:
    return call(**decoded(inputs))


def compiled(call: Callable[..., Any], /, **inputs: Any) -> Any:
    try:
        return call(**decoded(inputs))
    except Exception as error:
        if not is_untraceable(error):
            raise
        reason = str(error).strip().partition("\n")[0]
        raise numdiff.Skip(f"torch.compile does not trace it as one graph: {reason}") from error


def reference(entry: Any, call: Callable[..., Any], /, **inputs: Any) -> Any:
    """Make the plain call in float64, so that no fault of `out=` or of the in-place form is shared with it."""
    if entry.full_name in NO_REFERENCE:
        raise numdiff.Skip(NO_REFERENCE[entry.full_name])
    inputs = decoded(inputs)
    variant, out = inputs.pop("variant"), inputs.pop("out", None)
    if is_inexact(dtype := inputs["kwargs"].get("dtype")):
        inputs["kwargs"]["dtype"] = torch.promote_types(dtype, torch.float64)
    elif variant == "plain" and not any(
        is_inexact(getattr(each, "dtype", None)) for each in leaves_of(inputs)
    ):
        raise numdiff.Skip("without floating-point inputs it would be the same computation")
    if variant == "plain":
        return call(variant, **inputs)
    copies = mapped(lambda each: each.clone() if isinstance(each, torch.Tensor) else each, inputs)
    results = entry.op(copies["input"], *copies["args"], **copies["kwargs"])
    for target, result in zip(
        leaves_of(inputs["input"] if out is None else out), leaves_of(results), strict=True
    ):
        if target.shape != result.shape:  # As `unsqueeze_` changes it.
            target.set_(result.to(target.dtype))
        else:
            target.copy_(result)
    well_defined = WELL_DEFINED.get(entry.full_name)
    return (
        well_defined(results, copies["input"], *copies["args"], **copies["kwargs"])
        if well_defined
        else results
    )


def is_inexact(dtype: Any) -> bool:
    return isinstance(dtype, torch.dtype) and (dtype.is_floating_point or dtype.is_complex)


def kernel_of(entry: Any) -> numdiff.Kernel:
    def inputs(
        sample: int,
        variant: str,
        dtype: torch.dtype,
        rng: numdiff.Rng,
        device: torch.device,
        n: int | None = None,
    ) -> dict[str, Any]:
        if entry.full_name in SKIPPED or entry.has_nondeterministic_output:
            raise numdiff.Skip(
                SKIPPED.get(entry.full_name, "torch declares that its output is not repeatable")
            )
        return sample_inputs(entry, sample, n, variant, dtype, rng, device)

    supported = {*entry.supported_dtypes("cpu"), *entry.supported_dtypes("cuda")}
    usual = [dtype for dtype in DTYPES if dtype in supported][:1] or [DTYPES[0]]
    call = caller(entry)
    return numdiff.Kernel(
        f"opinfo.{entry.full_name}",
        inputs=inputs,
        backends={"eager": partial(eager, call), "compile": partial(compiled, numdiff.compiled(call))},
        sweep=list(sweep(entry, QUICK_SAMPLES, usual)),
        full=list(sweep(entry, FULL_SAMPLES, [each for each in FULL_DTYPES if each in supported] or usual)),
        reference=partial(reference, entry, call),
        slow_backends=["compile"],
    )


# Some versions list an operator twice.
KERNELS = [kernel_of(entry) for entry in {each.full_name: each for each in operator_entries()}.values()]
