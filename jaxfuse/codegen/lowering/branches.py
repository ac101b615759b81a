"""Finds the work that only one piece of a concatenation needs, so that a thread can skip it."""

from collections import Counter
from typing import NamedTuple

from jaxfuse.ir.ops import OPS
from jaxfuse.ir.plan import Apply, NonNegative, Plan, Value

WORTH_A_BRANCH = 12  # instructions


class Arm(NamedTuple):
    """One side of a choice by position."""

    select: Apply
    side: int  # its place among the operands, after the condition: false, then true


def arms_of(plan: Plan) -> dict[Value, Arm]:
    """For each value that a costly arm alone needs, the innermost such arm."""
    within: dict[Value, tuple[Arm, ...]] = {
        value: () for store in plan.stores for value in store.operands
    }
    costs: Counter[Arm] = Counter()
    for value in reversed(plan.values):  # each after all its users
        for arm in within[value]:
            costs[arm] += value.cost
        for side, operand in enumerate(value.operands):
            path = within[value]
            if side and isinstance(value, Apply) and _chooses_by_position(value):
                path += (Arm(value, side),)
            within[operand] = _common_start(path, within.get(operand, path))
    costly = {v: [a for a in path if costs[a] >= WORTH_A_BRANCH] for v, path in within.items()}
    return {value: arms[-1] for value, arms in costly.items() if arms}


def _chooses_by_position(value: Apply) -> bool:
    return value.op is OPS["select"] and isinstance(value.arguments[0], NonNegative)


def _common_start(a: tuple[Arm, ...], b: tuple[Arm, ...]) -> tuple[Arm, ...]:
    return a[: next((n for n, (x, y) in enumerate(zip(a, b)) if x != y), len(b))]
