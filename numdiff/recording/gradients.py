"""The gradients that enter and leave one call of a module, seen without changing autograd's graph.

A hook on a tensor gives the sum over all that use it, and is lost when a view is changed in place. A module's own
backward hooks add nodes to the graph, which reorders sums and forbids in-place operations. So the nodes that the
call made are found, and what flows along the edges that leave them is summed.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

Keep = Callable[[str, Tensor], None]
Convert = Callable[[Tensor], Tensor]
Edges = dict[Hashable, list[tuple[Any, int]]]  # For each place that gradients go to, the nodes' slots.


@dataclass
class _Sum:
    """A gradient that arrives in pieces. With ``keep``, it is handed on as soon as no more can come."""

    keep: Callable[[Tensor], None] | None = None
    expected: int = 0
    arrived: int = 0
    total: Tensor | None = None

    def add(self, piece: Tensor | None) -> None:
        if piece is not None:
            self.total = piece.detach().clone() if self.total is None else self.total + piece.detach()
        self.arrived += 1
        if self.keep and self.arrived >= self.expected:
            self.flush()
        elif self.keep and self.arrived == 1:  # A backward pass may leave out a part of the graph.
            torch.autograd.Variable._execution_engine.queue_callback(self.flush)

    def take(self) -> Tensor | None:
        total, self.total, self.arrived = self.total, None, 0
        return total

    def flush(self) -> None:
        if (total := self.take()) is not None and self.keep:
            self.keep(total)


class Boundary:
    """Made just before a call, and closed just after it."""

    def __init__(self, inputs: Mapping[str, Tensor], handles: list[Any]) -> None:
        self._handles = handles  # Of the hooks, for the recording to remove at its end.
        self._inputs = {name: each for name, each in inputs.items() if each.requires_grad}
        self._before = {
            name: (each._version, _place(each), _base(each)) for name, each in self._inputs.items()
        }
        self._start = self._end = torch._C._autograd._get_sequence_nr()

    def close(
        self,
        outputs: Mapping[str, Tensor],
        parameters: Mapping[str, Tensor],
        borrowed: Mapping[str, Tensor],
        upstream: Keep,
        gradient: Keep,
    ) -> None:
        """An output that the call only handed on has no gradient here: it belongs to whatever made it.

        ``borrowed`` are the weights of the modules that it called, which its own code may use as well.
        """
        self._end = torch._C._autograd._get_sequence_nr()
        made = {name: each for name, each in outputs.items() if self._is_inside(each.grad_fn)}
        edges, nodes = self._edges([each.grad_fn for each in made.values()])
        places = {_place(each) for each in made.values()}
        for name, output in made.items():
            keep, base = partial(upstream, name), _base(output)
            self._from_outside(_place(output), edges, keep, _same)
            # Changing a view in place takes its node out of the graph. Its gradient then reaches the base.
            if base and isinstance(base[0], tuple) and self._is_inside(base[0][0]) and base[0] not in places:
                self._from_outside(base[0], edges, keep, base[1])
        for name, (version, place, base) in self._before.items():
            total = _Sum(partial(gradient, name))
            self._along(edges[place], total, _same)
            if base and self._inputs[name]._version != version:
                self._along(edges[base[0]], total, base[1])
        self._of_parameters(parameters, borrowed, edges, nodes, gradient)

    def _is_inside(self, node: Any) -> bool:
        """Each thread numbers its own nodes, and a checkpoint repeats a call on its device's thread."""
        made = node is not None and not hasattr(node, "variable")
        return made and self._start <= node._sequence_nr() < self._end

    def _edges(self, roots: list[Any]) -> tuple[Edges, list[Any]]:
        edges: Edges = defaultdict(list)
        nodes = list(dict.fromkeys(roots))
        seen = set(nodes)
        for node in nodes:
            for slot, (target, number) in enumerate(node.next_functions):
                if target is None:
                    continue
                edges[id(target.variable) if hasattr(target, "variable") else (target, number)].append(
                    (node, slot)
                )
                if target not in seen and self._is_inside(target):
                    seen.add(target)
                    nodes.append(target)
        return edges, nodes

    def _along(self, slots: list[tuple[Any, int]], total: _Sum, convert: Convert) -> None:
        def hook(slot: int, leaving: tuple[Tensor | None, ...], entering: Any) -> None:
            piece = leaving[slot]
            total.add(None if piece is None else convert(piece))

        total.expected += len(slots)
        self._handles += [node.register_hook(partial(hook, slot)) for node, slot in slots]

    def _from_outside(
        self, place: Any, edges: Edges, keep: Callable[[Tensor], None], convert: Convert
    ) -> None:
        """The call may itself use an output, as a model uses its logits for its loss. That part is no upstream."""
        node, number = place
        own = _Sum()
        self._along(edges[place], own, _same)

        def hook(entering: tuple[Tensor | None, ...]) -> None:
            piece = _without(entering[number], own.take())
            if piece is not None:
                keep(convert(piece.detach()))

        self._handles.append(node.register_prehook(hook))

    def _of_parameters(
        self,
        own: Mapping[str, Tensor],
        borrowed: Mapping[str, Tensor],
        edges: Edges,
        nodes: list[Any],
        gradient: Keep,
    ) -> None:
        reentrant = [node for node in nodes if node.name() == "CheckpointFunctionBackward"]
        casts = _casts(edges)
        for name, parameter in {**own, **borrowed}.items():
            if not parameter.requires_grad or not parameter.is_leaf:
                continue
            total = _Sum(partial(gradient, name))
            copies = casts[id(parameter)]
            direct = [(node, slot) for node, slot in edges[id(parameter)] if (node, 0) not in copies]
            slots = _claim(direct + [slot for place in copies for slot in edges[place]])
            self._along(slots, total, partial(Tensor.to, dtype=parameter.dtype, device=parameter.device))
            for node in reentrant if name in own else ():
                self._while_running(node, parameter, total)

    def _while_running(self, node: Any, parameter: Tensor, total: _Sum) -> None:
        """A reentrant checkpoint builds its graph only in the backward pass, so there is no edge to watch."""
        within = _Sum()

        def before(entering: Any) -> None:
            within.take()
            self._handles.append(handle := parameter.register_hook(within.add))
            running.append(handle)

        def after(leaving: Any, entering: Any) -> None:
            running.pop().remove()
            total.add(within.take())

        running: list[Any] = []
        total.expected += 1
        self._handles += [node.register_prehook(before), node.register_hook(after)]


