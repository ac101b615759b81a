"""Computes a scalar that depends on no input, such as a library's test of its own options.

XLA would copy the predicate of such a branch to the host on every call, and wait for it.
"""

import numpy as np

from jaxfuse.ir.affine import Position
from jaxfuse.ir.values import Apply, Const, Value, postorder
from jaxfuse.planner import limits
from jaxfuse.planner.graph.nodes import Var, producers
from jaxfuse.planner.rules import family_of
from jaxfuse.planner.rules.evaluator import Evaluator, Misfit
from jaxfuse.planner.rules.reductions import terms_of


def value_of(array: Var, position: Position = ()) -> np.generic | None:
    """None if it needs an input, or too much work."""
    for node in producers([array], lambda node: node.inputs, _is_unknown):
        is_users_op = "op" in node.params
        if (
            is_users_op
            or terms_of(node) > limits.FOLDED_VALUES
            or any(map(_is_unknown, node.inputs))
        ):
            return None
    evaluator = Evaluator(_is_unknown, limits.FOLDED_VALUES)
    try:
        return _computed(evaluator.value(array, position))
    except Misfit:
        return None


def _is_unknown(var: Var) -> bool:
    return var.constant is None and (var.node is None or family_of(var.node) is None)


def _computed(root: Value) -> np.generic | None:
    known: dict[Value, np.ndarray | np.generic] = {}
    for value in postorder([root]):
        if isinstance(value, Const):
            known[value] = value.scalar
        elif isinstance(value, Apply):
            known[value] = value.op.evaluate(value.dtype, *map(known.__getitem__, value.arguments))
        else:
            return None
    return np.asarray(known[root]).flat[0]
