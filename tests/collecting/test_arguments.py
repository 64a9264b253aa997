import torch

from numdiff.capture.leaves import decode_value, flatten
from numdiff.collecting.arguments import CallSignature, copy_inputs


def test_a_calls_memory_format_is_stored_and_tells_it_from_another_call():
    calls = [{"x": torch.ones(2), "format": each} for each in (torch.channels_last, torch.contiguous_format)]
    assert decode_value(copy_inputs(calls[0])[0].values["format"], "cpu") is torch.channels_last
    assert CallSignature.of(calls[0]).form != CallSignature.of(calls[1]).form


def test_a_declared_kernels_memory_format_stays_an_object_as_released_snapshots_have_it():
    assert list(flatten({"format": torch.channels_last, "layout": torch.strided}).objects) == [
        "format",
        "layout",
    ]
