"""The body of a loop as a graph."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from jaxfuse.planner.graph.nodes import Node, Var, constant_in, producers
from jaxfuse.planner.read.inline import Notes
from jaxfuse.planner.rewrite.contract import contract
from jaxfuse.planner.rules import Family, family_of
from jaxfuse.planner.rules.indexing import UPDATES


@dataclass(eq=False)
class State:
    """One carried array, at the start of a step and at the other times that it has a name."""

    current: Var
    init: Var
    next: Var
    final: Var


@dataclass(eq=False)
class Body:
    """Its nodes use the arrays of enclosing scopes directly, so a loop has no constants."""

    states: list[State]
    stacked: dict[Var, Var]  # each result with a time dimension, and what a step puts there
    count: Var  # steps done so far
    length: int | None = None  # of a scan
    reverse: bool = False
    predicate: Var | None = None  # of a while loop: a scalar, or one for each leading index
    enabled: Var | None = None  # false where a while loop is in a branch that is not taken
    nodes: list[Node] = field(default_factory=list)

    @property
    def results(self) -> list[Var]:
        tests = [var for var in (self.predicate, self.enabled) if var]
        return [*(state.next for state in self.states), *self.stacked.values(), *tests]

    @property
    def outputs(self) -> tuple[Var, ...]:
        return (*(state.final for state in self.states), *self.stacked)

    def inner(self) -> list[Body]:
        return [node.params["body"] for node in self.nodes if node.kind == "loop"]

    def nested(self) -> Iterator[Body]:
        """This loop and all inside it."""
        yield self
        for body in self.inner():
            yield from body.nested()

    def live_nodes(self) -> list[Node]:
        return self.makers(self.results)

    def makers(self, arrays: Iterable[Var]) -> list[Node]:
        """Its nodes that some arrays need, each after its inputs."""
        inside = set(self.nodes)
        return list(producers(arrays, lambda n: n.inputs, lambda v: v.node not in inside))

    def close(self, eqn: Any, notes: Notes) -> Node:
        """Drop what nothing needs, and make the node that stands for the loop outside."""
        self.nodes = self.live_nodes()
        contract(self.nodes, self.results, notes.rounded)
        own = {self.count, *(state.current for state in self.states)}
        own.update(var for node in self.nodes for var in node.outputs)
        used = [*(state.init for state in self.states), *self.results]
        used += [var for node in self.nodes for var in node.inputs]
        free = tuple(var for var in dict.fromkeys(used) if var not in own)
        return Node("loop", free, self.outputs, {"body": self}, eqn)

    def updates_of(self, state: State) -> list[Node]:
        """The updates outside whose windows a step leaves a carry as it is, if there are such.

        The gradient of `x[i]` is among them, which adds an array that is zero but for a window.
        """
        like_carry: dict[Var, set[Node]] = {state.current: set()}
        like_zero: dict[Var, set[Node]] = {}
        for node in self.nodes:
            like_zero |= {var: set() for var in node.inputs if constant_in(var) == 0}
            for known in (like_carry, like_zero):
                if node.kind in UPDATES and node.inputs[0] in known:
                    known[node.output] = known[node.inputs[0]] | {node}
                elif node.kind == "select_n" and all(case in known for case in node.inputs[1:]):
                    known[node.output] = set().union(*(known[case] for case in node.inputs[1:]))
                elif node.kind == "add_any":
                    for total, addend in (node.inputs, node.inputs[::-1]):
                        if total in known and addend in like_zero:
                            known[node.output] = known[total] | like_zero[addend]
        return [node for node in self.nodes if node in like_carry.get(state.next, ())]


def is_as_written(node: Node) -> bool:
    """Whether its equation computes it, as the one that a branch or a step came from does not."""
    return node.eqn is not None and node.kind in (node.primitive, "identity")


def reduced_dims(node: Node) -> tuple[int, ...]:
    """Of the first input of a reduction or a matrix product."""
    is_product = node.kind == "dot_general"
    return tuple(node.params["dimension_numbers"][0][0] if is_product else node.params["axes"])


def terms_of(node: Node) -> int:
    """How many values it reduces to one; 0 if it is no reduction."""
    if family_of(node) is not Family.REDUCTION:
        return 0
    return math.prod(node.inputs[0].shape[d] for d in reduced_dims(node))


def like(var: Var) -> Var:
    """A new array of the same type."""
    return Var(var.shape, var.dtype, var.aval)
