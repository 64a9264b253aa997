"""Holding a function to its plain PyTorch twin, in one process and in one line of a test."""

import inspect
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import wraps
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from numdiff.api.tensors import failure_message
from numdiff.capture.case.running import WorkerContext, WorkerLost, run_case
from numdiff.capture.environment import flags
from numdiff.capture.kernel import Kernel
from numdiff.capture.leaves import flatten
from numdiff.capture.modules import module_of, state_of
from numdiff.capture.plan.cases import describe_kernel, plan_tasks
from numdiff.capture_options import CaptureOptions
from numdiff.compat import torch_private
from numdiff.errors import NumdiffError
from numdiff.judge.modes.verify import verify_snapshot
from numdiff.judge.pairs import RunPair, reference_of
from numdiff.judge.pipeline import judge_pair
from numdiff.judge.policy.rules import Policy
from numdiff.judge.results import Finding
from numdiff.recording.state import Generators
from numdiff.snapshot.ids import EAGER, is_upstream, is_weight
from numdiff.snapshot.manifest import FORMAT, NO_RUN, Case, Manifest, Stage
from numdiff.snapshot.reader import Snapshot
from numdiff.snapshot.storage.folder import LocalFolder
from numdiff.text import counted

_CANDIDATE = "candidate"
_OUTSIDE = (
    "the gradients of {} outside the arguments were not tested: "
    "pass each tensor or module that requires a gradient as an argument"
)


def assert_equivalent(
    candidate: Callable[..., Any], plain: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> None:
    """Raise ``AssertionError`` unless ``candidate`` computes what ``plain`` does, up to rounding noise.

    Both are called as ``function(*args, **kwargs)``, on copies of the arguments. If an argument or a module's
    parameter requires a gradient, the backward pass is tested too. ``plain`` is also run in float64 for the true
    values, and under random rounding to measure their noise. No tolerance is needed, and no policy file is read.

    >>> numdiff.assert_equivalent(fused_rms_norm, plain_rms_norm, x.requires_grad_(), weight, eps=1e-6)

    Args:
        candidate: The function or module under test, such as a Triton kernel's wrapper.
        plain: The same computation in PyTorch's own operators. If both are modules, weights with one name are shared.
    """
    __tracebackhide__ = True
    for label, function in (("candidate", candidate), ("plain", plain)):
        if not callable(function):
            raise NumdiffError(f"{label} must be a function or a module, not a {type(function).__name__}")
    raised: list[Exception] = []
    leaves = _OutsideLeaves()
    names = _argument_names(plain, len(args), list(kwargs))
    inputs = dict(zip(names, [*args, *kwargs.values()], strict=True))

    def as_backend(function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function, assigned=(), updated=())
        def call(**given: Any) -> Any:
            values = [given[name] for name in names]
            try:
                result = function(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))
            except Exception as error:
                raised.append(error)
                raise
            leaves.find(result)
            return result

        return call

    name = getattr(candidate, "__name__", type(candidate).__name__).replace("/", "_").strip() or _CANDIDATE
    kernel = Kernel(
        name, inputs=lambda: inputs, backends={EAGER: as_backend(plain), _CANDIDATE: as_backend(candidate)}
    )
    try:
        snapshot = _capture(kernel, _device_of(inputs, plain, candidate))
    finally:
        outside = leaves.restore()
    (case,) = snapshot.manifest.cases
    if case.inputs.failure:
        raise NumdiffError(f"the arguments cannot be copied: {case.inputs.failure.message}")
    # The backends run first, so an exception in either forward pass is the first that was raised.
    if raised and any(run.stopped_before("output") for run in case.backends.values()):
        raise raised[0]
    result = verify_snapshot(snapshot, Policy())
    # The plain code is not under test, except that nothing can be judged past its crash.
    findings = [each for each in result.findings if each.backend != EAGER or each.verdict == "error"]
    findings = [_against_plain(snapshot, each) if each.gap == "inconclusive" else each for each in findings]
    result = replace(result, findings=findings)
    if outside:
        warnings.warn(_OUTSIDE.format(counted(outside, "tensor")), stacklevel=2)
    if not result.passed:
        raise AssertionError(failure_message(result, []))
    for warning in (
        *(f"{each.id}: {text}" for each in findings for text in each.warnings),
        *_why_no_noise(case),
    ):
        warnings.warn(warning, stacklevel=2)


