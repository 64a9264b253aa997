"""Reading another tool's safetensors file, with its metadata and the tensors of dtypes that numdiff lacks."""

import json
import re

from numdiff.formats.containers.spans import Span
from numdiff.formats.contents import Contents, FileTensor, dotted
from numdiff.formats.unread import blocks, digest_of, holds_number
from numdiff.snapshot.manifest import Unread
from numdiff.snapshot.storage.folder import Folder
from numdiff.snapshot.storage.safetensors_io import METADATA, read_safetensors

# A key with one of these words tells how the file was made, and differs between any two runs.
_PROVENANCE = {"version", "date", "timestamp", "created"}
_PLATFORM = {
    "torch",
    "pytorch",
    "triton",
    "cuda",
    "python",
    "gpu",
    "device",
}  # So does a key that is just one of these.


def read_safetensors_file(folder: Folder, path: str) -> Contents:
    """Return a file's leaves. Metadata is text of no known meaning, so a number in it can only be found equal."""
    stored = read_safetensors(folder, path)
    contents = Contents({name: FileTensor(array) for name, array in stored.arrays.items()})
    for name, tensor in stored.unknown.items():
        data = Span(tensor.data.source, 0, tensor.data.nbytes, folder.describe(path))
        reason = f"it is a tensor of dtype {tensor.code[:40]!r}, which numdiff cannot measure"
        contents.add(name, Unread(reason, digest_of(blocks(data, f"{tensor.code}{tensor.shape}"))))
    for key, value in stored.metadata.items():
        text = value if isinstance(value, str) else json.dumps(value)
        words = re.findall("[a-z]+", key.lower())
        if holds_number(text) and key.lower() not in _PLATFORM and _PROVENANCE.isdisjoint(words):
            contents.add(
                dotted(METADATA, key), Unread("it is metadata that holds numbers", digest_of([text]))
            )
    return contents
