"""Reading a NumPy array of any dtype. Each field of an array of records becomes a tensor of its own."""

from typing import Any

import numpy as np

from numdiff.dtypes import DTYPES
from numdiff.formats.containers.spans import Span
from numdiff.formats.contents import Contents, NotUnderstoodError
from numdiff.formats.unread import blocks, digest_of
from numdiff.formats.views import checked_counts, dense_strides, numpy_tensor, view
from numdiff.snapshot.manifest import Unread


def array_contents(data: Span, dtype: np.dtype[Any], shape: Any, *, fortran: bool) -> Contents:
    """Return the leaves of the array that fills ``data``. A plain array is one leaf, named ``""``."""
    contents, shape = Contents(), checked_counts(shape, "shape", data.where)
    if not dtype.fields:
        try:
            contents.add("", numpy_tensor(data, dtype.str, shape, fortran=fortran))
        except NotUnderstoodError as error:
            contents.add("", Unread(str(error), digest_of(blocks(data, f"{dtype.str}{shape}{fortran}"))))
        return contents
    steps = (dtype.itemsize * stride for stride in dense_strides(shape, fortran=fortran))
    strides = (*steps, 1)
    for name in dtype.names or ():
        field, offset = dtype.fields[name][:2]
        raw = view(data, DTYPES["uint8"], (*shape, field.itemsize), strides, offset=offset)
        packed = Span(raw.source, 0, raw.nbytes, data.where)
        contents.include(name, array_contents(packed, field.base, (*shape, *field.shape), fortran=False))
    return contents
