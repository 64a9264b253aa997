"""What a reader leaves unread, with a digest that shows whether the other side has the same."""

import re
from collections.abc import Iterable, Iterator

from numdiff.arrays import BLOCK_BYTES
from numdiff.errors import DamagedError
from numdiff.formats.containers.spans import Span

# A number that stands alone, and is no part of a name, a path, a date, a time or a version such as 2.9.1.
_NUMBER = re.compile(
    r"(?<![\w./+-])(?<!\d:)[-+]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?|nan|inf|infinity)(?![\w/+-]|[.:]\d)",
    re.IGNORECASE,
)


def holds_number(text: str) -> bool:
    """Return whether a text such as ``448.0`` or ``{"scale": [1, 2]}`` has a number in it."""
    return _NUMBER.search(text) is not None


def digest_of(pieces: Iterable[bytes | memoryview | str]) -> str | None:
    """Return the digest of the pieces, joined. Return None if they cannot be read."""
    import xxhash

    state = xxhash.xxh3_128()
    try:
        for piece in pieces:
            state.update(piece.encode(errors="backslashreplace") if isinstance(piece, str) else piece)
    except DamagedError:
        return None
    return f"xxh3-128:{state.hexdigest()}"


def blocks(span: Span, label: str = "") -> Iterator[memoryview | str]:
    """Yield a label that gives the bytes their meaning, and then the bytes in pieces of bounded size."""
    yield f"{label}[{span.size}]"
    for start in range(0, span.size, BLOCK_BYTES):
        yield span.read(start, min(start + BLOCK_BYTES, span.size)).data
