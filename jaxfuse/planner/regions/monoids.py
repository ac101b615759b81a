"""The ops of running results and of reductions, as JAX functions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfuse.planner.graph.nodes import Node
from jaxfuse.planner.rules.reductions import Reduction
from jaxfuse.planner.rules.running import RUNNING, Running
from jaxfuse.planner.rules.values import Values


def _reduce_logaddexp(x: Array, axes: Sequence[int]) -> Array:
    highest = lax.reduce_max(x, axes)
    shift = jnp.where(jnp.isfinite(highest), highest, 0)
    return jnp.log(lax.reduce_sum(jnp.exp(x - lax.expand_dims(shift, axes)), axes)) + shift


_FUNCTIONS: dict[str, tuple[Callable[..., Array], Callable[..., Array]]] = {
    "add": (lax.add, lax.reduce_sum),
    "mul": (lax.mul, lax.reduce_prod),
    "max": (lax.max, lax.reduce_max),
    "min": (lax.min, lax.reduce_min),
    "and": (lax.bitwise_and, lax.reduce_and),
    "or": (lax.bitwise_or, lax.reduce_or),
    "xor": (lax.bitwise_xor, lax.reduce_xor),
    "logaddexp": (jnp.logaddexp, _reduce_logaddexp),
}


@dataclass(frozen=True)
class ArrayMonoid:
    combine: Callable[[Array, Array], Array]
    reduce: Callable[[Array, Sequence[int]], Array]
    identity: np.ndarray  # of the dtype that it accumulates in


def monoid_in(node: Node) -> ArrayMonoid:
    """That of a running result, or of a reduction that can be done in parts."""
    monoid = (Running(node) if node.kind in RUNNING else Reduction(node)).monoid(Values())
    return ArrayMonoid(*_FUNCTIONS[monoid.op.name], np.asarray(monoid.identity.scalar))


def needs_its_order(node: Node) -> bool:
    """A reduction multiplies terms that are far apart. Those of 2, 0.5, 2, 0.5 can so overflow."""
    return node.kind == "cumprod" and jnp.issubdtype(node.output.dtype, jnp.inexact)
