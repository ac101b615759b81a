"""The warnings for what someone who comes from `jax.jit` would not expect. Each is given once."""

import inspect
import math
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from weakref import WeakValueDictionary

from jax.extend.core import jaxprs_in_params

from jaxfuse import compat
from jaxfuse.compat import Jaxpr
from jaxfuse.frontend.calls import objects
from jaxfuse.frontend.calls.arguments import Call, Form
from jaxfuse.frontend.calls.options import Options, name_of, positional_names
from jaxfuse.frontend.calls.snapshot import Snapshot
from jaxfuse.frontend.gradients.work import Work, work_of

_MOST_STATES = 3  # of one `self`, since a few modes, such as training and testing, are intended
_MOST_OF_A_CLASS = 16  # states of all its objects, for those that change by making a new one

# Roughly what the interpreter takes. XLA's time for a small operation is next to nothing.
_NUMPY_OPERATION_US = 10
_NUMPY_ELEMENT_US = 0.001
_NOTICEABLE_US = 10_000
_STEPS_OF_A_WHILE = 1000  # nobody knows them beforehand, so it counts as long

_States = dict[Hashable, objects.Contents]

_numpy_is_meant = ContextVar("numpy_is_meant", default=False)
_slow_in_numpy: set[str] = set()


def note_changes(fun: Callable[..., Any], arguments: Sequence[str], warned: set[str]) -> None:
    """The function has changed a dict or a list within each of these arguments."""
    if new := [name for name in arguments if name not in warned]:
        warned.update(new)
        _warn(
            f"jaxfuse: {name_of(fun)} changes a dict or list in its argument "
            f"{', '.join(map(repr, new))}. The change reaches the caller on every call, which "
            "under jax.jit it would not. To leave the caller's as it is, change a copy, such "
            "as dict(x) or list(x), and return that."
        )


def note_dropped_changes(fun: Callable[..., Any], warned: set[str]) -> None:
    """The function changes an argument, and is being lowered by `jax.jit`."""
    if ".lower" not in warned:
        warned.add(".lower")
        _warn(
            f"jaxfuse: {name_of(fun)} changes its arguments, but what is compiled ahead of time "
            "for these works on copies, as under jax.jit. Return what it changes, or call the "
            "fused function itself."
        )


class SelfWatch:
    """Counts the states of each `self` for which one method has been traced."""

    def __init__(self, fun: Callable[..., Any]) -> None:
        self._fun = fun
        self._states: dict[int | type, _States] = {}  # by the id of `self`, and by its class
        self._watched: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self._has_warned = False

    def note_trace(self, owner: Any, args: Sequence[Any], form: Form) -> None:
        if owner is None and args and positional_names(self._fun, 1) == ["self"]:
            owner = args[0]
        if self._has_warned or isinstance(owner, tuple) or not objects.can_look_inside(owner):
            return
        if type(owner).__weakrefoffset__ and id(owner) not in self._watched:
            self._watched[id(owner)] = owner
            self._states.pop(id(owner), None)  # of an object that died, and had the same id
        own, of_class = (self._states.setdefault(key, {}) for key in (id(owner), type(owner)))
        state, now = _state_and_attributes(owner, any(x is owner for x in form.static_values))
        own[state] = of_class[state] = now
        if len(own) > _MOST_STATES:
            self._warn_of(_changed(own, now))
        elif len(of_class) > _MOST_OF_A_CLASS and (changed := _changed(of_class, now)):
            self._warn_of(changed)

    def _warn_of(self, changed: Sequence[str]) -> None:
        self._has_warned, self._states = True, {}
        _warn(
            f"jaxfuse: {name_of(self._fun)} is traced and compiled again and again, because "
            f"{', '.join(changed) or 'self'} changes between calls. Pass what changes as an "
            "argument, or hold it as an array in a pytree. If the method does not read it, keep it "
            "out of self."
        )


def _changed(states: _States, now: objects.Contents) -> list[str]:
    return [f"self.{n}" for n in now if any(s.get(n) != now[n] for s in states.values())]


def _state_and_attributes(owner: Any, is_static: bool) -> tuple[Hashable, objects.Contents]:
    """What of an object a trace depends on, and the attributes that may be to blame."""
    parts = objects.contents(owner).items()
    if is_static:
        return Snapshot([owner]).key, {name: Snapshot([part]).key for name, part in parts}
    settings = {name: part for name, part in parts if isinstance(part, str | int | float)}
    return Call(Options(), owner, (), {}).form, settings


@contextmanager
def numpy_is_meant() -> Iterator[None]:
    """For comparisons with `jax.jit`, which are what the NumPy path is for."""
    before = _numpy_is_meant.set(True)
    try:
        yield
    finally:
        _numpy_is_meant.reset(before)


def note_numpy_path(name: str, jaxpr: Jaxpr) -> None:
    """A call's plans will run in NumPy."""
    source = compat.function_source(jaxpr)
    if _numpy_is_meant.get() or source in _slow_in_numpy or _numpy_us(jaxpr) < _NOTICEABLE_US:
        return
    _slow_in_numpy.add(source)
    _warn(
        f"jaxfuse: on the CPU {name} runs in NumPy, which is for checking results. XLA would run "
        'it far faster, a loop up to 2,000 times. For speed, pass fallback="xla", or set '
        "JAXFUSE_FALLBACK=xla."
    )


def _numpy_us(jaxpr: Jaxpr) -> float:
    total = 0.0
    for eqn in jaxpr.eqns:
        if bodies := list(jaxprs_in_params(eqn.params)):
            is_while = eqn.primitive.name == "while"
            steps = _STEPS_OF_A_WHILE if is_while else eqn.params.get("length", 1)
            total += steps * sum(map(_numpy_us, bodies))
        elif work_of(eqn) not in (Work.VIEW, Work.BARRIER):
            size = max(math.prod(atom.aval.shape) for atom in (*eqn.invars, *eqn.outvars))
            total += _NUMPY_OPERATION_US + _NUMPY_ELEMENT_US * size
    return total


def _warn(message: str) -> None:
    """Blames the user's line, however many of JAX's and jaxfuse's frames lie between."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and not compat.is_user_filename(frame.f_code.co_filename):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
