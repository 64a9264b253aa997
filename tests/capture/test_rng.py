"""The bits of ``rng`` are a promise: these vectors hold on every version, CPU and device."""

import hashlib
import math

import pytest
import torch

from numdiff import NumdiffError, Rng

VECTORS = {
    "float64": ("f4d9dac23f0a8f6e", "6bec281ed03651ae"),
    "float32": ("321f86e4e289efab", "a776f1b98c3dc4c6"),
    "float16": ("4e878701f163fc46", "e3e6c3ca4fe48c0b"),
    "bfloat16": ("7d5030d340f2078f", "e2224c531ac2e962"),
    "float8_e4m3fn": ("0bccdcfaf1a6973e", "35a730910ee408c8"),
    "float8_e5m2fnuz": ("7e5b06b4fc617210", "18b1dfee1afaf789"),
    "float8_e8m0fnu": ("5fcadfa63e44c683", "d05d191e51d0ef9c"),
    "float4_e2m1fn_x2": ("67b2ac786b0b5bbd", "2a1527cd5888f970"),
    "complex64": ("c5444ec52da9dcb5", "e216c2a3b927f859"),
}


def splitmix(seed, draw, count):
    """The generator as docs/kernels.md describes it, in Python's own integers."""
    state = int.from_bytes(hashlib.sha256(f"{seed}/{draw}".encode()).digest()[:8], "little")
    for _ in range(count):
        z = state = (state + 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        yield z ^ z >> 31


@pytest.mark.parametrize("name", VECTORS)
def test_pinned_vectors(name):
    if not hasattr(torch, name):
        pytest.skip(f"this torch has no {name}")
    rng, dtype = Rng("vectors"), getattr(torch, name)
    drawn = (rng.normal(70_000, dtype=dtype), rng.uniform(100, -1, 3, dtype=dtype))
    assert (
        tuple(hashlib.sha256(each.view(torch.uint8).numpy()).hexdigest()[:16] for each in drawn)
        == VECTORS[name]
    )


def test_draws_follow_their_definition():
    rng = Rng(7)
    assert rng.integers(50, -3, 1000).tolist() == [word % 1003 - 3 for word in splitmix(7, 0, 50)]
    assert rng.uniform(50, dtype=torch.float64).tolist() == [
        (word >> 11) / 2**53 for word in splitmix(7, 1, 50)
    ]
    units = [(word >> 11) / 2**53 for word in splitmix(7, 2, 2000)]
    pairs = zip(units[::2], units[1::2], strict=True)
    expected = [math.sqrt(-2 * math.log(1 - u)) * math.sin((v - 0.5) * math.pi) for u, v in pairs]
    assert rng.normal(1000, dtype=torch.float64).tolist() == pytest.approx(expected, rel=1e-14)


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2]
)
def test_a_narrow_draw_is_the_nearest_value_to_the_wide_one(dtype):
    wide, narrow = (Rng(1).normal(5000, dtype=each, std=0.1) for each in (torch.float64, dtype))
    assert ((narrow.double() - wide).abs() <= (wide.to(dtype).double() - wide).abs()).all()


def test_threads_change_nothing():
    assert torch.equal(Rng(2).normal(600_000)[:200_000], Rng(2).normal(200_000))


def test_the_whole_range_of_an_integer_type():
    assert Rng(3).integers(5, 0, 2**64, dtype=torch.uint64).tolist() == list(splitmix(3, 0, 5))
    with pytest.raises(NumdiffError, match="high <= 128"):
        Rng(3).integers(5, 0, 200, dtype=torch.int8)
