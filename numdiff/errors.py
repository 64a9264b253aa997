"""The exception that numdiff raises when it cannot do its job."""

from collections.abc import Iterable

from numdiff.text import shorten


class NumdiffError(Exception):
    """numdiff could not do the job. The message says what happened, where, and what to try.

    A mismatch is never one of these: it is a finding.

    >>> try:
    ...     numdiff.compare("old", "no-such-folder")
    ... except numdiff.NumdiffError as error:
    ...     print(error)
    """


class DamagedError(NumdiffError):
    """One stored file cannot be read. The files beside it may be sound."""


def unknown(what: str, name: str, known: Iterable[str]) -> NumdiffError:
    """The error for a mistyped name, with the nearest known one, or else the choices."""
    from difflib import get_close_matches

    choices = {choice.lower(): choice for choice in known}
    nearest = get_close_matches(name.lower(), choices, n=1)
    if nearest:
        return NumdiffError(f"unknown {what} {name!r}: did you mean {choices[nearest[0]]!r}?")
    if not choices:
        return NumdiffError(f"unknown {what} {name!r}: there is none to choose from")
    names = ", ".join(shorten(list(choices.values()), 12, "..."))
    return NumdiffError(f"unknown {what} {name!r}: choose from {names}")
