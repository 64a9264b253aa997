import pytest
import torch

import numdiff

X = torch.linspace(1, 2, 64)
FIRST, SECOND, LIBRARY = "triton_poi_fused_add_0", "triton_poi_fused_mul_1", "extern_kernels.mm"


def dumps(folder, *, weight=1, first=1, second=1):
    folder.mkdir()
    launches = [
        (FIRST, "arg0_1", X * weight, X * weight),
        (FIRST, "buf0", X * 0, X * 2 * first),
        (LIBRARY, "buf0", X * 2 * first, X * 2 * first),
        (SECOND, "buf2", X * 0, X * 3 * second),
    ]
    for kernel, argument, *phases in launches:
        for phase, values in zip(("before", "after"), phases, strict=True):
            torch.save(values, folder / f"{phase}_launch_{kernel}_{argument}_cpu.pt")
    return folder


@pytest.mark.parametrize(
    ("faults", "first", "said"),
    [
        ({"second": 2}, f"{SECOND}/buf2/after_launch", f"{SECOND} is the first kernel whose results differ"),
        ({"first": 2, "second": 2}, f"{FIRST}/buf0/after_launch", f"{FIRST} is the first kernel"),
        ({"weight": 2, "first": 2}, f"{FIRST}/arg0_1/before_launch", f"an input of {FIRST} differs"),
    ],
)
def test_the_first_kernel_is_named(tmp_path, faults, first, said):
    result = numdiff.compare(dumps(tmp_path / "old"), dumps(tmp_path / "new", **faults))
    assert result.first_divergence == first
    assert said in numdiff.render(result)


def test_equal_dumps_have_no_divergence(tmp_path):
    assert numdiff.compare(dumps(tmp_path / "old"), dumps(tmp_path / "new")).first_divergence is None
