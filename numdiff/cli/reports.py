"""The report flags that every judging command has. A new format is one more line in ``FORMATS``."""

import functools
import inspect
import os
import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Annotated, Any

import typer

from numdiff.cli.capture_options import with_parameters
from numdiff.cli.output import say, wants_colour, write_file
from numdiff.errors import NumdiffError

if TYPE_CHECKING:
    from numdiff.judge.results import Comparison

# A flag, the module whose ``render(comparison)`` gives the text, and the flag's help.
FORMATS = {
    "json": ("numdiff.report.json_report", "Write every finding as JSON."),
    "markdown": ("numdiff.report.markdown", "Write a summary that fits a pull-request comment."),
    "junit": ("numdiff.report.junit", "Write JUnit XML, a test for each finding."),
    "html": ("numdiff.report.page", "Write one self-contained page, with error maps."),
}

_DATA = (".safetensors", ".npy", ".npz", ".pt", ".pth", ".pkl", ".bin")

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
        _check_destinations(files)
        kept: list[Any] = [command(**arguments)]
        kept.append(kept)  # In a cycle, the findings are not freed one by one just before the process ends.
        raise typer.Exit(report(kept[0], files, everything=everything))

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


def _check_destinations(files: Mapping[str, str]) -> None:
    """Before the work, which may be long."""
    owners: dict[str, str] = {}
    for name, path in files.items():
        if not path or (path != "-" and os.path.isdir(path)):
            raise NumdiffError(f"--{name} needs a file's name or -, not {'the folder ' * bool(path)}{path!r}")
        if path.startswith("--"):
            raise NumdiffError(f"--{name} needs a file's name or -, but is followed by {path}")
        if path.endswith(_DATA) or _is_manifest(path):
            raise NumdiffError(f"--{name} {path} would overwrite data: give the report a name of its own")
        other = owners.setdefault(os.path.abspath(path), name)
        if other != name:
            raise NumdiffError(f"--{other} and --{name} cannot both be written to {path}")


def _is_manifest(path: str) -> bool:
    return os.path.basename(path) == "manifest.json" and os.path.exists(path)


def report(comparison: "Comparison", files: Mapping[str, str], *, everything: bool = False) -> int:
    """Write the reports, and return the exit status. One on standard output moves the terminal's to stderr."""
    from numdiff.report import terminal

    stream = sys.stderr if "-" in files.values() else sys.stdout
    say(terminal.render(comparison, everything=everything, colour=wants_colour(stream)), stream)
    for name, path in files.items():
        text = import_module(FORMATS[name][0]).render(comparison)
        if path == "-":
            say(text)
        else:
            write_file(path, text)
    return comparison.status
