"""A small convolution as a sum of products of shifted slices, which is how a stencil is written."""

import itertools
import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxfuse.planner.graph.nodes import Node


def pieces_of(node: Node) -> int:
    """How many products it takes: one for each tap, or if those are fewer, for each result."""
    _, (_, _, *taps), (_, _, *places) = node.params["dimension_numbers"]
    weights, result = node.inputs[1].shape, node.output.shape
    return min(math.prod(weights[d] for d in taps), math.prod(result[d] for d in places))


def convolve(node: Node, lhs: Array, rhs: Array) -> list[Array]:
    params, dtype = node.params, node.output.dtype
    lhs_spec, rhs_spec, out_spec = params["dimension_numbers"]
    groups, strides, dilation = (
        params[name] for name in ("feature_group_count", "window_strides", "rhs_dilation")
    )
    edges = [(*ends, gap - 1) for ends, gap in zip(params["padding"], params["lhs_dilation"])]
    field = lax.pad(lhs.transpose(lhs_spec), lhs.dtype.type(0), [(0, 0, 0)] * 2 + edges)
    field = field.reshape(len(field), groups, -1, *field.shape[2:])  # [batch, group, in, ...]
    weights = rhs.transpose(rhs_spec)
    weights = weights.reshape(groups, -1, *weights.shape[1:])  # [group, out, in, ...]
    batch, channels, *places = (node.output.shape[d] for d in out_spec)
    taps = weights.shape[3:]
    is_narrow = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    options: dict[str, Any] = {
        "precision": params["precision"],
        "preferred_element_type": jnp.float32 if is_narrow else dtype,
    }

    def of_tap(tap: Sequence[int]) -> Array:
        shifted = _strided(field, tap, dilation, places, strides)
        return jnp.einsum("bgi...,goi->bgo...", shifted, weights[..., *tap], **options)

    def of_place(place: Sequence[int]) -> Array:
        window = _strided(field, place, strides, taps, dilation)
        return jnp.einsum("bgi...,goi...->bgo", window, weights, **options)

    if math.prod(taps) <= math.prod(places):
        result = reduce(lax.add, map(of_tap, itertools.product(*map(range, taps))))
    else:  # as in the gradient of the weights
        result = jnp.stack([*map(of_place, itertools.product(*map(range, places)))], -1)
    result = result.reshape(batch, channels, *places).astype(dtype)
    return [jnp.moveaxis(result, range(result.ndim), out_spec)]


def _strided(
    field: Array,
    number: Sequence[int],
    spacing: Sequence[int],
    counts: Sequence[int],
    strides: Sequence[int],
) -> Array:
    """So many elements along each last dimension, from `number * spacing` on."""
    for d, (n, gap, count, stride) in enumerate(zip(number, spacing, counts, strides), start=3):
        field = lax.slice_in_dim(field, n * gap, n * gap + (count - 1) * stride + 1, stride, d)
    return field
