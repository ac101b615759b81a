"""Ahead-of-time stages for the calls that `jax.jit` could not take, as with static leaves.

Each stands in front of JAX's own stage for the call's flat arrays, and has all its attributes.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import jax

from jaxfuse.frontend import surprises
from jaxfuse.frontend.caller import Caller, Pending
from jaxfuse.frontend.calls.arguments import Call, Form, Slot
from jaxfuse.frontend.calls.snapshot import Snapshot
from jaxfuse.frontend.calls.tracing import Outcome

_OWNER = 0  # among the trees of a call

# What `jax.jit` raises for a leaf that is no array, and a function for a setting that is traced.
_WRONG_KIND_OF_LEAF = (TypeError, ValueError, LookupError, AttributeError, AssertionError)


def trace(caller: Caller, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The `Traced` of a `jax.jit` around the call if that can take it, and otherwise our own.

    Only trying tells: `jit` traces a bool, which suits `jnp.where(flag, ...)` and not `if flag`.
    """
    # That jit takes the owner for a constant. It would leave tracers in one that the call changes,
    # and would not notice that one has changed since the last trace.
    if caller.owner is None or _OWNER not in _changed_trees(caller, args, kwargs):
        around = (caller if caller.owner is None else replace(caller)).jit_around
        with suppress(*_WRONG_KIND_OF_LEAF):
            return around.trace(*args, **kwargs)
    call, outcome = _as_called(caller, args, kwargs)
    traced = caller.jit_for(call).trace((call.form, caller.chosen_fallback()), *call.arrays)
    return Traced(traced, _Signature(caller, call.form, outcome, outcome.returned_nodes(call)))


def trace_to_compile(caller: Caller, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """`trace`, with a warning if the compiled function will do less than the call does."""
    traced = trace(caller, args, kwargs)
    if not isinstance(traced, Traced) and _changed_trees(caller, args, kwargs):
        surprises.note_dropped_changes(caller.fun, caller.warned_of)
    return traced


def _as_called(caller: Caller, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Call, Outcome]:
    call = Call(caller.options, caller.owner, args, kwargs, abstract=True)
    return call, caller.bare.traced(call.form, call.avals(caller.fun))[1]


def _changed_trees(caller: Caller, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[int, ...]:
    with suppress(*_WRONG_KIND_OF_LEAF):
        return _as_called(caller, args, kwargs)[1].changed_trees
    return ()  # arguments that only `jit` takes, such as any object with a shape and a dtype


@dataclass(frozen=True)
class _Signature:
    caller: Caller
    form: Form
    outcome: Outcome
    returned: dict[int, Any]  # the objects among the arguments that the result holds

    def take_apart(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
        call = Call(self.caller.options, self.caller.owner, *self._completed(args, kwargs))
        if call.form != self.form:
            raise TypeError(
                f"{self.caller.name} was compiled for other arguments: {self._difference(call)}. "
                "Lower it again for these, or call the fused function, which does so itself."
            )
        return call

    def _completed(
        self, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Sequence[Any], dict[str, Any]]:
        """Puts back what was left out: the named static arguments, or all that are static."""
        form, end = self.form, len(self.form.treedefs) - len(self.form.keywords)
        leaves = form.leaves_by_tree()
        named = {n: leaves[n][0] for n, treedef in enumerate(form.treedefs) if treedef is None}
        static = named | {
            n: leaves[n][0]
            for n, treedef in enumerate(form.treedefs)
            if treedef is not None and treedef == _LEAF and not isinstance(leaves[n][0], Slot)
        }
        for left_out in (named, static):
            if len(args) == sum(n not in left_out for n in range(1, end)):
                given = iter(args)
                args = [left_out[n] if n in left_out else next(given) for n in range(1, end)]
        by_name = enumerate(sorted(form.keywords), end)
        kwargs = {name: static[n] for n, name in by_name if n in static} | kwargs
        return args, {name: kwargs[name] for name in form.keywords if name in kwargs} | kwargs

    def _difference(self, call: Call) -> str:
        fun = self.caller.fun
        before, now = (dict(zip(f.leaf_names(fun), f.leaves)) for f in (self.form, call.form))
        for name in before | now:
            if Snapshot([before.get(name)]).key != Snapshot([now.get(name)]).key:
                return f"{name} differs"
        return "a structure, or the state of a static object, differs"


_LEAF = jax.tree.structure(0)


class _Stage:
    def __init__(self, flat: Any, signature: _Signature) -> None:
        self._flat, self._signature = flat, signature

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_flat"), name)

    @property
    def out_info(self) -> Any:
        """The result as a call gives it, with a `ShapeDtypeStruct` for each array."""
        outputs, signature = jax.tree.leaves(self._flat.out_info), self._signature
        return signature.outcome.result(outputs, signature.returned)


class Traced(_Stage):
    def lower(self, **options: Any) -> "Lowered":
        return Lowered(self._flat.lower(**options), self._signature)


class Lowered(_Stage):
    def compile(self, *args: Any, **options: Any) -> "Compiled":
        return Compiled(self._flat.compile(*args, **options), self._signature)


class Compiled(_Stage):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = self._signature.take_apart(args, kwargs)
        result = self._flat(*call.arrays)
        return result.deliver(call) if isinstance(result, Pending) else result
