"""Turns a scatter to many places into a reduction, in which each element looks for its updates.

The forces along a list of bonds are such a scatter. It then takes places times elements, but needs
no atomics, and a team deals it out like any other sum.
"""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from jaxfuse.planner.graph.loops import LoopNode
from jaxfuse.planner.graph.nodes import Node
from jaxfuse.planner.refusal import Cause
from jaxfuse.planner.rewrite.rewriter import Rewriter
from jaxfuse.planner.rules.indexing import window_dims


def reduce_scatters(scope: Rewriter, loop: LoopNode) -> None:
    def add(body: Rewriter, node: Node) -> None:
        if _is_reducible(node):
            inputs = list(map(body.now, node.inputs))
            (body.replaced[node.output],) = body.call(node.eqn, partial(_reduced, node), inputs)
        else:
            body.keep(node)

    scope.add_nest(loop, add)


def _is_reducible(node: Node) -> bool:
    """Not `scatter-mul`: the product of its updates could overflow before it meets the element."""
    is_refused = node.refusal is not None and node.refusal.cause is Cause.TOO_MANY_PLACES
    return is_refused and node.kind != "scatter-mul" and not node.is_sharded and _writes_rows(node)


def _writes_rows(scatter: Node) -> bool:
    """Whether each place is one index along some dimensions, and spans all the others."""
    dims, updates = scatter.params["dimension_numbers"], scatter.inputs[2]
    sizes = [updates.shape[d] for d in dims.update_window_dims]
    spans = sizes == [scatter.output.shape[d] for d in window_dims(scatter)]
    return spans and set(dims.scatter_dims_to_operand_dims) == set(dims.inserted_window_dims)


def _reduced(scatter: Node, old: Array, indices: Array, updates: Array) -> list[Array]:
    """All three are brought to the dimensions `[batch, indexed, window, places]`."""
    dims = scatter.params["dimension_numbers"]
    batch, indexed = dims.scatter_indices_batching_dims, dims.scatter_dims_to_operand_dims
    places = [d for d in range(indices.ndim - 1) if d not in batch]
    order = [*dims.operand_batching_dims, *indexed, *window_dims(scatter)]
    old = old.transpose(order)
    shape = (*old.shape, *(indices.shape[d] for d in places))
    first, swept = len(batch), tuple(range(old.ndim, len(shape)))
    at = {d: n for n, d in enumerate(batch)} | dict(zip(places, swept, strict=True))
    of_indices = [at[d] for d in range(indices.ndim - 1)]
    outer, inner = iter(of_indices), iter(range(first + len(indexed), old.ndim))
    is_inner = (d in dims.update_window_dims for d in range(updates.ndim))
    updates = _spread(updates, [next(inner if each else outer) for each in is_inner], shape)
    hit = lax.full(shape, True)
    for n in range(len(indexed)):
        index = _spread(_widened(indices[..., n]), of_indices, shape)
        if scatter.params["mode"].name == "CLIP":
            index = jnp.clip(index, 0, shape[first + n] - 1)
        hit &= index == lax.broadcasted_iota(index.dtype, shape, first + n)
    return [jnp.moveaxis(_combined(scatter.kind, old, updates, hit), range(old.ndim), order)]


def _combined(kind: str, old: Array, updates: Array, hit: Array) -> Array:
    swept = tuple(range(old.ndim, hit.ndim))
    if kind == "scatter":  # the last one stays
        updates, hit = (x.reshape(*old.shape, -1) for x in (updates, hit))
        last = jnp.where(hit, lax.broadcasted_iota(jnp.int32, hit.shape, old.ndim), -1).max(-1)
        new = jnp.take_along_axis(updates, last[..., None], -1, mode="clip")[..., 0]
        return lax.select(last >= 0, new, old)
    if kind in ("scatter-min", "scatter-max"):
        candidates = jnp.where(hit, updates, jnp.expand_dims(old, swept))
        if kind == "scatter-min":
            return lax.min(old, candidates.min(swept))
        return lax.max(old, candidates.max(swept))
    total = updates.sum(swept, old.dtype, where=hit)
    return old - (total if kind == "scatter-sub" else 0 - total)  # an untouched -0.0 stays


def _spread(x: Array, targets: list[int], shape: tuple[int, ...]) -> Array:
    order = sorted(range(x.ndim), key=targets.__getitem__)
    return lax.broadcast_in_dim(x.transpose(order), shape, sorted(targets))


def _widened(index: Array) -> Array:
    """Wide enough to count all elements."""
    return index.astype(jnp.int32) if index.dtype.itemsize < 4 else index
