"""What users' ops and kernels have in common: operands, and a reference that JAX transforms."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad

from jaxfuse import compat


def as_operand(value: Any, subject: str) -> jax.Array:
    if not isinstance(value, jax.Array | np.ndarray | np.generic | int | float | complex):
        raise TypeError(f"{subject} must be an array or a number, not {type(value).__name__}.")
    return jnp.asarray(value)


def transpose(reference: Callable[..., Any], cotangent: Any, operands: Sequence[Any]) -> list[Any]:
    """The transpose rule of a primitive, where `reference` is linear in the unknown operands."""
    unknown = {n: x.aval for n, x in enumerate(operands) if ad.is_undefined_primal(x)}

    def linear(varied: dict[int, Any]) -> Any:
        return reference(*(varied.get(n, operand) for n, operand in enumerate(operands)))

    zeros = {n: compat.instantiate_zeros(compat.Zero(aval)) for n, aval in unknown.items()}
    cotangent = jax.tree.map(
        compat.instantiate_zeros, cotangent, is_leaf=lambda x: type(x) is compat.Zero
    )
    (found,) = jax.linear_transpose(linear, zeros)(cotangent)
    return [found.get(n) for n in range(len(operands))]
