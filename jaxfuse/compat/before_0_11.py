"""The rules of a call primitive, which `jax.extend.core` supplies from jax 0.11."""

from collections.abc import Iterable
from typing import Any

import jax
from jax._src.core import positional_effects
from jax._src.effects import partial_eval_kept_effects
from jax._src.interpreters.ad import ValAccum, fancy_transposes, jvp_jaxpr, project_accums
from jax._src.interpreters.partial_eval import (
    EffectHandle,
    new_eqn_recipe,
    partial_eval_jaxpr_nounits_fwd,
)
from jax._src.pjit import _transpose_jaxpr_fancy
from jax._src.state.discharge import discharge_state, register_discharge_rule
from jax._src.util import merge_lists, partition_list, split_list, subs_list
from jax.extend import source_info_util
from jax.extend.core.primitives import closed_call_p
from jax.interpreters import ad
from jax.interpreters import partial_eval as pe

from jaxfuse.compat.reading import Jaxpr


def register_call_primitive_rules(primitive: Any) -> None:
    def call(jaxpr: Jaxpr, args: Iterable[Any], params: dict[str, Any]) -> list[Any]:
        return list(primitive.bind(*args, call_jaxpr=jaxpr, **params))

    def jvp(primals: Any, tangents: Any, *, call_jaxpr: Jaxpr, **params: Any) -> Any:
        live = [type(tangent) is not ad.Zero for tangent in tangents]
        jaxpr, live_out = jvp_jaxpr(call_jaxpr, live, False)
        results = iter(call(jaxpr, [*primals, *partition_list(live, tangents)[1]], params))
        outputs = [next(results) for _ in live_out]
        zeros = [ad.Zero(aval.to_tangent_aval()) for aval in call_jaxpr.out_avals]
        return outputs, [next(results) if on else zero for on, zero in zip(live_out, zeros)]

    def transpose(cotangents: Any, *args: Any, call_jaxpr: Jaxpr, **params: Any) -> None:
        known, specs = project_accums(args)
        operands, tree = jax.tree.flatten((known, cotangents))
        avals = tuple(map(jax.typeof, operands))
        jaxpr, out_tree = _transpose_jaxpr_fancy(call_jaxpr, tree, avals, specs)
        for arg, cotangent in zip(args, out_tree.unflatten(call(jaxpr, operands, params))):
            if isinstance(arg, ValAccum):
                arg.accum(cotangent)

    def partial_eval(trace: Any, *tracers: Any, call_jaxpr: Jaxpr, **params: Any) -> Any:
        unknown = [not tracer.is_known() for tracer in tracers]
        now, later, unknown_out, _, forwarded = partial_eval_jaxpr_nounits_fwd(
            call_jaxpr, unknown, False
        )
        ready, waiting = partition_list(unknown, tracers)
        known = [tracer.pval.get_known() for tracer in ready]
        outputs, computed = split_list(call(now, known, params), [unknown_out.count(False)])
        residuals = subs_list(forwarded, known, computed)
        operands = [*map(trace.new_instantiated_const, residuals), *waiting]
        results = [pe.JaxprTracer(trace, pe.PartialVal.unknown(a), None) for a in later.out_avals]
        recipe = new_eqn_recipe(
            trace, operands, results, primitive, {**params, "call_jaxpr": later},
            positional_effects(later), source_info_util.current(),
        )  # fmt: skip
        for result in results:
            result.recipe = recipe
        if partial_eval_kept_effects.filter_in(later.effects):
            trace.effect_handles.append(EffectHandle(operands, recipe))
        return merge_lists(unknown_out, outputs, results)

    def discharge_refs(avals: Any, _: Any, *args: Any, call_jaxpr: Jaxpr, **params: Any) -> Any:
        results = iter(call(discharge_state(call_jaxpr), args, params))
        outputs = [next(results) for _ in call_jaxpr.out_avals]
        is_ref = [isinstance(aval, jax.ref.AbstractRef) for aval in avals]
        return [next(results) if ref else None for ref in is_ref], outputs

    primitive.multiple_results = True
    primitive.def_effectful_abstract_eval(
        lambda *_, call_jaxpr, **__: (call_jaxpr.out_avals, positional_effects(call_jaxpr))
    )
    ad.primitive_jvps[primitive] = jvp
    fancy_transposes[primitive] = transpose
    pe.custom_partial_eval_rules[primitive] = partial_eval
    register_discharge_rule(primitive)(discharge_refs)
    tables: list[Any] = [pe.partial_eval_jaxpr_custom_rules, pe.dce_rules]
    for rules in tables:
        rules[primitive] = rules[closed_call_p]
