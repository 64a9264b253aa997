"""Choosing which of many similar calls to keep, as they are made."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable

Sizes = tuple[int, ...]

_ALWAYS_IN_A_SERIES = 4  # After these, a series keeps only its 8th, 16th, 32nd and so on.
_ALWAYS_IN_A_FAMILY = 32  # Likewise for shapes that follow no rule, as batches of varying length do.
_MOST_VARIANTS = 4  # Of one shape, with other strides or numbers, such as an optimizer's step size.
_LOOKED_BACK = 32  # One line of code may serve several layers, whose series then take turns.


class Sampler:
    """Thins out each *family*: the calls that one line makes with the same dtypes and options."""

    def __init__(self) -> None:
        # Each shape's place in its series.
        self._places: dict[Hashable, dict[Sizes, int]] = defaultdict(dict)
        self._variants: Counter[tuple[Hashable, Sizes]] = Counter()

    def keeps(self, family: Hashable, sizes: Sizes) -> bool:
        """Return whether to store a call that differs from all before it."""
        places = self._places[family]
        if sizes in places:
            kept = 0 < self._variants[family, sizes] < _MOST_VARIANTS
        else:
            places[sizes] = place = _place_in_series(sizes, places)
            kept = _is_sampled(place, _ALWAYS_IN_A_SERIES) and (
                place > _ALWAYS_IN_A_SERIES or _is_sampled(len(places), _ALWAYS_IN_A_FAMILY)
            )
        if kept:
            self._variants[family, sizes] += 1
        return kept


def _place_in_series(sizes: Sizes, places: dict[Sizes, int]) -> int:
    """Return how many shapes lead up to this one in equal steps, as those of a generate loop do."""
    for last in itertools.islice(reversed(places), _LOOKED_BACK):
        if tuple(2 * before - now for before, now in zip(last, sizes, strict=True)) in places:
            return max(places[last], 2) + 1
    return 1


def _is_sampled(number: int, always: int) -> bool:
    return number <= always or number.bit_count() == 1
