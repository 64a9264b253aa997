"""What a GPU would record, as far as that can be had without one."""

import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from command import environment

from numdiff.capture import devices
from numdiff.capture.failures import without_source
from numdiff.capture.hooks import profiling, triton_launches
from numdiff.capture.hooks.generated_code import canonical_inductor, inductor_kernels
from numdiff.capture.hooks.launch_log import LaunchLog, LoggedKernel
from numdiff.snapshot.manifest import Case, Failure, KernelLaunch, LaunchedCode, Run


@pytest.fixture(scope="module")
def stubbed(tmp_path_factory):
    pytest.importorskip("triton")
    folder = tmp_path_factory.mktemp("stub")
    command = [sys.executable, Path(__file__).with_name("launch_with_stub_driver.py"), folder]
    variables = environment(TRITON_CACHE_DIR=str(folder / "cache"), TRITON_INTERPRET="0")
    result = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_the_autotuners_choice_is_recorded_without_its_trials(stubbed):
    assert stubbed["grids"] == [4, 2, 2, 2, 2, 2]
    (kernel,) = stubbed["tuned"]["kernels"]
    expected = {"FUNCTION": "twice", "BLOCK": 64, "num_warps": 2, "num_stages": 3, "grid": [2]}
    assert expected.items() <= kernel["config"].items() and kernel["count"] == 3


def test_source_and_ptx_do_not_depend_on_the_folder_or_the_line(stubbed):
    texts = stubbed["tuned"]["texts"]
    source, ptx = texts.values()
    assert texts == stubbed["moved"]["texts"] and "count" not in stubbed["moved"]["kernels"][0]
    assert "def twice(x)" in source
    assert ".entry apply(" in ptx and "add.f32" in ptx and "kernels.py" not in ptx and "debug_" not in ptx


def test_assembly_for_an_amd_gpu_is_recorded_likewise(stubbed):
    first, moved = stubbed["amd"] or pytest.skip("this Triton cannot compile for AMD without ROCm")
    assembly = first["texts"][f"code/{first['kernels'][0]['generated']}"]
    assert first == moved and first["kernels"][0]["generated"].endswith(".txt")
    assert "v_add_f32" in assembly and "s_endpgm" in assembly and ".vgpr_count" in assembly


def test_the_chosen_configuration_meets_the_poison_and_whatever_else_the_trials_did(stubbed):
    assert stubbed["met"] == [[[False, True], [-1, -1], launches] for launches in range(3)]


def test_an_autotuner_times_alone_compiles_aside_and_chooses_anew_in_each_case(stubbed):
    case = ["launch shared", "launch taken"] * 2 + ["launch shared"]
    assert [each for each in stubbed["locks"] if each != "compile free"] == [*case, *case, "after free"]


def generated(number, folder):
    return f"""# AOT ID: ['{number}_forward']
_tensor_constant0 = None  # device(type='cuda', index={number}) torch.float32 (3,) (1,) 7f{number}0
# kernel path: {folder}/ab/abc.py
# Topologically Sorted Source Nodes: [y{number}], Original ATen: [aten.sin]
#   %sin : Tensor "f32[8][1]cuda:{number}" = call_function[kernel_idx: {number}]
triton_poi_fused_sin_0 = async_compile.triton('triton_poi_fused_sin_0', '''
    triton_meta={{'device': DeviceProperties(type='cuda', index={number}, cc=90)}},
    inductor_meta={{'backend_hash': 'A{number}', 'num_load': 1}},
def triton_poi_fused_sin_0(in_ptr0):
''', device_str='cuda')
# Original path: {folder}/kernels.py:{number}
mine_0 = async_compile.triton('mine', '''
def mine(x):
''', device_str='cuda')
cpp_fused_1 = async_compile.cpp_pybinding(['float*'], r'''
#include "{folder}/pi/{"c" * 50}{number}.h"
''')
def call(args):
    with torch.cuda._DeviceGuard({number}):
        torch.cuda.set_device({number})
        stream{number} = get_raw_stream({number})
        triton_poi_fused_sin_0.run(arg0_1, 8, stream=stream{number})
def benchmark_compiled_module(times=10):
    return {number}
"""


def test_inductors_gpu_code_loses_its_paths_counters_and_device_index():
    text = canonical_inductor(generated(1, "/one"))
    assert text == canonical_inductor(generated(2, "/another/place"))
    assert text != canonical_inductor(generated(1, "/one").replace("arg0_1, 8", "arg0_1, 9"))
    kernels = inductor_kernels(text)
    assert list(kernels) == ["triton_poi_fused_sin_0", "mine_0", "mine", "cpp_fused_1"]
    assert kernels["mine"] == "def mine(x):\n"


def profiled(monkeypatch, names):
    @contextmanager
    def profiler(device):
        yield [{"cat": "kernel", "name": name} for name in names] + [{"cat": "gpu_memcpy", "name": "Memcpy"}]

    monkeypatch.setattr(profiling, "_profiler", profiler)
    monkeypatch.setattr(devices, "synchronize", lambda device: None)
    monkeypatch.setattr(torch.cuda, "_sleep", lambda cycles: None)
    profile = profiling.ProfiledRun("triton", torch.device("cuda"), LaunchLog())
    with profile.during("fwd"):
        profile.log.add(
            "triton", 0, lambda: LoggedKernel(KernelLaunch("triton", "mine"), {"mine": "def mine"})
        )
    return profile


def test_library_kernels_are_those_that_are_nobody_elses(monkeypatch):
    profile = profiled(monkeypatch, ["spin_kernel(long)", "gemm", "mine", "gemm", "spin_kernel(long)"])
    code = profile.added_to(Run(code=LaunchedCode()), None).code
    assert code.libraries and code.kernels == [KernelLaunch("library", "gemm", count=2)]
    sources = [event.get("args") for event in profile.trace(with_source=True)]
    assert sources == [None, {"source": "def mine"}, None, None]


@pytest.mark.parametrize("failure", [None, Failure("crash", "the worker exited")])
def test_a_profiler_that_sees_nothing_is_a_gap(monkeypatch, failure):
    run = profiled(monkeypatch, []).added_to(Run(code=LaunchedCode()), failure)
    assert run.failure is None and not run.code.libraries
    assert run.code.gaps["library"].startswith("library kernels could not be recorded: ")


def test_a_changed_private_api_is_a_gap_and_the_launch_goes_on():
    recorder, kernel = LaunchLog(), SimpleNamespace()
    with recorder.during("fwd"):
        result = triton_launches.launch_and_log(
            lambda kernel, x: x, kernel, (7,), {}, tuned=[], interpreted=False
        )
    assert result == 7 and "AttributeError" in recorder.code({}, stored=True).gaps["triton"]


def test_a_compilers_excerpt_is_left_out_and_its_reason_kept():
    message = "CompilationError: at 2:4:\ndef secret(x):\n    y = secret\n    ^\nNameError('y')"
    log = 'Warning\n  secret()\n  File "kernels.py", line 3 in run'
    case = without_source(Case("k", "", inputs=Run(failure=Failure("crash", message, traceback=log))))
    expected = Failure(
        "crash", "CompilationError: at 2:4: NameError('y')", "fwd", '  File "kernels.py", line 3'
    )
    assert case.inputs.failure == expected


def test_source_that_an_inner_error_quotes_is_left_out():
    message = f"InterpreterError: {ValueError('bad' + chr(10) + 'secret()')!r}"
    case = without_source(Case("k", "", inputs=Run(failure=Failure("exception", message))))
    assert case.inputs.failure.message == "InterpreterError: ValueError('bad"
