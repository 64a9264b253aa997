"""Running plain PyTorch code under random rounding, within a budget, and returning the noise of its results."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from numdiff.capture.environment import flags
from numdiff.capture.noise.random_rounding import CannotMeasure, NeedsOwnKernels, Operators, RandomRounding
from numdiff.capture.noise.spread import COARSE, as_held_in, noise_of
from numdiff.compat import torch_private
from numdiff.errors import IncompatibleError
from numdiff.snapshot.tensors import MeasuredNoise

# The coarse runs give each element's spread. The usual ones take no part in that, and show what correct code scores.
COARSE_RUNS, USUAL_RUNS = 12, 4
# The budget for one run. It counts work and not time, so that the same cases get noise on every machine.
MOST_OPERATORS = 5000
MOST_ELEMENTS_ON_A_CPU, MOST_ELEMENTS = 1 << 26, 1 << 30
_PRODUCTS_PER_ELEMENT = 256  # So many multiplications inside a product cost as much as one element elsewhere.

Around = Callable[[], AbstractContextManager[None]]
# Runs the code once on fresh inputs, with all of its own work inside ``Around``, and returns its results by name.
PlainRun = Callable[[Around], Mapping[str, Tensor]]


class Wanted(NamedTuple):
    """A result whose noise is to be measured."""

    reference: Tensor
    dtype: torch.dtype  # That of the results which will be judged.
    margin: float = 1.0  # The stored spread is so many times the measured one.


class Measured(NamedTuple):
    """A result's noise, and the reference that it belongs to."""

    noise: MeasuredNoise
    reference: Tensor  # As the result's dtype holds it.


def measure_noise(
    run: PlainRun, wanted: Mapping[str, Wanted], *, share: float = 1
) -> dict[str, Measured | str]:
    """Return each result's noise, or a sentence that says why it has none. It may use this share of the budget."""
    try:
        try:
            runs = _run_all(run, wanted, share, libraries=True)
        except NeedsOwnKernels:
            runs = _run_all(run, wanted, share, libraries=False)
        return {
            name: _measured(each, [results.get(name) for results in runs]) for name, each in wanted.items()
        }
    except CannotMeasure as error:
        return dict.fromkeys(wanted, str(error))
    except IncompatibleError:
        raise
    except torch.OutOfMemoryError:
        return dict.fromkeys(wanted, "the device ran out of memory")
    except Exception as error:
        said = f"{type(error).__name__}: {error}".partition("\n")[0]
        return dict.fromkeys(wanted, f"the plain code raised an exception under random rounding ({said})")


def allowed_tf32(device: torch.device) -> list[str]:
    """Return which kinds of operator the precision flags now allow to compute in TF32 on this device."""
    now = flags() if device.type == "cuda" else {}
    names = {
        "matmul": ("cuda.matmul.fp32_precision", "cuda.matmul.allow_tf32"),
        "convolution": ("cudnn.conv.fp32_precision", "cudnn.allow_tf32"),
    }
    return [kind for kind, (newer, older) in names.items() if now.get(newer) == "tf32" or now.get(older)]


@dataclass
class _Budget:
    most: int
    elements: float = 0
    operators: int = 0

    def spend(self, operator: Any, tensors: list[Tensor]) -> None:
        """Count an operator's operands and results, and the multiplications of a product or a convolution."""
        sizes = sorted(each.numel() for each in tensors)
        name = operator.name().partition(".")[0]
        products = math.sqrt(math.prod(sizes[-3:])) if name.endswith("mm") or "convolution" in name else 0
        self.operators += 1
        self.add(sum(sizes) + products / _PRODUCTS_PER_ELEMENT)

    def add(self, elements: float) -> None:
        self.elements += elements
        if self.operators > MOST_OPERATORS:
            raise CannotMeasure(f"a run is over the budget of {MOST_OPERATORS:,} operators")
        if self.elements > self.most:
            raise CannotMeasure(f"a run is over the budget of {self.most:,} elements read and written")


def _run_all(
    run: PlainRun, wanted: Mapping[str, Wanted], share: float, *, libraries: bool
) -> list[dict[str, Tensor]]:
    device = next(iter(wanted.values())).reference.device
    budget = _Budget(int(share * (MOST_ELEMENTS_ON_A_CPU if device.type == "cpu" else MOST_ELEMENTS)))
    # Every run's results are kept, so they count for each of them.
    budget.add(sum(each.reference.numel() for each in wanted.values()) * (COARSE_RUNS + USUAL_RUNS) / 2)
    dtypes = {each.dtype for each in wanted.values()}
    operators = Operators(budget.spend, allowed_tf32(device), dtypes.pop() if len(dtypes) == 1 else None)
    modes = (
        RandomRounding(operators, *each) for each in enumerate([COARSE] * COARSE_RUNS + [1.0] * USUAL_RUNS)
    )
    runs = []
    arounds: list[Around] = [partial(plainly, mode, libraries=libraries) for mode in modes]
    for around in (*arounds, without_compiling):
        results = run(around)
        runs.append({name: results[name].to(each.dtype) for name, each in wanted.items() if name in results})
    return runs


@contextmanager
def without_compiling() -> Iterator[None]:
    """Make compiled functions run eagerly. Dynamo is not imported for this, since that takes seconds."""
    with torch.compiler.set_stance("force_eager") if torch_private.is_dynamo_loaded() else nullcontext():
        yield


@contextmanager
def plainly(mode: AbstractContextManager[Any], *, libraries: bool = True) -> Iterator[None]:
    """Enter a dispatch mode, with nothing compiled, and attention as separate operators in its own dtype."""
    backends = torch.backends
    with without_compiling(), ExitStack() as stack:
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        allow = backends.cuda.allow_fp16_bf16_reduction_math_sdp
        stack.callback(allow, backends.cuda.fp16_bf16_reduction_math_sdp_allowed())
        allow(True)
        for library in () if libraries else (backends.cudnn, backends.mkldnn):
            stack.enter_context(torch_private.unfrozen_flags())
            stack.callback(setattr, library, "enabled", library.enabled)
            library.enabled = False
        with mode:
            yield


def _measured(wanted: Wanted, results: list[Tensor | None]) -> Measured | str:
    runs = [each for each in results if each is not None and each.shape == wanted.reference.shape]
    if len(runs) < len(results):
        return "the plain code does not always give it in this shape"
    reference = as_held_in(wanted.reference, runs[-1], wanted.dtype)
    try:
        spread, figures = noise_of(
            reference, runs[:COARSE_RUNS], runs[COARSE_RUNS:-1], runs[-1], wanted.margin
        )
    except CannotMeasure as error:
        return str(error)
    return Measured(MeasuredNoise(spread, replace(figures, tf32=allowed_tf32(reference.device))), reference)
