import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from numdiff import NumdiffError
from numdiff.capture.leaves import decode_value, flatten, rebuild

leaves = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
keys = st.sampled_from(["a", "a.0", "0", 0, 1.5, None])
values = st.recursive(
    leaves,
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(keys, inner),
    max_leaves=12,
)


@given(values)
def test_plain_values_come_back_through_strict_json(value):
    flat = flatten({"x": value})
    tree, stored = json.loads(json.dumps([flat.tree, flat.values], allow_nan=False))
    assert repr(rebuild(tree["x"], lambda name: decode_value(stored[name], "cpu"))) == repr(value)


def test_two_leaves_never_share_a_name():
    x = np.zeros(1)
    assert list(flatten({"o": {"a.b": x, "a": {"b": x}}, "__metadata__": x}).tensors) == [
        "o.a.b",
        "o.a.b~2",
        "__metadata__~2",
    ]


def test_a_list_that_holds_itself_is_refused():
    cycle = []
    cycle.append(cycle)
    with pytest.raises(NumdiffError, match="nested more than 32 deep"):
        flatten({"output": cycle})
