"""Tracing, editing and applying jaxprs, whatever the user has configured."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from jax._src.core import positional_effects
from jax._src.effects import JaxprInputEffect
from jax._src.interpreters.ad import linearize_jaxpr
from jax._src.interpreters.partial_eval import make_jaxpr_effects
from jax._src.interpreters.partial_eval import separate_consts as consts_to_inputs
from jax._src.literals import TypedNdArray
from jax.extend import core, linear_util, source_info_util
from jax.interpreters import partial_eval as pe

from jaxfuse.compat.configuration import STAGED, Config, configured, own_config, stage_constants
from jaxfuse.compat.reading import Jaxpr, cache_while_alive, open_jaxpr

_WIDE_DTYPES = frozenset(map(np.dtype, ("float64", "int64", "uint64", "complex128")))


def _is_wide(aval: Any) -> bool:
    return getattr(aval, "dtype", None) in _WIDE_DTYPES


def _has_wide_types(eqn: Any) -> bool:
    return any(_is_wide(atom.aval) for atom in (*eqn.invars, *eqn.outvars))


def _holds_wide_types(eqn: Any) -> bool:
    """Whether an equation has 64-bit values, at any depth."""
    return _has_wide_types(eqn) or any(map(_is_wide_body, core.jaxprs_in_params(eqn.params)))


@cache_while_alive
def _is_wide_body(jaxpr: Jaxpr) -> bool:
    return any(map(_holds_wide_types, jaxpr.eqns))


def trace_flat(
    function: Callable[..., Any], avals: Sequence[Any], user: Any, names: Sequence[str] | None
) -> Jaxpr:
    """Traces a function of arrays to a closed jaxpr. JAX's errors speak of `user` and `names`."""
    arg_names = None if names is None else tuple(names)
    info = jax.api_util.debug_info("jaxfuse.fuse", user, (), {})._replace(arg_names=arg_names)
    wrapped = linear_util.wrap_init(function, debug_info=info)
    jaxpr, _, consts = pe.trace_to_jaxpr_dynamic(wrapped, avals)
    return core.ClosedJaxpr(jaxpr, consts)


def trace_like(eqn: Any, function: Callable[..., Any], avals: Sequence[Any]) -> Jaxpr:
    """Traces one of jaxfuse's own functions, to stand where an equation stood in the program.

    x64 is on if `avals` or the equation hold a 64-bit type. No other setting in force counts, so
    a product that is to have the equation's precision must name it.
    """
    x64 = any(map(_is_wide, avals)) or _holds_wide_types(eqn)
    with _in_place_of(eqn), own_config(x64=x64):
        return trace_flat(function, avals, function, None)


def trace_in_place_of(eqn: Any, function: Callable[..., Any], avals: Sequence[Any]) -> Jaxpr:
    """Traces someone else's function as JAX does to lower an equation, by the settings in force."""
    with _in_place_of(eqn), stage_constants():
        return trace_flat(function, avals, function, None)


@contextmanager
def _in_place_of(eqn: Any) -> Iterator[None]:
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with (
        source_info_util.user_context(eqn.source_info.traceback, name_stack=names),
        eqn.ctx.manager,
    ):
        yield


def new_jaxpr(
    invars: Sequence[Any],
    outvars: Sequence[Any],
    eqns: Sequence[Any],
    like: Jaxpr,
    consts: dict[Any, Any] | None = None,
) -> Jaxpr:
    """A closed jaxpr of these parts, which errors attribute to the same function as `like`."""
    like, consts = open_jaxpr(like)[0], consts or {}
    found = make_jaxpr_effects(list(consts), invars, outvars, eqns)
    info = like.debug_info.with_unknown_names()
    jaxpr = core.Jaxpr(list(consts), invars, outvars, eqns, found, info, like.is_high)
    return core.ClosedJaxpr(jaxpr, list(consts.values()))


def new_eqn(primitive: Any, invars: Sequence[Any], outvars: Sequence[Any], **params: Any) -> Any:
    """An equation, with the effects of its `call_jaxpr` if it has one."""
    body = params.get("call_jaxpr")
    found = core.no_effects if body is None else positional_effects(body)
    return core.new_jaxpr_eqn(list(invars), list(outvars), primitive, params, found)


