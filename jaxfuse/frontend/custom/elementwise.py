"""`jaxfuse.elementwise`: a user's own op, as CUDA for kernels and a reference for all else."""

import functools
import inspect
import re
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ParamSpec

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import jaxprs_in_params

from jaxfuse import compat
from jaxfuse.frontend.calls.options import name_of
from jaxfuse.frontend.calls.snapshot import Snapshot
from jaxfuse.frontend.custom.elementwise_primitive import Reference, elementwise_p
from jaxfuse.frontend.custom.includes import with_headers
from jaxfuse.frontend.custom.op_source import OpSource
from jaxfuse.frontend.custom.references import as_operand
from jaxfuse.frontend.jaxprs import all_equations
from jaxfuse.ir.dtypes import C_TYPES, F32
from jaxfuse.ir.ops import OPS, Op
from jaxfuse.ir.values import WHILE_STEPS

P = ParamSpec("P")

_Parameter = inspect.Parameter
_NEED_INTEGERS = frozenset({
    "and", "or", "xor", "not", "shift_left", "shift_right_logical", "shift_right_arithmetic",
    "population_count", "clz", "mulhi", "div", "rem", "bitcast_convert_type",
})  # fmt: skip


def elementwise(
    cuda: str, preamble: str = ""
) -> Callable[[Callable[P, Any]], Callable[P, jax.Array]]:
    """Makes an op that fuses like a built-in one. The decorated function is its reference.

    Positional parameters are operands, which are promoted to one dtype and broadcast. Keyword-only
    parameters are static scalar options. The reference is applied to each element alone. It gives
    the derivatives, and runs wherever no kernel does. Nothing checks that the two forms agree:
    `jaxfuse.testing.assert_parity` does, on a GPU.

    Args:
        cuda: A C++ expression over the parameters, by their names. `T` is the operands' type,
            which is `float` for floats of fewer than 32 bits.
        preamble: Device functions and constants that `cuda` uses. They get their own namespace.
    """
    if not isinstance(cuda, str) or not isinstance(preamble, str):
        raise TypeError(
            'jaxfuse.elementwise takes CUDA as text: write @jaxfuse.elementwise(cuda="x * x") '
            f"above the reference. It got cuda={cuda!r} and preamble={preamble!r}."
        )
    if not cuda.strip() or re.match(r"\s*return\b", cuda) or cuda.rstrip().endswith(";"):
        raise ValueError(
            f"cuda must be one expression, with no `return` and no semicolon, not {cuda!r}. Put "
            "statements into a device function in the preamble, and call that."
        )

    def decorate(reference: Callable[P, Any]) -> Callable[P, jax.Array]:
        definition = _define(reference, cuda, preamble)

        @functools.wraps(reference)
        def apply(*args: P.args, **kwargs: P.kwargs) -> jax.Array:
            return _apply(definition, args, kwargs)

        return apply

    return decorate


@dataclass(frozen=True, eq=False)
class _Definition:
    name: str
    function: Callable[..., Any]
    signature: inspect.Signature
    operands: tuple[str, ...]
    options: tuple[str, ...]
    source: OpSource


@dataclass(frozen=True)
class _Option:
    name: str
    value: Any = field(compare=False)
    key: Hashable  # tells 1 from 1.0 and True, and 0.0 from -0.0


def _define(function: Callable[..., Any], cuda: str, preamble: str) -> _Definition:
    if not callable(function):
        raise TypeError(f"jaxfuse.elementwise decorates a function, not {type(function).__name__}.")
    name, signature = name_of(function), inspect.signature(function)
    parameters = signature.parameters.values()
    if any(p.kind in (_Parameter.VAR_POSITIONAL, _Parameter.VAR_KEYWORD) for p in parameters):
        raise TypeError(f"{name} must name each of its parameters, for its CUDA to refer to them.")
    if "T" in signature.parameters:
        raise ValueError(f"{name} has a parameter T, which in CUDA is the type. Rename it.")
    options = tuple(p.name for p in parameters if p.kind is _Parameter.KEYWORD_ONLY)
    operands = tuple(p.name for p in parameters if p.name not in options)
    if not operands:
        raise TypeError(f"{name} needs at least one operand, which is a positional parameter.")
    source = OpSource(name, operands, cuda, *with_headers(preamble, Path()))
    return _Definition(name, function, signature, operands, options, source)


def _apply(definition: _Definition, args: tuple[Any, ...], kwargs: dict[str, Any]) -> jax.Array:
    try:
        call = definition.signature.bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"{definition.name}{definition.signature}: {error}") from None
    call.apply_defaults()
    operands = [
        as_operand(call.arguments[name], f"Operand {name} of {definition.name}")
        for name in definition.operands
    ]
    options = tuple(_option(definition, name, call.arguments[name]) for name in definition.options)

    common = jnp.result_type(*operands)
    narrow = jnp.issubdtype(common, jnp.floating) and common.itemsize < 4
    op, reference = _specialize(definition, F32 if narrow else common, options)
    # Casts and broadcasts stay outside the primitive, where the planner folds them as usual.
    operands = [_cast(_cast(x, common) if narrow else x, reference.dtype) for x in operands]
    result = elementwise_p.bind(*jnp.broadcast_arrays(*operands), op=op, reference=reference)
    narrows_again = narrow and result.dtype == F32 and not _widens(definition, common, options)
    return _cast(result, common) if narrows_again else result


