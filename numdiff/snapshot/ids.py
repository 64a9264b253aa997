"""The ids of cases and tensors, the globs that select them, and the file names that they are stored under."""

import hashlib
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import NamedTuple
from urllib.parse import unquote

from numdiff.errors import NumdiffError

# The first part of a tensor's name says what it is.
EAGER = "eager"  # The backend that is taken to be plain PyTorch.
OUTPUT = "output"
GRAD = "grad"  # From the random upstream gradient.
GRAD_BROADCAST = "grad_broadcast"  # From the upstream gradient of ``output.sum()``: ones, with stride 0.
MUTATED = "mutated"  # An input or upstream gradient, as a kernel left it after changing it.
UPSTREAM = "upstream"  # Among the inputs: ``upstream.output``.
PARAM = "param"  # Among the inputs: a backend module's parameters and buffers.

# Ends the name of a change that only the pass from the broadcast upstream gradient made.
IN_BROADCAST = " (in the broadcast pass)"

_SUGGESTED_FROM = 2000  # Ids searched for the nearest to a glob that matches none.


_MAX_NAME_BYTES = 150  # File systems allow 255; this leaves room for a suffix and for Windows' whole path.
_UNFIT_IN_KEY = re.compile(r"[%/,=\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_UNFIT_IN_PATH = re.compile(r'[<>:"/\\|?*\x00-\x1f\x7f\ud800-\udfff]|[. ]\Z|\A\.')
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d) *(\.|\Z)", re.IGNORECASE)


class TensorId(NamedTuple):
    """The address of a tensor in a snapshot. Without a name it is a run's, and without a backend a case's.

    ``str`` gives the id that users see, such as ``softmax/cols=1025/triton/grad.x``. Any part may itself hold a
    slash, so that text is never split into its parts again.
    """

    kernel: str
    key: str  # The case's parameters: "rows=64,cols=1025".
    backend: str | None = None  # It may also be "inputs" or "reference". It is "" in a plain file.
    name: str | None = None

    def __str__(self) -> str:
        return "/".join(filter(None, self))

    @property
    def case(self) -> str:
        """The id of the case, as text."""
        return join_id(self.kernel, self.key)

    def leaf(self, name: str | None) -> "TensorId":
        """Return the id of a tensor in the same run, or with None the id of that run."""
        return TensorId(self.kernel, self.key, self.backend, name)

    def is_selected(self, patterns: Sequence[str], names: Iterable[str]) -> bool:
        """Return whether the globs pick this run, its case, or any of its tensors with these names."""
        return not patterns or selects(patterns, [self.case, str(self), *(str(self.leaf(n)) for n in names)])


def role(name: str) -> str:
    """Return the first part of a tensor's name, which says what it is: ``grad`` for ``grad.param.weight``."""
    return name.partition(".")[0]


def is_upstream(name: str) -> bool:
    """Return whether a tensor among a capture's inputs is an upstream gradient.

    A user's own input may be called ``upstream`` too, so its role does not tell.
    """
    prefix, _, output = name.partition(".")
    return prefix == UPSTREAM and role(output) == OUTPUT


def is_weight(name: str) -> bool:
    """Return whether a tensor among a capture's inputs is a backend module's. One called just ``param`` is not."""
    return name.startswith(f"{PARAM}.")


def follows_upstream(name: str) -> bool:
    """Return whether a result depends on the stored upstream gradients."""
    return role(name) == GRAD or (role(name) == MUTATED and is_upstream(name.partition(".")[2]))


def join_id(*parts: str) -> str:
    """Join the parts of an id with slashes, leaving out the empty ones."""
    return "/".join(filter(None, parts))


def case_key(params: Mapping[str, str]) -> str:
    """Return a case's parameters as text, such as ``rows=64,dtype=float32``. Separators in them are
    percent-encoded.
    """
    pairs = ("=".join(_UNFIT_IN_KEY.sub(_percent, text) for text in pair) for pair in params.items())
    return ",".join(pairs)


