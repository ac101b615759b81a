"""Reads and writes containers and users' objects.

Other threads may be using them. So a read starts from a copy that Python makes in one step, and a
write touches one entry.
"""

import argparse
import enum
import functools
import sys
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from types import MappingProxyType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import jax
import numpy as np

from jaxfuse.frontend.calls import linen

Contents = dict[Any, Any]

SEQUENCES = (list, deque)
COMPOUNDS = (tuple, frozenset, slice, range, functools.partial, MethodType, MappingProxyType)

_SEALED_PACKAGES = frozenset({"jax", "jaxlib", "numpy", "ml_dtypes", "jaxfuse"})
# The standard library's objects are sealed too, except for those that only hold a user's data.
_HOLDERS = (SimpleNamespace, argparse.Namespace, UserDict, UserList, ChainMap)


def can_look_inside(value: Any) -> bool:
    """Whether a value is a container or a user's object, rather than a function, array or lock."""
    if is_container(value) or isinstance(value, _HOLDERS):
        return True
    if isinstance(value, type | ModuleType | enum.Enum | np.ndarray | jax.Array):
        return False
    package = type(value).__module__.partition(".")[0]
    if package in sys.stdlib_module_names:
        return is_dataclass(value)  # Python 3.11 puts those of `make_dataclass` into `types`
    return package not in _SEALED_PACKAGES


def wraps(fun: Any) -> Callable[[Any], Any]:
    """`functools.wraps`, but leaves an object's attributes, which would go stale in a copy."""
    return functools.wraps(fun, updated=() if can_look_inside(fun) else ["__dict__"])


def is_container(value: Any) -> bool:
    return isinstance(value, dict | list | set | deque)


def is_frozen(value: Any) -> bool:
    """Whether an object refuses assignment to its attributes."""
    dataclass = getattr(value, "__dataclass_params__", None)
    return linen.is_module(value) or (dataclass is not None and dataclass.frozen)


def is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def fixed_parts(value: Any) -> tuple[Any, ...]:
    """What one of the `COMPOUNDS` is made of."""
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, functools.partial):
        return value.func, value.args, *value.keywords.items()
    if isinstance(value, slice | range):
        return value.start, value.stop, value.step
    return tuple(value.items() if isinstance(value, MappingProxyType) else value)


def contents(owner: Any) -> Contents:
    """The items of a container or the attributes of an object, one level deep."""
    if isinstance(owner, dict):
        return dict(owner)
    if isinstance(owner, set):
        return {item: item for item in tuple(owner)}
    if isinstance(owner, SEQUENCES):
        return dict(enumerate(tuple(owner)))
    if linen.is_module(owner):
        return linen.settings_of(owner)
    return {name: part for name, part in _attributes(owner) if not _is_cache(owner, name)}


def reachable(value: Any, sealed: Container[int]) -> list[Any]:
    """A value and all within it, but for the insides of the objects that have these ids."""
    found: dict[int, Any] = {}
    pending = [value]
    while pending:
        value = pending.pop()
        if id(value) not in found and id(value) not in sealed:
            pending += _parts(value)
        found[id(value)] = value
    return list(found.values())


def changed_keys(before: Contents, after: Contents) -> list[Any]:
    """The keys whose values were added, removed or replaced."""
    return [
        key
        for key in before | after
        if key not in before or key not in after or before[key] is not after[key]
    ]


def assign(owner: Any, key: Any, part: Any) -> None:
    """Sets one entry of an owner's `contents`."""
    if isinstance(owner, set):
        owner.add(part)
    elif is_container(owner):
        owner[key] = part
    else:
        object.__setattr__(owner, key, part)


def remove(owner: Any, key: Any) -> None:
    """Deletes one entry of an owner's `contents`, if it is still there."""
    with suppress(LookupError, AttributeError):
        if isinstance(owner, set):
            owner.remove(key)
        elif is_container(owner):
            del owner[key]
        else:
            object.__delattr__(owner, key)


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, COMPOUNDS):
        return fixed_parts(value)
    return contents(value).values() if can_look_inside(value) else jax.tree.leaves(value)


def _is_cache(owner: Any, name: str) -> bool:
    return isinstance(getattr(type(owner), name, None), functools.cached_property)


def _attributes(owner: Any) -> Iterator[tuple[str, Any]]:
    yield from dict(getattr(owner, "__dict__", {})).items()
    for base in type(owner).__mro__:
        slots = vars(base).get("__slots__", ())
        for name in [slots] if isinstance(slots, str) else slots:
            if not name.startswith("__"):
                with suppress(AttributeError):  # a slot that was never assigned
                    yield name, getattr(owner, name)
