"""Computes in float64 what a rewrite adds up in another order, so that no digit is lost to it."""

from collections.abc import Sequence

import jax
import numpy as np
from jax import Array, lax

from jaxfuse.ir import dtypes
from jaxfuse.ir.dtypes import C128, F64
from jaxfuse.planner.graph.nodes import Node


def wide(x: Array) -> Array:
    return lax.convert_element_type(x, wide_dtype(x.dtype))


def wide_dtype(dtype: np.dtype) -> np.dtype:
    """Integers wrap around alike in any order, and stay as they are."""
    return {"float": F64, "complex": C128}.get(dtypes.kind(dtype), dtype)


def on_wide(node: Node, operands: Sequence[Array]) -> list[Array]:
    """A node's primitive, with the caller's settings: those of its equation may forbid 64 bits."""
    primitive = node.eqn.primitive
    return jax.tree.leaves(primitive.bind(*operands, **primitive.get_bind_params(node.eqn.params)))
