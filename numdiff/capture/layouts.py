"""The same values, laid out in memory in ways that kernels get wrong."""

from dataclasses import replace

from numdiff.snapshot.manifest import Entry

LAYOUTS = ("transposed", "sliced", "misaligned")


def laid_out(entry: Entry, layout: str | None) -> Entry:
    """A dense entry in a storage of its own, with the layout's strides and offset."""
    if layout is None or entry.layout != "strided" or entry.dtype == "float4_e2m1fn_x2":
        return entry
    shape, offset = entry.shape, 0
    if layout == "transposed" and len(shape) > 1:  # As ``x.mT.contiguous().mT``.
        *outer, rows, cols = _contiguous([*shape[:-2], shape[-1], shape[-2]])
        stride = [*outer, cols, rows]
    elif (
        layout == "sliced" and shape
    ):  # As ``wider[..., :-3:2]``: gaps between elements, and more after a row.
        stride = [*_contiguous([*shape[:-1], 2 * shape[-1] + 3])[:-1], 2]
    else:
        stride, offset = _contiguous(shape), int(layout == "misaligned")
    return replace(entry, stride=stride, offset=offset, storage=None, storage_bytes=None)


def _contiguous(shape: list[int]) -> list[int]:
    stride = [1] * len(shape)
    for axis in reversed(range(len(shape) - 1)):
        stride[axis] = stride[axis + 1] * max(shape[axis + 1], 1)
    return stride
