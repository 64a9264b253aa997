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


class UnfinishedError(NumdiffError):
    """A snapshot is unfinished. The advice is to use ``--resume``, so a command without it gives its own."""

    def __init__(self, problem: str, advice: str) -> None:
        super().__init__(problem, advice)
        self.problem = problem  # It ends in the punctuation that leads up to the advice.

    def __str__(self) -> str:
        return " ".join(self.args)


class IncompatibleError(NumdiffError):
    """The installed version of a library lacks a private name that numdiff needs. That is never a kernel's fault."""

    def __init__(self, library: str, version: str, name: str) -> None:
        super().__init__(library, version, name)

    def __str__(self) -> str:
        library, version, name = self.args
        return (
            f"{library} {version} does not have {name}, a private name that numdiff needs: "
            f"upgrade numdiff, or use another version of {library}"
        )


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
