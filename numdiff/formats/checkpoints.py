"""Reading a checkpoint that is split into several files as if it were one."""

import json
import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from numdiff.errors import DamagedError
from numdiff.formats.contents import ArrayStore, Contents, Damaged, damaged_file
from numdiff.formats.registry import kind_of, read_contents, stem
from numdiff.snapshot.ids import is_safe_path
from numdiff.snapshot.manifest import Run
from numdiff.snapshot.storage.folder import Folder, read_file
from numdiff.snapshot.storage.safetensors_io import refuse_lfs_pointer

MAX_INDEX_BYTES = 256 << 20

# ``model.safetensors.index.json``, ``model.safetensors.index.fp16.json``; ``model-00001-of-00003.safetensors``.
_INDEX = re.compile(r"(.+)\.(?:safetensors|bin|pt|pth)\.index(\.[^./]+)?\.json", re.DOTALL)
_SHARD = re.compile(r"(.*[^/])-(\d{1,6})-of-(\d{1,6})((?:\.[^./]+)+)", re.DOTALL)


@dataclass(frozen=True)
class Checkpoint:
    """The files of one split checkpoint."""

    name: str  # ``model``
    path: str  # The index, or else the first shard.
    shards: list[str]
    places: dict[str, str] = field(default_factory=dict)  # The index: each tensor's shard.
    fault: str | None = None


def is_index(path: str) -> bool:
    """Return whether a path is named like a checkpoint's index."""
    return path.endswith(".json") and _INDEX.fullmatch(path) is not None


def read_index(folder: Folder, path: str) -> Checkpoint:
    """Return the checkpoint that an index describes."""
    name, above = _INDEX.sub(r"\1\2", path), path[: path.rfind("/") + 1]
    try:
        places = {tensor: above + shard for tensor, shard in _weight_map(folder, path).items()}
    except DamagedError as error:
        return Checkpoint(name, path, [], fault=str(error))
    return Checkpoint(name, path, sorted(set(places.values())), places)


def _weight_map(folder: Folder, path: str) -> dict[str, str]:
    where, text = folder.describe(path), read_file(folder, path, limit=MAX_INDEX_BYTES)
    refuse_lfs_pointer(text, where)
    try:
        places = {name: shard.removeprefix("./") for name, shard in json.loads(text)["weight_map"].items()}
    except (ValueError, RecursionError, TypeError, KeyError, AttributeError):
        raise DamagedError(
            f"{where} is truncated, or is not a checkpoint's index with a weight_map"
        ) from None
    for shard in set(places.values()):
        if not is_safe_path(shard):
            raise DamagedError(f"{where} names the path {shard!r}, which is outside its folder")
    return places


def find_checkpoints(folder: Folder, paths: Collection[str], readable: Collection[str]) -> list[Checkpoint]:
    """Return the checkpoints that have an index, and those whose shards are numbered but have none."""
    found = [read_index(folder, path) for path in paths if is_index(path)]
    indexed = {shard for checkpoint in found for shard in checkpoint.shards}
    numbered: dict[tuple[str, str, int], dict[int, str]] = defaultdict(dict)
    for path in readable:
        if "-of-" in path and path not in indexed and (parts := _SHARD.fullmatch(path)):
            numbered[stem(parts[1] + parts[4]), parts[4], int(parts[3])][int(parts[2])] = path
    for (name, _, count), numbers in numbered.items():
        shards = sorted(numbers.values())
        broken = next((each for each in found if each.name == name and each.fault and not each.shards), None)
        if broken:
            broken.shards.extend(shards)
            continue
        fault = (
            f"{folder.describe(name)} has only {len(shards)} of its {count} shards"
            if len(shards) < count
            else None
        )
        found.append(Checkpoint(name, shards[0], shards, fault=fault))
    return found


def read_checkpoint(folder: Folder, checkpoint: Checkpoint, store: ArrayStore) -> Run:
    """Read a checkpoint as one run. Only the tensors of a lost or damaged shard cannot be opened."""
    run, listed = Run(), defaultdict(list)
    for name, shard in checkpoint.places.items():
        listed[shard].append(name)
    if checkpoint.fault:
        store.add(run, checkpoint.path, damaged_file(checkpoint.fault))
    for shard in checkpoint.shards:
        contents = read_contents(folder, shard, kind_of(folder, shard) or "torch")
        store.add(run, shard, _checked(contents, listed[shard], run, folder.describe(shard)))
    return run


def _checked(contents: Contents, listed: list[str], run: Run, where: str) -> Contents:
    whole = contents.tensors.get("")
    if isinstance(whole, Damaged):
        return Contents(dict.fromkeys(listed or [""], whole))
    for name in contents.tensors.keys() & run.tensors.keys():
        first = run.tensors.pop(name).file
        contents.tensors[name] = Damaged(f"{name!r} is in two shards: {where} and {first}")
    absent = set(listed).difference(contents.tensors, contents.values, contents.unread)
    # A listed name may be that of a container, such as a quantized tensor.
    absent -= {name.rpartition(".")[0] for name in contents.tensors} if absent else set()
    for name in sorted(absent):
        contents.tensors[name] = Damaged(f"{where} lacks the tensor {name!r}, which its index lists")
    # Each shard may repeat the checkpoint's metadata.
    for name, value in list(contents.values.items()):
        if name in run.values and repr(run.values[name]) == repr(value):
            del contents.values[name]
    for name, leaf in list(contents.unread.items()):
        if leaf.digest is not None and run.unread_digests.get(name) == leaf.digest:
            del contents.unread[name]
    return contents
