"""Where XLA takes over: what kernels cannot handle at all. Whether they should is for `cost`."""

from typing import Any

import jax
import numpy as np

from jaxfuse import compat
from jaxfuse.ir.dtypes import C_TYPES, U64
from jaxfuse.planner.graph.kinds import CONVOLUTION, MATRIX_PRODUCTS
from jaxfuse.planner.graph.nodes import Node, Var, constant_in
from jaxfuse.planner.rules import RULES, Family, family_of
from jaxfuse.planner.rules.indexing import UPDATES, scattered_places

UNSUPPORTED = np.dtype(object)


def var_of(aval: Any) -> Var:
    if type(aval) is not jax.core.ShapedArray or not all(isinstance(n, int) for n in aval.shape):
        return Var((), UNSUPPORTED, aval)
    if jax.dtypes.issubdtype(aval.dtype, jax.dtypes.extended):
        threefry = compat.key_impl_name(aval.dtype) == "threefry2x32"
        return Var(aval.shape, U64 if threefry else UNSUPPORTED, aval)
    on_device = aval.memory_space == jax.memory.Space.Device
    return Var(aval.shape, aval.dtype if aval.dtype in C_TYPES and on_device else UNSUPPORTED, aval)


def array_objection(node: Node) -> str | None:
    for var in (*node.inputs, *node.outputs):
        if var.dtype == UNSUPPORTED:
            symbolic = not all(isinstance(n, int) for n in getattr(var.aval, "shape", ()))
            return "its shape is symbolic" if symbolic else f"kernels do not handle {var.aval}"
    if any(var.size == 0 for var in (*node.inputs, *node.outputs)):
        return "it has an empty array"
    return None


def objection(node: Node, in_loop: bool) -> str | None:
    """Why no kernel can compute this node, or None if one can."""
    if node.eqn.effects and node.kind != "pvary":
        return "it has effects"
    if node.kind == CONVOLUTION or (node.kind in MATRIX_PRODUCTS and not in_loop):
        return "matrix products and convolutions belong to XLA's libraries"
    if node.kind not in RULES:
        return f"{node.primitive} has no kernel form"
    if compat.is_offloaded(node.eqn):
        return "it is under compute_on"
    rule = RULES[node.kind]
    for name, value in node.params.items():
        if value is not None and name not in rule.params:
            return f"jaxfuse does not know its parameter {name}={value}"
    reason = array_objection(node) or rule.objection(node)
    if reason is None and node.kind in UPDATES and not in_loop and not _fills_a_constant(node):
        return "XLA updates an array in place, where a kernel would write all of it"
    return reason


def wanted_from(var: Var, user: Node | None) -> Var:
    """What XLA needs in memory for `user` (None: the caller). It folds the views after that."""
    folded = ["broadcast_in_dim"] if user else []
    if user and (user.kind in MATRIX_PRODUCTS or user.kind == CONVOLUTION):
        folded.append("transpose")
    while (node := var.node) and node.reason is None:
        if family_of(node) is not Family.RESHAPE and node.kind not in folded:
            break
        var = node.inputs[0]
    return var


def _fills_a_constant(update: Node) -> bool:
    """True of the gradient of a slice or of `take_along_axis`, which writes all of it anyway."""
    return constant_in(update.inputs[0]) is not None and scattered_places(update) == 1
