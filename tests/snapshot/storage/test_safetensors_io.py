import json

import ml_dtypes
import numpy as np
import pytest

from numdiff.arrays import from_numpy
from numdiff.dtypes import DTYPES, decode
from numdiff.errors import DamagedError
from numdiff.snapshot.integrity import digest
from numdiff.snapshot.storage.folder import LocalFolder
from numdiff.snapshot.storage.safetensors_io import read_tensors, write_tensors


def file_of(data=bytes(8), **changes):
    header = json.dumps({"x": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8], **changes}}).encode()
    return len(header).to_bytes(8, "little") + header + data


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "is empty"),
        (file_of()[:-1], "is truncated"),
        (file_of()[:20], "ends inside its header"),
        (file_of() + b"\0", "bytes after its last tensor"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 80\n", "git lfs pull"),
        (b"<!DOCTYPE html><title>Sign in</title>", "not a safetensors file"),
        ((2**60).to_bytes(8, "little") + b"{}", "false header"),
        ((3).to_bytes(8, "little") + b"{x}", "not valid JSON"),
        (file_of(shape=[2**40, 2**40]), "cannot be float32 of shape"),
        (file_of(shape=[-2, -1]), "false header"),
        (file_of(shape="2"), "false header"),
        (file_of(bytes(12), data_offsets=[4, 12]), "leaves a gap"),
        (file_of(dtype="F33"), "unknown dtype 'F33'"),
    ],
)
def test_damage_is_named_with_its_file(tmp_path, data, words):
    (tmp_path / "a.safetensors").write_bytes(data)
    with pytest.raises(DamagedError, match=f"a.safetensors.*{words}"):
        read_tensors(LocalFolder(str(tmp_path)), "a.safetensors")


def test_ranges_of_a_large_file_and_one_that_shrank(tmp_path):
    values = np.arange(300_000, dtype=np.float64)
    write_tensors(
        tmp_path / "a", {"small": from_numpy(np.arange(3, dtype=np.int8)), "large": from_numpy(values)}
    )
    array = read_tensors(LocalFolder(str(tmp_path)), "a")["large"]
    assert np.array_equal(array.values(1001, 290_000), values[1001:290_000])
    (tmp_path / "a").write_bytes(bytes(500_000))
    with pytest.raises(DamagedError, match="truncated"):
        array.values()


def test_a_digest_covers_dtype_and_shape():
    zeros = (np.zeros(4, np.float32), np.zeros(4, np.int32), np.zeros((2, 2), np.float32))
    assert len({digest(from_numpy(each)) for each in zeros}) == 3


@pytest.mark.parametrize("name", [name for name in DTYPES if name.startswith(("float8", "bfloat"))])
def test_every_bit_pattern_decodes_as_ml_dtypes_does(name):
    patterns = np.arange(1 << DTYPES[name].bits).astype(f"u{DTYPES[name].bits // 8}")
    oracle = getattr(ml_dtypes, name)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(
            decode(patterns.view(np.uint8), DTYPES[name]), patterns.view(oracle).astype(np.float32)
        )
    assert (DTYPES[name].eps, DTYPES[name].max) == (
        float(ml_dtypes.finfo(oracle).eps),
        float(ml_dtypes.finfo(oracle).max),
    )


def test_packed_float4_has_its_first_value_in_the_low_bits():
    assert decode(np.array([0xF1], np.uint8), DTYPES["float4_e2m1fn_x2"]).tolist() == [0.5, -6.0]
