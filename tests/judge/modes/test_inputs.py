import shlex

import pytest
from snapshots import case, changed, normal, run, tensor, verdicts, write

import numdiff

X = normal(8, 16)
RESULTS = {"output": X, "grad.x": X, "grad_broadcast.x": X}
INPUTS = {"x": X, "eps": 1e-5, "upstream.output": X}


def compared(tmp_path, inputs, results=RESULTS):
    old = write(tmp_path / "the old", case({"triton": RESULTS, "b": RESULTS}, inputs=INPUTS))
    return numdiff.compare(
        old, write(tmp_path / "new", case({"triton": results, "b": results}, inputs=inputs))
    )


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"x": changed(X, (0, 0), 1)}, "x differs in 1 of 128 elements"),
        ({"x": X.astype("float64")}, "x was float32 and is float64"),
        ({"x": X.reshape(16, 8)}, "x has another shape ([8, 16] -> [16, 8])"),
        ({"eps": 1e-6}, "eps was 1e-05 and is 1e-06"),
        ({"w": X}, "w is only in new"),
    ],
)
def test_differing_inputs_fail_the_case_once(tmp_path, change, said):
    result = compared(tmp_path, INPUTS | change)
    assert verdicts(result) == {"op/n=1": "inputs"}
    assert said in result.findings[0].reason
    command = shlex.join(["numdiff", "capture", "kernels.py", "--inputs-from", str(tmp_path / "the old")])
    assert command in numdiff.render(result)


@pytest.mark.parametrize("inputs", [INPUTS | {"upstream.output": -X}, {"x": X, "eps": 1e-5}])
def test_other_upstream_gradients_void_only_the_gradients_from_them(tmp_path, inputs):
    found = verdicts(compared(tmp_path, inputs, RESULTS | {"output": -X}))
    assert (found["op/n=1"], found["output"], found["grad_broadcast.x"]) == ("inputs", "values", "identical")
    assert "grad.x" not in found


@pytest.mark.parametrize(("verdict", "made"), [("dtype", X.astype("float16")), ("shape", X[:4])])
def test_an_upstream_gradient_that_changed_with_its_output_is_no_fault_of_the_inputs(tmp_path, verdict, made):
    result = compared(tmp_path, INPUTS | {"upstream.output": made}, RESULTS | {"output": made, "grad.x": -X})
    assert result.counts == {"identical": 2, verdict: 2, "values": 2}
    assert "output changed, and with it upstream.output" in result.failures[1].notes[0]


def test_an_upstream_gradient_of_another_dtype_alone_is_other_inputs(tmp_path):
    assert (
        verdicts(compared(tmp_path, INPUTS | {"upstream.output": X.astype("float16")}))["op/n=1"] == "inputs"
    )


def test_a_backward_pass_that_was_not_run_is_missing_not_other_inputs(tmp_path):
    result = compared(tmp_path, {"x": X, "eps": 1e-5}, {"output": X})
    assert result.counts == {"identical": 2, "missing": 4}


def test_an_added_module_brings_its_own_parameters(tmp_path):
    old = write(tmp_path / "old", case({"a": RESULTS}, inputs=INPUTS))
    new = write(tmp_path / "new", case({"a": RESULTS, "b": RESULTS}, inputs=INPUTS | {"param.w": X}))
    assert numdiff.compare(old, new).counts == {"identical": 3, "added": 3}


def test_equal_inputs_are_no_evidence(tmp_path):
    snapshot = write(tmp_path / "one", case({"a": {"output": None}}))
    result = numdiff.compare(snapshot, snapshot)
    assert (result.same_inputs, result.status) == (1, 2)


def test_inputs_that_cannot_be_proven_equal_or_moved_in_memory_are_noted(tmp_path):
    def side(name, stride):
        inputs = run({"x": tensor(X, stride=stride)}, unread={"mask": "a BlockMask cannot be stored"})
        return write(tmp_path / name, case({"a": RESULTS}, inputs=inputs))

    report = numdiff.render(numdiff.compare(side("old", [16, 1]), side("new", [1, 8])))
    assert "input x has the same values, but its stride changed" in report
    assert "input mask was not compared" in report
    assert "the inputs of" not in report


def test_the_command_keeps_news_backends_and_mode_and_replaces_nothing(tmp_path):
    old = write(tmp_path / "old", case({"triton": RESULTS}, inputs=INPUTS))
    request = {"backends": ["triton"], "mode": "fwd"}
    new = write(tmp_path / "new", case({"triton": RESULTS}, inputs=INPUTS | {"x": -X}), request=request)
    options = ("--backend", "triton", "--mode", "fwd", "--inputs-from", str(old))
    assert numdiff.compare(old, new).findings[0].command == ("numdiff", "capture", "kernels.py", *options)


def test_a_lost_gradient_is_missing_though_it_had_no_upstream_gradient(tmp_path):
    found = verdicts(compared(tmp_path, {"x": X, "eps": 1e-5}, RESULTS | {"grad.x": None}))
    assert found["grad.x"] == "missing"
