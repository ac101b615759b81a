"""Gives each thread of a reduction a patch of lanes, as a matrix product's registers hold a tile.

In a reduction over pairs, much of a term varies over only some runs of the lanes. A thread with
4 x 4 lanes loads 8 elements for 16 terms, where 16 threads would load 32.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from jaxfuse.ir.gpu import WARP, WORD, Gpu
from jaxfuse.ir.plan import Plan
from jaxfuse.ir.powers import power_below
from jaxfuse.ir.sweeps import passes_over_memory
from jaxfuse.ir.values import Load, Value, extent_of
from jaxfuse.launch import traffic
from jaxfuse.launch.grid import completed
from jaxfuse.launch.schedule import Schedule, Spread


def with_patches(plan: Plan, schedule: Schedule, gpu: Gpu) -> Schedule:
    """Grows the side that saves the most, until none saves enough or memory is the bound."""
    if not _admits_patches(plan, schedule):
        return schedule
    best = completed(plan, schedule)
    memory_bound = gpu.instructions_per_byte * traffic.buffer_bytes(plan) / plan.size
    while (cost := _term_cost(plan, best, gpu)) > memory_bound:
        fitting = (each for each in _grown(plan, best, gpu) if _fits(plan, each, gpu))
        cheapest = min(fitting, key=lambda each: _term_cost(plan, each, gpu), default=best)
        if _term_cost(plan, cheapest, gpu) > (1 - gpu.tuning.patch_gain) * cost:
            break
        best = cheapest
    return best


def _admits_patches(plan: Plan, schedule: Schedule) -> bool:
    lanes = schedule.lanes
    needs_single_lanes = plan.splits_lanes or schedule.cluster > 1 or schedule.row.realigned
    return bool(lanes.runs) and not (needs_single_lanes or extent_of(lanes.runs[-1]) % lanes.width)


def _term_cost(plan: Plan, schedule: Schedule, gpu: Gpu) -> float:
    """The instructions of one point. What does not vary along a side, that side's lanes share."""
    lanes, row = schedule.lanes, schedule.row

    def words(load: Load) -> float:
        """A narrow element takes a word's time, unless its neighbours come with it."""
        dense = (s.width for s in (lanes, row) if traffic.stride(load, s.runs[-1][-1]) == 1)
        return max(load.dtype.itemsize / WORD, 1 / max(dense, default=1))

    def cost(value: Value) -> float:
        own = gpu.load_instructions * words(value) if isinstance(value, Load) else value.cost
        sides = zip(lanes.runs, lanes.patch, strict=True)
        return own / math.prod(side for run, side in sides if value.axes.isdisjoint(run))

    terms = (value for value in plan.values if not value.axes.isdisjoint(plan.row))
    return (1 + sum(map(cost, terms))) * lanes.padded / lanes.extent


def _grown(plan: Plan, schedule: Schedule, gpu: Gpu) -> Iterator[Schedule]:
    """The schedules in which one side has become the next divisor of its run."""
    lanes = schedule.lanes
    # Down columns the innermost side is the width of an access, and so is settled.
    for n, run in enumerate(lanes.runs[:-1] if schedule.lanes_adjacent else lanes.runs):
        longer = range(lanes.patch[n] + 1, gpu.tuning.patch_lanes + 1)
        if side := next((side for side in longer if extent_of(run) % side == 0), None):
            grown = lanes.with_patch((*lanes.patch[:n], side, *lanes.patch[n + 1 :]))
            if not _is_within_a_warp(n, grown, schedule):
                row = _row_beside(grown, plan, schedule.row, gpu)
                yield completed(plan, replace(schedule, lanes=grown, row=row))


def _is_within_a_warp(run: int, lanes: Spread, schedule: Schedule) -> bool:
    """Whether one warp spans that run. Its threads then share their loads without a patch."""
    patches = math.prod(map(extent_of, lanes.runs[run:])) // math.prod(lanes.patch[run:])
    lanes_of_a_warp = WARP if schedule.lanes_adjacent else WARP // schedule.row.threads
    return patches < min(lanes_of_a_warp, lanes.threads)


def _row_beside(lanes: Spread, plan: Plan, row: Spread, gpu: Gpu) -> Spread:
    """With fewer terms at a time, to make room for the lanes.

    A row stays held if several sweeps use it, or if one thread has it all, at constant positions.
    """
    if not row.repeats and (row.threads == 1 or passes_over_memory(plan) > 1):
        return row
    width, most = row.width, gpu.tuning.patch_points / lanes.points
    if width > most:
        width = math.gcd(width, power_below(most))
    groups = power_below(gpu.tuning.batch.points / (lanes.points * width))
    return replace(row, width=width, unroll=min(row.unroll, groups))


def _fits(plan: Plan, schedule: Schedule, gpu: Gpu) -> bool:
    """Whether a thread has the registers and the code for it, and enough blocks are left."""
    tuning, points = gpu.tuning, schedule.lanes.points * schedule.row.points
    usual_blocks = schedule.blocks * min(schedule.threads / tuning.block, 1)
    return (
        schedule.lanes.points <= tuning.patch_lanes
        and points <= tuning.patch_points
        and points * tuning.point_registers * schedule.threads <= gpu.registers
        and points * plan.instructions <= gpu.cached_instructions
        and usual_blocks >= tuning.patch_blocks * gpu.multiprocessors
    )