def params_of(key: str) -> dict[str, str]:
    """Return the parameters that ``case_key`` made a key from. A key of any other form has none."""
    pairs = (part.partition("=") for part in key.split(",") if "=" in part)
    return {unquote(name): unquote(value) for name, _, value in pairs}


def case_identity(kernel: str, key: str) -> str:
    """Return a text that is equal for two keys of one kernel that differ only in the order of their axes."""
    return f"{kernel}/{','.join(sorted(key.split(',')))}"


def seed_of(identity: str) -> int:
    """Return the seed that torch's generator gets before each run of the case with this identity."""
    return int.from_bytes(hashlib.sha256(identity.encode()).digest()[:7], "little")


def is_safe_path(path: str) -> bool:
    """Return whether a path from a manifest stays inside its snapshot on every operating system."""
    return not re.search(r"[\\:\x00]|(\A|/)\.{0,2}(/|\Z)", path)


class FileNames:
    """Hands out file names for one folder. They are legal on Windows and macOS, and distinct where case is ignored."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self._given: dict[str, str] = {}
        self._taken = set(reserved)

    def __getitem__(self, text: str) -> str:
        if text not in self._given:
            name = _UNFIT_IN_PATH.sub(_percent, text) or "_"
            if _WINDOWS_DEVICE.match(name):
                name = f"_{name}"
            if len(name.encode()) > _MAX_NAME_BYTES or _folded(name) in self._taken:
                start = name.encode()[: _MAX_NAME_BYTES - 17].decode(errors="ignore")
                name = f"{start}~{hashlib.sha256(text.encode(errors='surrogatepass')).hexdigest()[:16]}"
            self._taken.add(_folded(name))
            self._given[text] = name
        return self._given[text]


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _percent(found: re.Match[str]) -> str:
    return "".join(f"%{byte:02X}" for byte in found[0].encode(errors="surrogatepass"))


def glob_matches(pattern: str, text: str) -> bool:
    """Return whether a glob matches the whole text. Only ``*`` and ``?`` are special, so any id can be pasted."""
    position = 0
    pieces = _glob_pieces(pattern)
    for piece in pieces:  # Piece by piece: one regular expression could backtrack without end.
        found = piece.search(text, position)
        if found is None:
            return False
        position = found.end()
    return True


@cache
def _glob_pieces(pattern: str) -> list[re.Pattern[str]]:
    pieces = [re.escape(piece).replace(r"\?", ".") for piece in pattern.split("*")]
    pieces[0] = r"\A" + pieces[0]
    pieces[-1] += r"\Z"
    return [re.compile(piece, re.DOTALL) for piece in pieces]


def is_glob(pattern: str) -> bool:
    """Return whether a pattern has a wildcard."""
    return "*" in pattern or "?" in pattern


def id_matches(pattern: str, id: str) -> bool:
    """Return whether a pattern picks an id. One without wildcards also picks everything below the id that it names."""
    if is_glob(pattern):
        return glob_matches(pattern, id)
    return id == pattern or id.startswith(pattern.removesuffix("/") + "/")


def selects(patterns: Sequence[str], ids: Iterable[str]) -> bool:
    """Return whether any pattern picks any of the ids. An empty list of patterns picks everything."""
    return not patterns or any(id_matches(pattern, id) for id in ids for pattern in patterns)


def no_match(pattern: str, ids: Sequence[str]) -> NumdiffError:
    """Return the error for a pattern that picks none of the ids, with a suggestion where there is one."""
    from difflib import get_close_matches

    said, word = f"{pattern!r} matches no id", pattern.strip("*/")
    if word and any(word in id for id in ids):
        return NumdiffError(f"{said}: a glob must match the whole id, so try {f'*{word}*'!r}")
    parts = {part for id in ids[:_SUGGESTED_FROM] for part in (id, *id.split("/"))}
    for nearest in get_close_matches(word, parts, n=1):
        return NumdiffError(f"{said}: did you mean {pattern.replace(word, nearest)!r}?")
    return NumdiffError(f"{said}; ids look like {ids[-1]!r}" if ids else f"{said}: there are none")
