"""Each kind of reported fault fails, captured and compared by the real commands; its harmless twin passes."""

from pathlib import Path

import pytest
from captures import capture
from command import findings

pytest.importorskip("triton")

GRADIENTS = ("grad", "grad_broadcast")
# The verdict, and the backends' results that get it. Nothing else may fail.
FAULTS = {
    "periodic_gradient": ("values", [f"kernel/{kind}.b" for kind in GRADIENTS]),
    "one_configuration": ("values", ["kernel@halve_kernel,BLOCK=64,num_warps=4,num_stages=3/output"]),
    "float8_junk": ("nonfinite", ["kernel/output"]),
    "strided_input": ("values", ["kernel/output"]),
    "transposed_int8": ("values", ["kernel/output"]),
    "padding_in_reduction": ("values", ["kernel/output"]),
    "unmasked_store": ("values", ["kernel/output"]),
    "wrapped_offset": ("values", ["kernel/output"]),
    "unwritten_gradient": ("nonfinite", [f"kernel/{kind}.x" for kind in GRADIENTS]),
    "race": ("nondeterministic", ["kernel/output"]),
    "tf32": ("values", ["kernel/output"]),
    "truncating_cast": ("values", ["kernel/output"]),
    "narrow_accumulator": ("values", ["kernel/output"]),
    "fully_masked_row": ("nonfinite", ["kernel/output"]),
    "overflow_at_scale": ("nonfinite", [f"kernel/{kind}.x" for kind in GRADIENTS]),
    "first_upstream_only": ("values", ["kernel/grad.x"]),
    "broadcast_upstream": ("values", ["kernel/grad_broadcast.x"]),
    "overwritten_input": ("mutation", ["kernel/mutated.x"]),
    "promoted_dtype": ("dtype", ["kernel/output"]),
    "tiny_values": ("values", ["kernel/output"]),
    "dropped_output": ("missing", ["kernel/output"]),
    "lost_gradient": ("missing", [f"kernel/{kind}.x" for kind in GRADIENTS]),
    "one_element": ("values", ["kernel/output"]),
    "all_nan": ("nonfinite", ["kernel/output"]),
    "tied_top_k": ("values", ["kernel/output"]),
}


@pytest.fixture(scope="module")
def judged(tmp_path_factory):
    folder, kernels = tmp_path_factory.mktemp("faults"), Path(__file__).with_name("planted.py")
    for version in ("old", "twin", "fault"):
        capture(kernels, folder / version, "--configs", env={"VERSION": version})
    return {version: findings("compare", folder / "old", folder / version) for version in ("twin", "fault")}


def of_kernel(found, kernel):
    return {id.split("/", 2)[-1]: finding for id, finding in found.items() if id.startswith(f"{kernel}/")}


@pytest.mark.parametrize("kernel", FAULTS)
def test_the_fault_fails_where_it_is(judged, kernel):
    verdict, names = FAULTS[kernel]
    failing = {
        name: each["verdict"]
        for name, each in of_kernel(judged["fault"], kernel).items()
        if not each["passed"]
    }
    assert failing == dict.fromkeys(names, verdict)


@pytest.mark.parametrize("kernel", FAULTS)
def test_its_harmless_twin_passes(judged, kernel):
    assert {each["passed"] for each in of_kernel(judged["twin"], kernel).values()} == {True}


def test_a_changed_stride_is_a_note(judged):
    finding = of_kernel(judged["fault"], "changed_stride")["kernel/output"]
    assert finding["passed"] and "stride changed: [100, 1] -> [1, 32]" in finding["notes"]


def test_surviving_poison_is_named(judged):
    assert "never written" in of_kernel(judged["fault"], "unwritten_gradient")["kernel/grad.x"]["reason"]
