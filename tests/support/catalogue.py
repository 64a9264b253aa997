"""Call the built-in kernels directly, without a capture."""

import importlib
import itertools

import torch

import numdiff

UNQUANTISED = [
    "softmax",
    "matmul",
    "layer_norm",
    "flash_attention",
    "jagged_sum",
    "rms_norm",
    "cross_entropy",
    "addmm",
]
OPERATORS = [*UNQUANTISED, "float8_linear"]


def kernel_named(name):
    return getattr(importlib.import_module(f"numdiff.kernels.{name}"), name)


def cases_of(sweep):
    if isinstance(sweep, dict):
        return [dict(zip(sweep, values, strict=True)) for values in itertools.product(*sweep.values())]
    return list(sweep)


def inputs_of(kernel, case):
    return kernel.inputs(**case, rng=numdiff.Rng(kernel.name))


def changed(inputs, change):
    """Fresh leaves, made by ``change`` from each tensor or from a jagged one's values."""

    def leaf(value):
        if not torch.is_tensor(value):
            return value
        if not value.is_nested:
            return change(value.detach()).requires_grad_(value.requires_grad)
        values = change(value.values().detach())
        offsets = value.offsets().to(values.device)
        return torch.nested.nested_tensor_from_jagged(values, offsets).requires_grad_()

    return {name: leaf(value) for name, value in inputs.items()}


def widened(tensor):
    return tensor.double() if tensor.is_floating_point() else tensor


def scattered(tensor):
    """The same values with the axes in reverse order in memory, gaps between them, and a misaligned start."""
    room = tensor.new_full((*reversed(tensor.shape), 2), torch.nan if tensor.is_floating_point() else -7)
    return room[..., 1].permute(*reversed(range(tensor.ndim))).copy_(tensor)


def random_upstream(output):
    """Exact in every float dtype, so that a backend and its reference get the same values."""
    return numdiff.Rng("upstream").normal(output.shape, dtype=torch.bfloat16).half().to(output)


def results_of(backend, inputs, upstream=random_upstream):
    """The first output and each gradient, by name, as float64 on the CPU."""
    output = backend(**inputs)
    output = output[0] if isinstance(output, tuple) else output
    output = torch.view_as_real(output) if output.is_complex() else output
    results = {"output": output.detach()}
    leaves = {name: value for name, value in inputs.items() if getattr(value, "requires_grad", False)}
    if leaves:
        grads = torch.autograd.grad(output, list(leaves.values()), upstream(output))
        results |= {f"grad.{name}": grad for name, grad in zip(leaves, grads, strict=True)}
    return {
        name: (value.values() if value.is_nested else value).cpu().double() for name, value in results.items()
    }


def relative_error(value, reference):
    """In the 2-norm; against a reference of zeros, only zeros have a finite error."""
    assert value.shape == reference.shape
    return 0.0 if torch.equal(value, reference) else float((value - reference).norm() / reference.norm())


def scattered_upstream(output):
    return scattered(random_upstream(output))


def errors_of(kernel, backend, case, *, device="cpu", layout=torch.clone, upstream=random_upstream):
    """Each result's error against the float64 reference, in steps of the case's dtype."""
    inputs = changed(inputs_of(kernel, case), lambda tensor: tensor.to(device))
    reference = results_of(kernel.reference or kernel.backends["eager"], changed(inputs, widened), upstream)
    results = results_of(kernel.backends[backend], changed(inputs, layout), upstream)
    step = torch.finfo(case["dtype"]).eps if case["dtype"].is_floating_point else 1
    return {name: relative_error(results[name], reference[name]) / step for name in reference}


def within_rounding(errors, dtype):
    """One rounding is 0.21 steps. Float32 also shows the error of its sums, which narrower types hide."""
    return all(error <= (16 if str(dtype) == "torch.float32" else 3) for error in errors.values())
