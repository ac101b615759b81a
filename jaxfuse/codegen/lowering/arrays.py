"""Declares the arrays that a thread has from the start: parameters, local arrays and tables."""

from collections.abc import Mapping

from jaxfuse.codegen import statements as s
from jaxfuse.codegen.lowering.points import Point
from jaxfuse.codegen.lowering.thread import Thread
from jaxfuse.codegen.signature import pointers_of
from jaxfuse.ir.hierarchy import Scope
from jaxfuse.ir.order import rewritten_buffers
from jaxfuse.ir.plan import TeamForm
from jaxfuse.ir.values import Buffer, steps_in
from jaxfuse.launch.schedule import Schedule
from jaxfuse.launch.scratch import block_scratch, scratch_offsets


def declare_arrays(thread: Thread, schedule: Schedule, in_place: Mapping[Buffer, Buffer]) -> None:
    _name_parameters(thread, in_place)
    _allocate_local_arrays(thread, schedule)
    _define_tables(thread)


def _name_parameters(thread: Thread, in_place: Mapping[Buffer, Buffer]) -> None:
    """Where threads have the same element of a result, one writes it and all may read it."""
    plan, arrays, row = thread.plan, thread.arrays, thread.row.spread
    team = (plan.team or TeamForm(row.blocks)).scope(row.threads)
    rewritten = rewritten_buffers(plan)
    replicated = {x.buffer for x in plan.stores if plan.tiles or not x.axes >= row.axes}
    taken = {in_place[b]: b for b in plan.inputs if in_place.get(b) in replicated}
    read_back = {load.buffer for load in plan.loads if load.after}
    shared = {*taken, *taken.values(), *read_back.intersection(replicated)}
    for buffer, name in pointers_of(plan).items():
        arrays[buffer, Point()] = s.Array(
            buffer.dtype,
            buffer.size,
            name,
            is_rewritten=buffer in rewritten,
            shared_by=team if buffer in shared else Scope.THREAD,
            takes=arrays[taken[buffer], Point()] if buffer in taken else None,
        )


def _allocate_local_arrays(thread: Thread, schedule: Schedule) -> None:
    plan = thread.plan
    offsets, block_bytes = scratch_offsets(plan, schedule), block_scratch(plan, schedule)
    for buffer in plan.local_buffers:
        for owner in thread.distinct(buffer.owners, thread.points()):
            home = s.OwnScratch(block_bytes, next(offsets[buffer])) if buffer in offsets else None
            stride = schedule.threads if home else 1
            array = s.Array(buffer.dtype, buffer.size, is_rewritten=True, stride=stride)
            thread.arrays[buffer, owner] = array
            thread.builder.add(s.Allocate(array, home))


def _define_tables(thread: Thread) -> None:
    for table in thread.plan.tables:
        thread.arrays[table, Point()] = array = s.Array(table.dtype, table.size)
        indexed_by = (load.axes for load in thread.plan.loads if load.buffer is table)
        is_uniform = all(axes == steps_in(axes) for axes in indexed_by)
        entries = tuple(map(s.Literal.of, table.entries))
        thread.builder.add(s.Allocate(array, s.Constants(entries, is_uniform)))
