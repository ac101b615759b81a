"""Makes a pad and a select of a scatter to evenly spaced places, as in `u.at[1:-1:2].set(v)`.

As written it has a place for each row, and every element would have to test them all.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxfuse.ir.affine import Affine, Axis, along
from jaxfuse.planner.graph.nodes import Node
from jaxfuse.planner.read.batched_indices import index_at
from jaxfuse.planner.refusal import Cause
from jaxfuse.planner.rules.indexing import SCATTER_OPS, window_dims


class _Spacing(NamedTuple):
    """Of the places along one dimension of the result."""

    source: int | None  # the dimension of the updates that runs along it, if any does
    start: int = 0
    stride: int = 1


def on_a_lattice(scatter: Node) -> Callable[[Array, Array], Sequence[Array]] | None:
    """What gives its result from its operand and its updates, if it has too many such places."""
    if not scatter.refusal or scatter.refusal.cause is not Cause.TOO_MANY_PLACES:
        return None
    (operand, indices, updates), numbers = scatter.inputs, scatter.params["dimension_numbers"]
    if scatter.is_sharded or numbers.operand_batching_dims:
        return None
    windows = dict(zip(window_dims(scatter), numbers.update_window_dims, strict=True))
    spacings = [_Spacing(windows.get(d)) for d in range(len(operand.shape))]
    listed = (d for d in range(len(updates.shape)) if d not in windows.values())
    places = {Axis(updates.shape[d]): d for d in listed}
    for k, d in enumerate(numbers.scatter_dims_to_operand_dims):
        index = index_at(indices, (*map(along, places), Affine(k)))
        if index is None:
            return None
        match list(index.terms.items()):
            case []:
                spacings[d] = _Spacing(windows.get(d), index.offset)
            case [(Axis() as axis, stride)] if stride > 0 and d not in windows:
                spacings[d] = _Spacing(places[axis], index.offset, stride)
            case _:
                return None
    counts = [1 if x.source is None else updates.shape[x.source] for x in spacings]
    widths = [
        (x.start, extent - x.start - (count - 1) * x.stride - 1, x.stride - 1)
        for x, count, extent in zip(spacings, counts, operand.shape, strict=True)
    ]
    order = [x.source for x in spacings if x.source is not None]
    others = [d for d in range(len(updates.shape)) if d not in order]
    are_distinct = len(set(order)) == len(order) and all(updates.shape[d] == 1 for d in others)
    if not are_distinct or any(min(width) < 0 for width in widths):
        return None
    return partial(_updated, SCATTER_OPS[scatter.kind], (*order, *others), counts, widths)


def _updated(
    op: str | None,
    order: Sequence[int],
    counts: Sequence[int],
    widths: Sequence[tuple[int, int, int]],
    old: Array,
    updates: Array,
) -> list[Array]:
    values = lax.transpose(updates, order).reshape(counts)
    new = lax.pad(values, lax.full_like(values, 0, shape=()), widths)
    is_hit = lax.pad(jnp.ones(counts, bool), False, widths)
    return [jnp.where(is_hit, getattr(lax, op)(old, new) if op else new, old)]
