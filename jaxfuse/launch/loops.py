"""Schedules for loops. With few lanes they wait for memory, so they load many steps ahead."""

import math

from jaxfuse.ir.affine import Step
from jaxfuse.ir.plan import Load, Loop, Plan, extent_of, innermost_step
from jaxfuse.launch import traffic
from jaxfuse.launch.schedule import Gpu, Run, Schedule, Spread, ceil_div, power_above, power_below

MOST_STEPS = 32
LOAD_REGISTERS = 128  # of a thread, for this turn's loads and the next one's together
TURN_INSTRUCTIONS = 2048  # past which a turn outgrows the instruction cache


def schedule_loop(
    plan: Plan, runs: tuple[Run, ...], row_runs: tuple[Run, ...], gpu: Gpu
) -> Schedule:
    lanes = extent_of(plan.lanes)
    row = _row(row_runs, lanes, gpu)
    streams = [access for access in traffic.heavy(plan) if innermost_step(access.axes)]
    width = 1
    if runs and streams and not row_runs and not any(loop.condition for loop in plan.loops):
        if all(traffic.is_contiguous(access, runs[-1][-1]) for access in streams):
            widest = math.gcd(traffic.vector_width(streams, runs[-1][-1]), extent_of(runs[-1]))
            state = sum(len(loop.carries) for loop in plan.loops)
            width = min(
                widest,
                power_below(lanes / (gpu.multiprocessors * 256)),
                power_below(32 / max(state, 1)),
            )
    threads = lanes // width * row.threads
    # Small blocks spread few lanes over all the multiprocessors. Shuffles need whole warps.
    smallest = 32 if row.threads > 1 else 8
    block = min(max(power_below(threads / (gpu.multiprocessors * 0.9)), smallest), 128)
    if block > 32 and threads < gpu.multiprocessors * 512:
        block = 32
    spread = Spread(runs, width, threads=block // row.threads)
    return Schedule(spread, row, steps=_steps(plan, spread, row, threads / gpu.multiprocessors))


def _row(runs: tuple[Run, ...], lanes: int, gpu: Gpu) -> Spread:
    length = extent_of(axis for run in runs for axis in run)
    threads = min(
        max(power_above(gpu.multiprocessors * 256 / lanes), power_above(length / 16)),
        power_above(length),
        32,
    )
    width = math.gcd(length, 4, power_above(length / threads))
    return Spread(runs, width, ceil_div(length, width * threads), threads)


def runs_in_turns(plan: Plan, loop: Loop) -> bool:
    """Whether steps can be written out together, with their loads ahead of earlier stores."""
    innermost = not any(other.step.parent is loop.step for other in plan.loops)
    rereads = any(load.buffer in plan.outputs and loop.step in load.axes for load in plan.loads)
    return innermost and loop.condition is None and not rereads


def _steps(plan: Plan, lanes: Spread, row: Spread, threads_per_multiprocessor: float) -> int:
    steps: set[Step | None] = {loop.step for loop in plan.loops if runs_in_turns(plan, loop)}
    streams = [access for access in plan.accesses if innermost_step(access.axes) in steps]
    if not streams:
        return 1
    registers = 0.0
    for load in streams:
        if isinstance(load, Load):
            points = math.prod(s.points for s in (lanes, row) if s.axes & load.axes)
            registers += max(points * load.buffer.dtype.itemsize / 4, 1)
    budget = min(LOAD_REGISTERS, max(65536 / threads_per_multiprocessor - 48, 32))
    by_code = TURN_INSTRUCTIONS / max(plan.instructions * lanes.points * row.points, 1)
    by_registers = budget / (2 * registers) if registers else 8
    return power_below(min(MOST_STEPS, by_code, by_registers))
