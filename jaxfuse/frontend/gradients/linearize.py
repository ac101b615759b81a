"""Linearization of a fused call into a forward call and a linear one, with chosen residuals."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn, Primitive, Var

from jaxfuse import compat
from jaxfuse.compat import Jaxpr
from jaxfuse.frontend import jaxprs
from jaxfuse.frontend.gradients.rejoin import mark_residuals
from jaxfuse.frontend.gradients.residuals import Forward
from jaxfuse.frontend.jaxprs import Atom, Builder, fresh_vars
from jaxfuse.frontend.marker import marking
from jaxfuse.planner.graph import kinds
from jaxfuse.planner.rules import RULES, Family

_PRODUCTS = ("mul", "square", "integer_pow", *kinds.CUSTOM_CALLS)
_ARITHMETIC = {kind for kind, rule in RULES.items() if rule.family is Family.ARITHMETIC}
_OPAQUE = _ARITHMETIC - {"neg", "convert_element_type"}
_ROUNDED = "jaxfuse_rounded"


@dataclass(frozen=True)
class _Split:
    forward: Jaxpr  # inputs -> (*outputs, *new residuals)
    linear: Jaxpr  # (*residuals, *nonzero tangents) -> nonzero tangents of the outputs
    residuals: tuple[int, ...]  # positions in (*inputs, *results of forward)
    nonzero_out: tuple[bool, ...]


def linearize_call(
    call: Callable[[Jaxpr, Sequence[Any]], Sequence[Any]],
    jaxpr: Jaxpr,
    is_vjp: bool,
    nonzero: Sequence[bool],
    args: Sequence[Any],
    loop: tuple[int, int] | None = None,
) -> tuple[list[Any], list[bool], list[Any], Callable[..., list[Any]]]:
    """The linearization rule of a primitive that `call(jaxpr, args)` binds."""
    split = _split(jaxpr, tuple(nonzero), is_vjp, loop)
    results = list(call(split.forward, args))
    tangent_avals = [aval.to_tangent_aval() for aval in jaxpr.out_avals]

    def linear(residuals: Sequence[Any], *tangents: Any) -> list[Any]:
        live = [compat.instantiate_zeros(t) for t, on in zip(tangents, nonzero, strict=True) if on]
        supply = iter(call(split.linear, [*residuals, *live]))
        pairs = zip(split.nonzero_out, tangent_avals, strict=True)
        return [next(supply) if on else compat.Zero(aval) for on, aval in pairs]

    everything = [*args, *results]
    residuals = [everything[position] for position in split.residuals]
    return results[: len(tangent_avals)], list(split.nonzero_out), residuals, linear


@compat.cache_while_alive
def _split(
    jaxpr: Jaxpr, nonzero: tuple[bool, ...], is_vjp: bool, loop: tuple[int, int] | None
) -> _Split:
    flat, consts = compat.separate_consts(_with_marked_steps(jaxpr))
    primal, tangent, nonzero_out = compat.linearize(
        flat, [False] * len(consts) + list(nonzero), is_vjp
    )
    # Calls with derivative rules of their own stay whole, since a higher order will need them.
    first, second = Builder(flatten=True), Builder(flatten=True)
    invars, count = fresh_vars(jaxpr.in_avals), len(jaxpr.out_avals)
    first.consts.update(zip(fresh_vars(flat.in_avals[: len(consts)]), consts, strict=True))
    results = first.inline(_without_marks(primal), [*first.consts, *invars])
    outputs, needed = results[:count], results[count:]
    tangents = fresh_vars(tangent.in_avals[len(needed) :])
    tangents_out = second.inline(tangent, [*needed, *tangents])

    inputs = [*first.consts, *invars]
    if loop is None:
        forward = Forward(inputs, first.eqns, outputs, None)
    else:
        constants = [*first.consts, *invars[: loop[0]]]
        carries = invars[loop[0] : sum(loop)]
        forward = Forward(inputs, first.eqns, outputs[loop[1] :], (constants, carries))
    repeated, saved = forward.recipe(needed, forward.choose(needed, second.eqns))
    steps = _keep_rounding(first.eqns, repeated, results)
    first.eqns = [eqn for step in steps for eqn in step]
    kept = set(saved)
    second.eqns[:0] = [_without(eqn, kept) for position in repeated for eqn in steps[position]]

    position_of = {id(atom): at for at, atom in reversed(list(enumerate([*invars, *outputs])))}
    new = [var for var in saved if id(var) not in position_of]
    position_of |= {id(var): at for at, var in enumerate(new, len(invars) + count)}
    positions = tuple(position_of[id(var)] for var in saved)
    if loop is None:
        new = mark_residuals(first.eqns, new)
    # An input that the backward pass reads must stay intact, so it is not donated after all.
    donated = jaxprs.donated_inputs(jaxpr).difference(positions)
    return _Split(
        jaxprs.mark_donated(compat.dce(first.finish(invars, [*outputs, *new], jaxpr)), donated),
        second.finish([*saved, *tangents], tangents_out, jaxpr),
        positions,
        tuple(nonzero_out),
    )


def _without(eqn: JaxprEqn, saved: set[Var]) -> JaxprEqn:
    """The equation, less those of its results that are saved and so already defined."""
    outvars = [compat.DropVar(var.aval) if var in saved else var for var in eqn.outvars]
    return compat.rewire(eqn, eqn.invars, outvars)


def _keep_rounding(
    eqns: Sequence[JaxprEqn], repeated: Sequence[int], results: Sequence[Atom]
) -> list[list[JaxprEqn]]:
    """Each equation, followed by a marker where its repetition could otherwise round differently.

    The planner contracts a product that has one use into an FMA, unless it passes through a
    marker. A product with several uses can be left with one in either pass.
    """
    users: dict[int, list[JaxprEqn | None]] = defaultdict(list)
    for eqn in eqns:
        for atom in eqn.invars:
            users[id(atom)].append(eqn)
    for atom in results:
        users[id(atom)].append(None)

    def is_at_risk(var: Var) -> bool:
        if getattr(var.aval, "dtype", None) not in (np.float32, np.float64):
            return False
        if len(uses := users[id(var)]) != 1:
            return bool(uses)
        # The planner sees through views, calls and signs, behind which there may be more uses.
        return uses[0] is not None and uses[0].primitive.name not in _OPAQUE

    steps = [[eqn] for eqn in eqns]
    for position in repeated:
        if (eqn := eqns[position]).primitive.name in _PRODUCTS:
            raw = [Var(var.aval) if is_at_risk(var) else var for var in eqn.outvars]
            steps[position] = [compat.rewire(eqn, eqn.invars, raw)] + [
                marking(product, var, _ROUNDED)
                for product, var in zip(raw, eqn.outvars, strict=True)
                if product is not var
            ]
    return steps


# Stands for the body of a scan while JAX linearizes it, so that the same choice of residuals is
# made for one step. Its rule puts the two halves in its place.
_step_p = Primitive("fuse_step")
_step_p.multiple_results = True
_step_p.def_abstract_eval(lambda *_, call_jaxpr, **__: call_jaxpr.out_avals)


def _linearize_step(
    is_vjp: bool, nonzero: Sequence[bool], *args: Any, call_jaxpr: Jaxpr, loop: Any
) -> Any:
    def inline(jaxpr: Jaxpr, operands: Sequence[Any]) -> Sequence[Any]:
        return compat.eval_jaxpr(*compat.open_jaxpr(jaxpr), *operands)

    return linearize_call(inline, call_jaxpr, is_vjp, nonzero, args, loop)


compat.define_linearization(_step_p, _linearize_step)


def _with_marked_steps(jaxpr: Jaxpr) -> Jaxpr:
    builder, invars = Builder(flatten=True), fresh_vars(jaxpr.in_avals)
    outputs = builder.inline(jaxpr, invars)
    builder.eqns = [_mark_step(eqn) for eqn in builder.eqns]
    return builder.finish(invars, outputs, jaxpr)


def _mark_step(eqn: JaxprEqn) -> JaxprEqn:
    if eqn.primitive.name != "scan" or (body := eqn.params["jaxpr"]).effects or body.consts:
        return eqn
    marked = jaxprs.as_one_call(_step_p, body, loop=compat.scan_counts(eqn.params))
    return eqn.replace(params={**eqn.params, "jaxpr": marked})


def _without_marks(jaxpr: Jaxpr) -> Jaxpr:
    """A scan that had no tangents still has its mark. The call stays, as JAX may have pruned it."""
    return jaxprs.edit_equations(
        jaxpr, _step_p, lambda step: jaxprs.as_call(step, step.params["call_jaxpr"])
    )
