"""The invariants that both back ends rely on. A plan that breaks one is a fault in the planner."""

from collections.abc import Iterator
from itertools import chain

from jaxfuse.errors import JaxfuseError
from jaxfuse.ir.dtypes import BOOL
from jaxfuse.ir.plan import Kernel, Plan
from jaxfuse.ir.printer import format_plan
from jaxfuse.ir.values import (
    AfterLoop,
    Apply,
    Carry,
    Partial,
    Prefix,
    Published,
    Reduce,
    innermost_step,
    needs_its_own_end,
    steps_in,
)


def verify(kernel: Kernel) -> None:
    for plan in kernel.plans:
        for fault in chain(_in_values(plan), _in_loops(plan), _in_stores(plan)):
            raise JaxfuseError(f"Kernel {kernel.name} is malformed: {fault}\n{format_plan(plan)}")


def _in_values(plan: Plan) -> Iterator[str]:
    domain = {*plan.lanes, *plan.row, *(loop.step for loop in plan.loops)}
    carries = {carry for loop in plan.loops for carry in loop.carries}
    for value in plan.values:
        if not value.axes <= domain:
            yield "a value varies over an axis outside the domain"
        step = innermost_step(value.axes)
        if step and steps_in(value.axes - step.axes):
            yield "a value lives in two loops, neither inside the other"
        if isinstance(value, Carry) and value not in carries:
            yield "a carry belongs to no loop"
        if isinstance(value, Apply) and not _takes_its_operands(value):
            yield f"{value.op.name} does not take these operands"
        if type(value) is Reduce and not value.axes.isdisjoint(value.over):
            yield "a reduction varies over what it combines"
        if isinstance(value, Reduce) and not _can_combine(plan, value):
            yield "a reduction is neither over the row nor over threads that can meet"
        if isinstance(value, Published) and not (plan.team and value.axes.isdisjoint(plan.row)):
            yield "an array is published by less than a team"
        ends_an_axis = isinstance(value, Reduce | AfterLoop | Published)
        if not ends_an_axis and not all(operand.axes <= value.axes for operand in value.operands):
            yield "a value varies over less than its operands"


def _can_combine(plan: Plan, reduction: Reduce) -> bool:
    if not plan.team:
        return reduction.over == set(plan.row)
    if plan.tiles:  # which hide from the plan who shares a warp
        return reduction.axes.isdisjoint(plan.row) and not isinstance(reduction, Prefix)
    first = min(map(plan.row.index, reduction.over))
    return reduction.over == set(plan.row[first : first + len(reduction.over)])


def _takes_its_operands(value: Apply) -> bool:
    return len(value.arguments) == value.op.arity and value.arguments[-1].dtype in value.op.dtypes


def _in_loops(plan: Plan) -> Iterator[str]:
    for loop in plan.loops:
        if (test := loop.condition) and (test.dtype != BOOL or test.axes.intersection(plan.row)):
            yield "a loop's condition is not one boolean for the whole team"
        for carry, init, following in zip(loop.carries, loop.inits, loop.nexts, strict=True):
            if not carry.dtype == init.dtype == following.dtype:
                yield "a carry changes its dtype"


def _in_stores(plan: Plan) -> Iterator[str]:
    for store in plan.stores:
        if store.value.dtype != store.buffer.dtype:
            yield "a store's value has not the dtype of its buffer"
        if not steps_in(store.value.axes) <= store.axes:
            yield "a store is outside the loop that its value lives in"
        if isinstance(store, Partial) and store.buffer.shape[0] != plan.partials:
            yield "split reductions differ in their number of partial results"
    written = {*plan.shared_buffers, *(store.buffer for store in plan.stores)}
    if any((load.buffer in written) != (load.after is not None) for load in plan.loads):
        yield "a load is ordered although nothing writes its buffer, or the reverse"
    if needs_its_own_end(plan.stores):
        yield "a store in a loop needs that loop's final state"
    if plan.split not in ((), plan.lanes, plan.row):
        yield "the split axes are neither the lanes nor the row"
    if plan.split and plan.split == plan.row and plan.reductions:
        yield "a row is both split and reduced"
