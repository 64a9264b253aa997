"""Every list that a message shortens says how much it left out."""

import pytest

from numdiff.text import cut, first_of, listed, shorten


@pytest.mark.parametrize(
    ("items", "shortened", "phrase"),
    [("", [], ""), ("ab", ["a", "b"], "a, b"), ("abcde", ["a", "b", "and 3 more"], "a, b and 3 more")],
)
def test_a_list_is_shortened_only_past_its_limit(items, shortened, phrase):
    assert (shorten(list(items), 2), listed(list(items), 2)) == (shortened, phrase)


def test_the_start_of_a_long_list_is_enough():
    assert shorten(["a", "b"], 2, total=1236) == ["a", "b", "and 1,234 more"]


def test_one_line_too_many_is_shown_in_place_of_its_count():
    assert cut(list("abc"), 2) == list("abc")
    assert cut(list("abcd"), 2, "note ") == ["a", "b", "note ... and 2 more (--all)"]


def test_the_first_item_stands_for_those_like_it():
    assert (first_of(["a"]), first_of(["a", "b"])) == ("a", "a (and 1 more like it)")
