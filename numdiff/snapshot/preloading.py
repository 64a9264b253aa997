"""Reading many small tensors at once: neighbours in a file take one system call."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from operator import itemgetter

from numdiff.arrays import Array, MemorySource
from numdiff.errors import DamagedError
from numdiff.snapshot.folder import MAP_FROM, FileSource

_Span = tuple[int, int, Array]  # Its first byte in the file, and the one after its last.
_GAP = 4096  # Reading so many bytes in vain takes less than opening the file again.


def preloaded(arrays: Iterable[Array]) -> dict[Array, Array]:
    """Each array, held on the host. One that cannot be read is left out: whoever reads it next will report that."""
    found: dict[Array, Array] = {}
    files: dict[str, list[_Span]] = defaultdict(list)
    for array in dict.fromkeys(arrays):
        source = array.source
        if isinstance(source, FileSource):
            files[source.path].append((source.offset, source.offset + array.nbytes, array))
        else:
            with suppress(DamagedError):
                found[array] = Array(array.dtype, array.shape, MemorySource(source.read(0, array.nbytes)))
    for path, spans in files.items():
        for first, last, run in _runs(spans):
            with suppress(DamagedError):
                data = FileSource(path, 0).read(first, last)
                for start, stop, array in run:
                    found[array] = Array(
                        array.dtype, array.shape, MemorySource(data[start - first : stop - first])
                    )
    return found


def _runs(spans: list[_Span]) -> Iterator[tuple[int, int, list[_Span]]]:
    """Each is short enough to be copied. A mapping would keep its file open."""
    spans.sort(key=itemgetter(0))
    run: list[_Span] = []
    first = last = spans[0][0]
    for span in spans:
        start, stop, _ = span
        if run and (start > last + _GAP or stop - first >= MAP_FROM):
            yield first, last, run
            first, last, run = start, start, []
        run.append(span)
        last = max(last, stop)
    yield first, last, run
