"""Gives jaxfuse's primitives their rules, for transformations and for lowering."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
from jax._src.checkify import error_checks, jaxpr_to_checkify_jaxpr
from jax._src.core import custom_typechecks
from jax._src.interpreters.ad import primitive_linearizations
from jax._src.interpreters.batching import batch_jaxpr, batch_jaxpr2
from jax._src.interpreters.mlir import lower_per_platform
from jax.experimental import jet
from jax.extend import core
from jax.extend.core.primitives import closed_call_p
from jax.extend.mlir import ir
from jax.interpreters import ad, batching, mlir
from jax.interpreters import partial_eval as pe

from jaxfuse.compat.configuration import stage_constants
from jaxfuse.compat.origins import all_under_vmaps
from jaxfuse.compat.reading import BEFORE_0_11, Jaxpr

if BEFORE_0_11:  # only then are the private names imported that it needs
    from jaxfuse.compat.before_0_11 import register_call_primitive_rules
else:
    register_call_primitive_rules = vars(core)["register_call_primitive_rules"]

Zero = ad.Zero
instantiate_zeros = ad.instantiate_zeros
emit_python_callback = mlir.emit_python_callback


def define_linearization(primitive: Any, rule: Callable[..., Any]) -> None:
    """`rule(is_vjp, nonzero, *args, **params)` gives (outputs, nonzero, residuals, linear map)."""

    def with_structured_residuals(*args: Any, **params: Any) -> Any:
        outputs, nonzero, residuals, linear = rule(*args, **params)
        return outputs, nonzero, residuals, None, lambda saved, _, *dots: linear(saved, *dots)

    primitive_linearizations[primitive] = rule if BEFORE_0_11 else with_structured_residuals


def define_taylor_rule(primitive: Any, rule: Callable[..., Any]) -> None:
    """`rule(expand, primals, series, **params)`, where `expand` applies `jet` to a function."""
    jet.jet_rules[primitive] = partial(rule, partial(jet.jet, factorial_scaled=False))


def define_call_rules(primitive: Any, before_split: Callable[[Jaxpr], Jaxpr]) -> None:
    """Makes `primitive` transform as a call of its `call_jaxpr`, whatever else its params hold.

    `before_split` prepares the jaxpr whenever partial evaluation is about to cut it in two.
    """
    register_call_primitive_rules(primitive)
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
            jaxpr, batched = batch_jaxpr(call_jaxpr, axis, [d == 0 for d in dims], False)
            out_dims = tuple(0 if is_batched else None for is_batched in batched)
        else:
            jaxpr, out_dims = batch_jaxpr2(call_jaxpr, axis, tuple(dims))
        return primitive.bind(*args, call_jaxpr=all_under_vmaps(jaxpr, 1), **params), list(out_dims)

    def typecheck(context: Any, *atoms: Any, call_jaxpr: Jaxpr, **_: Any) -> Any:
        return custom_typechecks[closed_call_p](context, *atoms, call_jaxpr=call_jaxpr)

    batching.fancy_primitive_batchers[primitive] = batch
    pe.custom_partial_eval_rules[primitive] = partial_eval
    pe.partial_eval_jaxpr_custom_rules[primitive] = checkpoint
    custom_typechecks[primitive] = typecheck
    error_checks[primitive] = partial(_checkify_call, primitive)


def _checkify_call(primitive: Any, *args: Any, call_jaxpr: Jaxpr, **params: Any) -> Any:
    first_operand = len(args) - len(call_jaxpr.in_avals)
    *context, error, enabled = args[:first_operand]  # jax 0.11 added the context
    error_leaves, error_tree = jax.tree.flatten(error)
    operands = [*error_leaves, *args[first_operand:]]
    checked, out_tree, _ = jaxpr_to_checkify_jaxpr(
        *context, call_jaxpr, enabled, error_tree, *map(jax.typeof, operands)
    )
    return jax.tree.unflatten(out_tree, primitive.bind(*operands, call_jaxpr=checked, **params))


def define_lowering(primitive: Any, rule: Callable[..., Any]) -> None:
    """`rule(platform, ctx, *args, **params)` lowers each call afresh, for each of its platforms."""

    def lower(ctx: Any, *args: Any, **params: Any) -> Any:
        # JAX's own dispatch by platform fails on the tuple that it gives a rule with no cache.
        ctx.avals_out = list(ctx.avals_out)  # not in a copy, which would keep the effects' tokens
        platforms = ctx.platforms or ctx.module_context.platforms
        rules: Any = {platform: partial(rule, platform) for platform in platforms}
        found = params["call_jaxpr"].effects
        with stage_constants():
            return lower_per_platform(ctx, primitive.name, rules, None, found, *args, **params)

    mlir.register_lowering(primitive, lower, cacheable=False)


def for_module(ctx: Any, make: Callable[[], Any]) -> Any:
    """The one result of `make` that all lowering rules of a module share."""
    return ctx.module_context.cached_primitive_lowerings.setdefault(make, make())


def donated_operands(args: Sequence[Any]) -> Iterator[int]:
    """The positions of the operands of a lowering rule that the enclosing `jit` itself donates."""
    attributes_of: dict[Any, Any] = {}
    for position, value in enumerate(args):
        if not isinstance(value, ir.BlockArgument):  # type: ignore[attr-defined]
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
