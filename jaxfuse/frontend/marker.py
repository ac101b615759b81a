"""The primitive that marks an array within a fused call, and only returns it.

It is JAX's `name`, which has rules neither for transposition nor for `jet`, with those added.
"""

from collections.abc import Sequence
from typing import Any

from jax.extend.core import JaxprEqn, Primitive, Var
from jax.interpreters import ad, batching, mlir

from jaxfuse import compat
from jaxfuse.planner.graph.kinds import OWN_MARKER

marker_p = Primitive(OWN_MARKER)


def marking(array: Var, result: Var, name: str) -> JaxprEqn:
    return compat.new_eqn(marker_p, [array], [result], name=name)


def is_marker(eqn: JaxprEqn, name: str) -> bool:
    return eqn.primitive is marker_p and eqn.params["name"] == name


def _mark_the_first(firsts: Sequence[Any], seconds: Sequence[Any], *, name: str) -> tuple[Any, Any]:
    """Its tangent, its series or its batch's axis stays as it is."""
    return marker_p.bind(*firsts, name=name), seconds[0]


marker_p.def_impl(lambda x, *, name: x)
marker_p.def_abstract_eval(lambda x, *, name: x)
ad.primitive_jvps[marker_p] = _mark_the_first
ad.primitive_transposes[marker_p] = lambda cotangent, _, *, name: [cotangent]
compat.define_taylor_rule(marker_p, lambda _, *args, name: _mark_the_first(*args, name=name))
batching.primitive_batchers[marker_p] = _mark_the_first
mlir.register_lowering(marker_p, lambda _, x, *, name: [x])
