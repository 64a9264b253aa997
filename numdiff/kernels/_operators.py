"""How `torch_ops` turns one of torch's own operators into a Kernel with the axes `n` and `dtype`."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import numdiff
from numdiff.kernels._sweeps import FLOATS

QUICK_SIZES, FULL_SIZES = [67], [64, 257]
BFLOAT16_ONE = 0x3F80
MOST_DISTINCT = 4096  # These span 2^-8 to 2^8, where float16 holds every bfloat16 value.


@dataclass(frozen=True)
class Draw:
    """Random inputs of one dtype. The floating-point ones require grad."""

    rng: numdiff.Rng
    dtype: torch.dtype

    def normal(self, *shape: int) -> torch.Tensor:
        return self.rng.normal(shape, dtype=self.dtype).requires_grad_()

    def near_one(self, *shape: int) -> torch.Tensor:
        return self.rng.uniform(shape, dtype=self.dtype, low=0.5, high=1.5).requires_grad_()

    def indices(self, *shape: int, below: int) -> torch.Tensor:
        return self.rng.integers(shape, high=below)

    def integers(self, *shape: int) -> torch.Tensor:
        return self.rng.integers(shape, low=-128, high=128, dtype=self.dtype)

    def permutation(self, *shape: int) -> torch.Tensor:
        return self.indices(*shape, below=2**62).argsort(dim=-1, stable=True)

    def distinct(self, *shape: int) -> torch.Tensor:
        """No two values along the last axis are equal, so an order or a maximum has one right answer."""
        if shape[-1] > MOST_DISTINCT:
            raise numdiff.Skip(f"at most {MOST_DISTINCT} values without ties can be drawn, not {shape[-1]}")
        rank = self.permutation(*shape)
        bits = BFLOAT16_ONE - shape[-1] // 4 + rank // 2
        values = bits.to(torch.int16).view(torch.bfloat16).to(self.dtype)
        return torch.where(rank % 2 == 0, values, -values).requires_grad_()


def operator(
    name: str,
    function: Callable[..., Any],
    inputs: Callable[[int, Draw], dict[str, Any]],
    *,
    dtypes: Sequence[torch.dtype] = FLOATS,
    compiles: bool = True,
    reference: Callable[..., Any] | None = None,
) -> numdiff.Kernel:
    """`compiles` is false where the compiler would only call the same library routine."""

    def draw_inputs(n: int, dtype: torch.dtype, rng: numdiff.Rng) -> dict[str, Any]:
        # `--dtype` applies to every operator at once. Float64 works wherever float32 does.
        if (torch.float32 if dtype == torch.float64 else dtype) not in dtypes:
            raise numdiff.Skip(f"this operator is not swept in {dtype}")
        return inputs(n, Draw(rng, dtype))

    compiled = {"compile": numdiff.compiled(function)} if compiles else {}
    return numdiff.Kernel(
        f"torch_ops.{name}",
        inputs=draw_inputs,
        backends={"eager": function, **compiled},
        sweep={"n": QUICK_SIZES, "dtype": list(dtypes)},
        full={"n": FULL_SIZES, "dtype": list(dtypes)},
        reference=reference,
        slow_backends=list(compiled),
    )


def attention_inputs(n: int, mask: str, dtype: torch.dtype, rng: numdiff.Rng) -> dict[str, Any]:
    """Heads are interleaved in memory, as a projection leaves them. A random mask hides all of row 0."""
    if mask not in ("none", "causal", "random"):
        raise ValueError(f"mask is none, causal or random, not {mask!r}")
    tensors = {
        name: rng.normal((1, n, 2, 64), dtype=dtype).transpose(1, 2).requires_grad_()
        for name in ("query", "key", "value")
    }
    if mask != "random":
        return {**tensors, "is_causal": mask == "causal"}
    visible = rng.integers((n, n), high=4) > 0
    visible[:1] = False
    return {**tensors, "attn_mask": visible}


def attention_by(backend: SDPBackend) -> Callable[..., torch.Tensor]:
    def attend(**inputs: Any) -> torch.Tensor:
        # Before it refuses, torch warns once for each backend that is switched off.
        with sdpa_kernel(backend), warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)
            try:
                return functional.scaled_dot_product_attention(**inputs)
            except RuntimeError as error:
                if "No available kernel" in str(error) or "No viable backend" in str(error):
                    raise numdiff.Skip(f"torch has no {backend.name} for this device and case") from error
                raise

    return attend


def attention(name: str, backend: SDPBackend, *, masks: Sequence[str]) -> numdiff.Kernel:
    return numdiff.Kernel(
        f"torch_ops.{name}",
        inputs=attention_inputs,
        backends={"eager": attention_by(backend)},
        sweep={"n": QUICK_SIZES, "mask": list(masks), "dtype": list(FLOATS)},
        full={"n": FULL_SIZES, "mask": list(masks), "dtype": list(FLOATS)},
        reference=attention_by(SDPBackend.MATH),
    )
