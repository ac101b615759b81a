"""A primitive that lowers through a JAX function is read as that function, whoever defined it."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import jaxprs_in_params

from jaxfuse import compat
from jaxfuse.compat import Jaxpr
from jaxfuse.planner.graph import kinds
from jaxfuse.planner.graph.nodes import Node, Var
from jaxfuse.planner.graph.votes import VOTING
from jaxfuse.planner.read import support
from jaxfuse.planner.read.decompositions import DECOMPOSED
from jaxfuse.planner.rules import RULES

Function = Callable[..., Sequence[Any]]

_CONTROL_FLOW = {*kinds.LOOPS, *kinds.CALLS, *kinds.MARKERS, "cond"}
# These reduce an initial value with the terms any number of times to the same result.
_IDEMPOTENT = {
    "or": (lax.bitwise_or, lax.reduce_or),
    "and": (lax.bitwise_and, lax.reduce_and),
    "max": (lax.max, lax.reduce_max),
    "min": (lax.min, lax.reduce_min),
}


def expansion_of(eqn: Any, kind: str, platform: str) -> Jaxpr | None:
    """What to read in the place of an equation that has no form of its own."""
    if _has_form(kind) or kind in DECOMPOSED or eqn.effects:
        return None
    avals = [atom.aval for atom in eqn.invars]
    if compat.is_offloaded(eqn) or any(
        support.var_of(a).dtype == support.UNSUPPORTED for a in avals
    ):
        return None
    function = _plain_reduction(eqn) if kind == "reduce" else compat.lowered_function(eqn, platform)
    if function is None:
        return None
    expansion = compat.trace_in_place_of(eqn, function, avals)
    if compat.is_elementwise(eqn.primitive) and kinds.LOOPS & kinds_in(expansion):
        expansion = compat.trace_in_place_of(eqn, _element_by_element(function), avals)
    if expansion.effects or _types(expansion.out_avals) != _types([v.aval for v in eqn.outvars]):
        return None
    # JAX's own, such as `cumlogsumexp`, may come to nothing that a kernel could compute either.
    is_a_call = kind in (kinds.FOREIGN, kinds.HIGH_LEVEL)
    is_of_use = is_a_call or all(map(_has_form, kinds_in(expansion) - {"reduce"}))
    return expansion if is_of_use else None


def voted_rank(eqn: Any, node: Node, operand: Var) -> int:
    """How many leading dimensions of an equation's operand are lanes, if its node is a vote.

    Equinox's `unvmap_any` gives one. Its operand may also have dimensions of one problem, whose
    elements must all count. So there are no more lanes than `vmap`s, and they are the longest.
    """
    if node.kind not in VOTING or node.refusal or node.output.shape:
        return 0
    terms, shape = node.inputs[0], operand.shape
    while terms is not operand and terms.node and terms.node.kind == "identity":
        terms = terms.node.inputs[0]
    rank = min(len(shape), compat.vmaps_around(eqn))
    are_longest = min(shape[:rank], default=0) > max(shape[rank:], default=0)
    return rank if terms is operand and are_longest and compat.ignores_vmap(eqn) else 0


def _has_form(kind: str) -> bool:
    return kind in RULES or kind in _CONTROL_FLOW


def kinds_in(jaxpr: Jaxpr) -> set[str]:
    eqns = compat.open_jaxpr(jaxpr)[0].eqns
    inner = (kinds_in(body) for eqn in eqns for body in jaxprs_in_params(eqn.params))
    return set(map(compat.primitive_name, eqns)).union(*inner)


def _types(avals: Sequence[Any]) -> list[Any]:
    return [(getattr(aval, "shape", None), getattr(aval, "dtype", None)) for aval in avals]


def _element_by_element(function: Function) -> Function:
    """A series that runs until all elements have converged then stops for each by itself."""

    def mapped(*operands: Any) -> Sequence[Any]:
        arrays = jnp.broadcast_arrays(*operands)
        return reduce(lambda f, _: jax.vmap(f), arrays[0].shape, function)(*arrays)

    return mapped


def _plain_reduction(eqn: Any) -> Function | None:
    """`lax.reduce` with a function that is just one of the usual ops."""
    if not eqn.params["dimensions"]:  # XLA then leaves the initial value out
        return None
    body, _ = compat.open_jaxpr(eqn.params["jaxpr"])
    match body.eqns:
        case [op] if compat.primitive_name(op) in _IDEMPOTENT and not compat.is_foreign(op):
            if [list(op.invars), list(op.outvars)] == [list(body.invars), list(body.outvars)]:
                combine, reduce_all = _IDEMPOTENT[compat.primitive_name(op)]
                return lambda x, first: [combine(first, reduce_all(x, eqn.params["dimensions"]))]
    return None
