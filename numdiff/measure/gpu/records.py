# mypy: ignore-errors
"""Gathering totals on a GPU: in each thread, then in a record for each program, and last in one record for all.

A thread keeps its part of every total in a register. ``found`` is the tuple of those, in the order of ``REALS``.
"""

import triton
import triton.language as tl

from numdiff.measure import totals
from numdiff.measure.gpu import variants
from numdiff.measure.gpu.arithmetic import bits, one_if, real
from numdiff.measure.gpu.strips import SEGMENTS

# A record is of int64. It holds these as the bits of a float64, but for ``max_ulp``, which is a uint64.
SUMS = (*totals.SUMS, "tiny")  # ``tiny`` is not 0 if a scale was lost to underflow.
REALS = (*SUMS, *totals.MAXIMA, "worst_allowed")
# Two indices follow, and then the box: on each axis, how far it reaches from the start and from the end.
FIELDS = (*REALS, "max_abs_at", "worst_at", "box")
BOX = FIELDS.index("box")
RECORD = BOX + 2 * variants.AXES
MOST_PROGRAMS = 4096

_FIELDS, _SUMS, _REALS = map(tl.constexpr, (" ".join(FIELDS), len(SUMS), len(REALS)))
_RECORD, _BOX, _MOST_PROGRAMS = map(tl.constexpr, (RECORD, BOX, MOST_PROGRAMS))


@triton.constexpr_function
def _slot(name, fields):
    return fields.split().index(name)


@triton.jit
def field(record, name: tl.constexpr):
    """Return a pointer to a record's field of this name."""
    return record + _slot(name, _FIELDS)


@triton.jit
def nth_record(records, number):
    return records + number * _RECORD


@triton.jit
def _by_thread(terms, K):
    """Arrange the terms of a strip, or of its vectors, so that the middle axis is the thread that holds each.

    Only speed depends on whether Triton does lay them out so.
    """
    vectors: tl.constexpr = SEGMENTS * K.strip // K.vector
    return tl.reshape(terms, (vectors // K.threads, K.threads, terms.numel // vectors))


@triton.jit
def thread_max(terms, K):
    """Return the largest of each thread's terms."""
    return tl.max(tl.max(_by_thread(terms, K), 2), 0)


@triton.jit
def no_totals(K):
    found = ()
    for _ in tl.static_range(_REALS):
        found += (real(tl.zeros((K.threads,), tl.float32), K),)
    return found


@triton.jit
def join(found, name: tl.constexpr, terms, K):
    """Return the totals with some terms added to the one of this name, or compared with it if it is a maximum."""
    slot: tl.constexpr = _slot(name, _FIELDS)
    if slot < _SUMS:
        terms = one_if(terms, K) if terms.dtype == tl.int1 else terms
        total = found[slot] + real(tl.sum(tl.sum(_by_thread(terms, K), 2), 0), K)
    else:
        total = tl.maximum(found[slot], thread_max(terms, K))
    return found[:slot] + (total,) + found[slot + 1 :]  # noqa: RUF005


@triton.jit
def store_real(pointer, value):
    tl.store(pointer, bits(value.to(tl.float64)))


@triton.jit
def store_totals(record, found):
    """Join the threads' totals, and write them to their program's record."""
    for slot in tl.static_range(_REALS):
        store_real(record + slot, tl.sum(found[slot].to(tl.float64)) if slot < _SUMS else tl.max(found[slot]))


@triton.jit
def _first_largest(records, used, name: tl.constexpr):
    """Return which records hold the first of the largest values of this name, and its flat index."""
    sizes, places = (
        tl.load(field(records, name), used, 0),
        tl.load(field(records, name + "_at"), used, 1 << 62),
    )
    leading = sizes == tl.max(sizes)
    at = tl.min(tl.where(leading, places, 1 << 62))
    return leading & (places == at), at


@triton.jit(do_not_specialize=["count", "old", "new", "base", "old_bytes", "new_bytes", "base_bytes", "size"])
def join_records(records, count, joined, old, new, base, old_bytes, new_bytes, base_bytes, size: tl.int64):
    """Join ``count`` records, one field in each program. The sides' bytes at the two indices follow the result."""
    slot, used = tl.program_id(0), tl.arange(0, _MOST_PROGRAMS) < count
    records = nth_record(records, tl.arange(0, _MOST_PROGRAMS))
    each = tl.load(records + slot, used, 0)
    if slot < _SUMS:
        total = bits(tl.sum(each.to(tl.float64, bitcast=True)))
    elif slot == _slot("max_abs_at", _FIELDS):
        total = _first_largest(records, used, "max_abs")[1]
    elif slot == _slot("worst_at", _FIELDS):
        total = _first_largest(records, used, "worst")[1]
    elif slot == _slot("worst_allowed", _FIELDS):
        total = tl.max(tl.where(_first_largest(records, used, "worst")[0], each, 0))
    else:
        total = tl.max(each.to(tl.uint64, bitcast=True)).to(tl.int64, bitcast=True)
    tl.store(joined + slot, total)
    if (slot >= _REALS) & (slot < _BOX):
        sides, widths, byte = (old, new, base), (old_bytes, new_bytes, base_bytes), tl.arange(0, 8)
        for side in tl.static_range(3):
            value = tl.load(
                sides[side] + total * widths[side] + byte, (byte < widths[side]) & (total < size), 0
            )
            tl.store((joined + _RECORD + 3 * (slot - _REALS) + side).to(old.dtype) + byte, value)
