"""Which arrays and equations kernels can handle at all. Whether they should is for `cost`."""

from typing import Any

import jax
import numpy as np

from jaxfuse import compat
from jaxfuse.ir.dtypes import C_TYPES, U64
from jaxfuse.planner.graph import Node, Var
from jaxfuse.planner.rules import RULES
from jaxfuse.planner.rules.indexing import UPDATES, scattered_places

UNSUPPORTED = np.dtype(object)
MATRIX_PRODUCTS = frozenset(["dot_general", "ragged_dot_general", "scaled_dot"])
CONVOLUTION = "conv_general_dilated"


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


def _fills_a_constant(update: Node) -> bool:
    """True of the gradient of a slice or of `take_along_axis`, which writes all of it anyway."""
    target = update.inputs[0]
    while target.node and target.node.kind in ("broadcast_in_dim", "identity", "pvary"):
        target = target.node.inputs[0]
    return target.constant is not None and scattered_places(update) == 1
