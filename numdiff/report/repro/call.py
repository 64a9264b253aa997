"""The lines of a script that rebuild a case's inputs and call its backend.

Every name and value from a snapshot goes through ``literal``, so that it stays data.
"""

import copy
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from keyword import iskeyword
from typing import Any

from numdiff.arrays import Array
from numdiff.errors import NumdiffError
from numdiff.snapshot.ids import (
    GRAD,
    GRAD_BROADCAST,
    IN_BROADCAST,
    MUTATED,
    OUTPUT,
    PARAM,
    is_upstream,
    is_weight,
)
from numdiff.snapshot.manifest import Case, Entry, OtherCall
from numdiff.snapshot.reader import Snapshot


def literal(value: Any) -> str:
    """Python's own spelling, in ASCII."""
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    text = ascii(value)
    return text if '"' in text or "\\" in text else text.replace("'", '"')


def _compressed(text: str, entry: Entry) -> str:
    if entry.parts["indices"].shape[0] > 2:
        raise NumdiffError(f"a script cannot make {entry.key!r} again: it is a batch of sparse matrices")
    layout = f"getattr(torch, {literal(entry.layout)})"
    return f"{text}.to_sparse(layout={layout}, blocksize={literal(entry.blocksize)})"


class ScriptCall:
    """Collects the tensors that go beside the script, and the helpers that its lines need."""

    def __init__(self, snapshot: Snapshot, case: Case, device: str) -> None:
        self.arrays: dict[str, Array] = {}
        self.needs: set[str] = set()
        self._snapshot, self._case, self._device = snapshot, case, device
        self._tensors = case.inputs.tensors
        self._sharers = Counter(each.storage for each in self._tensors.values() if not each.same_as)
        self._memories: dict[object, int] = {}
        self._parts: dict[str, str] = {}

    def store(self, key: str, array: Array) -> str:
        self.arrays[key] = array
        text = f"stored[{literal(key)}]"
        return f"torch.view_as_complex({text})" if array.dtype.name in ("complex128", "complex32") else text

    def tensor(self, key: str, entry: Entry, snapshot: Snapshot) -> str:
        """Its stored values; a sparse tensor whole."""
        text = self.store(key, snapshot.store.array(entry))
        if entry.layout != "strided":
            self.needs.add("layouts")
        if "indices" not in entry.parts:
            return text
        indices = self.store(f"{key}:indices", snapshot.store.array(entry.parts["indices"]))
        text = (
            f"torch.sparse_coo_tensor({indices}, {text}, {literal(entry.full_shape)}, check_invariants=True)"
        )
        return f"{text}.coalesce()"

    def plain(self, value: Any) -> str:
        if not isinstance(value, dict):
            return literal(value)
        forms = {
            "int": "int({}, 16)",
            "float": "float({})",
            "complex": "complex({})",
            "bytes": "bytes.fromhex({})",
            "dtype": "getattr(torch, {})",
            "constant": "getattr(torch, {})",
            "device": f"torch.device({literal(self._device)})",
        }
        kind = next((kind for kind in forms if kind in value), None)
        if kind is None:
            raise NumdiffError(f"a script cannot make the value {value!r:.80} again")
        return forms[kind].format(literal(value[kind]))

    def lines(self, backend: str, wanted: str, seed: int, *, nested: bool) -> list[str]:
        """The body of ``run``. ``wanted`` is a result's name, or a stage if the run itself fails."""
        made = {name: self._input(name) for name in self._tensors if not is_upstream(name)}
        copies = {name: same for name in made if (same := self._tensors[name].same_as)}
        arguments = ", ".join(self._arguments())
        call, result = list(self._call(backend, arguments, seed, nested)), list(self._result(wanted))
        lines = list(self._allocations())
        items = [f"{literal(name)}: {text}" for name, text in made.items() if name not in copies]
        if len(", ".join(items)) < 90:
            lines.append(f"inputs = {{{', '.join(items)}}}")
        else:
            lines += ["inputs = {", *(f"    {item}," for item in items), "}"]
        lines += [f"inputs[{literal(name)}] = inputs[{literal(same)}]" for name, same in copies.items()]
        return [*lines, *call, *result]

    def _allocations(self) -> Iterator[str]:
        if self._memories:
            self.needs.add("placed")
            fill = f"torch.full([size], 255, dtype=torch.uint8, device={literal(self._device)})"
            yield f"memory = [{fill} for size in {literal(list(self._memories.values()))}]"

    def _input(self, name: str) -> str:
        entry = self._tensors[name]
        if entry.same_as and not is_upstream(name):
            return ""
        text = self.tensor(name if is_upstream(name) else f"input.{name}", entry, self._snapshot)
        if "indices" in entry.parts and entry.layout != "sparse_coo":
            text = _compressed(text, entry)
        size = self._memory_size(entry)
        if size is None:
            text += ".clone()"
        else:
            memory = name if entry.storage is None else entry.storage
            self._memories.setdefault(memory, size)
            place = f"{literal(entry.stride)}, {literal(entry.offset)}, memory[{list(self._memories).index(memory)}]"
            text = f"placed({text}, {place}{', conj=True' * entry.conj}{', neg=True' * entry.neg})"
        if entry.parameter:
            return f"torch.nn.Parameter({text}, {literal(entry.requires_grad)})"
        return text + ".requires_grad_()" * entry.requires_grad

    def _memory_size(self, entry: Entry) -> int | None:
        """In bytes; None if a plain copy lies in memory as the input did."""
        if not entry.stride or not math.prod(entry.shape) or "indices" in entry.parts:
            return None
        array = self._snapshot.store.array(entry)
        width, shape = array.dtype.bits // 8, entry.shape
        packed = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        reach = entry.offset + 1 + sum((n - 1) * step for n, step in zip(shape, entry.stride, strict=False))
        size = entry.storage_bytes or reach * width
        shared = entry.storage is not None and self._sharers[entry.storage] > 1
        odd = shared or entry.offset or entry.conj or entry.neg or entry.stride != packed
        return size if odd or size > reach * width else None

    def _arguments(self) -> Iterator[str]:
        for key, node in self._case.inputs.tree.items():
            text = self._node(node, [literal(key)])
            named = key.isascii() and key.isidentifier() and not iskeyword(key)
            yield f"{key}={text}" if named else f"**{{{literal(key)}: {text}}}"

    def _node(self, node: Any, path: list[str]) -> str:
        if isinstance(node, str):
            return self._leaf(node, path)
        nodes = node.get("dict", node.get("list", node.get("tuple")))
        keys = list(map(self.plain, node["keys"] if "dict" in node else range(len(nodes))))
        items = {key: self._node(each, [*path, key]) for key, each in zip(keys, nodes, strict=True)}
        if "dict" in node:
            text = "{" + ", ".join(f"{key}: {item}" for key, item in items.items()) + "}"
        else:
            text = ", ".join(items.values())
            text = f"[{text}]" if "list" in node else f"({text}{',' * (len(items) == 1)})"
        if "type" not in node:
            return text
        self.needs.add("objects")
        return f"like(declared({', '.join(path)}), {text})"

    def _leaf(self, name: str, path: list[str]) -> str:
        entry, value = self._tensors.get(name), self._case.inputs.values.get(name)
        if isinstance(value, dict) and "object" in value:
            self.needs |= {"objects", "weights"}
            return f"with_weights(declared({', '.join(path)}), inputs, {literal(name)})"
        if entry is None:
            return self.plain(value)
        if "offsets" not in entry.parts:
            return f"inputs[{literal(name)}]"
        offsets, lengths = (self._part(name, entry, part) for part in ("offsets", "lengths"))
        ragged = (entry.full_shape or [0, -1]).index(-1)
        return (
            f"torch.nested.nested_tensor_from_jagged(inputs[{literal(name)}], {offsets}, {lengths}, {ragged})"
        )

    def _part(self, name: str, entry: Entry, part: str) -> str:
        """Jagged tensors fit together only if their offsets are one object."""
        if part not in entry.parts:
            return "None"
        key, stored = f"input.{name}:{part}", entry.parts[part]
        if (stored.digest or key) not in self._parts:
            self._parts[stored.digest or key] = self.store(key, self._snapshot.store.array(stored))
        return self._parts[stored.digest or key]

    def _call(self, backend: str, arguments: str, seed: int, nested: bool) -> Iterator[str]:
        if any(is_weight(name) for name in self._tensors):
            self.needs.add("weights")
            yield f'with_weights(backend, inputs, "{PARAM}", {literal(f"{PARAM}.{backend}")})'
        variation = self._case.inputs.variation
        yield from self._other_calls(variation.earlier if variation else [], reuse=True)
        if "objects" in self.needs:  # Making them may draw random numbers.
            yield f"arguments = dict({arguments})"
            arguments = "**arguments"
        yield f"torch.manual_seed({seed})"
        if nested:
            self.needs.add("nested")
        yield (
            f'outputs = leaves("{OUTPUT}", backend({arguments}))'
            if nested
            else f"output = backend({arguments})"
        )
        yield from self._other_calls(variation.later if variation else [], reuse=False)

    def _other_calls(self, calls: list[OtherCall], *, reuse: bool) -> Iterator[str]:
        """Yield the calls that a variation of ``--thorough`` makes beside the case's own."""
        inputs = self._case.inputs
        for call in calls:
            self.needs.add("other_calls")
            other = copy.copy(self)
            other._case = replace(self._case, inputs=replace(inputs, values=inputs.values | call.values))
            function = f"lambda inputs: backend({', '.join(other._arguments())})"
            yield f"call_other({function}, inputs, {literal(call.scale)}, {literal(call.shapes)}, {reuse=})"

    def _result(self, wanted: str) -> Iterator[str]:
        kind, _, name = wanted.removesuffix(IN_BROADCAST).partition(".")
        if kind in (GRAD, GRAD_BROADCAST, "bwd", "bwd_broadcast"):
            yield from self._backward(broadcast=kind.endswith("broadcast"))
        if kind == OUTPUT:
            yield "return " + self._dense(
                f"outputs.get({literal(wanted)})" if "nested" in self.needs else OUTPUT
            )
        elif kind in (GRAD, GRAD_BROADCAST):
            yield "return " + self._dense(f"inputs[{literal(name)}].grad")
        elif kind == MUTATED and name in self._tensors:
            if any(is_upstream(each) for each in self._tensors):
                yield from self._backward(broadcast=wanted.endswith(IN_BROADCAST))
            now = self._dense(f"inputs[{literal(name)}]")
            name = self._tensors[name].same_as or name
            was = self._dense(self.tensor(f"input.{name}", self._tensors[name], self._snapshot))
            self.needs.add("bits")
            yield f"return None if torch.equal(bits({now}), bits({was})) else {now}  # If it was changed."

    def _backward(self, *, broadcast: bool) -> Iterator[str]:
        names = [name for name in self._tensors if is_upstream(name)]
        given = {} if broadcast else {name.partition(".")[2]: self._input(name) for name in names}
        fallback = "{0}.new_ones(()).expand({0}.shape)" if broadcast else "torch.randn_like({0})"
        if "nested" not in self.needs:
            root = self._dense(OUTPUT)
            upstream = f"{given[OUTPUT]}.to(output.dtype)" if OUTPUT in given else fallback.format(root)
            yield f"{root}.backward({upstream})"
            return
        wanted = 'outputs.items() if getattr(each, "requires_grad", False)'
        yield f"roots = {{name: {self._dense('each')} for name, each in {wanted}}}"
        upstream = fallback.format("root")
        if given:
            yield f"given = {{{', '.join(f'{literal(name)}: {text}' for name, text in given.items())}}}"
            upstream = f"given[name].to(root.dtype) if name in given else {upstream}"
        yield f"torch.autograd.backward(list(roots.values()), [{upstream} for name, root in roots.items()])"

    def _dense(self, text: str) -> str:
        return f"dense({text})" if "layouts" in self.needs else text
