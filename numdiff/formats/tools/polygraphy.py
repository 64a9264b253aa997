"""Polygraphy's ``--save-outputs`` and ``--save-inputs``: JSON around .npy or torch.save files in base64."""

import binascii
import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from numdiff.arrays import Bytes
from numdiff.errors import DamagedError
from numdiff.formats.containers.spans import Span, file_span
from numdiff.formats.contents import Contents, Damaged
from numdiff.formats.numpyfiles import npy_contents
from numdiff.formats.sequences import saved_contents
from numdiff.formats.unread import blocks, digest_of
from numdiff.snapshot.ids import join_id
from numdiff.snapshot.manifest import Unread
from numdiff.snapshot.storage.folder import Folder

MAX_OUTLINE_BYTES = 256 << 20  # The JSON without its arrays.

_WINDOW = 1 << 20
_OVERLAP = 64
_PAYLOAD = re.compile(rb'"(?:array|tensor)"\s{0,16}:\s{0,16}"')
_PLACE = re.compile(r'"(?:array|tensor)": "(\d+)"')
_STARTED_AT = re.compile(r"(?<=-N\d)(\d*)-[\d/.-]+-[\d:.]+( [AP]M)?\Z")  # Each run stamps its runner's name.


def read_polygraphy(folder: Folder, path: str, first_iteration: int = 0) -> Contents:
    """Named ``iteration/output``, after the runner where there are several."""
    file, contents = file_span(folder, path), Contents()
    outline, payloads = _outline(file)
    try:
        root = json.loads(outline)
    except (ValueError, RecursionError):
        raise DamagedError(f"{file.where} is truncated or not valid JSON") from None
    try:
        for runner, iterations in _runners(root):
            for index, iteration in enumerate(iterations, first_iteration):
                for name, value in _arrays(iteration):
                    contents.include(join_id(runner, str(index), name), _array(value, payloads))
    except (TypeError, ValueError, LookupError, AttributeError):
        reason = "it is a Polygraphy file, but not of saved inputs or outputs"
        return Contents(unread={"": Unread(reason, digest_of(blocks(file)))})
    return contents


def read_iteration(folder: Folder, path: str, iteration: int) -> Contents:
    """One file of a folder that has one for each iteration."""
    try:
        return read_polygraphy(folder, path, iteration)
    except DamagedError as error:
        return Contents({str(iteration): Damaged(str(error))})


def _runners(root: Any) -> Iterator[tuple[str, list[Any]]]:
    if not isinstance(root, dict) or "lst" not in root:
        yield "", root if isinstance(root, list) else [root]
        return
    seen: Counter[str] = Counter()
    for stamped, iterations in root["lst"]:
        name = _STARTED_AT.sub(r"\1", stamped)
        seen[name] += 1
        # One runner's file is usually compared with another runner's.
        yield "" if len(root["lst"]) == 1 else name + (f"~{seen[name]}" if seen[name] > 1 else ""), iterations


def _arrays(iteration: Any) -> Iterator[tuple[str, Any]]:
    outputs = iteration["outputs"] if "outputs" in iteration and "runner_name" in iteration else iteration
    for name, value in outputs.items():
        yield name, value.get("values", value) if isinstance(value, dict) else value


def _array(value: Any, payloads: list[Span]) -> Contents:
    place = value.get("array", value.get("tensor")) if isinstance(value, dict) else None
    if not isinstance(place, str):
        return Contents(unread={"": Unread("it is not an array", digest_of(_restored(value, payloads)))})
    try:
        data = _decoded(payloads[int(place)])
        return npy_contents(data) if "array" in value else saved_contents(data)
    except DamagedError as error:
        return Contents({"": Damaged(str(error))})


def _restored(value: Any, payloads: list[Span]) -> Iterator[memoryview | str]:
    """Yield a part of the outline as JSON, with the base64 texts back in their places."""
    for index, piece in enumerate(_PLACE.split(json.dumps(value))):
        yield from blocks(payloads[int(piece)]) if index % 2 else [piece]


def _outline(file: Span) -> tuple[bytes, list[Span]]:
    """The JSON with a number in the place of each base64 text, and where those texts are."""
    outline = bytearray()
    payloads: list[Span] = []
    position, opened = 0, None
    while position < file.size:
        window = file.read(position, min(position + _WINDOW, file.size)).tobytes()
        at = 0
        while True:
            if opened is None and (found := _PAYLOAD.search(window, at)):
                outline += window[at : found.end()] + b"%d" % len(payloads)
                at, opened = found.end(), position + found.end()
            if opened is None or (end := window.find(b'"', at)) < 0:
                break
            payloads.append(file.part(opened, position + end - opened))
            at, opened = end, None
        # A key may straddle two windows.
        kept = max(at, len(window) - (_OVERLAP if position + len(window) < file.size else 0))
        outline += window[at:kept] if opened is None else b""
        position += kept
        if len(outline) > MAX_OUTLINE_BYTES:
            raise DamagedError(
                f"{file.where} is past the limit of {MAX_OUTLINE_BYTES:,} bytes besides its arrays"
            )
    return bytes(outline), payloads


def _decoded(text: Span) -> Span:
    padding = text.read(max(text.size - 2, 0), text.size).tobytes().count(b"=")
    if text.size % 4:
        raise DamagedError(f"{text.where} is damaged: an array is not in base64")
    return Span(_Base64(text), 0, text.size // 4 * 3 - padding, text.where)


@dataclass(frozen=True, eq=False, slots=True)
class _Base64:
    text: Span

    def read(self, start: int, stop: int) -> Bytes:
        first, last = start // 3, -(-stop // 3)
        try:
            data = binascii.a2b_base64(self.text.read(4 * first, 4 * last).data)
        except binascii.Error:
            data = b""
        if len(data) < (3 * (last - first) if 4 * last < self.text.size else stop - 3 * first):
            raise DamagedError(f"{self.text.where} is damaged: an array is not in base64")
        return np.frombuffer(data, np.uint8)[start - 3 * first : stop - 3 * first]
