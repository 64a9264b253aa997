"""What is recorded of the environment, what an older record is compared by, and the TF32 switch."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from command import ROOT, environment

from numdiff.capture.environment import describe_environment, flags
from numdiff.snapshot.manifest import Run
from numdiff.snapshot.settings import environment_differences, merge_environments, software_differences

CPU = torch.device("cpu")


def changed(old, new, *runs):
    return {each.path: (each.old, each.new) for each in environment_differences(old, new, runs)}


def test_two_commits_of_triton_differ_under_any_distributions_name(tmp_path, monkeypatch):
    triton = pytest.importorskip("triton")
    found = []
    for commit in ("aaa", "bbb"):
        info = tmp_path / commit / f"triton_rocm-3.7.1+git{commit}.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text(f"Name: triton-rocm\nVersion: 3.7.1+git{commit}\n")
        (info / "RECORD").write_text("triton/__init__.py,,\n")
        (init := tmp_path / commit / "triton/__init__.py").parent.mkdir()
        init.touch()
        monkeypatch.syspath_prepend(tmp_path / commit)
        monkeypatch.setattr(triton, "__file__", str(init))
        found.append(describe_environment(CPU))
    assert found[0]["triton"]["distribution"] == "triton-rocm"
    assert changed(*found) == {"triton.distribution_version": ("3.7.1+gitaaa", "3.7.1+gitbbb")}


@pytest.mark.parametrize("value", ["1", "true", "On", "0"])
def test_the_interpreter_is_recorded_whenever_triton_uses_it(monkeypatch, value):
    triton = pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", value)
    interpreted = not isinstance(triton.jit(changed), triton.JITFunction)
    assert describe_environment(CPU)["triton"]["interpreter"] is interpreted


def test_a_bare_folder_named_triton_is_no_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", SimpleNamespace(__path__=["triton"]))
    assert "triton" not in describe_environment(CPU)


@pytest.fixture
def with_settings(monkeypatch):
    """The environment without, and then with, settings that only the second schema records."""
    pytest.importorskip("torch._dynamo")
    from torch._inductor import config

    before = describe_environment(CPU)
    monkeypatch.setenv("TRITON_PTXAS_PATH", "/opt/ptxas")
    settings = {"emulate_precision_casts": True, "post_grad_custom_post_pass": changed}
    with (
        config.patch({**settings, "fallback_random": config.fallback_random}),
        torch._dynamo.config.patch(specialize_int=True),
        torch.compiler.set_stance("force_eager"),
    ):
        after = describe_environment(CPU)
    assert flags() == before["flags"]
    return before, after


def test_compiler_settings_are_recorded_unless_they_are_at_their_default(with_settings):
    assert changed(*with_settings) == {
        "flags.inductor.emulate_precision_casts": (None, True),
        "flags.inductor.post_grad_custom_post_pass": (None, "changed"),
        "flags.dynamo.specialize_int": (None, True),
        "flags.dynamo.stance": (None, "force_eager"),
        "variables.TRITON_PTXAS_PATH": (None, "/opt/ptxas"),
    }


def test_what_an_older_snapshot_could_not_record_is_no_difference(with_settings):
    old = json.loads((ROOT / "snapshots/h100/manifest.json").read_text())["environment"]
    now = with_settings[1]
    new = old | {
        "schema": now["schema"],
        "triton": now.get("triton", {}) | {"ptxas": "12.8.93"} | old["triton"],
        "cuda": old["cuda"] | {"cublas": "13.1.0"},
        "flags": {key: now["flags"][key] for key in now["flags"].keys() - with_settings[0]["flags"].keys()}
        | old["flags"],
        "variables": old["variables"] | {"TRITON_PTXAS_PATH": "/opt/ptxas"},
    }
    runs = Run(), Run(flags={"inductor.fallback_random": True})
    assert changed(old, new, runs) == changed(new, old, runs[::-1]) == {}
    assert software_differences(old, new) == [] and merge_environments([new, old]) == (old, [])
    assert changed(new, new, runs) == {"flags.inductor.fallback_random": (None, True)}
    new["variables"]["NVIDIA_TF32_OVERRIDE"] = "0"
    assert changed(old, new) == {"variables.NVIDIA_TF32_OVERRIDE": (None, "0")}


SWITCHING = """
import json, torch
from numdiff.capture.environment import flags, set_tf32
found = []
torch.set_float32_matmul_precision("high")
if hasattr(torch.backends, "fp32_precision"):
    torch.backends.fp32_precision = torch.backends.cudnn.fp32_precision = "tf32"
torch.backends.disable_global_flags()  # As importing torch's test suite does.
for allowed in (False, True):
    set_tf32(allowed)
    found.append(flags())
print(json.dumps([*found, torch.backends.flags_frozen()]))
"""


def test_the_tf32_switch_overrides_every_flag_even_when_they_are_frozen():
    printed = subprocess.check_output([sys.executable, "-c", SWITCHING], env=environment())
    off, on, frozen = json.loads(printed)
    assert "tf32" not in off.values() and off["float32_matmul_precision"] == "highest" and frozen
    for name in ("cuda.matmul.allow_tf32", "cudnn.allow_tf32"):
        assert (off[name], on[name]) == (False, True)
    assert on.get("cudnn.conv.fp32_precision", "tf32") == "tf32"
