"""Flattens jaxprs into nodes. Transformations are over by now, so calls have no meaning left."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from jax import lax
from jax.extend.core import Literal

from jaxfuse import compat
from jaxfuse.ir.dtypes import C_TYPES
from jaxfuse.planner.graph import kinds
from jaxfuse.planner.graph.nodes import Node, Var, constant
from jaxfuse.planner.read import support
from jaxfuse.planner.read.batched_indices import with_batching_dims
from jaxfuse.planner.read.expansions import expansion_of
from jaxfuse.planner.rules.parameters import not_understood, understands

# What a call's parameters say beyond its body is for JAX's transformations, or for XLA's scheduler.
_CALL = "call_jaxpr num_consts symbolic_zeros"
_TRANSPARENT = {
    "jit": understands(
        "jaxpr name in_shardings out_shardings in_layouts out_layouts donated_invars ctx_mesh "
        "keep_unused inline compiler_options_kvs"  # `compat.is_plain_jit` looks at their values
    ),
    "closed_call": understands("call_jaxpr"),
    "eval_jaxpr": understands("call_jaxpr"),
    "fuse": understands("call_jaxpr name fallback nested"),
    "custom_jvp_call": understands(f"{_CALL} jvp_jaxpr_fun"),
    "custom_vjp_call": understands(f"{_CALL} fwd_jaxpr_thunk bwd out_trees"),
    kinds.CHECKPOINT: understands("jaxpr prevent_cse differentiated policy"),
    **dict.fromkeys(kinds.MARKERS, understands()),
    **dict.fromkeys(["name", kinds.OWN_MARKER], understands("name")),
    "custom_linear_solve": understands("const_lengths jaxprs"),
}
BRANCHES = understands("branches branches_platforms")


@dataclass
class Notes:
    """What is found out besides the nodes, at any depth."""

    constants: dict[Var, Any] = field(default_factory=dict)
    donated: set[Var] = field(default_factory=set)
    platform: str = "cuda"
    finalists: dict[Hashable, set[int]] = field(default_factory=dict)  # as `Search` leaves them


class Inliner:
    """Collects the nodes of one scope. Subclasses say what becomes of control flow there."""

    def __init__(self, notes: Notes) -> None:
        self.notes = notes
        self.nodes: list[Node] = []

    def inline(self, closed_jaxpr: Any, args: Sequence[Var], caller: Any = None) -> list[Var]:
        jaxpr, consts = compat.open_jaxpr(compat.spread_uniform_constants(closed_jaxpr))
        env = dict(zip(jaxpr.invars, args, strict=True))
        for var, value in zip(jaxpr.constvars, consts, strict=True):
            env[var] = self._constant(var.aval, value)

        def read(atom: Any) -> Var:
            return self._constant(atom.aval, atom.val) if isinstance(atom, Literal) else env[atom]

        vmaps = 0 if caller is None else compat.vmaps_around(caller)
        for eqn in jaxpr.eqns:
            eqn = compat.under_vmaps(eqn, vmaps)
            eqn = eqn if caller is None else compat.called_from(eqn, caller)
            results = self._equation(eqn, [read(atom) for atom in eqn.invars])
            env.update(zip(eqn.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def call(
        self, eqn: Any, function: Callable[..., Sequence[Any]], args: Sequence[Var]
    ) -> list[Var]:
        """Add the nodes of a JAX function in the place of `eqn`. XLA can then run them too."""
        return self.inline(compat.trace_like(eqn, function, [arg.aval for arg in args]), args, eqn)

    def add(self, node: Node) -> Sequence[Var]:
        """Take an equation's node. Returns the arrays that stand for its results."""
        self.nodes.append(with_batching_dims(judged(node)))
        return node.outputs

    def expand(self, eqn: Any, expansion: Any, args: list[Var]) -> list[Var]:
        return self.inline(expansion, args, eqn)

    def looks_into(self, eqn: Any) -> bool:
        return compat.primitive_name(eqn) != "jit" or compat.is_plain_jit(eqn)

    def _equation(self, eqn: Any, args: list[Var]) -> Sequence[Var]:
        kind = kinds.FOREIGN if compat.is_foreign(eqn) else compat.primitive_name(eqn)
        if kind in _TRANSPARENT and not not_understood(eqn.params, _TRANSPARENT[kind]):
            if kind in kinds.MARKERS:
                return self._marked(eqn, args)
            if not compat.is_offloaded(eqn) and self.looks_into(eqn):
                return self.inline(*_callee(kind, eqn.params, args), eqn)
        if kind == "cond" and (branch := _branch_for(self.notes.platform, eqn)) is not None:
            return self.inline(branch, args[1:], eqn)
        if expansion := expansion_of(eqn, kind, self.notes.platform):
            return self.expand(eqn, expansion, args)
        outputs = tuple(support.var_of(var.aval) for var in eqn.outvars)
        # A roll by zero slices off nothing and joins it on again, which must not cut a chain.
        if kind == "slice" and outputs[0].size == 0 and eqn.outvars[0].aval.dtype in C_TYPES:
            return outputs
        if kind == "pad" and not args[0].size and outputs[0].size:  # as in the gradient of `lu`
            shape, sharding = outputs[0].shape, outputs[0].aval.sharding
            return self.call(
                eqn, lambda x: [lax.broadcast(x, shape, out_sharding=sharding)], args[1:]
            )
        if kind == "concatenate" and (pieces := [n for n, arg in enumerate(args) if arg.size]):
            eqn, args = (
                eqn.replace(invars=[eqn.invars[n] for n in pieces]),
                [args[n] for n in pieces],
            )
        if kind == "split" and args[0].size and not all(var.size for var in outputs):
            return self._split_without_empty_pieces(eqn, args[0], outputs)
        return self.add(Node(kind, tuple(args), outputs, eqn.params, eqn))

    def _split_without_empty_pieces(self, eqn: Any, x: Var, pieces: Sequence[Var]) -> list[Var]:
        """The transpose of an `associative_scan` splits one off at its shortest level."""
        sizes = [size for size in eqn.params["sizes"] if size]
        full = iter(self.call(eqn, lambda x: lax.split(x, sizes, eqn.params["axis"]), [x]))
        return [next(full) if piece.size else piece for piece in pieces]

    def _marked(self, eqn: Any, args: list[Var]) -> list[Var]:
        if eqn.params.get("name") == kinds.DONATED:
            self.notes.donated.update(args)
        elif "name" in eqn.params:
            args[0].is_named = True
        return args

    def _constant(self, aval: Any, value: Any) -> Var:
        var = support.var_of(aval)
        is_number = var.dtype == getattr(aval, "dtype", None) and not var.dtype.hasobject
        if is_number and not var.shape and not isinstance(value, compat.Tracer):
            return replace(constant(np.asarray(value, var.dtype), var.dtype), aval=aval)
        var.is_closed_over, self.notes.constants[var] = True, value
        if isinstance(value, np.ndarray) and value.dtype == var.dtype and var.size:
            var.contents = np.asarray(value)
        return var


