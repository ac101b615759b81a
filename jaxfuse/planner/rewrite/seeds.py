"""Rounds as XLA does where the bits of a float go into a key, so that the samples are JAX's.

A simulation may fold its time into its key, and a last bit then changes all of its noise. That time
is `start + span * (step / steps)`. On every device XLA multiplies by a constant's reciprocal where
it should divide, and joins constant factors into one.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
from jax import Array

from jaxfuse.ir.dtypes import F32, F64
from jaxfuse.planner.analyse.dependence import live_in
from jaxfuse.planner.graph.loops import LoopNode
from jaxfuse.planner.graph.nodes import Node, Var, producers, unspread
from jaxfuse.planner.read.folding import value_of
from jaxfuse.planner.rewrite.rewriter import Rewriter


@dataclass(frozen=True)
class _Scaled:
    array: Var
    factor: np.ndarray


def join_factors_of_seeds(scope: Rewriter, loop: LoopNode) -> None:
    seeding, scaled = _seeding(loop), dict[Var, _Scaled]()

    def add(body: Rewriter, node: Node) -> None:
        if seeding.isdisjoint(node.outputs) or not (found := _as_scaled(node, scaled)):
            body.keep(node)
            return
        scaled[node.output] = found
        (product,) = body.call(node.eqn, partial(_times, found.factor), [body.now(found.array)])
        body.replaced[node.output], product.is_named = product, node.output.is_named

    if seeding:
        scope.add_nest(loop, add)
    else:
        scope.keep(loop)


def _seeding(loop: LoopNode) -> set[Var]:
    """The floats whose bits go into a key, and all that they are computed from."""
    keys = (node for node in loop.operations() if node.kind in ("random_fold_in", "random_seed"))
    behind = (var.node for var in live_in(loop, (node.inputs[-1] for node in keys)))
    read = (node.inputs[0] for node in behind if node and node.kind == "bitcast_convert_type")
    return live_in(loop, (var for var in read if var.dtype in (F32, F64)))


def _as_scaled(node: Node, scaled: Mapping[Var, _Scaled]) -> _Scaled | None:
    if node.kind not in ("mul", "div") or node.refusal or node.output.dtype not in (F32, F64):
        return None
    orders = [node.inputs] if node.kind == "div" else [node.inputs, node.inputs[::-1]]
    for array, other in orders:
        is_like_result = (array.shape, array.dtype) == (node.output.shape, node.output.dtype)
        if is_like_result and (value := _folded_by_xla(unspread(other))) is not None:
            inner = scaled.get(array) or _Scaled(array, np.ones((), array.dtype))
            with np.errstate(all="ignore"):
                factor = inner.factor * (np.reciprocal(value) if node.kind == "div" else value)
            return _Scaled(inner.array, np.asarray(factor))
    return None


def _folded_by_xla(var: Var) -> np.generic | None:
    """The value of what is computed from literal scalars alone. XLA does not fold an iota."""
    if var.shape or (value := value_of(var)) is None:
        return None
    nodes = producers([var], lambda node: node.inputs, lambda _: False)
    return None if any(result.shape for node in nodes for result in node.outputs) else value


def _times(factor: np.ndarray, array: Array) -> list[Array]:
    return [array * factor]
