"""Telling the files that numdiff wrote into a snapshot from those that its user put there."""

import re
from collections.abc import Iterable

from numdiff.snapshot.manifest import CODE, JOURNAL, MANIFEST, SHARED, Case, files_of

LOCK = ".lock"
NEXT_MANIFEST = f".{MANIFEST}.next"
PREDECESSOR = ".numdiff-replaces"  # In a staging folder: which snapshot it is to replace.
WORKING_FILES = (LOCK, NEXT_MANIFEST, PREDECESSOR)

_TEXT = re.compile(rf"{CODE}/([0-9a-f]{{20}}\.\w+|\.tmp\w+)")
_SHARED_INPUT = re.compile(rf"{SHARED}/([0-9a-f]{{32}}\.safetensors|\.tmp\w+)")
# A case's files are written before the case is listed, so after an interruption only their names tell.
_CASE_FOLDER = r"[^/]+/([^/]*=[^/]*|default[^/]*)"
_TENSORS = r"(inputs|value|[^/]+-(fwd|bwd|mutated|repeats)|\d+-[^/]*)~*\.safetensors"
_OF_A_CASE = re.compile(rf"{_CASE_FOLDER}/({_TENSORS}|trace\.json|\.tmp\w+)|value\.safetensors|\.tmp\w+")


def listed_files(cases: Iterable[Case]) -> set[str]:
    """Return the files that a snapshot of these cases needs, and those that it has while it is written."""
    return {MANIFEST, JOURNAL, *WORKING_FILES}.union(*map(files_of, cases))


def is_shared(path: str) -> bool:
    """Return whether a file holds an input that several collected cases have."""
    return bool(_SHARED_INPUT.fullmatch(path))


def is_named_like_ours(path: str, *, interrupted: bool) -> bool:
    """Return whether a file that no case lists is numdiff's. A stored text always is, lest it outlive --no-code."""
    return bool(_TEXT.fullmatch(path) or (interrupted and (_OF_A_CASE.fullmatch(path) or is_shared(path))))