def _callee(kind: str, params: Any, args: list[Var]) -> tuple[Any, list[Var]]:
    """The jaxpr that a call runs, and its arguments."""
    if kind != "custom_linear_solve":
        return params[kinds.CALLS[kind]], args
    # Its operands are the constants of four functions, then the right-hand side.
    counts = params["const_lengths"]
    first = counts.matvec + counts.vecmat
    return params["jaxprs"].solve, [*args[first : first + counts.solve], *args[sum(counts) :]]


def _branch_for(platform: str, cond: Any) -> Any:
    """The jaxpr that a `platform_dependent` runs, as in `jnp.diag`. None for any other `cond`."""
    if compat.is_offloaded(cond) or not_understood(cond.params, BRANCHES):
        return None
    named = dict(zip(cond.params.get("branches_platforms") or (), cond.params["branches"]))
    own = (branch for names, branch in named.items() if platform in (names or ()))
    return next(own, named.get(None))


def judged(node: Node) -> Node:
    """An equation's node with its refusal, or if it changes no value as what it is, a view."""
    unknown = node.kind in _TRANSPARENT and not_understood(node.params, _TRANSPARENT[node.kind])
    if found := unknown or support.objection(node):
        return replace(node, refusal=found)
    if len(node.inputs) == len(node.outputs) == 1:
        source, result = node.inputs[0], node.output
        same = source.size == result.size and source.dtype == result.dtype
        reshapes = node.kind in ("convert_element_type", "broadcast_in_dim", "slice", "concatenate")
        if same and (reshapes or (node.kind.startswith("reduce_") and "axes" in node.params)):
            return replace(node, kind="identity", params={})
    return node
