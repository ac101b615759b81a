"""The call primitive that holds a fused function until lowering.

JAX transforms the jaxpr inside it and binds it again, so plans need no rules of their own.
Its params are `call_jaxpr` (closed, without constants), `name`, `fallback`, and `nested`, which
is None but for a body of XLA's control flow, which lowering wraps with its `Setting`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax.extend.core import Primitive

from jaxfuse import compat
from jaxfuse.compat import Jaxpr
from jaxfuse.frontend import jaxprs
from jaxfuse.frontend.gradients.linearize import linearize_call
from jaxfuse.planner.setting import Setting


class _CallPrimitive(Primitive):
    def bind(self, *args: Any, **params: Any) -> Any:
        # Constants become operands here, so also those that a transformation has just made.
        params["call_jaxpr"], consts = compat.separate_consts(params["call_jaxpr"])
        return super().bind(*consts, *args, **params)


fuse_p = _CallPrimitive("fuse")


def stage(jaxpr: Jaxpr, args: Sequence[Any], **params: Any) -> list[Any]:
    """Binds a fused call within a trace.

    Where a `jit` runs its body without tracing it (under `disable_jit`, or to find the origin
    of a NaN), the equations run one by one.
    """
    if compat.outside_any_trace():
        return list(compat.eval_jaxpr(*compat.open_jaxpr(jaxpr), *args))
    return list(fuse_p.bind(*args, call_jaxpr=jaxpr, **params))


def _run_eagerly(
    *args: Any, call_jaxpr: Jaxpr, name: str, fallback: str, nested: Setting | None
) -> Any:
    return _jitted(call_jaxpr, name, fallback, nested)(*args)


@compat.cache_while_alive
def _jitted(jaxpr: Jaxpr, name: str, fallback: str, nested: Setting | None) -> Callable[..., Any]:
    # This jit donates nothing, so a marker would cost a copy. And holding `jaxpr` itself would
    # keep the cache entry alive for ever.
    body = jaxprs.copy(jaxpr, flatten=False)

    def run(*args: Any) -> list[Any]:
        with compat.stage_constants():
            return stage(body, args, name=name, fallback=fallback, nested=nested)

    run.__name__ = run.__qualname__ = name
    return jax.jit(run)


def _linearize(
    is_vjp: bool, nonzero: Sequence[bool], *args: Any, call_jaxpr: Jaxpr, **params: Any
) -> Any:
    def call(jaxpr: Jaxpr, operands: Sequence[Any]) -> Any:
        return fuse_p.bind(*operands, call_jaxpr=jaxpr, **params)

    return linearize_call(call, call_jaxpr, is_vjp, nonzero, args)


def _taylor(
    expand: Callable[..., Any], primals: Any, series: Any, *, call_jaxpr: Jaxpr, **params: Any
) -> Any:
    run = partial(compat.eval_jaxpr, *compat.open_jaxpr(jaxprs.copy(call_jaxpr, flatten=False)))
    jaxpr, shapes = jax.make_jaxpr(partial(expand, run), return_shape=True)(primals, series)
    outputs = fuse_p.bind(*jax.tree.leaves((primals, series)), call_jaxpr=jaxpr, **params)
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs)


compat.define_call_rules(fuse_p, before_split=jaxprs.without_donation)
compat.define_linearization(fuse_p, _linearize)
compat.define_taylor_rule(fuse_p, _taylor)
fuse_p.def_impl(_run_eagerly)
