"""The operators whose results cannot simply be compared element by element, by their names in `op_db`."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_UNINITIALISED = (
    *("empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"),
    *("resize_", "resize_as_"),
    *("torch.ops.aten._flash_attention_forward", "torch.ops.aten._efficient_attention_forward"),
)
SKIPPED = {
    **dict.fromkeys(_UNINITIALISED, "it returns uninitialised memory"),
    "as_strided.partial_views": "it reads memory outside its input, which a snapshot does not store",
    **dict.fromkeys(
        (f"nn.functional.max_unpool{axes}d" for axes in (1, 2, 3)),
        "its samples repeat indices, which has no defined result; those of the .grad entry do not",
    ),
}
NO_REFERENCE = {
    **dict.fromkeys(("hash_tensor", "nextafter"), "its result depends on the dtype's own bits"),
    "torch._scaled_mm": "it takes only 8-bit floats",
}
# The database lists these on a CPU, or with `out=`, and torch's own tests then leave that out.
CUDA_ONLY = re.compile(r"jiterator_.*")
WITHOUT_OUT = {"_batch_norm_with_update", "histogramdd"}
# Their samples hold one triangle of a matrix, and their gradient's formula needs both. So they get no gradients.
HERMITIAN = re.compile(r".*\.hermitian")
# The variations of `--thorough` that change what an operator's inputs mean. Both are regular expressions.
UNFIT_VARIATIONS = {
    "as_strided.*": ".*",  # They address memory by their own strides.
    ".*_polynomial_.*": "large|huge|quotients|infinities|nans",  # The second input is a degree.
    ".*(polygamma|zeta).*": "huge|quotients",  # They take a step for each unit of a negative input.
    # Their error goes with the largest element of the matrix, so it swamps the small ones.
    r"(linalg\.)?(eig|svd|qr|geqrf|p?inv|lstsq|cond|matrix_rank).*": "large|huge|quotients",
    "_segment_reduce.*|.*embedding_bag": "axis.*",  # Their offsets would not fit the input, and go unchecked.
    # A power or a product overflows on the way, as torch's manual says of `round`.
    r"round\.decimals.*|addc(div|mul)|.*(dist|distance|triplet_margin_loss)": "huge|tiny|quotients",
    r"(masked\.|linalg\.vector_|re)?norm|.*normalize|linalg\.norm": "huge|tiny|quotients",
    r"(masked\.)?(cum)?prod": "large|offset",
    ".*batch_norm.*": "same_as.*|overlapping",  # They would write their running statistics over another input.
    HERMITIAN.pattern: "gradients",
    ".*grid_sample.*": "small|tiny",  # The grid holds coordinates, which are added to the image's centre.
}
# They add up or count many values. A very long axis costs as much as all other variations, and only these get one.
ACCUMULATING = re.compile(
    r"sum|mean|\b(cum)?prod|\bvar(_mean)?\b|\bstd|norm(?!al\b)|loss|entropy|kl_div|softm|dot\b|m[mv]\b|matmul|inner"
    r"|dist|cov|corrcoef|trape?z|count|histc|argm|_add\b|adaptive_avg|cosine_similarity|functional\.linear$"
)

# Their inputs are sorted, positive definite or factorised, which random values of another length would not be.
NOT_LENGTHENED = {
    "combinations",  # Its work grows with the fourth power of the length.
    *("bucketize", "searchsorted", "histogram", "histogramdd", "nn.functional.ctc_loss"),
    *("cholesky", "cholesky_inverse", "cholesky_solve", "linalg.cholesky", "linalg.cholesky_ex"),
    *("linalg.eigh", "linalg.eigvalsh", "linalg.pinv.hermitian", "linalg.matrix_rank.hermitian"),
    *("linalg.pinv.singular", "linalg.householder_product", "ormqr", "matrix_exp", "logdet"),
    *(
        "lu_solve",
        "lu_unpack",
        "linalg.lu_solve",
        "linalg.ldl_solve",
        "linalg.ldl_factor",
        "linalg.ldl_factor_ex",
    ),
    *("triangular_solve", "linalg.solve_triangular"),
}


def _singular_values(u: Tensor, s: Tensor, vh: Tensor) -> dict[str, Tensor]:
    """Singular vectors have no fixed sign, but the product of the factors does."""
    rank = s.shape[-1]
    return {"s": s, "product": (u[..., :rank] * s.unsqueeze(-2)) @ vh[..., :rank, :]}


def _eigenvalues(values: Tensor, *_: Any, **__: Any) -> dict[str, Tensor]:
    """The eigenvalues of a general matrix come in no fixed order."""
    return {"real": values.real.sort().values, "imag": values.imag.sort().values}


def _eig(result: Any, *_: Any, **__: Any) -> dict[str, Tensor]:
    values, vectors = result
    product = torch.linalg.solve(vectors, vectors * values.unsqueeze(-2), left=False)
    return {**_eigenvalues(values), "product": product}


def _eigh(result: Any, *_: Any, **__: Any) -> dict[str, Tensor]:
    values, vectors = result
    return {"values": values, "product": (vectors * values.unsqueeze(-2)) @ vectors.mH}


def _qr(result: Any, *_: Any, **__: Any) -> dict[str, Tensor]:
    """Each row of R has no fixed sign. In the mode "r" there is no Q."""
    q, r = result
    return {"gram": r.mH @ r} | ({"product": q @ r} if q.dim() > 1 else {})


def _selected(input: Tensor, indices: Tensor, dim: int) -> Tensor:
    """Any of several equal elements may be chosen, so an index is replaced by the element that it points to."""
    if not input.dim():
        return indices
    return input.detach().gather(dim, indices if indices.dim() == input.dim() else indices.unsqueeze(dim))


def _selection(place: int) -> Callable[..., Any]:
    """Return the form for an operator that gives values and indices, and takes `dim` at this place after its input."""

    def form(result: Any, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        if isinstance(result, Tensor):
            return result
        dim = args[place] if len(args) > place else kwargs.get("dim", -1)
        return {"values": result[0], "selected": _selected(input, result[1], dim)}

    return form


def _topk(
    result: Any, input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Any:
    found = _selection(0)(result, input, dim)
    return found if sorted else {name: each.sort(dim).values for name, each in found.items()}


def _argsort(
    result: Tensor, input: Tensor, dim: int = -1, *_: Any, stable: bool = False, **__: Any
) -> Tensor:
    return result if stable else _selected(input, result, dim)


def _sort(result: Any, input: Tensor, dim: int = -1, *_: Any, stable: bool = False, **__: Any) -> Any:
    return result if stable else _selection(0)(result, input, dim)


# Each gets the result and then the call's arguments, and returns what every correct implementation agrees on.
WELL_DEFINED: dict[str, Callable[..., Any]] = {
    "svd": lambda result, *_, **__: _singular_values(result[0], result[1], result[2].mH),
    "linalg.svd": lambda result, *_, **__: _singular_values(*result),
    "linalg.eig": _eig,
    "linalg.eigvals": _eigenvalues,
    "linalg.eigh": _eigh,
    **dict.fromkeys(("qr", "linalg.qr"), _qr),
    **dict.fromkeys(("median", "nanmedian", "mode"), _selection(0)),
    "kthvalue": _selection(1),
    "topk": _topk,
    "sort": _sort,
    "argsort": _argsort,
}
