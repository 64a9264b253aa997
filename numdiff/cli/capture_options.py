"""The options that choose cases and workers, for every command that runs kernels."""

import functools
import inspect
import math
from collections.abc import Callable
from enum import Enum
from typing import TYPE_CHECKING, Annotated, Any, cast, get_args

import typer

from numdiff.capture_options import OPTIONS, CaptureOptions
from numdiff.errors import NumdiffError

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
Functions = Annotated[
    list[str] | None,
    typer.Option(
        "--function",
        metavar="MODULE:NAME",
        help="A function or autograd Function whose calls are cases; globs work. "
        "Add =MODULE:NAME for its plain PyTorch twin. Repeatable.",
    ),
]
Output = Annotated[
    str | None,
    typer.Option(
        "--output",
        "-o",
        metavar="DIR",
        help="The snapshot, or its URL. Default: a fresh folder in snapshots/.",
    ),
]
InputsFrom = Annotated[
    str | None,
    typer.Option("--inputs-from", metavar="OLD", help="Replay this snapshot's inputs, bit for bit."),
]
Device = Annotated[
    str | None,
    typer.Option(
        "--device",
        metavar="DEVICE[,DEVICE]",
        help="A torch device, or several to use side by side. Default: every GPU of one model, else the CPU.",
    ),
]
Jobs = Annotated[
    int | None,
    typer.Option(
        "--jobs",
        "-j",
        metavar="N",
        min=1,
        help="Run up to N cases side by side. Default: as many as the cores and the memory allow.",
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
ShardOption = Annotated[
    str | None,
    typer.Option("--shard", metavar="I/N", help="Take only the I-th of N parts; 'merge' joins them."),
]
Ray = Annotated[
    str | None,
    typer.Option("--ray", metavar="ADDRESS", help="Spread the cases over a Ray cluster; 'local' starts one."),
]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Show what the kernels print.")]


def option_parameter(name: str) -> inspect.Parameter:
    """Return the Typer parameter for one of ``CaptureOptions``, from its declaration."""
    info, kind, default = OPTIONS[name], CaptureOptions.__annotations__[name], getattr(CaptureOptions, name)
    if isinstance(default, str) and get_args(kind):  # Older versions of Typer take a Literal only as an enum.
        kind = cast(Any, Enum)(name, {choice: choice for choice in get_args(kind)}, type=str)
    if info.scope == "sweep" and kind is not bool:  # A replay must see whether it was given.
        kind, default = kind | None, None
    option = typer.Option(
        info.flag, help=info.help, min=info.minimum, metavar=None if info.minimum is None else "N"
    )
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option]
    )


if TYPE_CHECKING:
    Tf32 = bool | None
else:
    Tf32 = option_parameter("tf32").annotation


def takes_capture_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command a flag for each of ``CaptureOptions``. Its first argument gets those that the user gave."""
    declared = [option_parameter(name) for name, info in OPTIONS.items() if info.help]

    def run(
        targets: Targets = None,
        backend: Backends = None,
        dtype: Dtypes = None,
        sets: Sets = None,
        **arguments: Any,
    ) -> None:
        typed = {"targets": targets, "backends": comma_separated(backend), "axes": axes_of(sets, dtype)}
        given = {name: value for name, value in typed.items() if value}
        for each in declared:
            if (value := arguments.pop(each.name)) != each.default:
                given[each.name] = value.value if isinstance(value, Enum) else value
        command(given, **arguments)

    *parsed, _ = inspect.signature(run).parameters.values()
    _, *own = inspect.signature(command).parameters.values()
    return with_parameters(
        functools.wraps(command)(run),
        [*parsed, *declared, *(each.replace(kind=each.KEYWORD_ONLY) for each in own)],
    )


def with_parameters(command: Callable[..., None], parameters: list[inspect.Parameter]) -> Callable[..., None]:
    """Make Typer see these parameters in place of the function's own."""
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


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
