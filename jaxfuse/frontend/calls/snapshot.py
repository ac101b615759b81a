"""The state of static arguments, so that a cached trace never hides a change to one."""

import argparse
import array
import enum
import functools
import hashlib
import pickle
import random
import sys
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from types import MappingProxyType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import jax
import numpy as np

from jaxfuse import compat
from jaxfuse.frontend.calls import linen

_PLAIN = frozenset({bool, int, float, complex, str, bytes, type(None)})
_SEALED_PACKAGES = frozenset({"jax", "jaxlib", "numpy", "ml_dtypes", "jaxfuse"})
# The standard library's objects are sealed too, except for those that only hold a user's data.
_HOLDERS = (SimpleNamespace, argparse.Namespace, UserDict, UserList, ChainMap)
_GENERATORS = (np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random)


class Snapshot:
    """What can be reached from some values through containers and the attributes of objects.

    The states of random generators are slow to read and no part of `key`: only a snapshot that
    is to `watch` a trace takes them.
    """

    def __init__(self, values: list[Any], *, watch: bool = False) -> None:
        self.holds_tracer = False
        self._watch = watch
        self._generators: list[tuple[Any, bytes]] = []
        self._mutable: list[tuple[Any, dict[Any, Any]]] = []
        self._arrays: list[tuple[Any, bytes]] = []
        self._seen: dict[int, int] = {}
        self.key: Hashable = tuple(map(self._visit, values))  # equal where a trace can be reused

    @property
    def can_change(self) -> bool:
        return bool(self._mutable or self._arrays)

    def undo_changes(self) -> str | None:
        """Describes a change made since, if any, and puts containers and attributes back."""
        found = None
        if any(_digest(buffer) != before for buffer, before in self._arrays):
            found = "the elements of an array"
        if any(pickle.dumps(generator) != before for generator, before in self._generators):
            found = "the state of a random generator that is no jax.random key"
        for owner, before in self._mutable:
            if changed := changed_keys(before, contents(owner)):
                part = "contents" if _is_container(owner) else f"attribute {changed[0]!r}"
                found = found or f"the {part} of a {type(owner).__name__}"
                replace_contents(owner, before)
        return found

    def _visit(self, value: Any) -> Hashable:
        kind: Any = type(value)
        if kind in _PLAIN:
            return kind, repr(value) if kind in (float, complex) else value  # -0.0 is not 0.0
        if isinstance(value, tuple | functools.partial | MethodType | MappingProxyType):
            return kind, *map(self._visit, _fixed_parts(value))
        if _is_writable_buffer(value):
            self._arrays.append((value, _digest(value)))
            return _Identity(value), self._arrays[-1][1]
        if isinstance(value, _GENERATORS):
            if self._watch and not isinstance(value, random.SystemRandom):  # which has no state
                self._generators.append((value, pickle.dumps(value)))
            return _Identity(value)
        if not can_look_inside(value):
            self.holds_tracer |= isinstance(value, compat.Tracer)
            return kind, value if is_hashable(value) else _Identity(value)
        if id(value) in self._seen:
            return self._seen[id(value)]
        self._seen[id(value)] = len(self._seen)
        linen.reject_bound(value)
        parts = contents(value)
        if not _is_frozen(value):
            self._mutable.append((value, parts))
        itself = value if is_hashable(value) else None
        if _is_container(value) and hasattr(value, "__dict__"):  # a subclass, with attributes too
            itself = self._visit(vars(value))
        return kind, itself, *((name, self._visit(part)) for name, part in parts.items())


def can_look_inside(value: Any) -> bool:
    """Whether a value is a container or a user's object, rather than a function, array or lock."""
    if _is_container(value) or isinstance(value, _HOLDERS):
        return True
    if isinstance(value, type | ModuleType | enum.Enum | np.ndarray | jax.Array):
        return False
    package = type(value).__module__.partition(".")[0]
    if package in sys.stdlib_module_names:
        return is_dataclass(value)  # Python 3.11 puts those of `make_dataclass` into `types`
    return package not in _SEALED_PACKAGES


def _is_frozen(value: Any) -> bool:
    """Whether an object refuses assignment to its attributes."""
    dataclass = getattr(value, "__dataclass_params__", None)
    return linen.is_module(value) or (dataclass is not None and dataclass.frozen)


def contents(owner: Any) -> dict[Any, Any]:
    """The items of a container or the attributes of an object, one level deep."""
    if isinstance(owner, dict):
        return dict(owner)
    if isinstance(owner, set):
        return {item: item for item in owner}
    if isinstance(owner, list | deque):
        return dict(enumerate(owner))
    if linen.is_module(owner):
        return linen.settings_of(owner)
    return {name: part for name, part in _attributes(owner) if not _is_cache(owner, name)}


def replace_contents(owner: Any, parts: dict[Any, Any]) -> None:
    """Gives a container or object these `contents`, in place."""
    if isinstance(owner, dict):
        owner.clear()
        owner.update(parts)
    elif isinstance(owner, set):
        owner.clear()
        owner.update(parts.values())
    elif isinstance(owner, list | deque):
        owner.clear()
        owner.extend(parts.values())
    else:
        for name in contents(owner).keys() - parts.keys():
            object.__delattr__(owner, name)
        for name, part in parts.items():
            object.__setattr__(owner, name, part)


def changed_keys(before: dict[Any, Any], after: dict[Any, Any]) -> list[Any]:
    """The keys whose values were added, removed or replaced."""
    return [
        key
        for key in before | after
        if key not in before or key not in after or before[key] is not after[key]
    ]


class _Identity:
    """Stands for an unhashable value in a key, and keeps its id from being reused."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.value is other.value


def _is_writable_buffer(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.flags.writeable or _is_writable_buffer(value.base)  # a view follows its base
    return isinstance(value, bytearray | array.array)


def _digest(buffer: Any) -> bytes:
    return hashlib.sha1(np.asarray(buffer).tobytes(), usedforsecurity=False).digest()


def _is_container(value: Any) -> bool:
    return isinstance(value, dict | list | set | deque)


def is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def _is_cache(owner: Any, name: str) -> bool:
    return isinstance(getattr(type(owner), name, None), functools.cached_property)


def _fixed_parts(value: Any) -> tuple[Any, ...]:
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, functools.partial):
        return value.func, value.args, *value.keywords.items()
    return tuple(value.items() if isinstance(value, MappingProxyType) else value)


def _attributes(owner: Any) -> Iterator[tuple[str, Any]]:
    yield from getattr(owner, "__dict__", {}).items()
    for base in type(owner).__mro__:
        slots = vars(base).get("__slots__", ())
        for name in [slots] if isinstance(slots, str) else slots:
            if not name.startswith("__"):
                with suppress(AttributeError):  # a slot that was never assigned
                    yield name, getattr(owner, name)
