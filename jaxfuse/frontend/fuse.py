"""The `fuse` decorator."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from types import MethodType
from typing import Any, ParamSpec, TypedDict, TypeVar, Unpack, overload

from jaxfuse import compat, settings
from jaxfuse.compat import Jaxpr
from jaxfuse.frontend import stages
from jaxfuse.frontend.caller import Caller
from jaxfuse.frontend.calls import linen, nnx
from jaxfuse.frontend.calls.arguments import Call
from jaxfuse.frontend.calls.objects import can_look_inside, wraps
from jaxfuse.frontend.calls.options import Options, Selection, select
from jaxfuse.frontend.calls.snapshot import Snapshot
from jaxfuse.frontend.calls.tracing import trace_call

P = ParamSpec("P")
R = TypeVar("R")


class _Unset(str):
    """A default that the environment may override, which an equal choice by the user is not."""


_NUMPY = _Unset("numpy")


class _Keywords(TypedDict, total=False):
    static_argnums: int | Iterable[int]
    static_argnames: str | Iterable[str]
    donate_argnums: int | Iterable[int]
    donate_argnames: str | Iterable[str]
    in_shardings: Any
    out_shardings: Any
    compiler_options: dict[str, Any] | None
    keep_unused: bool
    inline: bool
    fallback: str


@overload
def fuse(fun: Callable[P, R], **options: Unpack[_Keywords]) -> Callable[P, R]: ...


@overload
def fuse(
    fun: None = None, **options: Unpack[_Keywords]
) -> Callable[[Callable[P, R]], Callable[P, R]]: ...


def fuse(
    fun: Callable[..., Any] | None = None,
    *,
    static_argnums: int | Iterable[int] = (),
    static_argnames: str | Iterable[str] = (),
    donate_argnums: int | Iterable[int] = (),
    donate_argnames: str | Iterable[str] = (),
    in_shardings: Any = None,
    out_shardings: Any = None,
    compiler_options: dict[str, Any] | None = None,
    keep_unused: bool = False,
    inline: bool = False,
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
        in_shardings: As in `jax.jit`: a prefix of the positional arguments, less those named as
            static. What it says of a static leaf is ignored.
        out_shardings: Likewise, of the result.
        compiler_options: Options for XLA, as in `jax.jit`. They do not reach the kernels.
        keep_unused: Whether the executable takes the arguments that nothing reads.
        inline: As in `jax.jit`. The fused call itself stays in an outer jaxpr either way.
        fallback: What runs on the CPU: "numpy" interprets the kernels' plans, to check results;
            "xla" is plain `jax.jit`; "error" refuses. `JAXFUSE_FALLBACK` sets the default.
    """
    settings.check_fallback(fallback)
    given = {
        "in_shardings": in_shardings,
        "out_shardings": out_shardings,
        "compiler_options": dict(compiler_options or {}) or None,
        "keep_unused": keep_unused or None,
        "inline": inline or None,
    }
    for_jit = {name: value for name, value in given.items() if value is not None}

    def decorate(fun: Callable[..., Any]) -> Callable[..., Any]:
        if not callable(fun):
            raise TypeError(
                f"jaxfuse.fuse expects a function, not {type(fun).__name__}. Pass the function "
                "without calling it, and options by keyword."
            )
        static = select(fun, "static", static_argnums, static_argnames)
        donated = select(fun, "donate", donate_argnums, donate_argnames)
        chosen = None if fallback is _NUMPY else fallback
        return _fused(fun, Options(static, donated, for_jit), chosen)

    return decorate if fun is None else decorate(fun)


def _fused(fun: Callable[..., Any], options: Options, fallback: str | None) -> "FusedFunction":
    caller = Caller(fun, *_split_owner(fun), options, fallback)
    _ = caller.jit_around  # in which JAX checks its own options
    return FusedFunction(caller)


class FusedFunction:
    """What `fuse` returns.

    `__call__` is a slot that holds the C++ dispatcher, so that a call runs no Python. The caller is
    in one because `functools.wraps` copies a `__dict__`, as to `jax.grad(fused)`.
    """

    __slots__ = ("__call__", "__dict__", "__weakref__", "_caller")
    __call__: Callable[..., Any]

    def __init__(self, caller: Caller) -> None:
        wraps(caller.fun)(self)
        self.__name__ = caller.name
        self._caller, self.__call__ = caller, caller.front

    def trace(self, /, *args: Any, **kwargs: Any) -> Any:
        """As that of `jax.jit`, for any arguments that a call takes."""
        return stages.trace_to_compile(self._caller, args, kwargs)

    def lower(self, /, *args: Any, **kwargs: Any) -> Any:
        """As that of `jax.jit`, for any arguments that a call takes."""
        return self.trace(*args, **kwargs).lower()

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        """The result, with a `ShapeDtypeStruct` for each array. Nothing runs or changes."""
        return stages.trace(self._caller, args, kwargs).out_info

    def clear_cache(self) -> None:
        """Forgets this function's traces and executables."""
        self._caller = replace(self._caller)
        self.__call__ = self._caller.front

    @property
    def __signature__(self) -> inspect.Signature:  # `getfullargspec` does not follow `__wrapped__`
        return inspect.signature(self._caller.fun)

    def __get__(self, instance: Any, _: type | None = None) -> Callable[..., Any]:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return _fused, (self._caller.fun, self._caller.options, self._caller.fallback)

    def __deepcopy__(self, _: Any) -> "FusedFunction":
        return self  # as of any function

    def __repr__(self) -> str:
        return f"<jaxfuse.fuse of {self._caller.fun!r}>"


def unfused(fun: Callable[..., Any]) -> Callable[..., Any]:
    """The function or bound method that `fun` fuses, or `fun` itself if it is not fused."""
    if (method := as_method(fun)) is not None and isinstance(method[0], FusedFunction):
        return MethodType(unfused(method[0]), method[1])
    return fun._caller.fun if isinstance(fun, FusedFunction) else fun


def without_own_jit(fun: Callable[..., Any]) -> Callable[..., Any]:
    """`fun` less the shardings and compiler options that `fuse` got, if it is fused."""
    return fun._caller.bare.front if isinstance(fun, FusedFunction) else fun


def static_arguments(fun: Callable[..., Any]) -> Selection:
    """Those that a fused or jitted function names."""
    if isinstance(fun, FusedFunction):
        return fun._caller.options.static
    return Selection(*compat.jit_static_arguments(fun))


def trace(fun: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Jaxpr:
    """The closed jaxpr of a call of a plain, fused or jitted function, which changes nothing.

    Its inputs are the arrays and `ShapeDtypeStruct`s among the arguments. Its outputs are the
    arrays of the result, and then those of the changes that the call would make.
    """
    if (method := as_method(fun)) is not None:
        fun, args = method[0], (method[1], *args)
    owner, body = _split_owner(fun)
    if isinstance(fun, FusedFunction):
        owner, body = fun._caller.owner, fun._caller.bare.call_with_owner
    call = Call(Options(static_arguments(fun)), owner, args, kwargs, abstract=True)
    return trace_call(fun, body, call.form, call.avals(fun))[0]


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

    @wraps(fun)
    def without_owner(_: None, /, *args: Any, **kwargs: Any) -> Any:
        return fun(*args, **kwargs)

    return None, without_owner
