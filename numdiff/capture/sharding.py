"""``--shard I/N``: dealing a plan's cases out, in the same way on every machine.

Only the cases' names count: a measured size would depend on the machine, and a case would then fall into two
shards or none.
"""

import hashlib
import math
import re
from collections import Counter, defaultdict
from dataclasses import dataclass

from numdiff.capture.replaying import slot
from numdiff.capture.request import Job
from numdiff.errors import NumdiffError
from numdiff.snapshot.manifest import Part

MAX_SHARDS = 100_000  # As many as there can be cases.

_UNIT = 1000  # What any case costs, in compiling, and what one of its kernel's mean size costs besides.
_CANDIDATES = 16  # Of equally loaded shards, so many are searched for the one that most lacks a case's like.
_SIZE = re.compile(r"[(\[]?\d{1,18}((x|, ?)\d{1,18})*,?[)\]]?")


@dataclass(frozen=True)
class Shard:
    number: int  # From 1.
    count: int


def parse_shard(text: str) -> Shard:
    found = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)
    if found is None:
        raise NumdiffError(f"--shard takes I/N, such as 2/8, not {text!r}")
    number, count = map(int, found.groups())
    if not 1 <= count <= MAX_SHARDS:
        raise NumdiffError(f"--shard {number}/{count}: N must be from 1 to {MAX_SHARDS:,}")
    if not 1 <= number <= count:
        raise NumdiffError(f"--shard {number}/{count}: I must be from 1 to {count}")
    return Shard(number, count)


def take_shard(jobs: list[Job], shard: Shard) -> tuple[list[Job], Part]:
    """The shard's jobs in the plan's order, and what ``merge`` needs to put them back."""
    owners = deal(jobs, shard.count)
    places = [place for place, job in enumerate(jobs) if owners[job.index] == shard.number - 1]
    names = "\n".join(f"{slot(job)} {job.backends}" for job in jobs)
    return [jobs[place] for place in places], Part(_hash(names), len(jobs), places)


def deal(jobs: list[Job], count: int) -> dict[int, int]:
    """Each job's shard, from 0, by its index.

    A round gives every shard one case. Each kernel's largest cases go first, to the shards that have least.
    """
    costs = _costs(jobs)
    order = sorted(jobs, key=lambda job: (job.kernel, -costs[job.index], _hash(slot(job))))
    loads, owners = [0] * count, {}
    seen: Counter[tuple[int, str, str, str]] = Counter()
    for start in range(0, len(order), count):
        free = sorted(range(count), key=loads.__getitem__, reverse=True)
        for job in order[start : start + count]:
            traits = [(job.kernel, *pair) for pair in job.params.items()]
            _, _, owner, back = min(
                (loads[each], sum(seen[(each, *trait)] for trait in traits), each, back)
                for back, each in enumerate(reversed(free[-_CANDIDATES:]), 1)
            )
            del free[-back]
            owners[job.index] = owner
            loads[owner] += costs[job.index]
            seen.update((owner, *trait) for trait in traits)
    return owners


def _costs(jobs: list[Job]) -> dict[int, int]:
    """Sizes of two kernels cannot be compared, so each is taken relative to its kernel's mean."""
    by_kernel: dict[str, dict[int, int]] = defaultdict(dict)
    for job in jobs:
        by_kernel[job.kernel][job.index] = _size(job)
    costs: dict[int, int] = {}
    for sizes in by_kernel.values():
        total = sum(sizes.values())
        costs |= {index: _UNIT + _UNIT * size * len(sizes) // total for index, size in sizes.items()}
    return costs


def _size(job: Job) -> int:
    """The product of the whole numbers and shapes among its parameters."""
    texts = (text for axis, text in job.params.items() if "seed" not in axis and _SIZE.fullmatch(text))
    return math.prod(int(number) or 1 for text in texts for number in re.findall(r"\d+", text))


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]
