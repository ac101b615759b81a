"""The `fuse` decorator."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from types import MethodType
from typing import Any, ParamSpec, TypeVar, overload

import jax

from jaxfuse import compat, settings
from jaxfuse.compat import Jaxpr
from jaxfuse.frontend import primitive
from jaxfuse.frontend.calls import linen, nnx, shortcuts
from jaxfuse.frontend.calls.arguments import Call, Form, abstractify
from jaxfuse.frontend.calls.objects import can_look_inside
from jaxfuse.frontend.calls.options import Options, Selection, name_of, select, takes_any_keyword
from jaxfuse.frontend.calls.snapshot import Snapshot
from jaxfuse.frontend.calls.tracing import Outcome, trace_call

P = ParamSpec("P")
R = TypeVar("R")


class _Unset(str):
    """A default that the environment may override, which an equal choice by the user is not."""


_NUMPY = _Unset("numpy")


@overload
def fuse(
    fun: Callable[P, R],
    *,
    static_argnums: int | Iterable[int] = ...,
    static_argnames: str | Iterable[str] = ...,
    donate_argnums: int | Iterable[int] = ...,
    donate_argnames: str | Iterable[str] = ...,
    fallback: str = ...,
) -> Callable[P, R]: ...


@overload
def fuse(
    fun: None = None,
    *,
    static_argnums: int | Iterable[int] = ...,
    static_argnames: str | Iterable[str] = ...,
    donate_argnums: int | Iterable[int] = ...,
    donate_argnames: str | Iterable[str] = ...,
    fallback: str = ...,
) -> Callable[[Callable[P, R]], Callable[P, R]]: ...


def fuse(
    fun: Callable[..., Any] | None = None,
    *,
    static_argnums: int | Iterable[int] = (),
    static_argnames: str | Iterable[str] = (),
    donate_argnums: int | Iterable[int] = (),
    donate_argnames: str | Iterable[str] = (),
    fallback: str = _NUMPY,
) -> Callable[..., Any]:
    """Compiles a function as `jax.jit` does, with its chains, loops and rows as CUDA kernels.

    Arrays and Python ints, floats and complex numbers are traced, and every other leaf is static,
    as are the Python numbers within an Equinox module.
    Changes to dicts, lists, pytrees and Flax objects among the arguments are carried out; a change
    that cannot be is an error. As under `jax.jit`, globals and the variables that the function
    closes over are read once, when it is traced.

    Args:
        fun: The function. Without it, `fuse` returns a decorator.
        static_argnums: Positions of arguments that are static as a whole. They must be hashable.
        static_argnames: Names of such arguments.
        donate_argnums: Positions of arguments whose buffers the results may take over.
        donate_argnames: Names of such arguments.
        fallback: What runs on the CPU: "numpy" interprets the kernels' plans, to check results;
            "xla" is plain `jax.jit`; "error" refuses. `JAXFUSE_FALLBACK` sets the default.
    """
    settings.check_fallback(fallback)

    def decorate(fun: Callable[..., Any]) -> Callable[..., Any]:
        if not callable(fun):
            raise TypeError(
                f"jaxfuse.fuse expects a function, not {type(fun).__name__}. Pass the function "
                "without calling it, and options by keyword."
            )
        static = select(fun, "static", static_argnums, static_argnames)
        donated = select(fun, "donate", donate_argnums, donate_argnames)
        owner, body = _split_owner(fun)
        return _Fused(fun, owner, body, Options(static, donated), fallback).wrapper()

    return decorate if fun is None else decorate(fun)


def unfused(fun: Callable[..., Any]) -> Callable[..., Any]:
    """The function or bound method that `fun` fuses, or `fun` itself if it is not fused."""
    if (method := as_method(fun)) is not None and (fused := _fused_behind(method[0])):
        return MethodType(fused.fun, method[1])
    return fused.fun if (fused := _fused_behind(fun)) else fun


def trace(fun: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Jaxpr:
    """The closed jaxpr of a call of a plain, fused or jitted function, which changes nothing.

    Its inputs are the arrays and `ShapeDtypeStruct`s among the arguments. Its outputs are the
    arrays of the result, and then those of the changes that the call would make.
    """
    if (method := as_method(fun)) is not None:
        fun, args = method[0], (method[1], *args)
    owner, body = _split_owner(fun)
    if (fused := _fused_behind(fun)) is not None:
        owner, body = fused.owner, fused.call_with_owner
    options = Options(static=Selection(*compat.jit_static_arguments(fun)))
    call = Call(options, owner, args, kwargs, abstract=True)
    return trace_call(fun, body, call.form, call.avals(fun))[0]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Pending:
    """Carries outputs out of a `jit` where they are not simply the result."""

    outputs: list[Any]
    outcome: Outcome = field(metadata={"static": True})


class _Fused:
    """A fused function, called as `body(owner, *args, **kwargs)`, and its caches."""

    def __init__(
        self,
        fun: Callable[..., Any],
        owner: Any,
        body: Callable[..., Any],
        options: Options,
        fallback: str,
    ) -> None:
        self.fun, self.owner, self.options = fun, owner, options
        self.front: Any = None
        self._body, self._fallback, self._name = body, fallback, name_of(fun)
        self._jitted: dict[tuple[int, ...], Any] = {}
        self._offers_shortcuts = True
        self._sees_keyword_order = takes_any_keyword(fun)
        self._back = compat.dispatcher(self._name, lambda f: f, self._dispatch_split, (0,), ())

    def wrapper(self) -> Callable[..., Any]:
        """What the user calls: the C++ dispatcher of `jax.jit`, with `_dispatch` behind it."""
        static, donated = self.options.static, self.options.donated
        self.front = compat.dispatcher(
            self._name, _wraps(self.fun), self._dispatch, static.positions, static.names
        )
        compat.offer_lowering(
            self.front,
            static_argnums=static.positions,
            static_argnames=static.names,
            donate_argnums=donated.positions,
            donate_argnames=donated.names,
        )
        self.front.__name__, self.front._jaxfuse = self._name, self
        return self.front

    def call_with_owner(self, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(owner, args, kwargs)[0]

    def _dispatch(self, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        owner = self.owner
        is_eager = self._offers_shortcuts and compat.outside_any_trace()
        if not is_eager or _takes_bound_module(owner, args, kwargs):
            return self._call(owner, args, kwargs)
        statics, others = shortcuts.split(self.options.static, owner, args, kwargs)
        if statics.suit_jit and not (self._sees_keyword_order and len(kwargs) > 1):
            return self._call(owner, args, kwargs, statics)
        return self._back(statics, *others), None

    def _dispatch_split(self, statics: shortcuts.Statics, *others: Any) -> tuple[Any, Any]:
        return self._call(*statics.join(others), statics)

    def _call(
        self,
        owner: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        statics: shortcuts.Statics | None = None,
    ) -> tuple[Any, Any]:
        """The result, and perhaps a shortcut for a dispatcher that compares these `statics`."""
        if compat.jit_disabled():
            return self._body(owner, *args, **kwargs), None
        if _takes_bound_module(owner, args, kwargs):
            return linen.call_lifted(self._call_once, self._body, owner, args, kwargs), None
        call = Call(self.options, owner, args, kwargs)
        fallback = None if settings.disabled() else self._chosen_fallback()
        if not compat.outside_any_trace():  # bound directly, lowering sees what a jit donates
            outputs, outcome = self._stage(call.form, fallback, call.arrays)
            return outcome.deliver(call, outputs), None

        jitted, shortcut = self._jit(call.form.donated), None
        try:
            if statics is not None and _can_repeat(call, statics):
                result, shortcut = compat.call_for_shortcut(
                    jitted, (call.form, fallback), *call.arrays
                )
            else:
                result = jitted((call.form, fallback), *call.arrays)
        except (TypeError, OverflowError, RuntimeError, ValueError) as error:
            self._blame_argument(call, error)
            raise
        if not isinstance(result, _Pending):
            return result, shortcut
        self._offers_shortcuts = False  # asking is slow, and this function would refuse again
        return result.outcome.deliver(call, result.outputs), None

    def _call_once(
        self, body: Callable[..., Any], owner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        once = _Fused(self.fun, owner, body, self.options, self._fallback)
        return once.call_with_owner(owner, *args, **kwargs)

    def _chosen_fallback(self) -> str:
        from_environment = settings.default_fallback() if self._fallback is _NUMPY else None
        return from_environment or str(self._fallback)

    def _jit(self, donated: tuple[int, ...]) -> Any:
        if donated not in self._jitted:

            def run(static: tuple[Form, str | None], *arrays: Any) -> Any:
                outputs, outcome = self._stage(*static, arrays)
                if outcome.is_only_arrays:
                    return outcome.result_of_arrays(outputs)
                return _Pending(outputs, outcome)

            run.__name__ = run.__qualname__ = self._name
            shifted = [position + 1 for position in donated]
            self._jitted[donated] = jax.jit(run, static_argnums=0, donate_argnums=shifted)
        return self._jitted[donated]

    def _stage(
        self, form: Form, fallback: str | None, arrays: Sequence[Any]
    ) -> tuple[list[Any], Outcome]:
        """Puts the call into the current trace: as a fused one, unless `fallback` is None."""
        avals = abstractify(form, arrays, self.fun)
        cached = [] if form.holds_tracer else _cache_entry(self, form, avals)
        jaxpr, outcome = cached[0] if cached else trace_call(self.fun, self._body, form, avals)
        if not cached and not any(isinstance(const, compat.Tracer) for const in jaxpr.consts):
            cached.append((jaxpr, outcome))
        if jaxpr.effects:
            _check_distinct_refs(self._name, [*jaxpr.consts, *arrays])
        if fallback is None:
            return list(compat.eval_jaxpr(*compat.open_jaxpr(jaxpr), *arrays)), outcome
        params = {"name": self._name, "fallback": fallback, "nested": None}
        return primitive.stage(jaxpr, arrays, **params), outcome

    def _blame_argument(self, call: Call, error: Exception) -> None:
        """Raises if an argument is why `jit` failed, since `jit` knows it only by position."""
        # A call that fails while it runs has deleted its donated arguments too.
        suspects = call.arrays if "has been deleted" in str(error) else ()
        for position, array in enumerate(suspects):
            if isinstance(array, jax.Array) and array.is_deleted():
                raise RuntimeError(
                    f"Argument {call.form.array_names(self.fun)[position]} of {self._name} has "
                    "been deleted, most likely because it was donated. Use the result of the call "
                    "that took it."
                ) from error
        call.avals(self.fun)


@compat.cache_while_alive
def _cache_entry(fused: _Fused, form: Form, avals: tuple[Any, ...]) -> list[tuple[Jaxpr, Outcome]]:
    """A place for the one trace of such calls, which stays empty if it may not be kept."""
    return []


def _fused_behind(fun: Any) -> _Fused | None:
    fused = getattr(fun, "_jaxfuse", None)  # which functools.wraps copies to other functions too
    return fused if isinstance(fused, _Fused) and fused.front is fun else None


def as_method(fun: Any) -> tuple[Any, Any] | None:
    """The function and the object of a bound method, Equinox's own kind included."""
    if hasattr(fun, "__func__") and hasattr(fun, "__self__"):
        return fun.__func__, fun.__self__
    return None


