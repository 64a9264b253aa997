"""What a snapshot says about the cases that ``--thorough`` added."""

from numdiff.snapshot.ids import EAGER, case_identity, case_key
from numdiff.snapshot.manifest import Case, Run, Variation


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
