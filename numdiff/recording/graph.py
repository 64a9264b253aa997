"""The part of autograd's graph that one call made, and what flows along its edges."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from numdiff.compat import torch_private
from numdiff.recording.ranks import add_locally, is_dtensor, locally, locally_without

Convert = Callable[[Tensor], Tensor]
Edges = dict[Hashable, list[tuple[Any, int]]]  # For each place that gradients go to, the nodes' slots.


@dataclass
class GradientSum:
    """A gradient that arrives in pieces. With ``keep``, it is handed on as soon as no more can come."""

    keep: Callable[[Tensor], None] | None = None
    expected: int = 0
    arrived: int = 0
    total: Tensor | None = None

    def add(self, piece: Tensor | None) -> None:
        if piece is not None:
            self.total = (
                locally(Tensor.clone, piece.detach())
                if self.total is None
                else add_locally(self.total, piece.detach())
            )
        self.arrived += 1
        if self.keep and self.arrived >= self.expected:
            self.flush()
        elif self.keep and self.arrived == 1:  # A backward pass may leave out a part of the graph.
            torch_private.after_backward_pass(self.flush)

    def take(self) -> Tensor | None:
        total, self.total, self.arrived = self.total, None, 0
        return total

    def flush(self) -> None:
        if (total := self.take()) is not None and self.keep:
            self.keep(total)


@dataclass
class NodeRange:
    """The nodes whose sequence numbers lie in a range. It holds none of them, so a hook may hold it."""

    start: int
    end: int
    handles: list[Any]  # Of the hooks, for the recording to remove at its end.

    def holds(self, node: Any) -> bool:
        """Each thread numbers its own nodes, and a checkpoint repeats a call on its device's thread."""
        made = node is not None and torch_private.accumulated_leaf(node) is None
        return made and self.start <= torch_private.sequence_number(node) < self.end

    def edges(self, roots: list[Any]) -> tuple[Edges, list[Any]]:
        edges: Edges = defaultdict(list)
        nodes = list(dict.fromkeys(roots))
        seen = set(nodes)
        for node in nodes:
            for slot, (target, number) in enumerate(node.next_functions):
                if target is None:
                    continue
                leaf = torch_private.accumulated_leaf(target)
                edges[(target, number) if leaf is None else id(leaf)].append((node, slot))
                if target not in seen and self.holds(target):
                    seen.add(target)
                    nodes.append(target)
        return edges, nodes

    def along(self, slots: list[tuple[Any, int]], total: GradientSum, convert: Convert) -> None:
        def hook(slot: int, leaving: tuple[Tensor | None, ...], entering: Any) -> None:
            piece = leaving[slot]
            total.add(None if piece is None else convert(piece))

        total.expected += len(slots)
        self.handles += [node.register_hook(partial(hook, slot)) for node, slot in slots]

    def from_outside(
        self, place: Any, edges: Edges, keep: Callable[[Tensor], None], convert: Convert
    ) -> None:
        """The call may itself use an output, as a model uses its logits for its loss. That part is no upstream."""
        node, number = place
        own = GradientSum()
        self.along(edges[place], own, same)

        def hook(entering: tuple[Tensor | None, ...]) -> None:
            piece = _without(entering[number], own.take())
            if piece is not None:
                keep(convert(piece.detach()))

        self.handles.append(node.register_prehook(hook))


class SideEntries:
    """Tells when a gradient of a gradient reaches a call's inner nodes without passing its outputs.

    What leaves the call then no longer follows from its upstream gradients. Only a backward pass with
    ``create_graph`` can open such a way, so the inner nodes are watched from the end of the first one.
    """

    def __init__(self, span: NodeRange, outputs: list[Any], entered: Callable[[], None]) -> None:
        self._span, self._entered = span, entered
        self._outputs = {(torch_private.sequence_number(node), number) for node, number in outputs}
        self._reached: list[Any] | None = []
        span.handles += [node.register_prehook(self._before_output) for node, _ in outputs]

    def _before_output(self, entering: Any) -> None:
        if torch.is_grad_enabled() and self._reached is not None:
            if not self._reached:
                torch_private.after_backward_pass(self._watch)
            self._reached.append(torch_private.current_node())

    def _watch(self) -> None:
        (edges, _), self._reached = self._span.edges(self._reached or []), None
        for place in edges:
            if not isinstance(place, tuple) or not self._span.holds(place[0]):
                continue
            if (torch_private.sequence_number(place[0]), place[1]) not in self._outputs:
                self._span.from_outside(place, edges, lambda _: self._entered(), same)


def same(gradient: Tensor) -> Tensor:
    return gradient


def _without(total: Tensor | None, part: Tensor | None) -> Tensor | None:
    """None if the part is all of it."""
    if total is None or part is None:
        return total
    if is_dtensor(total):  # Its own operators would communicate.
        return locally_without(total, part)
    equal = (total == part) | (total.isnan() & part.isnan())
    return None if bool(equal.all()) else (total - part).masked_fill(equal, 0)