def _split_owner(fun: Any) -> tuple[Any, Callable[..., Any]]:
    """The mutable object behind a method or callable, and a function that takes it first.

    That object is an argument like any other. Anything else that `fun` holds is a constant.
    """
    function, owner = as_method(fun) or (type(fun).__call__, fun)
    if isinstance(owner, nnx.object_types()) or linen.is_bound(owner):
        return owner, function
    if can_look_inside(owner) and Snapshot([owner]).can_change:
        return owner, function

    @_wraps(fun)
    def without_owner(_: None, /, *args: Any, **kwargs: Any) -> Any:
        return fun(*args, **kwargs)

    return None, without_owner


def _wraps(fun: Any) -> Callable[[Any], Any]:
    """`functools.wraps`, but leaves an object's attributes, which would go stale in a copy."""
    return functools.wraps(fun, updated=() if can_look_inside(fun) else ["__dict__"])


def _takes_bound_module(owner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return any(map(linen.is_bound, (owner, *args, *kwargs.values())))


def _can_repeat(call: Call, statics: shortcuts.Statics) -> bool:
    """Whether C++ sees the same arrays as we do in all the other arguments, and nothing else."""
    only_arrays = call.form.graph is None and len(call.form.static_values) == len(statics.values)
    return only_arrays and not any(map(_looks_like_flag, call.arrays))


def _looks_like_flag(array: Any) -> bool:
    """Whether C++ could take a Python bool, which is static, for an array of this type."""
    return getattr(array, "shape", None) == () and array.dtype == bool


def _check_distinct_refs(name: str, operands: Sequence[Any]) -> None:
    refs = [id(x) for x in operands if isinstance(jax.typeof(x), jax.ref.AbstractRef)]
    if len(set(refs)) < len(refs):
        raise ValueError(
            f"{name} receives the same jax.Ref twice. Pass or close over it only once."
        )
