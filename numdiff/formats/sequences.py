"""Reading a file that was saved into once or several times, with ``torch.save``, ``pickle.dump`` or NumPy."""

from collections.abc import Iterator

from numdiff.errors import DamagedError
from numdiff.formats.containers.archives import Archive, archives
from numdiff.formats.containers.spans import Span, file_span
from numdiff.formats.contents import Contents
from numdiff.formats.numpyfiles import NPY_MAGIC, npy_part, npz_contents
from numdiff.formats.torch_pickle.reader import is_torch_archive, pickle_part, zip_contents
from numdiff.formats.unread import blocks, digest_of
from numdiff.snapshot.manifest import Unread
from numdiff.snapshot.storage.folder import Folder
from numdiff.snapshot.storage.safetensors_io import refuse_lfs_pointer


def read_saved(folder: Folder, path: str) -> Contents:
    """Return a file's leaves. Its bytes decide the format, since people save each under every extension."""
    return saved_contents(file_span(folder, path))


def saved_contents(span: Span) -> Contents:
    """Return the leaves of the first object under their own names, and those of the next under ``part2``."""
    refuse_lfs_pointer(span.head(64), span.where)
    if not span.size:
        raise DamagedError(f"{span.where} is empty")
    parts = _parts(span)
    contents = next(parts)
    for number, part in enumerate(parts, 2):
        contents.include(f"part{number}", part)
        contents.check_size(span.where)
    return contents


def _parts(file: Span) -> Iterator[Contents]:
    position = 0
    while position < file.size:
        rest = file.part(position, file.size - position)
        start = rest.head(len(NPY_MAGIC))
        if start.startswith(b"PK"):
            yield from map(_archive_contents, archives(rest))
            return
        try:
            contents, size = npy_part(rest) if NPY_MAGIC.startswith(start) else pickle_part(rest)
        except DamagedError as error:
            if not position:
                raise
            raise DamagedError(f"{error} (in what follows its first {position:,} bytes)") from None
        position += size
        yield contents


def _archive_contents(archive: Archive) -> Contents:
    contents = zip_contents(archive) if is_torch_archive(archive) else npz_contents(archive)
    if archive.trailing.size:
        reason = f"{archive.trailing.size:,} bytes follow the end of the zip archive"
        contents.add("trailing_bytes", Unread(reason, digest_of(blocks(archive.trailing))))
    return contents
