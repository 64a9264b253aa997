"""Ids, the names of tensors, and the paths that they are stored under."""

import hashlib
import re
import unicodedata
from collections.abc import Iterable, Mapping

# The first part of a tensor's name says what it is.
OUTPUT = "output"
GRAD = "grad"  # From the random upstream gradient.
GRAD_BROADCAST = "grad_broadcast"  # From the upstream gradient of ``output.sum()``: ones, with stride 0.
MUTATED = "mutated"  # An input or upstream gradient, as a kernel left it after changing it.
UPSTREAM = "upstream"  # Among the inputs: ``upstream.output``.
PARAM = "param"  # Among the inputs: a backend module's parameters and buffers.

# Ends the name of a change that only the pass from the broadcast upstream gradient made.
IN_BROADCAST = " (in the broadcast pass)"

_MAX_NAME_BYTES = 150  # File systems allow 255; this leaves room for a suffix and for Windows' whole path.
_UNFIT_IN_KEY = re.compile(r"[%/,=\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_UNFIT_IN_PATH = re.compile(r'[<>:"/\\|?*\x00-\x1f\x7f\ud800-\udfff]|[. ]\Z|\A\.')
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d) *(\.|\Z)", re.IGNORECASE)


def role(name: str) -> str:
    """``grad`` for ``grad.param.weight``."""
    return name.partition(".")[0]


def join_id(*parts: str) -> str:
    return "/".join(filter(None, parts))


def case_key(params: Mapping[str, str]) -> str:
    """``rows=64,dtype=float32``. Separators within a name or value are percent-encoded."""
    pairs = ("=".join(_UNFIT_IN_KEY.sub(_percent, text) for text in pair) for pair in params.items())
    return ",".join(pairs)


def case_identity(kernel: str, key: str) -> str:
    """What two cases have in common when they are the same, whatever the order of their axes."""
    return f"{kernel}/{','.join(sorted(key.split(',')))}"


def is_safe_path(path: str) -> bool:
    """Whether a manifest's path stays in its snapshot on every system."""
    return not re.search(r"[\\:\x00]|(\A|/)\.{0,2}(/|\Z)", path)


class FileNames:
    """File names for one folder: legal on Windows and macOS, and distinct where case is ignored."""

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
