"""The trace in progress, and `jax.jit`'s C++ dispatcher."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax._src.core import trace_ctx, trace_state_clean
from jax._src.interpreters.pxla import JitGlobalCppCacheKeys, cc_shard_arg
from jax._src.lib import _jax
from jax._src.tree_util import dispatch_registry

Tracer = jax.core.Tracer
outside_any_trace = trace_state_clean

# JAX does not record within which trace it began one of these, so each counts as the current one's.
_ORPHANED_TRACES = ("custom_jvp", "custom_vjp", "shard_map")


def is_of_current_trace(value: Any) -> bool:
    """Whether a value is a tracer of the trace in progress, or of one that was begun within it."""
    trace = value._trace if isinstance(value, Tracer) else None
    while trace is not None and trace is not trace_ctx.trace:
        info = getattr(getattr(trace, "frame", None), "debug_info", None)
        if info is not None and info.traced_for.startswith(_ORPHANED_TRACES):
            return True
        trace = getattr(trace, "parent_trace", None)
    return trace is not None


def jit_static_arguments(fun: Any) -> tuple[tuple[int, ...], tuple[str, ...]]:
    """The static positions and names of a jitted function; none for any other callable."""
    if not isinstance(fun, _jax.PjitFunction) or not hasattr(fun, "_jit_info"):  # lost in a copy
        return (), ()
    return fun._jit_info.static_argnums, fun._jit_info.static_argnames


def call_for_shortcut(jitted: Any, *args: Any) -> tuple[Any, Any]:
    """Calls a jitted function. Also gives what C++ needs to repeat the call by itself, or None."""
    result, shortcut, *_ = jitted._cache_miss(*args)
    return result, shortcut


def dispatcher(
    name: str,
    describe: Callable[[Any], Any],
    call: Callable[..., tuple[Any, Any]],
    static_argnums: Sequence[int],
    static_argnames: Sequence[str],
) -> Any:
    """`jax.jit`'s C++ dispatcher in front of `call`, which returns (result, shortcut).

    Once `call` has returned a shortcut from `call_for_shortcut`, like arguments run that
    executable with no Python at all. Its operands must be their leaves, keywords in sorted order.
    `describe` gives the dispatcher its docstring and other attributes.
    """

    @describe
    def function(*args: Any, **kwargs: Any) -> Any:
        return call(*args, **kwargs)[0]

    def cache_miss(*args: Any, **kwargs: Any) -> tuple[Any, Any, bool]:
        return *call(*args, **kwargs), False

    front = _jax.pjit(
        name, function, cache_miss, static_argnums, static_argnames, JitGlobalCppCacheKeys(),
        dispatch_registry, cc_shard_arg, _jax.PjitFunctionCache(),
    )  # fmt: skip
    describe(front)
    front._fun = function  # which the search for a NaN's origin calls
    return front
