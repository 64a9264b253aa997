"""The ``numdiff`` command: its subcommands, and the one place where errors become an exit status."""

import sys

import typer

from numdiff.errors import NumdiffError

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)


@app.callback()
def _root() -> None:
    """Numeric regression diffing for PyTorch and Triton kernels."""


def main() -> None:
    try:
        app(prog_name="numdiff")
    except NumdiffError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