def _cast(x: jax.Array, dtype: np.dtype) -> jax.Array:
    if x.dtype == dtype:
        return x
    if jax.typeof(x).weak_type and dtype == jnp.result_type(float, x):
        return x * 1.0  # a cast would make it strong
    return lax.convert_element_type(x, dtype)


def _option(definition: _Definition, name: str, value: Any) -> _Option:
    if not isinstance(value, int | float | np.bool_ | np.integer | np.float32):
        kind = "an array" if isinstance(value, jax.Array | np.ndarray) else type(value).__name__
        raise TypeError(
            f"Option {name} of {definition.name} is static, so it must be a bool, an int or a "
            f"float, not {kind}. Make it a positional parameter to pass arrays, or the numbers "
            "that jaxfuse.fuse and jax.jit trace."
        )
    if isinstance(value, int) and not -(1 << 63) <= value < 1 << 63:
        raise OverflowError(f"Option {name} of {definition.name} does not fit 64 bits: {value}.")
    return _Option(name, value, Snapshot([value]).key)


@compat.cache_while_alive
def _specialize(
    definition: _Definition, dtype: np.dtype, options: tuple[_Option, ...]
) -> tuple[Op, Reference]:
    """The op for operands of `dtype`, or for floats if it makes floats of them, as `sin` does."""
    if dtype not in C_TYPES:
        raise TypeError(f"{definition.name} cannot take {dtype}, which has no CUDA type.")
    scalar = _with_options(definition, options)
    jaxpr = _traced(definition, scalar, dtype)
    result = jaxpr.out_avals[0].dtype
    makes_floats = jnp.issubdtype(result, jnp.inexact) and not jnp.issubdtype(dtype, jnp.inexact)
    if makes_floats and not _needs_integers(jaxpr):
        return _specialize(definition, np.promote_types(result, F32), options)
    values = {option.name: option.value for option in options}
    op = definition.source.op(dtype, values, max(_cost(jaxpr), 1))
    return op, Reference(definition.name, scalar, dtype, compat.current_config())


@compat.cache_while_alive
def _widens(definition: _Definition, narrow: np.dtype, options: tuple[_Option, ...]) -> bool:
    """Whether the reference itself makes a float32 of narrow floats."""
    elements = [jax.ShapeDtypeStruct((), narrow)] * len(definition.operands)
    try:
        return bool(jax.eval_shape(_with_options(definition, options), *elements).dtype == F32)
    except (TypeError, ValueError):  # it was written for float32 alone, which is what it gets
        return False


def _with_options(definition: _Definition, options: Iterable[_Option]) -> Callable[..., Any]:
    return functools.partial(definition.function, **{o.name: o.value for o in options})


def _needs_integers(jaxpr: compat.Jaxpr) -> bool:
    """Whether it does to integers what would mean something else, or nothing, for floats."""
    return any(
        eqn.primitive.name in _NEED_INTEGERS
        and jnp.issubdtype(eqn.invars[0].aval.dtype, jnp.integer)
        for eqn in all_equations(jaxpr)
    )


def _traced(definition: _Definition, scalar: Callable[..., Any], dtype: np.dtype) -> compat.Jaxpr:
    """The reference on one element, which must give one number and do nothing else."""
    name, element = definition.name, jax.ShapeDtypeStruct((), dtype)
    trace = jax.make_jaxpr(scalar, return_shape=True)
    try:
        with compat.stage_constants():
            jaxpr, out = trace(*[element] * len(definition.operands))
    except (TypeError, ValueError) as error:
        error.add_note(f"{name} gets each operand as a {dtype} scalar: they are promoted alike.")
        raise
    if not isinstance(out, jax.ShapeDtypeStruct) or out.shape or out.dtype not in C_TYPES:
        found = jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", out)
        raise TypeError(f"{name} must return one number for each element, but returns {found}.")
    if jaxpr.effects:
        raise TypeError(f"{name} has effects, which its CUDA cannot have.")
    if any(isinstance(const, compat.Tracer) for const in jaxpr.consts):
        raise TypeError(f"{name} closes over a traced array. Pass that as an operand.")
    return jaxpr


def _cost(jaxpr: compat.Jaxpr) -> int:
    """The reference stands in for the CUDA, whose cost is unknown."""
    total = 0
    for eqn in jaxpr.eqns:
        op = eqn.params.get("op") if eqn.primitive is elementwise_p else OPS.get(eqn.primitive.name)
        inner = sum(map(_cost, jaxprs_in_params(eqn.params)))
        trips = {"scan": eqn.params.get("length"), "while": WHILE_STEPS}.get(eqn.primitive.name, 1)
        total += op.cost if op else trips * inner or 1
    return total
