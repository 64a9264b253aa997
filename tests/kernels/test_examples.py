from importlib.util import find_spec

import pytest
from command import ROOT, findings, numdiff


def verified(example, folder):
    numdiff("capture", ROOT / "examples" / example, "-o", folder, status=0)
    return findings("verify", folder, status=0)


def test_a_harness_operator_is_captured_forward_and_backward(tmp_path):
    found = verified("harness.py", tmp_path / "snapshot")
    for backend in ("eager", "naive"):
        for tensor in ("output", "grad.x"):
            finding = found[f"harness.softmax/index=2,dtype=bfloat16/{backend}/{tensor}"]
            assert finding["passed"] is True
            assert finding["new"]["shape"] == [16, 1025]


@pytest.mark.gpu
@pytest.mark.skipif(find_spec("liger_kernel") is None, reason="needs liger-kernel")
def test_ligers_kernels_pass(tmp_path):
    found = verified("liger.py", tmp_path / "snapshot")
    for name, leaf in [("rms_norm", "weight"), ("swiglu", "gate"), ("cross_entropy", "logits")]:
        assert found[f"liger.{name}/cols=1000,dtype=bfloat16/liger/grad.{leaf}"]["passed"] is True
