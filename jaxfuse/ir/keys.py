"""Keys that are equal for plans which compute the same, made of their structure and their bits."""

from collections.abc import Hashable, Iterable
from dataclasses import fields
from functools import cache
from typing import Any

import numpy as np

from jaxfuse.ir.affine import Affine, Axis
from jaxfuse.ir.ops import Op
from jaxfuse.ir.plan import Kernel, Plan, once_per_plan
from jaxfuse.ir.values import Buffer, Loop, Store, Value


def kernel_key(kernel: Kernel) -> Hashable:
    number = {buffer: n for n, buffer in enumerate(kernel.inputs)}
    plans = ((plan_key(plan), *(number[b] for b in plan.inputs)) for plan in kernel.plans)
    succession = kernel.follows_kernel, kernel.backward
    return kernel.name, tuple(kernel.aliases.items()), succession, *plans


def plan_key(plan: Plan, *records: object) -> Hashable:
    """Every field of every part counts, so a field that is added later cannot be forgotten.

    `records` are dataclasses that refer to the plan's axes, such as its schedule.
    """
    return _structure(plan), *map(_Encoder(_axes(plan)).contents, records)


@once_per_plan
def _structure(plan: Plan) -> Hashable:
    buffers = (*plan.inputs, *plan.outputs, *plan.local_buffers, *plan.shared_buffers)
    buffers += plan.tables
    carries = (carry for loop in plan.loops for carry in loop.carries)
    values = (*plan.values, *carries, *plan.loops, *plan.stores)
    parts = dict.fromkeys([*_axes(plan), *buffers, *values])
    return tuple(map(_Encoder(parts).contents, [plan, *parts]))


def _axes(plan: Plan) -> tuple[Axis, ...]:
    return (*plan.lanes, *plan.row, *(loop.step for loop in plan.loops))


class _Encoder:
    """Parts that have an identity are named by their numbers."""

    def __init__(self, parts: Iterable[object]) -> None:
        self.numbers = {part: number for number, part in enumerate(parts)}
        self.sets: dict[frozenset[object], Hashable] = {}  # most values vary over the same axes

    def contents(self, part: Any) -> Hashable:
        names = _field_names(part.__class__)
        return part.__class__, *[self.encode(getattr(part, name)) for name in names]

    def encode(self, item: object) -> Hashable:
        match item:
            case None | int() | str() | bytes() | np.dtype() | Op():
                return item
            case Value() | Axis() | Buffer() | Loop() | Store() if item in self.numbers:
                return self.numbers[item]
            case tuple():
                return tuple(map(self.encode, item))
            case frozenset():
                if item not in self.sets:
                    self.sets[item] = frozenset(map(self.encode, item))
                return self.sets[item]
            case Affine():
                return item.offset, *((self.encode(a), c) for a, c in item.terms.items())
            case np.generic():
                return item.dtype, item.tobytes()
        return self.contents(item)  # which raises for anything but a dataclass


@cache
def _field_names(record: type) -> tuple[str, ...]:
    return tuple(field.name for field in fields(record))
