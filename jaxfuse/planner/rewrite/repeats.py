"""Computes once what a program asks for several times, as XLA does.

Nested derivatives trace the same forward pass again and again. XLA cannot merge the matrix products
in those copies once each reads another result of a kernel, so the planner must.
"""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from jaxfuse.planner.analyse.rounding import rounds
from jaxfuse.planner.graph import kinds
from jaxfuse.planner.graph.nodes import Graph, Node, Var, producers
from jaxfuse.planner.rules import RULES


def without_repeats(graph: Graph) -> Graph:
    """A loop goes on reading the arrays that its mapping names, so a repeat may stay for it.

    If that one rounds, its other readers stay with it too: two copies could break a tie.
    """
    in_loops = {var for node in graph.nodes if type(node) is not Node for var in node.inputs}
    first: dict[Hashable, Node] = {}
    original: dict[Var, Var] = {}
    nodes, repeats = [], set()

    def originals(arrays: tuple[Var, ...]) -> tuple[Var, ...]:
        return tuple(original.get(var, var) for var in arrays)

    for node in graph.nodes:
        if type(node) is Node and any(var in original for var in node.sources):
            node = replace(node, inputs=originals(node.inputs), operands=originals(node.operands))
        nodes.append(node)
        if not _is_pure(node) or (same := first.setdefault(_key(node), node)) is node:
            continue
        if in_loops.isdisjoint(node.outputs) or node.refusal or not rounds(node):
            original.update(zip(node.outputs, same.outputs, strict=True))
            repeats.add(node)
    outputs = list(originals(tuple(graph.outputs)))
    read = [*outputs, *(var for node in nodes if node not in repeats for var in node.sources)]
    repeats.difference_update(producers(read, lambda node: node.sources, lambda _: False))
    return replace(graph, nodes=[node for node in nodes if node not in repeats], outputs=outputs)


def _is_pure(node: Node) -> bool:
    is_known = node.kind in RULES or node.kind in kinds.LIBRARY_CALLS
    return type(node) is Node and is_known and node.eqn is not None and not node.has_effects


def _key(node: Node) -> Hashable:
    inputs = tuple(
        var if var.constant is None else (var.aval, var.shape, _bits(var.constant))
        for var in node.inputs
    )
    params = tuple((name, _bits(value)) for name, value in node.params.items())
    types = tuple((var.aval, var.shape, var.dtype) for var in node.outputs)
    settings = node.eqn.ctx  # such as which stream of random numbers a key stands for
    return node.kind, inputs, params, types, settings, node.refusal and node.refusal.cause


def _bits(value: Hashable) -> Hashable:
    """Zeros of opposite signs are equal, and yet not the same."""
    if isinstance(value, float | complex | np.generic | np.ndarray):
        return np.asarray(value).dtype, np.shape(value), np.asarray(value).tobytes()
    return value
