"""The gradients that enter and leave one call of a module, seen without changing autograd's graph.

A hook on a tensor gives the sum over all that use it, and is lost when a view is changed in place. A module's own
backward hooks add nodes to the graph, which reorders sums and forbids in-place operations. So the nodes that the
call made are found, and what flows along the edges that leave them is summed.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from numdiff.compat import torch_private
from numdiff.recording.graph import Convert, Edges, GradientSum, NodeRange, SideEntries, same
from numdiff.recording.ranks import is_dtensor, locally

Keep = Callable[[str, Tensor], None]


class Boundary:
    """Made just before a call, and closed just after it."""

    def __init__(self, inputs: Mapping[str, Tensor], handles: list[Any]) -> None:
        self._inputs = {name: each for name, each in inputs.items() if each.requires_grad}
        self._before = {
            name: (torch_private.version_counter(each), _place(each), _base(each))
            for name, each in self._inputs.items()
        }
        start = torch_private.next_sequence_number()
        self._span = NodeRange(start, start, handles)

    def close(
        self,
        outputs: Mapping[str, Tensor],
        parameters: Mapping[str, Tensor],
        borrowed: Mapping[str, Tensor],
        upstream: Keep,
        gradient: Keep,
        bypassed: Callable[[], None],
    ) -> None:
        """An output that the call only handed on has no gradient here: it belongs to whatever made it.

        ``borrowed`` are the weights of the modules that it called, which its own code may use as well.
        """
        self._span.end = torch_private.next_sequence_number()
        made = {name: each for name, each in outputs.items() if self._span.holds(each.grad_fn)}
        edges, nodes = self._span.edges([each.grad_fn for each in made.values()])
        places = {_place(each) for each in made.values()}
        SideEntries(self._span, list(places), bypassed)
        for name, output in made.items():
            keep, base = partial(upstream, name), _base(output)
            self._span.from_outside(_place(output), edges, keep, same)
            # Changing a view in place takes its node out of the graph. Its gradient then reaches the base.
            if base and isinstance(base[0], tuple) and self._span.holds(base[0][0]) and base[0] not in places:
                self._span.from_outside(base[0], edges, keep, base[1])
        for name, (version, place, base) in self._before.items():
            total = GradientSum(partial(gradient, name))
            self._span.along(edges[place], total, same)
            if base and torch_private.version_counter(self._inputs[name]) != version:
                self._span.along(edges[base[0]], total, base[1])
        self._of_parameters(parameters, borrowed, edges, nodes, gradient)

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
            total = GradientSum(partial(gradient, name))
            copies = casts[id(parameter)]
            direct = [(node, slot) for node, slot in edges[id(parameter)] if (node, 0) not in copies]
            slots = _claim(direct + [slot for place in copies for slot in edges[place]])
            cast = partial(Tensor.to, dtype=parameter.dtype, device=parameter.device)
            self._span.along(slots, total, partial(locally, cast))
            for node in reentrant if name in own else ():
                self._while_running(node, parameter, total)

    def _while_running(self, node: Any, parameter: Tensor, total: GradientSum) -> None:
        """A reentrant checkpoint builds its graph only in the backward pass, so there is no edge to watch."""
        within = GradientSum()

        def before(entering: Any) -> None:
            within.take()
            self._span.handles.append(handle := parameter.register_hook(within.add))
            running.append(handle)

        def after(leaving: Any, entering: Any) -> None:
            running.pop().remove()
            total.add(within.take())

        running: list[Any] = []
        total.expected += 1
        self._span.handles += [node.register_prehook(before), node.register_hook(after)]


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
            leaf = torch_private.accumulated_leaf(place[0].next_functions[0][0])
            if leaf is not None:
                found[id(leaf)].append(place)
    return found


def _place(tensor: Tensor) -> Hashable:
    return id(tensor) if tensor.grad_fn is None else (tensor.grad_fn, tensor.output_nr)


def _base(view: Tensor) -> tuple[Hashable, Convert] | None:
    """Where the gradient of a view's base goes, and how to cut the view's part from it."""
    base = torch_private.view_base(view)
    if base is None or is_dtensor(view) or view.is_nested or base.is_nested or view.dtype != base.dtype:
        return None
    if view.layout != torch.strided or base.layout != torch.strided:
        return None
    shape, stride = base.shape, base.stride()
    geometry = view.shape, view.stride(), view.storage_offset() - base.storage_offset()

    def cut(whole: Tensor) -> Tensor:
        return whole.new_empty_strided(shape, stride).copy_(whole).as_strided(*geometry)

    return _place(base), cut
