"""Closed-over NumPy arrays that hold a single value, such as the mask in `x[np.arange(9)]`.

XLA turns each into a broadcast. For a kernel's operand it would launch another, only to fill that.
"""

from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxfuse.compat.building import new_eqn, new_jaxpr, typed_constant
from jaxfuse.compat.reading import Jaxpr, open_jaxpr


def spread_uniform_constants(jaxpr: Jaxpr) -> Jaxpr:
    """The same jaxpr with a broadcast of a scalar in the place of each."""
    body, consts = open_jaxpr(jaxpr)
    bound = dict(zip(body.constvars, consts, strict=False))  # an open jaxpr has no values
    uniform = [var for var, value in bound.items() if _is_uniform(value, var.aval)]
    if not uniform:
        return jaxpr
    eqns = [_broadcast(bound.pop(var).flat[0], var) for var in uniform]
    return new_jaxpr(body.invars, body.outvars, [*eqns, *body.eqns], body, bound)


def _is_uniform(value: Any, aval: Any) -> bool:
    is_plain = isinstance(value, np.ndarray) and value.dtype == aval.dtype
    if not (is_plain and value.nbytes > value.itemsize and aval.sharding.mesh.empty):
        return False
    bits = np.asarray(value).view(f"V{value.itemsize}")  # which tell 0.0 from -0.0
    has_equal_ends = bits.flat[0] == bits.flat[-1]  # so most large ones are spared the full test
    return bool(has_equal_ends and np.all(bits == bits.flat[0]))


def _broadcast(value: np.generic, result: Any) -> Any:
    aval = result.aval
    scalar = jax.core.ShapedArray((), aval.dtype, weak_type=aval.weak_type)
    literal = core.Literal(typed_constant(value, aval.dtype, aval.weak_type), scalar)
    params = {"shape": aval.shape, "broadcast_dimensions": (), "sharding": None}
    return new_eqn(jax.lax.broadcast_in_dim_p, [literal], [result], **params)
