"""Calls a fused function: from C++ where it can, through a `jit` of its own, or within a trace."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax

from jaxfuse import compat, settings
from jaxfuse.compat import Jaxpr
from jaxfuse.frontend import primitive, surprises
from jaxfuse.frontend.calls import linen, shardings, shortcuts
from jaxfuse.frontend.calls.arguments import Call, Form, abstractify
from jaxfuse.frontend.calls.objects import wraps
from jaxfuse.frontend.calls.options import Options, name_of, takes_any_keyword
from jaxfuse.frontend.calls.tracing import Outcome, trace_call


class Pending(NamedTuple):
    """Carries outputs out of a `jit` where they are not simply the result."""

    outputs: tuple[Any, ...]
    outcome: Any  # an `Outcome`, which has no leaves

    def deliver(self, call: Call) -> Any:
        return self.outcome.deliver(call, self.outputs)


@dataclass(eq=False)
class Caller:
    """A fused function, called as `body(owner, *args, **kwargs)`. A copy has empty caches."""

    fun: Callable[..., Any]
    owner: Any
    body: Callable[..., Any]
    options: Options
    fallback: str | None  # None leaves it to the environment
    warned_of: set[str] = field(default_factory=set)  # subjects, which copies share

    def __post_init__(self) -> None:
        self.name, static = name_of(self.fun), self.options.static
        self._jitted: dict[Hashable, Any] = {}
        self._offers_shortcuts = True
        self._sees_keyword_order = takes_any_keyword(self.fun)
        self._trace_count, self._self_watch = 0, surprises.SelfWatch(self.fun)
        self._back = compat.dispatcher(self.name, lambda f: f, self._dispatch_split, (0,), ())
        self.front = compat.dispatcher(
            self.name, wraps(self.fun), self._dispatch, static.positions, static.names
        )
        self.front.__name__ = self.name

    @functools.cached_property
    def bare(self) -> "Caller":
        """The same function, without the options that would put a `jit` into a trace."""
        options = replace(self.options, jit={})
        return replace(self, options=options) if self.options.need_own_jit else self

    @functools.cached_property
    def jit_around(self) -> Any:
        """A `jax.jit` with the same options, which takes the arguments as they are."""
        static, donated = self.options.static, self.options.donated
        return jax.jit(
            self.bare.front,
            static_argnums=static.positions,
            static_argnames=static.names,
            donate_argnums=donated.positions,
            donate_argnames=donated.names,
            **self.options.jit,
        )

    def call_with_owner(self, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(owner, args, kwargs)[0]

    def chosen_fallback(self) -> str | None:
        """None if jaxfuse is disabled."""
        if settings.disabled():
            return None
        return self.fallback or settings.default_fallback() or "numpy"

    def jit_for(self, call: Call) -> Any:
        """The `jit` for calls like this one. It takes `(form, fallback)`, and then the arrays."""
        given, own = self.options.jit, dict[str, Any]()
        own["donate_argnums"] = tuple(position + 1 for position in call.form.donated)
        if "in_shardings" in given:
            own["in_shardings"] = shardings.of_arguments(given["in_shardings"], call.form)
        if "out_shardings" in given:
            _, outcome = self.traced(call.form, call.avals(self.fun))
            if not outcome.is_only_arrays:
                flat = shardings.of_outputs(given["out_shardings"], outcome)
                own["out_shardings"] = Pending(flat, None)
        key = tuple(own.items())
        if key not in self._jitted:

            def run(static: tuple[Form, str | None], *arrays: Any) -> Any:
                outputs, outcome = self._stage(*static, arrays)
                if outcome.is_only_arrays:
                    return outcome.result(outputs, {})
                return Pending(tuple(outputs), outcome)

            run.__name__ = run.__qualname__ = self.name
            self._jitted[key] = jax.jit(run, static_argnums=0, **{**given, **own})
        return self._jitted[key]

    def traced(self, form: Form, avals: tuple[Any, ...]) -> tuple[Jaxpr, Outcome]:
        cached = [] if form.holds_tracer else _cache_entry(self, form, avals)
        if cached:
            return cached[0]
        jaxpr, outcome = trace_call(self.fun, self.body, form, avals)
        if not any(isinstance(const, compat.Tracer) for const in jaxpr.consts):
            cached.append((jaxpr, outcome))
            self._trace_count += not form.holds_tracer
        changed = [form.tree_names(self.fun)[tree] for tree in outcome.with_edited_container]
        surprises.note_changes(self.fun, changed, self.warned_of)
        return jaxpr, outcome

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
            return self.body(owner, *args, **kwargs), None
        if _takes_bound_module(owner, args, kwargs):
            return linen.call_lifted(self._call_lifted, self.body, owner, args, kwargs), None
        call, traces_before = Call(self.options, owner, args, kwargs), self._trace_count
        if compat.outside_any_trace() or self.options.need_own_jit:
            result, shortcut = self._call_jitted(call, statics)
        else:  # bound directly, lowering sees what a jit donates
            outputs, outcome = self._stage(call.form, self.chosen_fallback(), call.arrays)
            result, shortcut = outcome.deliver(call, outputs), None
        if self._trace_count != traces_before:
            self._self_watch.note_trace(owner, args, call.form)
        return result, shortcut

    def _call_jitted(self, call: Call, statics: shortcuts.Statics | None) -> tuple[Any, Any]:
        jitted, static, shortcut = self.jit_for(call), (call.form, self.chosen_fallback()), None
        try:
            if statics is not None and _can_repeat(call, statics):
                result, shortcut = compat.call_for_shortcut(jitted, static, *call.arrays)
            else:
                result = jitted(static, *call.arrays)
        except (TypeError, OverflowError, RuntimeError, ValueError) as error:
            self._blame_argument(call, error)
            raise
        if not isinstance(result, Pending):
            return result, shortcut
        self._offers_shortcuts = False  # asking is slow, and this function would refuse again
        return result.deliver(call), None

    def _call_lifted(
        self, body: Callable[..., Any], owner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """`body` is new each time, and returns the modules' variables after the result."""
        jit = {**self.options.jit}
        if "out_shardings" in jit:
            jit["out_shardings"] = jit["out_shardings"], None
        once = replace(self, owner=owner, body=body, options=replace(self.options, jit=jit))
        return once.call_with_owner(owner, *args, **kwargs)

    def _stage(
        self, form: Form, fallback: str | None, arrays: Sequence[Any]
    ) -> tuple[list[Any], Outcome]:
        """Puts the call into the current trace: as a fused one, unless `fallback` is None."""
        jaxpr, outcome = self.traced(form, abstractify(form, arrays, self.fun))
        if jaxpr.effects:
            _check_distinct_refs(self.name, [*jaxpr.consts, *arrays])
        if fallback is None:
            return list(compat.eval_jaxpr(*compat.open_jaxpr(jaxpr), *arrays)), outcome
        params = {"name": self.name, "fallback": fallback, "nested": None}
        return primitive.stage(jaxpr, arrays, **params), outcome

    def _blame_argument(self, call: Call, error: Exception) -> None:
        """Raises if an argument is why `jit` failed, since `jit` knows it only by position."""
        # A call that fails while it runs has deleted its donated arguments too.
        suspects = call.arrays if "has been deleted" in str(error) else ()
        for position, array in enumerate(suspects):
            if isinstance(array, jax.Array) and array.is_deleted():
                raise RuntimeError(
                    f"Argument {call.form.array_names(self.fun)[position]} of {self.name} has "
                    "been deleted, most likely because it was donated. Use the result of the call "
                    "that took it."
                ) from error
        call.avals(self.fun)


@compat.cache_while_alive
def _cache_entry(caller: Caller, form: Form, avals: tuple[Any, ...]) -> list[tuple[Jaxpr, Outcome]]:
    """A place for the one trace of such calls, which stays empty if it may not be kept."""
    return []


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
