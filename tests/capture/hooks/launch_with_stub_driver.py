"""Record launches that are really compiled, for sm_90, and go to a driver that does nothing. Prints JSON."""

import importlib.util
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from numdiff.capture.hooks.launch_log import LaunchLog
from numdiff.capture.hooks.triton_launches import TritonActivity, prepare_triton, watch_triton
from numdiff.snapshot.serde import to_json

SOURCE = """
import triton
import triton.language as tl

@triton.jit
def twice(x):
    return x + x

@triton.jit
def apply(x_ptr, FUNCTION: tl.constexpr, BLOCK: tl.constexpr):
    at = x_ptr + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(at, FUNCTION(tl.load(at)))

times = iter([[2.0], [1.0]])
tuned = triton.autotune(
    [triton.Config({"BLOCK": 32}), triton.Config({"BLOCK": 64}, num_warps=2)],
    key=[],
    do_bench=lambda call, quantiles: call() or next(times),
)(apply)
"""


def stub_driver(launches):
    utils = SimpleNamespace(
        get_device_properties=lambda device: {"max_shared_mem": 1 << 17},
        load_binary=lambda *arguments: (1, 1, 32, 0, 1024),
        unload_module=lambda module: None,
    )
    return SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        launcher_cls=lambda source, metadata: lambda *arguments: launches.append(arguments[0]),
        utils=utils,
    )


def recorded(path, source, launch):
    path.parent.mkdir()
    path.write_text(source)
    spec = importlib.util.spec_from_file_location("kernels", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    recorder, files = LaunchLog(), {}
    with watch_triton(TritonActivity()), recorder.during("fwd"):
        launch(module, torch.zeros(128))
    code = to_json(recorder.code(files, stored=True))
    return {**code, "texts": {name: data.decode() for name, data in files.items()}}


def tuned(module, x):
    for _ in range(3):
        module.tuned[lambda meta: (128 // meta["BLOCK"],)](x, module.twice)


def direct(module, x):
    module.apply.warmup(x, module.twice, 64, num_warps=2, grid=(1,))
    module.apply[(2,)](x, module.twice, 64, num_warps=2)


def main(folder):
    launches = []
    prepare_triton(torch.device("cuda"))
    triton.runtime.driver.set_active(stub_driver(launches))
    first = recorded(folder / "first/kernels.py", SOURCE, tuned)
    moved = recorded(folder / "moved/kernels.py", "\n" * 20 + SOURCE, direct)
    print(json.dumps({"tuned": first, "moved": moved, "grids": launches}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
