"""Every operator in `op_db`, the database of the torch under test, as a kernel such as `opinfo.fmod`.

A case's key never depends on how many samples a version of torch has, and its inputs hold the whole call. So
another version replays it without looking at its own samples.
"""

import itertools
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

import numdiff
from numdiff.compat.op_database import is_untraceable, operator_entries
from numdiff.kernels.opinfo.arguments import decoded, leaves_of, mapped
from numdiff.kernels.opinfo.exceptions import (
    ACCUMULATING,
    CUDA_ONLY,
    NO_REFERENCE,
    NOT_LENGTHENED,
    SKIPPED,
    UNFIT_VARIATIONS,
    WELL_DEFINED,
    WITHOUT_OUT,
)
from numdiff.kernels.opinfo.samples import sample_inputs

QUICK_SAMPLES, FULL_SAMPLES = (2, 1), (12, 3)  # As they are, and lengthened.
LONG = 67  # Two 512-bit vectors of a 16-bit dtype, and a remainder.
# The quick size takes the first of these that an operator supports.
DTYPES = (torch.float32, torch.int64, torch.complex64, torch.bfloat16, torch.float16, torch.float8_e4m3fn)
FULL_DTYPES = (torch.float32, torch.int64, torch.bfloat16, torch.float16)
# The variations of `--thorough` that the other variants get. Torch promises nothing for an `out` that partly overlaps.
_MEMORY_VARIATIONS = ("transposed", "out_sliced", "out_transposed", "same_as_first", "same_as_last")
VARIATIONS = {"out": _MEMORY_VARIATIONS, "inplace": (*_MEMORY_VARIATIONS, "overlapping")}


def sweep(entry: Any, samples: tuple[int, int], dtypes: list[torch.dtype]) -> Iterator[dict[str, Any]]:
    """Yield so many samples as they are, and then so many that are lengthened, in each variant."""
    length = {} if entry.full_name in NOT_LENGTHENED else {"n": LONG}
    variants = ["plain"] * bool(length) + ["out"] * (
        entry.supports_out and entry.full_name not in WITHOUT_OUT
    )
    variants += ["inplace"] * (entry.inplace_variant is not None)
    for dtype in dtypes:
        for sample in range(samples[0]):
            yield {"sample": sample, "variant": "plain", "dtype": dtype}
        for sample, variant in itertools.product(range(samples[1]), variants):
            yield {"sample": sample, **length, "variant": variant, "dtype": dtype}


def is_excluded(name: str, variant: str, n: int | None = None, variation: str | None = None) -> bool:
    """Leave `--thorough` the lengthened samples, and of their other variants only what concerns memory."""
    if variation is None:
        return False
    if n is None and name not in NOT_LENGTHENED:
        return True
    if any(
        re.fullmatch(names, name) and re.fullmatch(unfit, variation)
        for names, unfit in UNFIT_VARIATIONS.items()
    ):
        return True
    if variation.endswith("_long") and not ACCUMULATING.search(name):
        return True
    return variant in VARIATIONS and variation not in VARIATIONS[variant]


def caller(
    name: str, function: Callable[..., Any], in_place: Callable[..., Any] | None
) -> Callable[..., Any]:
    """Return the function that makes a case's call, and gives its result in a form with one right answer."""
    well_defined = WELL_DEFINED.get(name)

    def call(variant: str, input: Any, args: Any, kwargs: dict[str, Any], out: Any = None) -> Any:
        before = input.clone() if well_defined and out is not None else input
        chosen = in_place if in_place and variant == "inplace" else function
        result = chosen(input, *args, **kwargs, **({} if out is None else {"out": out}))
        result = out if result is None else result  # As from `unbind_copy`.
        result = tuple(result) if isinstance(result, tuple) else result
        if not well_defined:
            return result
        result = well_defined(result, before, *args, **kwargs)
        if out is not None:  # What is left in it would be judged too, and has no fixed sign or order.
            result = mapped(torch.clone, result)
            mapped(lambda each: each.fill_(1), out)
        return result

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


def reference(entry: Any, /, **inputs: Any) -> Any:
    """Make the plain call in float64, so that no fault of `out=` or of the in-place form is shared with it."""
    if entry.full_name in NO_REFERENCE:
        raise numdiff.Skip(NO_REFERENCE[entry.full_name])
    inputs = decoded(inputs)
    dtypes = (getattr(each, "dtype", None) for each in leaves_of(inputs))
    if is_inexact(dtype := inputs["kwargs"].get("dtype")):
        inputs["kwargs"]["dtype"] = torch.promote_types(dtype, torch.float64)
    elif inputs["variant"] == "plain" and not any(map(is_inexact, dtypes)):
        raise numdiff.Skip("without floating-point inputs it would be the same computation")

    def on_copies(*args: Any, out: Any = None, **kwargs: Any) -> Any:
        if out is None:
            return entry.op(*args, **kwargs)
        args, kwargs = mapped(lambda each: each.clone() if torch.is_tensor(each) else each, (args, kwargs))
        for target, result in zip(leaves_of(out), leaves_of(entry.op(*args, **kwargs)), strict=True):
            target.resize_(result.shape).copy_(result)  # `unsqueeze_` changes the shape.
        return out

    def in_place(input: Any, *args: Any, **kwargs: Any) -> Any:
        return on_copies(input, *args, out=input, **kwargs)

    return caller(entry.full_name, on_copies, in_place)(**inputs)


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
        if entry.full_name in SKIPPED:
            raise numdiff.Skip(SKIPPED[entry.full_name])
        if CUDA_ONLY.fullmatch(entry.full_name) and device.type != "cuda":
            raise numdiff.Skip("it needs a CUDA device")
        return sample_inputs(entry, sample, n, variant, dtype, rng, device)

    supported = {*entry.supported_dtypes("cpu"), *entry.supported_dtypes("cuda")}
    usual = [dtype for dtype in DTYPES if dtype in supported][:1] or [DTYPES[0]]
    call = caller(entry.full_name, entry.op, entry.inplace_variant)
    return numdiff.Kernel(
        f"opinfo.{entry.full_name}",
        inputs=inputs,
        backends={"eager": partial(eager, call), "compile": partial(compiled, numdiff.compiled(call))},
        sweep=list(sweep(entry, QUICK_SAMPLES, usual)),
        full=list(sweep(entry, FULL_SAMPLES, [each for each in FULL_DTYPES if each in supported] or usual)),
        exclude=partial(is_excluded, entry.full_name),
        reference=partial(reference, entry),
        slow_backends=["compile"],
    )


# Some versions list an operator twice.
KERNELS = [kernel_of(entry) for entry in {each.full_name: each for each in operator_entries()}.values()]
