"""How libraries signal an error: by a branch that calls the host, or that poisons all lanes."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from jaxfuse import compat
from jaxfuse.compat import Jaxpr
from jaxfuse.ir.dtypes import BOOL
from jaxfuse.planner.graph import kinds
from jaxfuse.planner.graph.nodes import Node, Var, unspread
from jaxfuse.planner.graph.votes import is_vote


def error_branch(cond: Node, constants: Mapping[Var, Any]) -> int | None:
    """The number of the branch that is taken only on an error, if there is one."""
    calls = [_calls_the_host(branch) for branch in cond.params["branches"]]
    if sorted(calls) == [False, True]:
        return calls.index(True)
    test = any_behind(cond.inputs[0])
    return 1 if test and is_vote(test) and _poisons(cond, constants) else None


def any_behind(which: Var) -> Node | None:
    """The reduction in `cond(jnp.any(x), ...)`."""
    while which.node and which.node.kind in ("convert_element_type", "identity"):
        which = which.node.inputs[0]
    is_any = which.node and which.node.kind == "reduce_or" and not which.node.refusal
    return which.node if is_any and which.dtype == BOOL and not which.shape else None


def _calls_the_host(jaxpr: Jaxpr) -> bool:
    """Whether it always does, and has no effects that a kernel would skip."""
    for eqn in compat.open_jaxpr(jaxpr)[0].eqns if not jaxpr.effects else ():
        kind = compat.primitive_name(eqn)
        body = eqn.params[kinds.CALLS[kind]] if kind in kinds.CALLS else None
        if kind == kinds.HOST_CALL or (body is not None and _calls_the_host(body)):
            return True
    return False


def _poisons(cond: Node, constants: Mapping[Var, Any]) -> bool:
    """Whether its second branch gives constants, a poison among them, whichever lane has voted."""
    body, _ = compat.open_jaxpr(cond.params["branches"][1])
    operands = dict(zip(map(id, body.invars), map(unspread, cond.inputs[1:]), strict=True))
    atoms = [*body.outvars, *(atom for eqn in body.eqns for atom in eqn.invars)]
    read = (operands[id(atom)] for atom in atoms if id(atom) in operands)
    values = [constants.get(var, var.constant) for var in read]
    if body.effects or any(x is None or isinstance(x, compat.Tracer) for x in values):
        return False
    values += (atom.val for atom in atoms if isinstance(atom, Literal))
    return any(map(_is_poison, values))


def _is_poison(value: Any) -> bool:
    """NaN, or the largest value of a dtype that has none."""
    dtype = jax.typeof(value).dtype
    if jax.dtypes.issubdtype(dtype, np.inexact):
        return bool(np.isnan(value).all())
    if jax.dtypes.issubdtype(dtype, np.integer):
        return bool((np.asarray(value) == jnp.iinfo(dtype).max).all())
    return dtype == BOOL and bool(np.all(value))
