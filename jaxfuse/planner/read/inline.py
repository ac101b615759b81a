"""Flattens jaxprs into nodes. Transformations are over by now, so calls have no meaning left."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jax.extend.core import Literal

from jaxfuse import compat
from jaxfuse.ir.dtypes import C_TYPES
from jaxfuse.planner.graph import kinds
from jaxfuse.planner.graph.nodes import Node, Var, constant
from jaxfuse.planner.read import support


@dataclass
class Notes:
    """What inlining finds out besides the nodes, at any depth."""

    constants: dict[Var, Any] = field(default_factory=dict)
    donated: set[Var] = field(default_factory=set)
    rounded: set[Var] = field(default_factory=set)  # named values, which never contract


class Inliner:
    """Collects the nodes of one scope. Subclasses say what becomes of control flow there."""

    def __init__(self, notes: Notes) -> None:
        self.notes = notes
        self.nodes: list[Node] = []

    def inline(self, closed_jaxpr: Any, args: Sequence[Var], caller: Any = None) -> list[Var]:
        jaxpr, consts = compat.open_jaxpr(closed_jaxpr)
        env = dict(zip(jaxpr.invars, args, strict=True))
        for var, value in zip(jaxpr.constvars, consts, strict=True):
            env[var] = self._operand(var.aval, value)

        def read(atom: Any) -> Var:
            return self._literal(atom) if isinstance(atom, Literal) else env[atom]

        for eqn in jaxpr.eqns:
            if caller is not None and not compat.user_line(eqn):  # inside one of jax.numpy's jits
                source = eqn.source_info.replace(traceback=caller.source_info.traceback)
                eqn = eqn.replace(source_info=source)
            results = self._equation(eqn, [read(atom) for atom in eqn.invars])
            env.update(zip(eqn.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def call(self, function: Callable[..., Any], *args: Var) -> Var:
        """Add the nodes of a small JAX function, so that XLA can run them too."""
        avals = [arg.aval for arg in args]
        jaxpr = compat.trace_flat(lambda *xs: [function(*xs)], avals, function, None)
        return self.inline(jaxpr, args)[0]

    def add(self, node: Node) -> tuple[Var, ...]:
        """Take an equation's node. Returns the arrays that stand for its results."""
        raise NotImplementedError

    def looks_into(self, eqn: Any) -> bool:
        return compat.primitive_name(eqn) != "jit" or compat.is_plain_jit(eqn)

    def _equation(self, eqn: Any, args: list[Var]) -> Sequence[Var]:
        kind = compat.primitive_name(eqn)
        if kind in kinds.CALLS and not compat.is_offloaded(eqn) and self.looks_into(eqn):
            return self.inline(eqn.params[kinds.CALLS[kind]], args, eqn)
        if kind == "name":
            marked = (
                self.notes.donated if eqn.params["name"] == kinds.DONATED else self.notes.rounded
            )
            marked.update(args)
        if kind in kinds.MARKERS:
            return args
        outputs = tuple(support.var_of(var.aval) for var in eqn.outvars)
        # A roll by zero slices off nothing and joins it on again, which must not cut a chain.
        if kind == "slice" and outputs[0].size == 0 and eqn.outvars[0].aval.dtype in C_TYPES:
            return outputs
        if kind == "concatenate" and (pieces := [n for n, arg in enumerate(args) if arg.size]):
            eqn, args = (
                eqn.replace(invars=[eqn.invars[n] for n in pieces]),
                [args[n] for n in pieces],
            )
        return self.add(Node(kind, tuple(args), outputs, eqn.params, eqn))

    def _literal(self, literal: Any) -> Var:
        var = support.var_of(literal.aval)
        if var.shape or var.dtype != getattr(literal.aval, "dtype", None) or var.dtype.hasobject:
            return self._operand(literal.aval, literal.val)
        scalar = constant(np.asarray(literal.val, var.dtype), var.dtype)
        scalar.aval = literal.aval
        return scalar

    def _operand(self, aval: Any, value: Any) -> Var:
        var = support.var_of(aval)
        self.notes.constants[var] = value
        return var


def simplified(node: Node) -> Node:
    """Call a fusible node that changes no value what it is, a view."""
    if node.reason is None and len(node.inputs) == len(node.outputs) == 1:
        source, result = node.inputs[0], node.output
        same = source.size == result.size and source.dtype == result.dtype
        reshapes = node.kind in ("convert_element_type", "broadcast_in_dim", "slice", "concatenate")
        if same and (reshapes or (node.kind.startswith("reduce_") and "axes" in node.params)):
            node.kind, node.params = "identity", {}
    return node
