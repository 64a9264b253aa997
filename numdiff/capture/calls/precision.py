"""Reading the precision flags that a program has changed, and setting them again for its calls.

Flags that the program left alone are not stored, so a replay has the new version's defaults, as the program would.
"""

import contextlib
from collections.abc import Mapping
from typing import Any

from numdiff.capture.torch_flags import FLAGS, REPLAYED, flags_for
from numdiff.compat import torch_private

# For each older name for TF32: the newer flag that says the same, and the older one's values with and without TF32.
TF32_FLAGS = {
    "float32_matmul_precision": ("cuda.matmul.fp32_precision", "high", "highest"),
    "cudnn.allow_tf32": ("cudnn.conv.fp32_precision", True, False),
}
_FLAGS = flags_for(REPLAYED)  # A snapshot can set no others.


def read_flags() -> tuple[Any, ...]:
    """Return the present value of each flag, or None where this version of torch lacks it."""
    values = []
    for name, flag in _FLAGS.items():
        try:
            values.append(flag.read())
        except AttributeError:
            values.append(None)
        except RuntimeError:  # The older getters raise once the newer setters were used.
            newer, with_tf32, without = TF32_FLAGS[name]
            values.append(with_tf32 if FLAGS[newer].read() == "tf32" else without)
    return tuple(values)


def changed_flags(start: tuple[Any, ...], now: tuple[Any, ...]) -> dict[str, Any]:
    """Return the flags that differ between two results of ``read_flags``, by name."""
    return {name: value for name, was, value in zip(_FLAGS, start, now, strict=True) if value != was}


def set_flags(flags: Mapping[str, Any]) -> None:
    """Set the flags, apart from any that this version of torch lacks."""
    with torch_private.unfrozen_flags():
        for name in flags.keys() & _FLAGS.keys():
            with contextlib.suppress(AttributeError):
                _FLAGS[name].write(flags[name])
