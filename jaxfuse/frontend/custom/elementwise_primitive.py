"""The primitive of a user's op. Kernels compute it by `op`, and all else by `reference`.

Its operands have one shape, and the dtype that both were made for.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxfuse import compat
from jaxfuse.compat import Jaxpr
from jaxfuse.frontend import jaxprs
from jaxfuse.frontend.custom import references
from jaxfuse.ir.ops import Op


@dataclass(frozen=True, eq=False, repr=False)
class Reference:
    """A JAX function of scalars, applied to each element. So it cannot but be elementwise."""

    name: str
    scalar: Callable[..., Any]
    dtype: np.dtype  # of the operands
    config: compat.Config  # where the op was called

    def __repr__(self) -> str:
        return self.name

    def __call__(self, *operands: jax.Array) -> jax.Array:
        function = self.scalar
        for _ in range(jnp.ndim(operands[0])):
            function = jax.vmap(function)
        with compat.configured(self.config):
            return jnp.asarray(function(*map(jnp.asarray, operands)))


elementwise_p = Primitive("jaxfuse_elementwise")


def with_references(jaxpr: Jaxpr) -> Jaxpr:
    """Users' ops replaced by their references, for NumPy: JAX may hang in a host callback."""

    def as_call(eqn: Any) -> Any:
        body = _traced(eqn.params["reference"], tuple(atom.aval for atom in eqn.invars))
        return jaxprs.as_call(eqn, with_references(body))

    return jaxprs.edit_equations(jaxpr, elementwise_p, as_call)


@compat.cache_while_alive
def _traced(reference: Reference, avals: tuple[Any, ...]) -> Jaxpr:
    with compat.stage_constants():
        return compat.trace_flat(lambda *xs: [reference(*xs)], avals, reference.scalar, None)


def _run_reference(*operands: jax.Array, op: Op, reference: Reference) -> jax.Array:
    return reference(*operands)


def _result_type(*operands: Any, op: Op, reference: Reference) -> Any:
    return _traced(reference, operands).out_avals[0]


def _jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, op: Op, reference: Reference
) -> tuple[Any, Any]:
    result = elementwise_p.bind(*primals, op=op, reference=reference)
    live = {n: tangent for n, tangent in enumerate(tangents) if type(tangent) is not compat.Zero}
    if not live or not jnp.issubdtype(result.dtype, jnp.inexact):
        return result, compat.Zero(jax.typeof(result).to_tangent_aval())

    def of_live(varied: dict[int, Any]) -> jax.Array:
        return reference(*(varied.get(n, primal) for n, primal in enumerate(primals)))

    return result, jax.jvp(of_live, ({n: primals[n] for n in live},), (live,))[1]


def _transpose(cotangent: Any, *operands: Any, op: Op, reference: Reference) -> list[Any]:
    return references.transpose(reference, cotangent, operands)


def _taylor(
    expand: Callable[..., Any], primals: Any, series: Any, *, op: Op, reference: Reference
) -> tuple[Any, Any]:
    result = elementwise_p.bind(*primals, op=op, reference=reference)
    return result, expand(reference, primals, series)[1]


def _batch(operands: Sequence[Any], axes: Sequence[int | None], **params: Any) -> tuple[Any, int]:
    """The batch stays where the first operand that has one holds it, which needs no transpose."""
    target = next(axis for axis in axes if axis is not None)
    aligned = [
        jnp.expand_dims(x, target) if axis is None else jnp.moveaxis(x, axis, target)
        for x, axis in zip(operands, axes, strict=True)
    ]
    return elementwise_p.bind(*jnp.broadcast_arrays(*aligned), **params), target


elementwise_p.def_impl(_run_reference)
elementwise_p.def_abstract_eval(_result_type)
ad.primitive_jvps[elementwise_p] = _jvp
ad.primitive_transposes[elementwise_p] = _transpose
compat.define_taylor_rule(elementwise_p, _taylor)
batching.primitive_batchers[elementwise_p] = _batch
mlir.register_lowering(elementwise_p, mlir.lower_fun(_run_reference, multiple_results=False))
