"""The names of the variations that ``--thorough`` adds to a case. ``capture/case/thorough/`` makes their inputs."""

from numdiff.capture.kernel import Kernel
from numdiff.capture.plan.sweep import SweepPoint, is_excluded, variation_axis
from numdiff.capture_options import CaptureOptions
from numdiff.errors import unknown
from numdiff.snapshot.manifest import Variation

NONE = "none"  # After ``--set variation=``: only the cases themselves, with the checks of ``--thorough``.
_RESIZED_AXES = 4

# Those that keep a case's shapes and strides come first, so that they can share its compiled graph.
_NAMES_BY_KIND = {
    "values": (
        *("large", "small", "offset", "masked_rows", "huge", "tiny", "quotients"),
        *("infinities", "signed_zeros", "ties", "nans", "subnormals", "huge_integers", "unit_scalars"),
    ),
    "layout": (
        *("transposed", "sliced", "misaligned", "channels_last", "expanded"),
        *("first_transposed", "last_transposed", "first_channels_last", "last_channels_last"),
        *("out_sliced", "out_transposed"),
    ),
    "overlap": ("same_as_first", "same_as_last", "overlapping", "out_is_operand"),
    "size": (
        *(f"axis{axis}_{size}" for axis in range(_RESIZED_AXES) for size in ("1", "3", "long")),
        "equal_axes_1",
        "equal_axes_3",
    ),
    "history": ("after_other_values", "after_other_shapes", "before_another_call"),
    "gradients": ("gradients",),
}
KINDS = {name: kind for kind, names in _NAMES_BY_KIND.items() for name in names}


def variations_of(kernel: Kernel, point: SweepPoint, request: CaptureOptions) -> list[Variation]:
    """Return the variations of one case that the options choose, and the kernel does not exclude."""
    if not request.thorough:
        return []
    axis = variation_axis(point.texts)
    typed = (request.inherited_axes | request.axes).get(axis)
    names = _chosen(typed) if typed else KINDS
    return [
        Variation(axis, name, KINDS[name])
        for name in KINDS
        if name in names and not is_excluded(kernel, point.values, name)
    ]


def _chosen(texts: list[str]) -> set[str]:
    """Return the variations that some ``--set`` texts name, one by one or by their kind."""
    names: set[str] = set()
    for word in (word.strip().strip("'\"").lower() for text in texts for word in text.split(",")):
        if word not in (*KINDS, *_NAMES_BY_KIND, NONE):
            raise unknown("variation", word, [*KINDS, *_NAMES_BY_KIND, NONE])
        names.update(_NAMES_BY_KIND.get(word, [word]))
    return names
