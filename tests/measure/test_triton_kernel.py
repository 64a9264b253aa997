"""The GPU kernel without a GPU: in Triton's interpreter, which needs a process of its own."""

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


def interpreted():
    from dataclasses import replace

    from engine_cases import differences, on_device, seeded_job

    from numdiff.measure import triton_engine

    variant = triton_engine.variant
    triton_engine.variant = lambda job, careful: replace(variant(job, careful=careful), together=8)
    triton_engine._programs = lambda device: 1
    for number, dtype, shape, limits, referenced in CASES:
        job = seeded_job(number, dtype=dtype, shape=shape, limits=limits, referenced=referenced)
        yield differences(triton_engine.measure(on_device(job, "cpu", skew=number % 2)), job)


@pytest.mark.skipif(
    release(triton) < (3, 7) and release(np) >= (2, 4),
    reason="with NumPy 2.4 or later, the interpreter of Triton before 3.7 cannot run loops with run-time bounds",
)
def test_totals_are_the_definitions():
    paths = os.pathsep.join([str(Path(__file__).parents[1] / "support"), *sys.path])
    env = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": paths}
    printed = subprocess.check_output([sys.executable, "-W", "ignore", __file__], env=env)
    assert json.loads(printed) == [{}] * len(CASES)


if __name__ == "__main__":
    print(json.dumps(list(interpreted())))