def rewire(eqn: Any, invars: Sequence[Any], outvars: Sequence[Any], **changes: Any) -> Any:
    """The same equation on other variables. Its effects on refs follow them."""
    if eqn.effects:
        moved = {id(old): new for old, new in zip(eqn.invars, invars, strict=True)}
        changes["effects"] = {
            e.replace(moved[id(e.input)]) if isinstance(e, JaxprInputEffect) else e
            for e in eqn.effects
        }
    return eqn.replace(invars=list(invars), outvars=list(outvars), **changes)


def separate_consts(jaxpr: Jaxpr) -> tuple[Jaxpr, list[Any]]:
    """A closed jaxpr that takes its constants as leading inputs, and those constants."""
    return consts_to_inputs(jaxpr) if jaxpr.consts else (jaxpr, [])


def dce(closed_jaxpr: Jaxpr) -> Jaxpr:
    """Drops the equations that no output and no effect needs. All inputs stay."""
    jaxpr, consts = open_jaxpr(closed_jaxpr)
    pruned, _ = pe.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)
    return core.ClosedJaxpr(pruned, consts)


def rebind(eqn: Any, args: Iterable[Any], **param_overrides: Any) -> list[Any]:
    """Stages an equation on `args` in its own context, under its own names and source line."""
    return _bind(eqn, args, {**eqn.params, **param_overrides}, STAGED)


def eval_jaxpr(jaxpr: Jaxpr, consts: Sequence[Any], *args: Any) -> list[Any]:
    """Applies an open jaxpr. Unlike JAX's own, it keeps the types of a local `enable_x64`."""
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*consts, *args), strict=True))
    last_use = {id(atom): eqn for eqn in jaxpr.eqns for atom in eqn.invars}
    last_use |= dict.fromkeys(map(id, jaxpr.outvars))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, core.Literal) else values[atom]

    for eqn in jaxpr.eqns:
        values.update(zip(eqn.outvars, _bind(eqn, map(read, eqn.invars), eqn.params), strict=True))
        for atom in eqn.invars:  # run eagerly, these are whole arrays
            if last_use[id(atom)] is eqn and not isinstance(atom, core.Literal):
                values.pop(atom, None)
    return [read(atom) for atom in jaxpr.outvars]


def _bind(eqn: Any, args: Iterable[Any], params: dict[str, Any], options: Config = ()) -> list[Any]:
    # An equation does not record x64, on which the types of NumPy operands and of some results
    # depend. One with a body is never narrowed, since its own types do not tell what is inside.
    if _has_wide_types(eqn):
        options = (*options, ("jax_enable_x64", True))
    elif jax.enable_x64.value and next(core.jaxprs_in_params(params), None) is None:
        options = (*options, ("jax_enable_x64", False))
    with _in_place_of(eqn), configured(options):
        results = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(params))
    return list(results) if eqn.primitive.multiple_results else [results]


def typed_constant(value: Any, dtype: Any, weak_type: bool = False) -> Any:
    """A NumPy value of `dtype`, which JAX does not narrow where x64 is off."""
    array = np.asarray(value, dtype)
    return TypedNdArray(array, jax.core.ShapedArray(array.shape, array.dtype, weak_type))


def linearize(
    jaxpr: Jaxpr, nonzero: Sequence[bool], is_vjp: bool
) -> tuple[Jaxpr, Jaxpr, list[bool]]:
    """Splits a jaxpr without constants into two closed ones, and says which tangents result.

    The first maps inputs to (*outputs, *residuals), and the second (*residuals, *tangents) to the
    nonzero tangents of the outputs.
    """
    primal, _, nonzero_out, forwarded, tangent = linearize_jaxpr(
        jaxpr, nonzero, allow_fwds=False, is_vjp=is_vjp
    )
    # From jax 0.11 "structured" residuals follow the tangents.
    body, consts = open_jaxpr(tangent)
    first, last = len(forwarded), len(forwarded) + sum(nonzero)
    invars = [*body.invars[:first], *body.invars[last:], *body.invars[first:last]]
    bound = dict(zip(body.constvars, consts, strict=True))
    return primal, new_jaxpr(invars, body.outvars, body.eqns, body, bound), list(nonzero_out)
