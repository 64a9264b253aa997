"""What a snapshot says about the cases that ``--thorough`` added."""

from numdiff.snapshot.ids import EAGER, case_identity, case_key
from numdiff.snapshot.manifest import Case, Run, Variation

# What each variation of values does to the inputs, and then what each other kind does.
_DESCRIPTIONS = {
    "large": "values of 20 to 1,000, where an exponential may overflow",
    "huge": "values up to the dtype's largest, where a square or a cast to an integer may overflow",
    "small": "values scaled down, where an epsilon matters",
    "tiny": "values scaled so far down that their squares underflow",
    "subnormals": "values around the smallest normal one",
    "quotients": "a first input that is far larger than the others",
    "infinities": "some infinite values",
    "nans": "some NaN values",
    "signed_zeros": "zeros of both signs",
    "ties": "many equal values",
    "offset": "values whose mean is far larger than their spread",
    "masked_rows": "rows that are fully or mostly masked",
    "huge_integers": "integers up to the dtype's largest, where a sum, a product or a cast may overflow",
    "unit_scalars": "1.0 for each Python float",
    "before_another_call": "the same values, with another call before the results are read",
    "layout": "the same values with other strides or another alignment",
    "overlap": "tensors that share memory",
    "size": "another size along an axis",
    "history": "the same values, after other calls",
    "gradients": "the same values, requiring gradients",
}


def describe_variation(variation: Variation) -> str:
    """Return in a few words what a variation's inputs are like."""
    said = _DESCRIPTIONS.get(variation.name) or _DESCRIPTIONS.get(variation.kind)
    return f"the variation {variation.name}" + f": {said}" * bool(said)


def is_torch_code(backend: str, run: Run) -> bool:
    """Return whether a run is of PyTorch's own operators, eager or compiled by Inductor, and no handwritten kernel."""
    compiled = run.code is not None and any(each.kind == "inductor" for each in run.code.kernels)
    return (backend == EAGER or compiled) and not run.triton


def is_long(variation: Variation | None) -> bool:
    """Return whether a variation makes an axis very long."""
    return variation is not None and variation.name.endswith("_long")


def base_identity(case: Case) -> str:
    """Return the identity of the case that this one varies, or its own if it is no variation."""
    axis = case.inputs.variation.axis if case.inputs.variation else None
    return case_identity(
        case.kernel, case_key({name: text for name, text in case.params.items() if name != axis})
    )
