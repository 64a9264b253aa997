"""Compile the catalogue's Triton kernels for sm_90, without a GPU and without running them.

    python tests/kernels/compile_for_hopper.py [one|sweep|full] [OPERATOR ...]

Prints each compiled kernel's shared memory in bytes, as JSON. `one` takes one case of each operator;
the others take every case of that preset, and every configuration of the autotuner.
"""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))
from catalogue import OPERATORS, cases_of, inputs_of, kernel_named, results_of


def compile_in_place_of_launching(shared_memory, *, configs):
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        get_benchmarker=lambda: None,
    )
    triton.runtime.driver.set_active(driver)
    launch = triton.JITFunction.run

    def compile_only(self, *args, warmup, **kwargs):
        kernel = launch(self, *args, warmup=True, **kwargs)
        shared_memory[kernel.name] = max(kernel.metadata.shared, shared_memory.get(kernel.name, 0))

    def each_config(self, *args, **kwargs):
        for config in self.configs[configs]:
            self.fn.run(*args, **kwargs, **config.all_kwargs())

    triton.JITFunction.run = compile_only
    triton.runtime.Autotuner.run = each_config


def main(preset="one", *operators):
    shared_memory = {}
    compile_in_place_of_launching(shared_memory, configs=slice(1 if preset == "one" else None))
    for kernel in map(kernel_named, operators or OPERATORS):
        # The first shape has sizes of 1, which Triton turns into constants; its third dtype is bfloat16.
        cases = cases_of(kernel.sweep)[2:3] if preset == "one" else cases_of(getattr(kernel, preset))
        for case in cases:
            results_of(kernel.backends["triton"], inputs_of(kernel, case))
    print(json.dumps(shared_memory))


if __name__ == "__main__":
    main(*sys.argv[1:])
