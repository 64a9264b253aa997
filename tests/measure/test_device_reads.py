"""Reading bytes that are on a device. A tensor in host memory stands in for one."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from numdiff.capture.tensors import DeviceSource, to_array


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e5m2, torch.int64], ids=str)
@pytest.mark.parametrize(
    "spans",
    [
        [(3, 9)],
        [(5, 9), (105, 109), (205, 209)],
        [(0, 4), (4, 8)],
        [(7, 9), (7, 9)],
        [(90, 95), (1, 2), (290, 300)],
    ],
    ids=str,
)
def test_several_ranges_are_those_of_the_tensor(dtype, spans):
    values = (torch.randn(300, generator=torch.Generator().manual_seed(0)) * 99).to(dtype)
    array = to_array(values)
    expected = np.concatenate([values.double().numpy()[start:stop] for start, stop in spans])
    skewed = torch.cat([torch.zeros(8, dtype=torch.uint8), values.view(torch.uint8)])[8:]
    for each in (array, replace(array, source=DeviceSource(skewed))):
        assert each.values_in(spans).tolist() == expected.tolist()
