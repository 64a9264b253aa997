"""The lines that a graph is made of, and turning a graph's source into a function."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

import numdiff


@dataclass(frozen=True)
class Form:
    """One kind of step. In its text, `{0}` and `{1}` are its operands."""

    text: str
    writes: bool = False  # It is a statement that changes `{0}` in place.
    blurs: bool = False  # Correct backends may disagree on which of its results are equal, or larger.
    jumps: bool = False  # It or its gradient is not continuous, so its operands must not be blurred.
    freezes: bool = False  # Its result overlaps itself, or is a view only in some layouts and dtypes.


def _forms(*texts: str, **properties: bool) -> list[Form]:
    return [Form(text, **properties) for text in texts]


# A step first draws one of these groups, and then a form in it.
GROUPS = {
    "elementwise": [
        *_forms("-{0}", "{0} * 1", "{0} + 0", "{0} / 1.0", "{0} * 0.5 + 1", "1 - {0}", "{0}.square()"),
        *_forms("{0}.sin()", "{0}.clone()", "F.dropout({0} * 2, 0.5, training=False)"),
        *_forms("{0}.tanh()", "{0}.sigmoid()", "F.gelu({0})", "F.silu({0})", "F.softplus({0})", blurs=True),
        *_forms("({0}.square() + 1).rsqrt()", "{0}.square().log1p()", "{0}.erf()", blurs=True),
        *_forms("{0}.relu()", "{0}.abs()", "{0}.clamp(-0.5, 0.75)", "{0}.floor()", "{0}.frac()", jumps=True),
        *_forms("{0}.fmod(0.75)", "{0} % 0.75", "{0}.sign()", jumps=True),
    ],
    "binary": [
        *_forms("{0} + {1}", "{0} - {1}", "{0} * {1}", "{0} + {1}.t()", "{0}.t() * {1}"),
        *_forms("{0} / ({1}.square() + 1)", "torch.cat([{0}, {1}])", "torch.cat([{0}, {1}], -1)"),
        *_forms("torch.maximum({0}, {1})", "torch.where({0} > 0, {0}, {1})", jumps=True),
        *_forms("{0}.masked_fill({1} > 0.5, 2.0)", jumps=True),
        *_forms("{0} @ {1}.to({0}.dtype)", blurs=True),
    ],
    "view": [
        *_forms("{0}.t()", "{0}[1:]", "{0}[..., :-1]", "{0}[..., ::2]", "{0}[0]", "{0}[..., -1]", "{0}[:]"),
        *_forms("{0}.diagonal()", "{0}.chunk(2, -1)[0]", "{0}.unsqueeze(0)"),
        *_forms("{0}.flatten()", "{0}.contiguous()", "{0}.reshape({0}.shape[::-1])", freezes=True),
        *_forms("{0}[:1].expand_as({0})", "{0}.unfold(-1, 2, 1)", freezes=True),
    ],
    "copy": [
        *_forms("{0}.flip(-1)", "{0}.roll(1, 0)", "{0}.roll(-3, -1)", "{0}.tril()", "{0}.repeat(2, 1)"),
        *_forms("F.pad({0}, (1, 2))", "{0}[[0, -1, 0]]", "{0}.repeat_interleave(2, -1)"),
    ],
    "cast": [
        *_forms("{0}.bfloat16()", "{0}.half()", "{0}.bfloat16().to({0}.dtype)", blurs=True, freezes=True),
        *_forms("{0}.float()", "{0}.double()", "{0}.to({1}.dtype)", freezes=True),
        *_forms("({0} * 4).int().to({0}.dtype)", "({0} > 0).to({0}.dtype)", jumps=True),
    ],
    "reduction": [
        *_forms("{0}.sum(0)", "{0}.sum(-1, keepdim=True)", "{0}.mean(-1)", "{0}.mean()", blurs=True),
        *_forms("{0}.var(-1, keepdim=True, correction=0)", "{0}.logsumexp(0)", "{0}.cumsum(-1)", blurs=True),
        *_forms("{0}.softmax(-1)", "{0}.log_softmax(0)", "F.layer_norm({0}, {0}.shape[-1:])", blurs=True),
        *_forms("{0}.amax(0)", "{0}.amin(-1, keepdim=True)", "{0}.max(-1).values", jumps=True),
        *_forms("{0}.max(-1).indices", "{0}.argmax(0)", "{0}.argmin()", "({0} > 0).sum(-1)", jumps=True),
    ],
    "in place": [
        *_forms("{0}.add_({1})", "{0}.mul_({1})", "{0}.copy_({1})", "{0}.mul_(2)", "{0} += {0}", writes=True),
        *_forms("{0}[0] = 1.5", "{0}[..., ::2].neg_()", "{0}[1:] = {0}[:-1].clone()", writes=True),
        *_forms(
            "{0}.copy_({0}.flip(0))", "{0}[..., -1] += {0}[..., 0].clone()", "{0}[[0, -1]] = 0.5", writes=True
        ),
        *_forms("{0}.clamp_(min=0)", "{0}.masked_fill_({1} > 0, -1.0)", writes=True, jumps=True),
    ],
}

_NAME = "[a-z]"
_STEP = "|".join(
    ("" if form.writes else f"{_NAME} = ") + _NAME.join(map(re.escape, re.split(r"\{\d\}", form.text)))
    for forms in GROUPS.values()
    for form in forms
)
_RESULT = f'"{_NAME}": {_NAME}'
_GRAPH = re.compile(
    rf"def graph\({_NAME}(?:, {_NAME})*\):\n(?:    (?:{_STEP})(?:  # step {_NAME})?\n)*"
    rf"    return \{{{_RESULT}(?:, {_RESULT})*\}}\n"
)


def namespace() -> dict[str, Any]:
    """Return the global names that steps use."""
    return {"__name__": __name__, "torch": torch, "F": torch.nn.functional}


@functools.lru_cache(maxsize=1)
def function_of(source: str) -> Callable[..., Any]:
    """Return a graph as a function. A replay takes the source from a snapshot, so only known lines are run."""
    if not _GRAPH.fullmatch(source):
        raise numdiff.NumdiffError(
            "the stored source is not run, since it is no graph that this numdiff generates"
        )
    names = namespace()
    exec(compile(source, "<graph>", "exec"), names)
    return names["graph"]