def _against_plain(snapshot: Snapshot, finding: Finding) -> Finding:
    """Judge a result as ``compare`` would. That the plain code is itself far from the true values is no matter here."""
    if finding.name is None:
        return finding
    old, new = (snapshot.run(finding.origin._replace(backend=each), each) for each in (EAGER, _CANDIDATE))
    runs = RunPair(finding.origin.leaf(None), old, new, reference_of(snapshot, snapshot.case(finding.origin)))
    return replace(judge_pair(runs.pair(finding.name)), against=EAGER)


def _why_no_noise(case: Case) -> Iterator[str]:
    reference = case.reference or NO_RUN
    reasons = {entry.no_noise for entry in reference.tensors.values()} | {
        reference.stop_reason("its float64 run")
    }
    for reason in sorted(filter(None, reasons)):
        yield f"the noise of the plain code was assumed, and not measured: {reason}"


class _OutsideLeaves:
    """Finds the tensors that get a gradient but are no copies, such as a weight that a function closes over."""

    def __init__(self) -> None:
        self._gradients = WeakIdKeyDictionary()  # What each leaf had before. The copies soon drop out.
        self._outside: dict[int, torch.Tensor] = {}

    def find(self, result: Any) -> None:
        """Note the leaves of a result's graph. Each call has its own copies, so only outside ones are seen twice."""
        outputs = flatten({"result": result}).tensors.values()
        nodes = {each.grad_fn for each in outputs if isinstance(each, torch.Tensor)} - {None}
        waiting = list(nodes)
        while waiting:
            node = waiting.pop()
            if (leaf := torch_private.accumulated_leaf(node)) is not None and leaf in self._gradients:
                self._outside[id(leaf)] = leaf
            elif leaf is not None:
                self._gradients[leaf] = None if leaf.grad is None else leaf.grad.clone()
            further = {each for each, _ in node.next_functions} - {None} - nodes
            nodes |= further
            waiting += further

    def restore(self) -> int:
        """Put back the gradients that those tensors had, and return how many there are."""
        for leaf in self._outside.values():
            leaf.grad = self._gradients[leaf]
        return len(self._outside)


def _argument_names(plain: Callable[..., Any], positional: int, keywords: list[str]) -> list[str]:
    """Return a distinct name for each argument, by which the report calls it and its gradient."""
    try:
        parameters = inspect.signature(
            plain.forward if isinstance(plain, torch.nn.Module) else plain
        ).parameters
    except (TypeError, ValueError):
        parameters = {}  # type: ignore[assignment]
    known = [each.name for each in parameters.values() if each.kind <= each.POSITIONAL_OR_KEYWORD]
    names: list[str] = []
    for name in [*(known[at] if at < len(known) else f"arg{at}" for at in range(positional)), *keywords]:
        while name in names or is_upstream(name) or is_weight(name):
            name += "_"
        names.append(name)
    return names


def _device_of(inputs: dict[str, Any], *functions: Callable[..., Any]) -> torch.device:
    """Return the accelerator that holds an argument or a weight, or else the CPU."""
    leaves = flatten(inputs)
    modules = (each for each in map(module_of, [*functions, *leaves.objects.values()]) if each is not None)
    tensors = [*leaves.tensors.values(), *(each for module in modules for each in state_of(module).values())]
    devices = (each.device for each in tensors if isinstance(each, torch.Tensor))
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


class _NoSteps:
    """No supervisor watches this process."""

    def begin(self, name: str, stage: Stage, *, large: bool) -> None:
        pass

    def end(self) -> None:
        pass


def _capture(kernel: Kernel, device: torch.device) -> Snapshot:
    """Run the kernel's one case in this process, and leave the random number generators as they were."""
    options = CaptureOptions(code=False)
    (task,) = plan_tasks([kernel], options, on_cpu=device.type == "cpu")
    generators = Generators.now()
    try:
        case, store = run_case(task, WorkerContext(options, device, flags(), _NoSteps(), own_process=False))
    except WorkerLost as lost:
        raise AssertionError(lost.failure.describe("a function")) from None
    finally:
        generators.restore()
    manifest = Manifest(
        FORMAT, complete=True, kernels={kernel.name: describe_kernel(kernel, "")}, cases=[case]
    )
    return Snapshot("memory", manifest, store, LocalFolder(""))
