"""The variations that keep a case's values, and lay them out otherwise in memory or make two inputs share it."""

import inspect
import math
from dataclasses import replace

import torch

from numdiff.capture.case.inputs import CaseInputs
from numdiff.capture.case.thorough.editing import (
    Inapplicable,
    arguments,
    copied,
    values_of,
    with_details,
    with_entries,
    with_values,
)
from numdiff.capture.case.thorough.trials import EQUAL, PlainCode, distance
from numdiff.capture.case.thorough.values import meaning_of
from numdiff.capture.kernel import functions_of
from numdiff.capture.plan.cases import with_layout
from numdiff.capture.poison import poison_byte
from numdiff.dtypes import DTYPES
from numdiff.snapshot.ids import MUTATED, OUTPUT
from numdiff.snapshot.manifest import Entry

OUT = "out"


def _dense(inputs: CaseInputs) -> dict[str, Entry]:
    """Return the arguments whose layout can be chosen."""
    entries = arguments(inputs).items()
    return {name: each for name, each in entries if each.layout == "strided" and DTYPES[each.dtype].bits >= 8}


def _is_contiguous(entry: Entry) -> bool:
    steps = zip(entry.shape, entry.stride or [], with_layout(entry, "contiguous").stride or [], strict=False)
    return not entry.offset and all(size == 1 or own == plain for size, own, plain in steps)


def in_other_layout(plain: PlainCode, name: str) -> CaseInputs:
    """Return the inputs of one variation of the layout. Raises ``Inapplicable``."""
    which, _, layout = name.partition("_")
    if name == "expanded":
        return _expanded(plain)
    if which == OUT:
        plain = with_out(plain)
    entries = _dense(plain.base)
    able = [each for each, entry in entries.items() if not _is_contiguous(with_layout(entry, layout))]
    # With one such input, only a contiguous upstream gradient makes this differ from the layout for all.
    has_upstream = plain.backward and any(each.requires_grad for each in plain.base.run.tensors.values())
    first, last = able[:1] if len(able) > 1 or has_upstream else [], able[1:][-1:]
    chosen = {"first": first, "last": last, OUT: plain.written}.get(which)
    layouts = dict.fromkeys(entries, name) if chosen is None else dict.fromkeys(chosen, layout)
    changed = {each: with_layout(entry, layouts.get(each, "contiguous")) for each, entry in entries.items()}
    if all(map(_is_contiguous, changed.values())):
        raise Inapplicable("no input can be laid out so")
    return with_entries(plain.base, changed)


def _expanded(plain: PlainCode) -> CaseInputs:
    """Repeat the first slice of the last floating-point matrix that is only read, with a stride of 0."""
    base, written = plain.base, plain.written
    for name, entry in reversed(_dense(base).items()):
        values = values_of(base, name)
        meaning = meaning_of(values)
        if name in written or values.dim() < 2 or len(values) < 2 or meaning is None or meaning.structured:
            continue
        inputs = with_values(base, {name: values[:1].expand(values.shape)})
        entry = with_layout(entry, "contiguous")
        inputs = with_entries(inputs, {name: replace(entry, stride=[0, *(entry.stride or [])[1:]])})
        if plain.accepts(inputs, backward=False):  # Equal rows make gradients cancel, and maxima tie.
            return with_details(inputs, backward=False)
    raise Inapplicable("no input can be laid out so")


def contiguous(inputs: CaseInputs) -> CaseInputs:
    """Return the same values, with each input and upstream gradient that owns its memory laid out contiguously."""
    plain = copied(inputs, upstream=True)
    own = _dense(inputs).keys() | (inputs.run.tensors.keys() - copied(inputs).run.tensors.keys())
    plain.run.tensors.update({name: with_layout(plain.run.tensors[name], "contiguous") for name in own})
    return replace(plain, run=replace(plain.run, variation=None))


def with_out(plain: PlainCode) -> PlainCode:
    """Return the code with a tensor for ``out``, if every function has such a parameter and no input fills it."""
    base, kernel = plain.base, plain.base.task.kernel
    output = plain.forward.results.get(OUTPUT)
    is_free = base.run.values.get(OUT, base.run.tree.get(OUT)) is None
    if output is None or not is_free or not all(map(_takes_out, functions_of(kernel))):
        return plain
    # Autograd refuses ``out=``.
    inputs = with_entries(
        base, {name: replace(each, requires_grad=False) for name, each in base.run.tensors.items()}
    )
    out = torch.empty(output.shape, dtype=output.dtype, device="cpu")
    out.untyped_storage().fill_(poison_byte(str(output.dtype).removeprefix("torch.")))
    inputs.add(OUT, out)
    inputs.run.tree[OUT] = OUT
    inputs.run.values.pop(OUT, None)
    return plain.on(inputs)


