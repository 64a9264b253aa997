"""Record launches that are really compiled, for sm_90 and gfx942, and go to a driver that does nothing. Prints JSON."""

import contextlib
import fcntl
import importlib.util
import itertools
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from packaging.version import Version
from triton.backends.compiler import GPUTarget

from numdiff.capture.hooks.device_sharing import DEVICE_LOCK, prepare_device_sharing
from numdiff.capture.hooks.launch_log import LaunchLog
from numdiff.capture.hooks.triton_launches import TritonActivity, forget_tuning, prepare_triton, watch_triton
from numdiff.capture.poison import fill_new_memory, poison_byte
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

tuned = triton.autotune(
    [triton.Config({"BLOCK": 32}), triton.Config({"BLOCK": 64}, num_warps=2, num_stages=3)],
    key=[],
)(apply)
helper = twice
"""
if Version(triton.__version__) < Version("3.3"):  # It takes no function as a constant.
    SOURCE = SOURCE.replace("FUNCTION(", "twice(").replace("helper = twice", "helper = 'twice'")


def stub_driver(launches, target):
    times = itertools.cycle([[2.0], [1.0]])
    handles = (1, 1, 32, 0) if Version(triton.__version__) < Version("3.4") else (1, 1, 32, 0, 1024)
    utils = SimpleNamespace(
        get_device_properties=lambda device: {"max_shared_mem": 1 << 17},
        load_binary=lambda *arguments: handles,
        unload_module=lambda module: None,
    )
    return SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: target,
        launcher_cls=lambda source, metadata: lambda *arguments: launches.append(arguments[0]),
        get_benchmarker=lambda: lambda call, quantiles: call() or next(times),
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
        module.tuned[lambda meta: (128 // meta["BLOCK"],)](x, module.helper)


def direct(module, x):
    module.apply.warmup(x, module.helper, 64, num_warps=2, grid=(1,))
    module.apply[(2,)](x, module.helper, 64, num_warps=2)


def met_by_launches():
    """What each launch finds in a new output and in an accumulator: two trials, and then the chosen one."""
    met = []

    def run(outputs, total, **options):
        met.append([outputs[0].isnan().tolist(), outputs[1].tolist(), total.item()])
        for each in outputs:
            each.fill_(7)
        total += 1

    kernel = SimpleNamespace(run=run, fn=run, arg_names=["outputs", "total"])
    configs = [triton.Config({"BLOCK": size}) for size in (1, 2)]
    tuner = triton.autotune(configs, key=[])(kernel)
    with fill_new_memory(poison_byte):
        outputs = torch.empty(2), torch.empty(2, dtype=torch.int16)
        outputs[0][0] = 0
        tuner[(1,)](outputs, total=torch.zeros(()))
    return met


def locks_while_tuning(folder):
    """How another worker finds the device at each launch and each compilation of an autotuned kernel, in two cases."""
    found = []

    def look(what):
        state = "taken"
        with open(folder / "meta.lock") as file, contextlib.suppress(BlockingIOError):
            for name, kind in (("shared", fcntl.LOCK_SH), ("free", fcntl.LOCK_EX)):
                fcntl.flock(file, kind | fcntl.LOCK_NB)
                state = name
        found.append(f"{what} {state}")

    def timer(call, quantiles):
        call(), call()
        return [1.0]

    def two_cases(module, x):
        for _ in range(2):
            with DEVICE_LOCK.shared():
                forget_tuning()
                module.tuned[(1,)](x, module.helper)
        look("after")

    driver = stub_driver(SimpleNamespace(append=lambda _: look("launch")), GPUTarget("cuda", 90, 32))
    driver.get_benchmarker = lambda: timer
    triton.runtime.driver.set_active(driver)
    DEVICE_LOCK.open(folder, torch.device("meta"), contextlib.nullcontext)
    prepare_device_sharing()
    if hasattr(triton, "knobs"):
        triton.knobs.compilation.listener = lambda **_: look("compile")
    recorded(folder / "locks/kernels.py", SOURCE, two_cases)
    return found


def main(folder):
    launches = []
    prepare_triton(torch.device("cuda"))
    triton.runtime.driver.set_active(stub_driver(launches, GPUTarget("cuda", 90, 32)))
    first = recorded(folder / "first/kernels.py", SOURCE, tuned)
    moved = recorded(folder / "moved/kernels.py", "\n" * 20 + SOURCE, direct)
    triton.runtime.driver.set_active(stub_driver([], GPUTarget("hip", "gfx942", 64)))
    # Before 3.5, Triton needs ROCm's own linker.
    shifts = (0, 200) if Version(triton.__version__) >= Version("3.5") else ()
    amd = [recorded(folder / f"amd{lines}/kernels.py", "\n" * lines + SOURCE, direct) for lines in shifts]
    found = {"tuned": first, "moved": moved, "grids": launches, "amd": amd, "met": met_by_launches()}
    print(json.dumps(found | {"locks": locks_while_tuning(folder)}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
