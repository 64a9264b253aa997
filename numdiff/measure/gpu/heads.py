"""The first bytes of two tensors on one GPU, which settle most comparisons of equality.

Through torch the two small copies take 70 us, a tenth of the time to measure a gigabyte. The driver needs 30.
"""

import ctypes
import threading
import warnings
from functools import cache
from typing import Any

import torch

from numdiff.compat import torch_private
from numdiff.errors import IncompatibleError

HEAD = 1 << 13  # Bytes.

_own = threading.local()


def heads(old: torch.Tensor, new: torch.Tensor) -> tuple[bytes, bytes]:
    """Both are flat, of uint8, and at least ``HEAD`` long."""
    both = _by_driver(old, new) or torch.cat([old[:HEAD], new[:HEAD]]).cpu().numpy().tobytes()
    return both[:HEAD], both[HEAD:]


def _by_driver(old: torch.Tensor, new: torch.Tensor) -> bytes | None:
    """None if it declines, as in a thread that has not yet used the GPU."""
    driver, device = _driver(), old.get_device()
    if driver is None or device != torch.cuda.current_device():
        return None
    if not hasattr(_own, "pinned"):
        _own.pinned = torch.empty(2 * HEAD, dtype=torch.uint8, device="cpu", pin_memory=True)
    try:
        stream = torch_private.raw_cuda_stream(device)
    except IncompatibleError as error:  # Copying through torch gives the same bytes, a little later.
        warnings.warn(str(error), stacklevel=1)
        return None
    copy, at = driver.cuMemcpyDtoHAsync_v2, _own.pinned.data_ptr()
    failed = copy(at, old.data_ptr(), HEAD, stream) or copy(at + HEAD, new.data_ptr(), HEAD, stream)
    return None if driver.cuStreamSynchronize(stream) or failed else ctypes.string_at(at, 2 * HEAD)


@cache
def _driver() -> Any:
    if torch.version.hip is not None:
        return None
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    driver.cuMemcpyDtoHAsync_v2.argtypes = ctypes.c_void_p, ctypes.c_uint64, ctypes.c_size_t, ctypes.c_void_p
    driver.cuStreamSynchronize.argtypes = (ctypes.c_void_p,)
    return driver
