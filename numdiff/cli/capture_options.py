"""The options that choose cases and workers, for every command that runs kernels."""

import math
from enum import Enum
from typing import TYPE_CHECKING, Annotated

import typer

from numdiff.errors import NumdiffError

if TYPE_CHECKING:
    from numdiff.capture.protocol import CaptureOptions


class Size(str, Enum):
    quick = "quick"
    full = "full"


class Mode(str, Enum):
    fwd = "fwd"
    bwd = "bwd"
    both = "both"


Targets = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[KERNEL|FILE.py|MODULE]...",
        help="Built-in kernels, 'all', or your own. FILE.py:NAME picks one. Default: a quick built-in set.",
        show_default=False,
    ),
]
Backends = Annotated[
    list[str] | None, typer.Option("--backend", metavar="NAME", help="Run only this backend. Repeatable.")
]
Dtypes = Annotated[list[str] | None, typer.Option("--dtype", metavar="T", help="Short for --set dtype=T.")]
Sets = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="AXIS=V[,V]", help="Fix an axis; the others are still swept. Repeatable."),
]
SizeOption = Annotated[Size | None, typer.Option("--size", help="The preset of cases. Default: quick.")]
NumInputs = Annotated[
    int | None, typer.Option("--num-inputs", metavar="N", min=1, help="Take each kernel's first N cases.")
]
Layouts = Annotated[
    bool, typer.Option("--layouts", help="Also run each case on transposed, sliced and misaligned tensors.")
]
Configs = Annotated[
    bool, typer.Option("--configs", help="Also run each configuration of an autotuned Triton kernel alone.")
]
ModeOption = Annotated[Mode, typer.Option("--mode", help="Which passes to store.")]
InputsFrom = Annotated[
    str | None,
    typer.Option("--inputs-from", metavar="OLD", help="Replay this snapshot's inputs, bit for bit."),
]
Broadcast = Annotated[bool, typer.Option(help="Also run backward as output.sum() would.")]
Reference = Annotated[bool, typer.Option(help="Store a float64 reference.")]
Device = Annotated[
    str | None,
    typer.Option(
        "--device",
        metavar="DEVICE[,DEVICE]",
        help="A torch device, or several to use side by side. Default: every GPU of one model, else the CPU.",
    ),
]
Python = Annotated[
    str | None,
    typer.Option(
        "--python", metavar="EXE", help="Run kernels in this interpreter; it need not have numdiff."
    ),
]
Timeout = Annotated[
    float,
    typer.Option("--timeout", metavar="S", help="Seconds for one case and backend, compiling included."),
]
Tf32 = Annotated[
    bool | None,
    typer.Option("--tf32/--no-tf32", help="Switch TF32 on or off in cuBLAS and cuDNN. Default: leave it."),
]
ShardOption = Annotated[
    str | None,
    typer.Option("--shard", metavar="I/N", help="Take only the I-th of N parts; 'merge' joins them."),
]
Ray = Annotated[
    str | None,
    typer.Option("--ray", metavar="ADDRESS", help="Spread the cases over a Ray cluster; 'local' starts one."),
]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Show what the kernels print.")]


def chosen_cases(
    targets: Targets,
    backends: Backends,
    dtypes: Dtypes,
    sets: Sets,
    size: SizeOption,
    num_inputs: NumInputs,
    layouts: Layouts,
    mode: ModeOption,
) -> "CaptureOptions":
    """The part of a request that ``capture`` and ``list`` share."""
    from numdiff.capture.protocol import CaptureOptions

    return CaptureOptions(
        targets=targets or [],
        backends=comma_separated(backends),
        axes=axes_of(sets, dtypes),
        size=(size or Size.quick).value,
        num_inputs=num_inputs,
        layouts=layouts,
        mode=mode.value,
    )


def comma_separated(texts: list[str] | None) -> list[str]:
    return [piece.strip() for text in texts or () for piece in text.split(",") if piece.strip()]


def axes_of(sets: list[str] | None, dtypes: list[str] | None) -> dict[str, list[str]]:
    axes: dict[str, list[str]] = {}
    for text in [*(sets or ()), *(f"dtype={dtype}" for dtype in dtypes or ())]:
        axis, equals, values = text.partition("=")
        if not equals or not axis.strip():
            raise NumdiffError(f"--set takes AXIS=VALUE, such as cols=1025, not {text!r}")
        if "," in values.partition("=")[0] and "=" in values:
            raise NumdiffError(f"--set {text} names more than one axis: give each its own --set")
        axes.setdefault(axis.strip(), []).append(values.strip())
    return axes


def checked_timeout(seconds: float) -> float:
    if math.isnan(seconds) or seconds <= 0:
        raise NumdiffError(f"--timeout must be above 0 seconds, not {seconds:g}")
    return seconds