def _takes_out(function: object) -> bool:
    try:
        return OUT in inspect.signature(function).parameters  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return False


def with_shared_memory(plain: PlainCode, name: str) -> CaseInputs:
    """Return the inputs with one that lies in another's memory. If the kernel writes to an input, it is that one."""
    if name == "out_is_operand":  # The inputs stay. As in any overlap, the reference computes from copies.
        if not plain.forward.mode.overwrites_operand:
            raise Inapplicable("no operator is given one of its operands as out=")
        return with_details(plain.base, backward=False)
    plain = with_out(plain)
    base, entries, shifted = plain.base, _dense(plain.base), name == "overlapping"
    pairs = [
        (target, source)
        for target in [each for each in plain.written if each in entries] or list(reversed(entries))
        for source in entries
        if source not in (target, *plain.written) and _can_share(plain, target, source, shifted=shifted)
    ]
    pairs = [pair for pair in pairs if pair[0] == pairs[0][0]]
    if len(pairs) < (2 if name == "same_as_last" else 1):
        raise Inapplicable("no two inputs can share their memory")
    target, source = pairs[-1 if name == "same_as_last" else 0]
    apart, shared = _shifted(base, target, source) if shifted else _identical(base, target, source)
    together = plain.run(shared, shaken=False)  # An exception here rejects the inputs.
    if not plain.accepts(apart, backward=False):
        raise Inapplicable("no two inputs can share their memory")
    # Where the result depends on the order of reading and writing, a fused kernel need not follow PyTorch's.
    alone = plain.run(apart, shaken=False).results
    ordered = any(
        each not in together.results or distance(together.results[each], result) != EQUAL
        for each, result in alone.items()
        if each != f"{MUTATED}.{source}"
    )
    return with_details(shared, backward=False, torch_only=ordered or (shifted and target in plain.written))


def _can_share(plain: PlainCode, target: str, source: str, *, shifted: bool) -> bool:
    """Return whether the source's values mean the same in the target's place."""
    one, other = (values_of(plain.base, name) for name in (target, source))
    if one.dtype != other.dtype or (
        min(one.numel(), other.numel()) < 2 if shifted else one.shape != other.shape
    ):
        return False
    mine, theirs = meaning_of(one), meaning_of(other)
    if plain.is_pointwise or (mine is None and target in plain.written):
        return True
    return mine is not None and mine == theirs and not (shifted and mine.structured)


def _identical(base: CaseInputs, target: str, source: str) -> tuple[CaseInputs, CaseInputs]:
    """Return the inputs with the source's values in the target: once in its own memory, and once as the same tensor."""
    apart = with_values(base, {target: values_of(base, source)})
    entries = apart.run.tensors
    own = replace(
        entries[source], requires_grad=entries[source].requires_grad and entries[target].requires_grad
    )
    same = replace(own, key=entries[target].key, same_as=source)
    copies = {name: replace(same, key=each.key) for name, each in entries.items() if each.same_as == target}
    return apart, with_entries(apart, {source: own, target: same, **copies})


def _shifted(base: CaseInputs, target: str, source: str) -> tuple[CaseInputs, CaseInputs]:
    """Do as ``_identical`` does, with a target that begins one row after the source does."""
    first, second = values_of(base, source), values_of(base, target)
    shift = first.shape[-1] if first.numel() > first.shape[-1] else 1
    shared = first.flatten()[shift : shift + second.numel()]
    values = torch.cat([shared, second.flatten()[len(shared) :]]).view(second.shape)
    apart = with_values(base, {target: values})
    storage = 1 + max((each.storage or 0 for each in base.run.tensors.values()), default=0)
    size = max(first.numel(), shift + math.prod(second.shape)) * first.element_size()
    entries = {
        name: replace(
            with_layout(apart.run.tensors[name], "contiguous"),
            offset=offset,
            storage=storage,
            storage_bytes=size,
        )
        for name, offset in ((source, 0), (target, shift))
    }
    return apart, with_entries(apart, entries)
