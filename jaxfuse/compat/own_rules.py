"""Gives jaxfuse's primitives their rules, for transformations and for lowering."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
from jax._src import callback, checkify, core, effects, pjit, source_info_util, util
from jax._src.interpreters import ad, batching, mlir
from jax._src.interpreters import partial_eval as pe
from jax._src.lib.mlir import ir
from jax._src.state import discharge
from jax.experimental import jet
from jax.extend import core as extend_core

from jaxfuse.compat.configuration import stage_constants
from jaxfuse.compat.origins import all_under_vmaps
from jaxfuse.compat.reading import BEFORE_0_11, Jaxpr

Zero = ad.Zero
instantiate_zeros = ad.instantiate_zeros
emit_python_callback = callback.emit_python_callback


def define_linearization(primitive: Any, rule: Callable[..., Any]) -> None:
    """`rule(is_vjp, nonzero, *args, **params)` gives (outputs, nonzero, residuals, linear map)."""

    def with_structured_residuals(*args: Any, **params: Any) -> Any:
        outputs, nonzero, residuals, linear = rule(*args, **params)
        return outputs, nonzero, residuals, None, lambda saved, _, *dots: linear(saved, *dots)

    ad.primitive_linearizations[primitive] = rule if BEFORE_0_11 else with_structured_residuals


def define_taylor_rule(primitive: Any, rule: Callable[..., Any]) -> None:
    """`rule(expand, primals, series, **params)`, where `expand` applies `jet` to a function."""
    jet.jet_rules[primitive] = partial(rule, partial(jet.jet, factorial_scaled=False))


def define_call_rules(primitive: Any, before_split: Callable[[Jaxpr], Jaxpr]) -> None:
    """Makes `primitive` transform as a call of its `call_jaxpr`, whatever else its params hold.

    `before_split` prepares the jaxpr whenever partial evaluation is about to cut it in two.
    """
    if BEFORE_0_11:
        _define_call_rules_before_0_11(primitive)
    else:
        vars(extend_core)["register_call_primitive_rules"](primitive)
    split = pe.custom_partial_eval_rules[primitive]
    split_by_policy = pe.partial_eval_jaxpr_custom_rules[primitive]

    def partial_eval(*args: Any, call_jaxpr: Jaxpr, **params: Any) -> Any:
        return split(*args, call_jaxpr=before_split(call_jaxpr), **params)

    def checkpoint(policy: Any, unknown: Any, instantiated: Any, eqn: Any) -> Any:
        params = {**eqn.params, "call_jaxpr": before_split(eqn.params["call_jaxpr"])}
        return split_by_policy(policy, unknown, instantiated, eqn.replace(params=params))

    def batch(axis: Any, args: Any, dims: Any, *, call_jaxpr: Jaxpr, **params: Any) -> Any:
        if all(dim in (0, None) for dim in dims):
            # vmap will want the batch in front again. Out there, XLA would have to transpose it.
            jaxpr, batched = batching.batch_jaxpr(call_jaxpr, axis, [d == 0 for d in dims], False)
            out_dims = tuple(0 if is_batched else None for is_batched in batched)
        else:
            jaxpr, out_dims = batching.batch_jaxpr2(call_jaxpr, axis, tuple(dims))
        return primitive.bind(*args, call_jaxpr=all_under_vmaps(jaxpr, 1), **params), list(out_dims)

    def typecheck(context: Any, *atoms: Any, call_jaxpr: Jaxpr, **_: Any) -> Any:
        return core.custom_typechecks[core.closed_call_p](context, *atoms, call_jaxpr=call_jaxpr)

    batching.fancy_primitive_batchers[primitive] = batch
    pe.custom_partial_eval_rules[primitive] = partial_eval
    pe.partial_eval_jaxpr_custom_rules[primitive] = checkpoint
    core.custom_typechecks[primitive] = typecheck
    checkify.error_checks[primitive] = partial(_checkify_call, primitive)


def _checkify_call(primitive: Any, *args: Any, call_jaxpr: Jaxpr, **params: Any) -> Any:
    first_operand = len(args) - len(call_jaxpr.in_avals)
    *context, error, enabled = args[:first_operand]  # jax 0.11 added the context
    error_leaves, error_tree = jax.tree.flatten(error)
    operands = [*error_leaves, *args[first_operand:]]
    checked, out_tree, _ = checkify.jaxpr_to_checkify_jaxpr(
        *context, call_jaxpr, enabled, error_tree, *map(jax.typeof, operands)
    )
    return jax.tree.unflatten(out_tree, primitive.bind(*operands, call_jaxpr=checked, **params))


def _define_call_rules_before_0_11(primitive: Any) -> None:
    def call(jaxpr: Jaxpr, args: Iterable[Any], params: dict[str, Any]) -> list[Any]:
        return list(primitive.bind(*args, call_jaxpr=jaxpr, **params))

    def jvp(primals: Any, tangents: Any, *, call_jaxpr: Jaxpr, **params: Any) -> Any:
        live = [type(tangent) is not Zero for tangent in tangents]
        jaxpr, live_out = ad.jvp_jaxpr(call_jaxpr, live, False)
        results = iter(call(jaxpr, [*primals, *util.partition_list(live, tangents)[1]], params))
        outputs = [next(results) for _ in live_out]
        zeros = [Zero(aval.to_tangent_aval()) for aval in call_jaxpr.out_avals]
        return outputs, [next(results) if on else zero for on, zero in zip(live_out, zeros)]

    def transpose(cotangents: Any, *args: Any, call_jaxpr: Jaxpr, **params: Any) -> None:
        known, specs = ad.project_accums(args)
        operands, tree = jax.tree.flatten((known, cotangents))
        avals = tuple(map(jax.typeof, operands))
        jaxpr, out_tree = pjit._transpose_jaxpr_fancy(call_jaxpr, tree, avals, specs)
        for arg, cotangent in zip(args, out_tree.unflatten(call(jaxpr, operands, params))):
            if isinstance(arg, ad.ValAccum):
                arg.accum(cotangent)

    def partial_eval(trace: Any, *tracers: Any, call_jaxpr: Jaxpr, **params: Any) -> Any:
        unknown = [not tracer.is_known() for tracer in tracers]
        now, later, unknown_out, _, forwarded = pe.partial_eval_jaxpr_nounits_fwd(
            call_jaxpr, unknown, False
        )
        ready, waiting = util.partition_list(unknown, tracers)
        known = [tracer.pval.get_known() for tracer in ready]
        outputs, computed = util.split_list(call(now, known, params), [unknown_out.count(False)])
        residuals = util.subs_list(forwarded, known, computed)
        operands = [*map(trace.new_instantiated_const, residuals), *waiting]
        results = [pe.JaxprTracer(trace, pe.PartialVal.unknown(a), None) for a in later.out_avals]
        recipe = pe.new_eqn_recipe(
            trace, operands, results, primitive, {**params, "call_jaxpr": later},
            core.positional_effects(later), source_info_util.current(),
        )  # fmt: skip
        for result in results:
            result.recipe = recipe
        if effects.partial_eval_kept_effects.filter_in(later.effects):
            trace.effect_handles.append(pe.EffectHandle(operands, recipe))
        return util.merge_lists(unknown_out, outputs, results)

    def discharge_refs(avals: Any, _: Any, *args: Any, call_jaxpr: Jaxpr, **params: Any) -> Any:
        results = iter(call(discharge.discharge_state(call_jaxpr), args, params))
        outputs = [next(results) for _ in call_jaxpr.out_avals]
        is_ref = [isinstance(aval, jax.ref.AbstractRef) for aval in avals]
        return [next(results) if ref else None for ref in is_ref], outputs

    primitive.multiple_results = True
    primitive.def_effectful_abstract_eval(
        lambda *_, call_jaxpr, **__: (call_jaxpr.out_avals, core.positional_effects(call_jaxpr))
    )
    ad.primitive_jvps[primitive] = jvp
    ad.fancy_transposes[primitive] = transpose
    pe.custom_partial_eval_rules[primitive] = partial_eval
    discharge.register_discharge_rule(primitive)(discharge_refs)
    tables: list[Any] = [pe.partial_eval_jaxpr_custom_rules, pe.dce_rules]
    for rules in tables:
        rules[primitive] = rules[core.closed_call_p]


def define_lowering(primitive: Any, rule: Callable[..., Any]) -> None:
    """`rule(platform, ctx, *args, **params)` lowers each call afresh, for each of its platforms."""

    def lower(ctx: Any, *args: Any, **params: Any) -> Any:
        # JAX's own dispatch by platform fails on the tuple that it gives a rule with no cache.
        ctx.avals_out = list(ctx.avals_out)  # not in a copy, which would keep the effects' tokens
        platforms = ctx.platforms or ctx.module_context.platforms
        rules: Any = {platform: partial(rule, platform) for platform in platforms}
        found = params["call_jaxpr"].effects
        with stage_constants():
            return mlir.lower_per_platform(ctx, primitive.name, rules, None, found, *args, **params)

    mlir.register_lowering(primitive, lower, cacheable=False)


def for_module(ctx: Any, make: Callable[[], Any]) -> Any:
    """The one result of `make` that all lowering rules of a module share."""
    return ctx.module_context.cached_primitive_lowerings.setdefault(make, make())


def donated_operands(args: Sequence[Any]) -> Iterator[int]:
    """The positions of the operands of a lowering rule that the enclosing `jit` itself donates."""
    attributes_of: dict[Any, Any] = {}
    for position, value in enumerate(args):
        if not isinstance(value, ir.BlockArgument):
            continue
        function = value.owner.owner.operation
        if function not in attributes_of:
            has_attributes = function.name == "func.func" and "arg_attrs" in function.attributes
            attributes_of[function] = function.attributes["arg_attrs"] if has_attributes else None
        if attributes_of[function] is None:
            continue
        attributes = attributes_of[function][value.arg_number]
        if "tf.aliasing_output" in attributes or "jax.buffer_donor" in attributes:
            yield position
