"""The GPU kernel without a GPU: interpreted, and compiled but not run. Each needs a process of its own."""

import json
import os
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

# The seed, which also chooses the kind of values, and what ``seeded_job`` is told.
CASES = [
    (1, {"dtype": "float32", "shape": (18, 40), "limits": {}, "referenced": False}),
    (2, {"dtype": "bfloat16", "shape": (2, 9, 1, 40), "limits": {}, "noisy": True}),
    (3, {"dtype": "float16", "shape": (9, 20), "limits": {"local": None, "tolerance": (2.0**-10, 1e-4)}}),
    (4, {"dtype": "float32", "shape": (20, 3, 2), "limits": {"cap": 1.5}, "referenced": True}),
    (13, {"dtype": "bfloat16", "shape": (3, 600), "limits": {}, "referenced": False}),
    (8, {"dtype": "float8_e5m2", "shape": (16, 32), "limits": {"local": None, "bitwise": True}}),
    (11, {"dtype": "float64", "shape": (3, 50), "limits": {"local": None, "ulps": 2}}),
]
TIED_CASES = [("filled", "float32", (32, 32)), ("constant", "bfloat16", (32, 32))]


def interpreted():
    from engine_cases import differences, on_device, seeded_job
    from tied_cases import tied_job

    from numdiff.measure.gpu import engine

    variant_for = engine.variant_for

    def in_wide_strips(
        request, **options
    ):  # The interpreter takes as long for a wide strip as for a narrow one.
        variant = variant_for(request, **options)
        return variant._replace(strip=max(32, variant.strip, variant.width // 2))

    engine.variant_for, engine._programs = in_wide_strips, lambda *_: 1
    for number, options in CASES:
        job = seeded_job(number, **options)
        yield differences(engine.measure(on_device(job, "cpu", skew=number % 2)), job)
    engine._programs = lambda *_: 2
    for case in TIED_CASES:
        job = tied_job(*case)
        yield differences(engine.measure(on_device(job, "cpu")), job)


def compiled():
    """Each launch compiles for sm_90 instead, and so leaves records that mean nothing."""
    from compile_for_hopper import compile_in_place_of_launching
    from engine_cases import on_device, seeded_job

    from numdiff.measure.gpu import engine

    kernels = {}
    compile_in_place_of_launching(kernels, configs=None)
    engine._programs = lambda *_: 1
    job = on_device(seeded_job(0, dtype="bfloat16", shape=(32, 64), limits={}, referenced=False), "cpu")
    engine._launch(job, engine.variant_for(job)._replace(ptx=True), range(2))
    return sorted(kernels)


def printed_by(function, interpret):
    folders = [str(Path(__file__).parents[2] / name) for name in ("support", "kernels")]
    env = os.environ | {"TRITON_INTERPRET": interpret, "PYTHONPATH": os.pathsep.join([*folders, *sys.path])}
    return json.loads(subprocess.check_output([sys.executable, "-W", "ignore", __file__, function], env=env))


def release(name):
    return tuple(map(int, import_module(name).__version__.split(".")[:2]))


def test_totals_are_the_definitions():
    pytest.importorskip("triton")
    if release("triton") < (3, 7) and release("numpy") >= (2, 4):
        pytest.skip(
            "with NumPy 2.4 or later, the interpreter of Triton before 3.7 cannot run this kernel's loops"
        )
    assert printed_by("interpreted", "1") == [{}] * len(CASES + TIED_CASES)


def test_the_kernels_compile_for_hopper():
    pytest.importorskip("triton")
    assert printed_by("compiled", "0") == ["join_records", "measure_tiles"]


if __name__ == "__main__":
    print(json.dumps(list(globals()[sys.argv[1]]())))
