"""Sorts, and running results that are short enough to take an element at a time."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import jax.numpy as jnp
from jax import Array, lax

from jaxfuse.ir.dtypes import is_narrow
from jaxfuse.planner import limits
from jaxfuse.planner.rules.running import RUNNING, Running


def running(found: Running, x: Array) -> list[Array]:
    name, order = RUNNING[found.node.kind], -1 if found.reverse else 1
    combine = jnp.logaddexp if name == "logaddexp" else getattr(lax, name)
    terms = jnp.unstack(x.astype(found.accumulator) if is_narrow(x.dtype) else x, axis=found.axis)
    first, *rest = terms[::order]
    if name in ("add", "logaddexp"):
        first += 0  # XLA starts from the identity, which makes -0.0 positive
    results = jnp.stack(list(accumulate(rest, combine, initial=first))[::order], found.axis)
    return [results.astype(x.dtype) if is_narrow(x.dtype) else results]


def sort(axis: int, keys: int, *operands: Array) -> list[Array]:
    """A stable insertion sort by the first `keys` operands. If those are vectors, the others may
    have more dimensions.
    """
    if operands[0].shape[axis] > limits.SHORT_SEQUENCE:
        return _by_ranks(axis, keys, operands)
    items = list(zip(*(jnp.unstack(operand, axis=axis) for operand in operands), strict=True))
    for end in range(1, len(items)):
        for k in range(end, 0, -1):
            low, high = items[k - 1], items[k]
            choose = partial(lax.select, _precedes(high[:keys], low[:keys]))
            items[k - 1], items[k] = tuple(map(choose, high, low)), tuple(map(choose, low, high))
    return [jnp.stack(column, axis) for column in zip(*items, strict=True)]


def _by_ranks(axis: int, keys: int, operands: Sequence[Array]) -> list[Array]:
    """An element's place is the number of those before it, which takes a sum and no exchange."""
    rows = [jnp.moveaxis(x, axis, -1) for x in operands]
    own, other = ([jnp.expand_dims(x, d) for x in rows[:keys]] for d in (-1, -2))
    shape = (*rows[0].shape, rows[0].shape[-1])
    down, across = (lax.broadcasted_iota(jnp.int32, shape, len(shape) + d) for d in (-2, -1))
    places = _precedes([*other, across], [*own, down]).sum(-1, jnp.int32)
    sources = jnp.where(places[..., None, :] == down, across, 0).sum(-1, jnp.int32)
    ordered = (jnp.take_along_axis(x, sources, -1, mode="promise_in_bounds") for x in rows)
    return [jnp.moveaxis(x, -1, axis) for x in ordered]


def top(k: int, axis: int, x: Array) -> list[Array]:
    """The greatest by sign and magnitude, as XLA orders them here, and where they are."""
    rank = x
    if jnp.issubdtype(x.dtype, jnp.floating):
        bits = lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}")
        rank = jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)
    _, *ordered = sort(axis, 1, ~rank, x, lax.broadcasted_iota(jnp.int32, x.shape, axis))
    return [lax.slice_in_dim(array, 0, k, axis=axis) for array in ordered]


def _precedes(first: Sequence[Array], second: Sequence[Array]) -> Array:
    """In lexicographic order."""
    precedes = _is_less(first[-1], second[-1])
    for a, b in zip(first[-2::-1], second[-2::-1], strict=True):
        precedes = _is_less(a, b) | (~_is_less(b, a) & precedes)
    return precedes


def _is_less(a: Array, b: Array) -> Array:
    """NaNs come last, and are equal."""
    return ~(a >= b) & (a == a) if jnp.issubdtype(a.dtype, jnp.floating) else a < b
