"""A scan's step as JAX functions again, from which the passes over its chunks are traced."""

import math
from collections.abc import Iterable, Mapping, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from jaxfuse import compat
from jaxfuse.planner.analyse.affinity import System
from jaxfuse.planner.chunks.stretches import Vector
from jaxfuse.planner.graph.loops import LoopNode
from jaxfuse.planner.graph.nodes import Node, Var
from jaxfuse.planner.rewrite.contract import PRODUCTS
from jaxfuse.planner.rewrite.widening import on_wide, wide_dtype

Arrays = Mapping[Var, Array]


def can_retrace(loop: LoopNode) -> bool:
    """Whether its equations say all that its nodes do, and none of its arrays is on a mesh."""
    nodes = [node for node in loop.body if node.kind != "step"]
    if loop.has_traps or loop.votes or not all(n.eqn and n.operands == n.inputs for n in nodes):
        return False
    return all(var.aval and var.aval.sharding.mesh.empty for var in (*loop.inputs, *loop.defined))


def evaluated(loop: LoopNode, given: Arrays, wanted: Sequence[Var]) -> list[Array]:
    """Some arrays of a step, as it is written."""
    arrays = dict(given)
    for node in (node for node in loop.makers(wanted) if node.kind != "step"):
        values = compat.rebind(node.eqn, [arrays[var] for var in node.inputs])
        for var, value in zip(node.outputs, values, strict=True):
            # A pass that lacks a product's other uses must not contract it, and round otherwise.
            is_rounded = var.is_named or (node.kind in PRODUCTS and loop.read[var] > 1)
            arrays[var] = checkpoint_name(value, "named") if is_rounded else value
    return [arrays[var] for var in wanted]


def coefficients_of(system: System) -> list[Var]:
    """What its nodes read besides the state, and the next values that the state has no part in."""
    varying = {c.current for c in system.carries}.union(*(node.outputs for node in system.nodes))
    read = [
        *(var for node in system.nodes for var in node.inputs),
        *(c.next for c in system.carries),
    ]
    return [var for var in dict.fromkeys(read) if var not in varying]


def wide_step(system: System, coefficients: Arrays, state: Vector) -> Vector:
    """The next state in float64, from the coefficients that the step as written would use."""
    dtype = wide_dtype(system.dtype)
    currents = (carry.current for carry in system.carries)
    arrays = {**coefficients, **dict(zip(currents, as_carries(system, state), strict=True))}
    for node in system.nodes:
        results = _in_type(dtype, node, [arrays[var] for var in node.inputs])
        arrays.update(zip(node.outputs, results, strict=True))
    return as_vector(system, (arrays[carry.next].astype(dtype) for carry in system.carries))


def _in_type(dtype: np.dtype, node: Node, operands: Sequence[Array]) -> list[Array]:
    if node.kind in ("identity", "convert_element_type"):
        return [lax.reshape(operands[0], node.output.shape)]
    if node.kind == "dot_general":
        left, right = (x.astype(dtype) for x in operands)
        return [lax.dot_general(left, right, node.params["dimension_numbers"])]
    widened = [x.astype(dtype) if jnp.issubdtype(x.dtype, jnp.inexact) else x for x in operands]
    return on_wide(node, widened)


def as_vector(system: System, carries: Iterable[Array]) -> Vector:
    """Each value of the state as an array over the lanes."""
    values: Vector = []
    for carry, lanes in zip(carries, system.lane_dims, strict=True):
        moved = jnp.moveaxis(carry, lanes, range(-len(lanes), 0))
        values += (moved[index] for index in np.ndindex(moved.shape[: moved.ndim - len(lanes)]))
    return values


def as_carries(system: System, state: Vector) -> list[Array]:
    """The inverse of `as_vector`."""
    carries, values = [], iter(state)
    for carry, lanes in zip(system.carries, system.lane_dims, strict=True):
        own = [n for d, n in enumerate(carry.current.shape) if d not in lanes]
        stacked = jnp.stack([next(values) for _ in range(math.prod(own))])
        moved = stacked.reshape((*own, *system.lanes))
        carries.append(jnp.moveaxis(moved, range(-len(lanes), 0), lanes))
    return carries
