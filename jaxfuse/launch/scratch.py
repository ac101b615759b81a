"""Moves the local arrays that a thread's local memory has no room for into global scratch.

A block has one stretch of the scratch, in which each array is laid out with the threads innermost.
A warp's accesses to one element so coalesce, and only the start of a stretch takes 64 bits.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from jaxfuse.ir.gpu import LOCAL_BYTES, WIDEST_ACCESS
from jaxfuse.ir.hierarchy import Scope
from jaxfuse.ir.plan import Plan
from jaxfuse.ir.powers import ceil_div
from jaxfuse.ir.values import LocalBuffer
from jaxfuse.launch.schedule import Schedule

BARRIER_BYTES = 128  # as grid.cuh has it


def with_scratch(plan: Plan, schedule: Schedule) -> Schedule:
    """The largest arrays go first."""
    sizes = {n: _copies(b, schedule) * b.nbytes for n, b in enumerate(plan.local_buffers)}
    moved = []
    while sum(sizes.values()) > LOCAL_BYTES:
        moved.append(max(sizes, key=sizes.__getitem__))
        del sizes[moved[-1]]
    return replace(schedule, scratch=tuple(moved))


def barrier_bytes(plan: Plan, schedule: Schedule) -> int:
    """The scratch starts with a cache line for each team of a grid, in which its blocks count."""
    return BARRIER_BYTES * schedule.lanes.blocks if plan.scope is Scope.GRID else 0


def scratch_offsets(plan: Plan, schedule: Schedule) -> dict[LocalBuffer, Iterator[int]]:
    """Where each of a thread's copies of an array starts, in bytes of its block's stretch."""
    offsets, start = {}, barrier_bytes(plan, schedule)
    for buffer in (plan.local_buffers[number] for number in schedule.scratch):
        size = _block_bytes(buffer, schedule)
        end = start + _copies(buffer, schedule) * size
        offsets[buffer], start = iter(range(start, end, size)), end
    return offsets


def block_scratch(plan: Plan, schedule: Schedule) -> int:
    """The bytes of a block's stretch."""
    buffers = (plan.local_buffers[number] for number in schedule.scratch)
    return sum(_copies(buffer, schedule) * _block_bytes(buffer, schedule) for buffer in buffers)


def reserved_scratch(plan: Plan, schedule: Schedule) -> int:
    """The bytes up to the end of the last stretch. The arrays that a grid shares come after."""
    return barrier_bytes(plan, schedule) + schedule.blocks * block_scratch(plan, schedule)


def _block_bytes(buffer: LocalBuffer, schedule: Schedule) -> int:
    return ceil_div(buffer.nbytes * schedule.threads, WIDEST_ACCESS) * WIDEST_ACCESS


def _copies(buffer: LocalBuffer, schedule: Schedule) -> int:
    spreads = schedule.lanes, schedule.row
    return math.prod(spread.points for spread in spreads if spread.axes & buffer.owners)
