"""The GPU kernel without a GPU: interpreted, and compiled but not run. Each needs a process of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

triton = pytest.importorskip("triton")


def release(module):
    return tuple(map(int, module.__version__.split(".")[:2]))


CASES = [
    (1, "float32", (32, 256), {}, False),
    (2, "bfloat16", (2, 9, 1, 40), {}, True),
    (3, "float16", (17, 20), {"local": None, "tolerance": (2.0**-10, 1e-4)}, False),
    (4, "float32", (200, 3, 2), {"forgive": True}, True),
    (5, "bfloat16", (300,), {"local": None, "ulps": 2}, False),
    (8, "float8_e5m2", (16, 32), {"local": None, "bitwise": True}, False),
    (10, "float64", (3, 50), {}, True),
]
TIED_CASES = [
    ("filled", "float32", (32, 64)),
    ("last_bit", "bfloat16", (16, 512)),
    ("rectified", "float16", (16, 64)),
]


def interpreted():
    from dataclasses import replace

    from engine_cases import differences, on_device, seeded_job
    from tied_cases import tied_job

    from numdiff.measure.gpu import engine, launch_plan

    variant = launch_plan.variant

    def in_one_strip(job, **options):  # Which is several times quicker here.
        chosen = variant(job, **options)
        return replace(chosen, threads=chosen.words)

    launch_plan.variant, engine._programs = in_one_strip, lambda *_: 1
    for number, dtype, shape, limits, referenced in CASES:
        job = seeded_job(number, dtype=dtype, shape=shape, limits=limits, referenced=referenced)
        yield differences(engine.measure(on_device(job, "cpu", skew=number % 2)), job)
    for case in TIED_CASES:
        job = tied_job(*case)
        yield differences(engine.measure(on_device(job, "cpu"), with_trial=True), job)


def compiled():
    """Each launch compiles for sm_90 instead, and leaves records that the engine finds unsound."""
    from compile_for_hopper import compile_in_place_of_launching
    from engine_cases import on_device, seeded_job

    from numdiff.measure.gpu import engine, launch_plan

    kernels = {}
    compile_in_place_of_launching(kernels, configs=None)
    launch_plan._has_ptx, engine._programs = lambda device: True, lambda *_: 1
    engine.record_layout.is_sound = lambda *_, **__: False
    engine.record_layout.unsound = lambda found, *_, **__: np.ones(len(found), bool)
    job = seeded_job(0, dtype="bfloat16", shape=(32, 512), limits={}, referenced=False)
    assert engine.measure(on_device(job, "cpu")) is None
    return sorted(kernels)


def printed_by(function, interpret):
    folders = [str(Path(__file__).parents[2] / name) for name in ("support", "kernels")]
    env = os.environ | {"TRITON_INTERPRET": interpret, "PYTHONPATH": os.pathsep.join([*folders, *sys.path])}
    return json.loads(subprocess.check_output([sys.executable, "-W", "ignore", __file__, function], env=env))


@pytest.mark.skipif(
    release(triton) < (3, 7) and release(np) >= (2, 4),
    reason="with NumPy 2.4 or later, the interpreter of Triton before 3.7 cannot run loops with run-time bounds",
)
def test_totals_are_the_definitions():
    assert printed_by("interpreted", "1") == [{}] * len(CASES + TIED_CASES)


def test_the_kernels_compile_with_nvidias_own_instructions():
    assert printed_by("compiled", "0") == ["combine", "measure_runs"]


if __name__ == "__main__":
    print(json.dumps(list(globals()[sys.argv[1]]())))
