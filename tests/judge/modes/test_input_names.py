"""An input that is named like numdiff's own tensors is still the user's input."""

import pytest
import torch

from numdiff.capture.leaves import flatten, leaves_to_run
from numdiff.judge.modes.compare import compare_snapshots
from numdiff.judge.policy.rules import Policy
from numdiff.snapshot.manifest import FORMAT, Case, Manifest
from numdiff.snapshot.reader import Snapshot
from numdiff.snapshot.storage.folder import LocalFolder
from numdiff.snapshot.tensors import MemoryStore

ONES, TWOS = torch.ones(4), torch.full([4], 2.0)


def verdicts(old, new):
    def side(label, inputs):
        store = MemoryStore()
        given, results = (
            leaves_to_run(flatten(leaves), store, lambda name: name, copy=False)
            for leaves in ({"x": ONES, **inputs}, {"output": ONES, "grad.x": ONES})
        )
        case = Case("k", "n=4", inputs=given, backends={"eager": results})
        return Snapshot(label, Manifest(FORMAT, True, id=label, cases=[case]), store, LocalFolder(""))

    found = compare_snapshots(side("old", old), side("new", new), Policy())
    return {each.name: each.verdict for each in found.findings}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({"upstream": ONES}, {"upstream": TWOS}),
        ({"upstream": [ONES]}, {"upstream": [TWOS]}),
        ({"upstream": {"outputs": ONES}}, {"upstream": {"outputs": TWOS}}),
        ({"upstream": {"output": 1}}, {"upstream": {"output": 2}}),
        ({"param": ONES}, {}),
        ({"param": {"lr": 1}}, {"param": {"lr": 1, "decay": 2}}),
    ],
)
def test_a_difference_in_it_voids_the_whole_case(old, new):
    assert verdicts(old, new) == {None: "inputs"}


def test_a_real_upstream_gradient_beside_it_voids_only_the_gradients():
    old, new = ({"upstream": ONES, "upstream.output": each} for each in (ONES, TWOS))
    assert verdicts(old, new) == {None: "inputs", "output": "identical"}