def _claim(slots: list[tuple[Any, int]]) -> list[tuple[Any, int]]:
    """Those that no call within this one has counted as its share of a weight's gradient."""
    free = [(node, slot) for node, slot in slots if (__name__, slot) not in node.metadata]
    for node, slot in free:
        node.metadata[__name__, slot] = True
    return free


def _casts(edges: Edges) -> dict[int, list[Hashable]]:
    """Casts of leaves, by the leaf's id. Autocast makes one for a weight, and shares it among all calls."""
    found: dict[int, list[Hashable]] = defaultdict(list)
    for place in edges:
        if isinstance(place, tuple) and place[0].name() == "ToCopyBackward0":
            source = place[0].next_functions[0][0]
            if hasattr(source, "variable"):
                found[id(source.variable)].append(place)
    return found


def _place(tensor: Tensor) -> Hashable:
    return id(tensor) if tensor.grad_fn is None else (tensor.grad_fn, tensor.output_nr)


def _base(view: Tensor) -> tuple[Hashable, Convert] | None:
    """Where the gradient of a view's base goes, and how to cut the view's part from it."""
    base = view._base
    if base is None or view.is_nested or base.is_nested or view.dtype != base.dtype:
        return None
    if view.layout != torch.strided or base.layout != torch.strided:
        return None
    shape, stride = base.shape, base.stride()
    geometry = view.shape, view.stride(), view.storage_offset() - base.storage_offset()

    def cut(whole: Tensor) -> Tensor:
        return whole.new_empty_strided(shape, stride).copy_(whole).as_strided(*geometry)

    return _place(base), cut


def _same(gradient: Tensor) -> Tensor:
    return gradient


def _without(total: Tensor | None, part: Tensor | None) -> Tensor | None:
    """None if the part is all of it."""
    if total is None or part is None:
        return total
    equal = (total == part) | (total.isnan() & part.isnan())
    return None if bool(equal.all()) else (total - part).masked_fill(equal, 0)
