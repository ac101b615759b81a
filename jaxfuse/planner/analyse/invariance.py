"""The one analysis of what depends on what, for graphs and for jaxprs alike."""

from collections.abc import Hashable, Iterable
from typing import TypeVar

from jaxfuse.planner.graph.loops import LoopNode
from jaxfuse.planner.graph.nodes import Node, Var

T = TypeVar("T", bound=Hashable)


def dependents(
    operations: Iterable[tuple[Iterable[T], Iterable[T]]], sources: Iterable[T]
) -> set[T]:
    """The sources and all that is computed from them, by (inputs, outputs) in program order."""
    found = set(sources)
    for inputs, outputs in operations:
        if not found.isdisjoint(inputs):
            found.update(outputs)
    return found


def computed_from(nodes: Iterable[Node], sources: Iterable[Var]) -> set[Var]:
    return dependents(((node.inputs, node.outputs) for node in nodes), sources)


def varying(loop: LoopNode, pinned: Iterable[Node] = ()) -> set[Var]:
    """The arrays that change from step to step. The results of `pinned` nodes count as such."""
    return computed_from(loop.body, [*loop.state, *(v for node in pinned for v in node.outputs)])
