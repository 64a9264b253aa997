"""The flags that every judging command has. ``report_files`` has the formats."""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Annotated, Any

import typer

from numdiff.cli.capture_options import with_parameters
from numdiff.cli.output import say, wants_colour
from numdiff.cli.report_files import FORMATS, check_destinations, renderer, reporting_errors, write_report

if TYPE_CHECKING:
    from numdiff.judge.results import Comparison

Rtol = Annotated[
    float | None,
    typer.Option(
        metavar="X", help="Allow |new - old| <= atol + rtol * |old|. One alone sets the other to 0."
    ),
]
Atol = Annotated[float | None, typer.Option(metavar="X", help="See --rtol.")]
Exact = Annotated[bool, typer.Option("--exact", help="Require equal bits.")]
Only = Annotated[
    list[str] | None,
    typer.Option(metavar="GLOB", help="Judge only the ids that match; * crosses /. Can be repeated."),
]
Strict = Annotated[
    bool, typer.Option("--strict", help="Exit 2 if anything was not judged, unless a rule ignores it.")
]
AllowInconclusive = Annotated[
    bool, typer.Option("--allow-inconclusive", help="Accept differences that could not be judged.")
]
Maps = Annotated[
    list[str] | None,
    typer.Option(
        "--map",
        metavar="OLD=NEW",
        help="Pair modules or tensors whose names differ; * is any text. Can be repeated.",
    ),
]
AllowDtypeChange = Annotated[
    bool, typer.Option("--allow-dtype-change", help="Judge floats whose dtypes differ at the coarser one.")
]
PolicyFile = Annotated[
    str | None,
    typer.Option(
        "--policy", metavar="FILE", help="The rules. By default the nearest numdiff.toml or pyproject.toml."
    ),
]


def judging(command: Callable[..., "Comparison"]) -> Callable[..., None]:
    """Give a command ``--all`` and the report flags, report what it returns, and exit with its status."""

    @functools.wraps(command)
    def run(*, everything: bool, **arguments: Any) -> None:
        chosen = {name: arguments.pop(f"{name}_file") for name in FORMATS}
        files = {name: path for name, path in chosen.items() if path is not None}
        check_destinations(command.__name__, files, arguments.values())
        with reporting_errors(command.__name__, files):
            kept: list[Any] = [command(**arguments)]
        kept.append(kept)  # In a cycle, the findings are not freed one by one just before the process ends.
        with reporting_errors(command.__name__, {name: path for name, path in files.items() if path != "-"}):
            status = report(kept[0], files, everything=everything)
        raise typer.Exit(status)

    parameters = [*inspect.signature(command).parameters.values(), *_report_parameters()]
    return with_parameters(run, parameters)


def _report_parameters() -> list[inspect.Parameter]:
    def parameter(name: str, default: Any, kind: Any, option: Any) -> inspect.Parameter:
        annotation = Annotated[kind, option]
        return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)

    parameters = [parameter("everything", False, bool, typer.Option("--all", help="List every tensor."))]
    for name, (_, said) in FORMATS.items():
        option = typer.Option(f"--{name}", metavar="FILE", help=f"{said} - is standard output.")
        parameters.append(parameter(f"{name}_file", None, str | None, option))
    return parameters


def report(comparison: "Comparison", files: Mapping[str, str], *, everything: bool = False) -> int:
    """Write the reports, and return the exit status. One on standard output moves the terminal's to stderr."""
    from numdiff.report import terminal

    stream = sys.stderr if "-" in files.values() else sys.stdout
    say(terminal.render(comparison, everything=everything, colour=wants_colour(stream)), stream)
    for name, path in files.items():
        write_report(path, renderer(name).render(comparison))
    return comparison.status
