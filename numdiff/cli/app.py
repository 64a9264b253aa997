"""The ``numdiff`` command: its subcommands, and the one place where errors become an exit status."""

import functools
import gc
import signal
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from numdiff import __version__
from numdiff.cli.baseline import accept, check
from numdiff.cli.capture import capture, list_cases
from numdiff.cli.explain import explain
from numdiff.cli.judging import compare, release, verify
from numdiff.cli.output import say, silence
from numdiff.cli.report_files import report_usage_error
from numdiff.cli.run import run
from numdiff.cli.shrink import shrink
from numdiff.cli.snapshots import merge, show
from numdiff.errors import NumdiffError
from numdiff.text import printable

COULD_NOT = 2
UNTESTABLE = 125  # 'git bisect run' skips the commit.
INTERRUPTED = 130

COMMANDS: dict[str, Callable[..., Any]] = {
    "run": run,
    "capture": capture,
    "compare": compare,
    "verify": verify,
    "explain": explain,
    "shrink": shrink,
    "check": check,
    "accept": accept,
    "release": release,
    "show": show,
    "list": list_cases,
    "merge": merge,
}

app = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        say(f"numdiff {__version__}\n")
        raise typer.Exit


def _print_schema(wanted: bool) -> None:
    if wanted:
        from importlib.resources import files

        say(files("numdiff.report").joinpath("report.schema.json").read_text(encoding="utf-8"))
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit."),
    ] = False,
    schema: Annotated[
        bool,
        typer.Option(
            "--schema", callback=_print_schema, is_eager=True, help="Show the JSON report's schema and exit."
        ),
    ] = False,
) -> None:
    """Numeric regression diffing for PyTorch and Triton kernels.

    \b
    Example:
      numdiff run -o snapshots/old -- train.py --steps 2
      numdiff capture -o snapshots/new --inputs-from snapshots/old
      numdiff compare snapshots/old snapshots/new
    """


def _guarded(command: Callable[..., Any]) -> Callable[..., Any]:
    """Python and Typer exit 1 on what they do not expect, and 1 must only ever mean that a finding fails."""

    @functools.wraps(command)
    def guarded(**arguments: Any) -> Any:
        could_not = UNTESTABLE if arguments.get("bisect") else COULD_NOT
        try:
            return command(**arguments)
        except typer.Exit as ending:
            raise typer.Exit(could_not if ending.exit_code == COULD_NOT else ending.exit_code) from None
        except typer.BadParameter:
            raise
        except (KeyboardInterrupt, typer.Abort):
            say("interrupted\n", sys.stderr)
            raise typer.Exit(INTERRUPTED) from None
        except Exception as error:
            _complain(error)
            raise typer.Exit(could_not) from None

    return guarded


def _complain(error: Exception) -> None:
    if isinstance(error, BrokenPipeError):
        silence(sys.stdout)
    if isinstance(error, NumdiffError | OSError):
        message = f"error: {error}"
    elif isinstance(error, MemoryError):
        message = "error: out of memory"
    else:
        import traceback

        message = f"{traceback.format_exc()}error: this is a bug in numdiff {__version__}; please report it"
    say("".join(f"{printable(line)}\n" for line in message.split("\n")), sys.stderr)


class _JudgingCommand(TyperCommand):
    """A command with report flags. Wrong usage must not leave the last run's reports in place."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        words = list(args)
        try:
            return super().parse_args(ctx, args)
        except Exception as error:
            # Typer does not export the class of its usage errors.
            if describe := getattr(error, "format_message", None):
                report_usage_error(str(self.name), words, describe())
            raise


for _name, _command in COMMANDS.items():
    _judges = _command in (compare, verify, check, release)
    _settings = {"allow_interspersed_args": _command is not run}  # What follows a script is its own.
    app.command(_name, cls=_JudgingCommand if _judges else None, context_settings=_settings)(
        _guarded(_command)
    )


def _unwind_on_termination() -> None:
    """Make a scheduler's signals end workers and delete temporary folders, as Ctrl-C does. ``nohup`` still holds."""
    for name in ("SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2"):
        number = getattr(signal, name, None)
        if number is not None and signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda received, _: sys.exit(128 + received))


def main() -> None:
    gc.set_threshold(1_000_000)  # Manifests and findings are many small objects, and all stay alive.
    _unwind_on_termination()
    try:
        app(prog_name="numdiff")
    except Exception as error:
        _complain(error)
        sys.exit(COULD_NOT)
    finally:
        gc.freeze()  # On its way out, Python would search all of them for cycles several times.
