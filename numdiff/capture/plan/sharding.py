"""Dividing a plan's cases among shards for ``--shard I/N``, in the same way on every machine.

Only the cases' names count: a measured size would depend on the machine, and a case would then fall into two
shards or none.
"""

import hashlib
import heapq
import math
import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import groupby

from numdiff.capture.plan.replay import case_slot
from numdiff.capture.protocol import CaseJob
from numdiff.errors import NumdiffError
from numdiff.snapshot.manifest import ShardPlan

MAX_SHARDS = 100_000  # As many as there can be cases.

_MEAN = 1_000_000  # The load of a case of its kernel's mean size. Whole numbers add up alike everywhere.
_CANDIDATES = 16
_SIZE = re.compile(r"[(\[]?\d{1,18}((x|, ?)\d{1,18})*,?[)\]]?")


@dataclass(frozen=True)
class Shard:
    """One of several parts of a capture."""

    number: int  # From 1.
    count: int


def parse_shard(text: str) -> Shard:
    """Parse ``I/N``."""
    found = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)
    if found is None:
        raise NumdiffError(f"--shard takes I/N, such as 2/8, not {text!r}")
    number, count = map(int, found.groups())
    if not 1 <= count <= MAX_SHARDS:
        raise NumdiffError(f"--shard {number}/{count}: N must be from 1 to {MAX_SHARDS:,}")
    if not 1 <= number <= count:
        raise NumdiffError(f"--shard {number}/{count}: I must be from 1 to {count}")
    return Shard(number, count)


def take_shard(jobs: list[CaseJob], shard: Shard) -> tuple[list[CaseJob], ShardPlan]:
    """Return the shard's jobs in the plan's order, and what ``merge`` needs to put them back."""
    owners = assign_shards(jobs, shard.count)
    places = [place for place, job in enumerate(jobs) if owners[job.index] == shard.number - 1]
    names = "\n".join(f"{case_slot(job)} {job.backends}" for job in jobs)
    return [jobs[place] for place in places], ShardPlan(_hash(names), len(jobs), places)


def assign_shards(jobs: list[CaseJob], count: int) -> dict[int, int]:
    """Return each job's shard, counted from 0, by the job's index. Each shard gets an equal share of each kernel."""
    loads, held = [0] * count, [0] * count
    owners: dict[int, int] = {}
    order = sorted(jobs, key=lambda job: (job.kernel, -_size(job), _hash(case_slot(job))))
    for _, group in groupby(order, lambda job: job.kernel):
        cases = list(group)
        each, extra = divmod(len(cases), count)
        ranked = sorted(range(count), key=lambda shard: (held[shard], loads[shard]))
        quotas = {shard: each + (rank < extra) for rank, shard in enumerate(ranked)}
        seats = _balance_sizes(cases, quotas, loads)
        owners |= _spread_params(cases, seats)
        for shard in seats:
            held[shard] += 1
    return owners


def _balance_sizes(cases: list[CaseJob], quotas: dict[int, int], loads: list[int]) -> list[int]:
    """Give each case, largest first, to the shard with the least load. Sizes are relative to the kernel's mean."""
    sizes = list(map(_size, cases))
    total, seats = sum(sizes), []
    lightest = sorted((loads[shard], shard) for shard, quota in quotas.items() if quota)
    for size in sizes:
        _, shard = heapq.heappop(lightest)
        loads[shard] += 1 + _MEAN * size * len(sizes) // total
        quotas[shard] -= 1
        if quotas[shard]:
            heapq.heappush(lightest, (loads[shard], shard))
        seats.append(shard)
    return seats


def _spread_params(cases: list[CaseJob], seats: list[int]) -> dict[int, int]:
    """Among cases of one size, give each shard the one least like those it has, so that none gets all of one dtype."""
    owners = {}
    seen: dict[int, Counter[tuple[str, str]]] = defaultdict(Counter)
    for _, group in groupby(zip(cases, seats, strict=True), lambda pair: _size(pair[0])):
        alike, shards = zip(*group, strict=True)
        waiting = list(alike)
        for shard in shards:
            likeness = [
                sum(map(seen[shard].__getitem__, job.params.items())) for job in waiting[-_CANDIDATES:]
            ]
            job = waiting.pop(likeness.index(min(likeness)) - len(likeness))
            owners[job.index] = shard
            seen[shard].update(job.params.items())
    return owners


def _size(job: CaseJob) -> int:
    """Return the product of the whole numbers and shapes among a job's parameters."""
    texts = (text for axis, text in job.params.items() if "seed" not in axis and _SIZE.fullmatch(text))
    return math.prod(int(number) or 1 for text in texts for number in re.findall(r"\d+", text))


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]
