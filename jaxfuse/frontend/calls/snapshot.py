"""The state of static arguments, so that a cached trace never hides a change to one."""

import array
import hashlib
import numbers
import pickle
import random
import struct
from collections.abc import Hashable
from decimal import Decimal
from typing import Any

import numpy as np

from jaxfuse import compat
from jaxfuse.frontend.calls import linen, objects

_PLAIN_NUMBERS = frozenset({bool, int, float, complex})
_PLAIN_OTHERS = frozenset({str, bytes, type(None)})
_NUMBERS = (int, float, np.generic, numbers.Number)  # the last is slow to test for
_GENERATORS = (np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random)


class Snapshot:
    """What can be reached from some values through containers and the attributes of objects.

    The states of random generators are slow to read and no part of `key`: only a snapshot that
    is to `watch` a trace takes them.
    """

    def __init__(self, values: list[Any], *, watch: bool = False) -> None:
        self.holds_tracer = False
        self.number_count = 0
        self.mutable: list[tuple[Any, objects.Contents]] = []
        self._watch = watch
        self._generators: list[tuple[Any, bytes]] = []
        self._arrays: list[tuple[Any, Hashable]] = []
        self._seen: dict[int, int] = {}
        self.key: Hashable = tuple(map(self._visit, values))  # equal where a trace can be reused

    @property
    def can_change(self) -> bool:
        return bool(self.mutable or self._arrays)

    def find_change(self) -> str | None:
        """Describes a change that anybody has made since, if there is one."""
        if any(pickle.dumps(generator) != before for generator, before in self._generators):
            return "the state of a random generator that is no jax.random key"
        if any(_state_of(buffer) != before for buffer, before in self._arrays):
            return "the elements of an array"
        for owner, before in self.mutable:
            if changed := objects.changed_keys(before, objects.contents(owner)):
                return describe_entry(owner, changed[0])
        return None

    def _visit(self, value: Any) -> Hashable:
        kind: Any = type(value)
        if kind in _PLAIN_OTHERS:
            return kind, value
        if kind in _PLAIN_NUMBERS:
            return kind, self._exactly(value)
        if isinstance(value, objects.COMPOUNDS):
            return kind, *map(self._visit, objects.fixed_parts(value))
        if _is_writable_buffer(value):
            self._arrays.append((value, _state_of(value)))
            return _Identity(value), self._arrays[-1][1]
        if isinstance(value, _GENERATORS):
            if self._watch and not isinstance(value, random.SystemRandom):  # which has no state
                self._generators.append((value, pickle.dumps(value)))
            return _Identity(value)
        if not objects.can_look_inside(value):
            self.holds_tracer |= isinstance(value, compat.Tracer)
            return kind, self._exactly(value) if objects.is_hashable(value) else _Identity(value)
        if id(value) in self._seen:
            return self._seen[id(value)]
        self._seen[id(value)] = len(self._seen)
        linen.reject_bound(value)
        parts = objects.contents(value)
        if not objects.is_frozen(value):
            self.mutable.append((value, parts))
        itself = self._exactly(value) if objects.is_hashable(value) else None
        if objects.is_container(value) and hasattr(value, "__dict__"):  # a subclass
            itself = self._visit(vars(value))
        names = map(self._visit, parts) if isinstance(value, dict) else parts
        return kind, itself, tuple(names), *map(self._visit, parts.values())

    def _exactly(self, value: Any) -> Hashable:
        """A number by its bits, which tell -0.0 from 0.0 and one NaN from another."""
        if not isinstance(value, _NUMBERS):
            return value
        self.number_count += 1
        if isinstance(value, np.generic):
            return value.dtype, value.tobytes()
        if isinstance(value, (float, complex)):
            return struct.pack("dd", value.real, value.imag)
        return value.as_tuple() if isinstance(value, Decimal) else value


def describe_entry(owner: Any, key: Any) -> str:
    part = "contents" if objects.is_container(owner) else f"attribute {key!r}"
    return f"the {part} of a {type(owner).__name__}"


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


def _state_of(buffer: Any) -> Hashable:
    elements = np.asarray(buffer)
    digest = hashlib.sha1(elements.tobytes(), usedforsecurity=False).digest()
    return elements.shape, elements.dtype, digest
