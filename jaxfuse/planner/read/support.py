"""Where XLA takes over: what kernels cannot handle at all. Whether they should is decided later."""

import math
from dataclasses import replace
from itertools import islice
from typing import Any

import jax
import numpy as np

from jaxfuse import compat
from jaxfuse.ir.dtypes import C_TYPES, U64
from jaxfuse.planner.graph.kinds import CONVOLUTION, MATRIX_PRODUCTS
from jaxfuse.planner.graph.loops import LoopNode
from jaxfuse.planner.graph.nodes import Node, Var, constant_in, producers
from jaxfuse.planner.refusal import Cause, Refusal, refusal
from jaxfuse.planner.rules import RULES, Family, family_of
from jaxfuse.planner.rules.indexing import UPDATES, scattered_places, window_sizes
from jaxfuse.planner.rules.parameters import Understood, not_understood

UNSUPPORTED = np.dtype(object)
_INTERIOR = 7 / 8  # of a field, at the least
_STENCIL_NODES = 32  # between a field and its new interior, that are looked through


def var_of(aval: Any) -> Var:
    if type(aval) is not jax.core.ShapedArray or not all(isinstance(n, int) for n in aval.shape):
        return Var((), UNSUPPORTED, aval)
    if jax.dtypes.issubdtype(aval.dtype, jax.dtypes.extended):
        threefry = compat.key_impl_name(aval.dtype) == "threefry2x32"
        return Var(aval.shape, U64 if threefry else UNSUPPORTED, aval)
    on_device = aval.memory_space == jax.memory.Space.Device
    return Var(aval.shape, aval.dtype if aval.dtype in C_TYPES and on_device else UNSUPPORTED, aval)


def form_objection(node: Node, understood: Understood) -> Refusal | None:
    """What speaks against an equation whatever it computes: its parameters and its arrays."""
    if compat.is_offloaded(node.eqn):
        return refusal(Cause.OFFLOADED)
    if unknown := not_understood(node.params, understood):
        return unknown
    for var in (*node.inputs, *node.outputs):
        if var.dtype == UNSUPPORTED:
            if not all(isinstance(n, int) for n in getattr(var.aval, "shape", ())):
                return refusal(Cause.SYMBOLIC_SHAPE)
            return refusal(Cause.UNSUPPORTED_TYPE, type=var.aval)
    is_indexing = node.kind == "gather" or node.kind.startswith("scatter")
    indices = node.inputs[1] if is_indexing else None  # `x.at[...]` has an index of no numbers
    if any(
        0 in var.shape[: -1 if var is indices else None] for var in (*node.inputs, *node.outputs)
    ):
        return refusal(Cause.EMPTY_ARRAY)
    return None


def objection(node: Node) -> Refusal | None:
    """Why no kernel can compute an equation's node, or None if one can."""
    if node.has_effects:
        return refusal(Cause.EFFECTS)
    rule = RULES.get(node.kind)
    if rule is None or rule.params is None:
        is_library = node.kind == CONVOLUTION or node.kind in MATRIX_PRODUCTS
        return refusal(Cause.LIBRARY_CALL if is_library else Cause.NO_KERNEL_FORM)
    return form_objection(node, rule.params) or rule.objection(node)


def objection_outside_loops(node: Node) -> Refusal | None:
    """Why XLA does it better, unless that would cost a loop its kernel."""
    if node.kind in MATRIX_PRODUCTS:
        return refusal(Cause.LIBRARY_CALL)
    if family_of(node) is Family.RUNNING:
        return refusal(Cause.NO_KERNEL_FORM)
    if node.refusal is None and node.kind in UPDATES and not _writes_all_anyway(node):
        return refusal(Cause.UPDATED_IN_PLACE)
    return None


def outside_loops(node: Node) -> Node:
    """The node as it is where no loop's kernel is around it."""
    found = objection_outside_loops(node)
    return replace(node, refusal=found) if found else node


def wanted_from(var: Var, user: Node | None) -> Var:
    """What XLA needs in memory for `user` (None: the caller). It folds the views after that."""
    folded = ["broadcast_in_dim"] if user else []
    if user and (user.kind in MATRIX_PRODUCTS or user.kind == CONVOLUTION):
        folded.append("transpose")
    while (node := var.node) and node.refusal is None:
        if family_of(node) is not Family.RESHAPE and node.kind not in folded:
            break
        if node.kind == "transpose" and _reorders_rows_of_a_loop(node):
            break
        var = node.inputs[0]
    return var


def _reorders_rows_of_a_loop(transpose: Node) -> bool:
    """As from time-major to batch-major. XLA would copy them, while the loop can store them so."""
    source, order = transpose.inputs[0], transpose.params["permutation"]
    while source.node and family_of(source.node) is Family.RESHAPE:
        source = source.node.inputs[0]
    return tuple(order[-1:]) == (len(order) - 1,) and isinstance(source.node, LoopNode)


def _writes_all_anyway(update: Node) -> bool:
    """True of the gradient of a slice or of `take_along_axis`, and of a stencil's interior."""
    old, *others = update.inputs
    if scattered_places(update) > 1:
        return False
    if constant_in(old) is not None:
        return True
    if math.prod(window_sizes(update)) < _INTERIOR * old.size:
        return False
    makers = producers(others, lambda node: node.inputs, lambda var: var is old)
    return any(old in node.inputs for node in islice(makers, _STENCIL_NODES))
