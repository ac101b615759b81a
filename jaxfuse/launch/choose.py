"""Chooses a plan's schedule by its kind. The numbers behind each choice come from the `Gpu`."""

from dataclasses import replace

from jaxfuse.ir.gpu import Gpu
from jaxfuse.ir.plan import Kernel, Plan
from jaxfuse.launch import traffic
from jaxfuse.launch.budget import within_budget
from jaxfuse.launch.columns import lanes_are_innermost, schedule_column_sums, schedule_columns
from jaxfuse.launch.elementwise import schedule_elementwise
from jaxfuse.launch.grid import within_grid
from jaxfuse.launch.loops import schedule_loop
from jaxfuse.launch.patches import with_patches
from jaxfuse.launch.pieces import branches_for_pieces, is_over_a_stack, schedule_pieces
from jaxfuse.launch.rows import schedule_rows
from jaxfuse.launch.schedule import Run, Schedule
from jaxfuse.launch.scratch import with_scratch
from jaxfuse.launch.teams import schedule_team


def choose_schedules(kernel: Kernel, gpu: Gpu) -> list[Schedule]:
    """One for each plan. They are compiled together, so they share one budget for their code."""
    shares_launch = len(kernel.plans) > 1
    fastest = [_fastest(plan, gpu, shares_launch) for plan in kernel.plans]
    schedules = within_budget(kernel.plans, fastest, gpu, shares_launch)
    return schedules if shares_launch else [_in_succession(kernel, schedules[0], gpu)]


def _in_succession(kernel: Kernel, schedule: Schedule, gpu: Gpu) -> Schedule:
    """A library lets the next kernel in early, and its blocks then crowd where there is room.

    That does no harm to a kernel that is brief, or that fills every multiprocessor in any case.
    """
    (plan,) = kernel.plans
    us = max(gpu.memory_us(traffic.buffer_bytes(plan)), gpu.compute_us(plan.work))
    is_brief = us <= 2 * gpu.launch_us
    is_full = schedule.blocks >= gpu.wave_blocks
    return replace(
        schedule,
        backward=kernel.backward and schedule.cluster == 1 and not schedule.prefetch_blocks,
        starts_early=kernel.follows_kernel or is_full or (is_brief and not plan.loops),
    )


def _fastest(plan: Plan, gpu: Gpu, shares_launch: bool) -> Schedule:
    lanes, row = traffic.runs_of(plan, plan.lanes), traffic.runs_of(plan, plan.row)
    if plan.team:
        schedule = with_scratch(plan, schedule_team(plan, plan.team, lanes, gpu))
    elif plan.loops:
        schedule = with_scratch(plan, schedule_loop(plan, lanes, gpu))
    elif not row:
        schedule = schedule_elementwise(plan, lanes, gpu, shares_launch)
    else:
        schedule = _for_reductions(plan, lanes, row, gpu, shares_launch)
        schedule = with_patches(plan, schedule, gpu)
        schedule = replace(schedule, branches=branches_for_pieces(plan, gpu))
    return within_grid(plan, schedule)


def _for_reductions(
    plan: Plan, lanes: tuple[Run, ...], row: tuple[Run, ...], gpu: Gpu, shares_launch: bool
) -> Schedule:
    block = gpu.tuning.block if shares_launch else None
    if is_over_a_stack(plan, gpu):
        return schedule_pieces(plan, lanes, row, gpu)
    if plan.splits_lanes:
        return schedule_column_sums(plan, lanes, row, gpu, block)
    if lanes_are_innermost(plan, lanes, row, gpu):
        return schedule_columns(plan, lanes, row, gpu, block)
    return schedule_rows(plan, lanes, row, gpu, block)
