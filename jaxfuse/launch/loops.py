"""Schedules for loops. With few lanes they wait for memory, so they load many steps ahead."""

import math

from jaxfuse.ir.affine import Step
from jaxfuse.ir.plan import Load, Loop, Plan, extent_of, innermost_step
from jaxfuse.launch import traffic
from jaxfuse.launch.schedule import Gpu, Run, Schedule, Spread, ceil_div, power_above, power_below

MOST_STEPS = 64
LOAD_REGISTERS = 128  # of a thread, for this turn's loads and the next one's together
TURN_INSTRUCTIONS = 2048  # past which a turn outgrows the instruction cache
TURN_BYTES = 3 << 19  # that all lanes load in a turn; three such turns in flight saturate memory
WARM_TURNS = 3


def schedule_loop(
    plan: Plan, runs: tuple[Run, ...], row_runs: tuple[Run, ...], gpu: Gpu
) -> Schedule:
    row = _row(row_runs, extent_of(plan.lanes), gpu)
    width = _width(plan, runs[-1], gpu) if runs and not row_runs else 1
    threads = extent_of(plan.lanes) // width * row.threads
    crowd = threads / gpu.multiprocessors
    # Small blocks spread few lanes over all the multiprocessors. Shuffles need whole warps.
    block = 128 if crowd >= 512 else 32 if row.threads > 1 else min(max(power_above(crowd), 8), 32)
    if _walks_along_memory(plan) and not row_runs:
        # Each lane has cache lines of its own. They are moved whole only if few are open at once.
        lanes = Spread(runs, threads=8 if plan.instructions <= 32 else 32)
        return Schedule(lanes, steps=_steps(plan, lanes, row, crowd=1, turn_bytes=math.inf))
    lanes = Spread(runs, width, threads=block // row.threads)
    if all(loop.condition for loop in plan.loops):
        return Schedule(lanes, steps=min(power_below(128 / max(plan.instructions, 1)), 8))
    return Schedule(
        lanes, row, steps=_steps(plan, lanes, row, crowd), warm=WARM_TURNS * (crowd <= 256)
    )


def _walks_along_memory(plan: Plan) -> bool:
    leader = traffic.heavy(plan)[0]
    step = innermost_step(leader.axes)
    return step is not None and traffic.is_contiguous(leader, step) and extent_of(plan.lanes) > 4


def _width(plan: Plan, run: Run, gpu: Gpu) -> int:
    """Lanes to a thread, for wider accesses or for more instructions that can overlap."""
    if any(loop.condition for loop in plan.loops):
        return 1
    state = max(sum(len(loop.carries) for loop in plan.loops), 1)
    crowd = extent_of(plan.lanes) / gpu.multiprocessors
    streams = [a for a in traffic.heavy(plan) if innermost_step(a.axes) and run[-1] in a.axes]
    if not streams:
        widest = 2 if crowd >= 1024 and plan.instructions <= 256 else 1
    elif all(traffic.is_contiguous(access, run[-1]) for access in streams):
        wanted = max(power_below(crowd / 256), 2) if crowd >= 96 else 1
        widest = min(traffic.vector_width(streams, run[-1]), wanted)
    else:
        widest = 1
    return math.gcd(min(widest, power_below(16 / state)), extent_of(run))


def _row(runs: tuple[Run, ...], lanes: int, gpu: Gpu) -> Spread:
    length = extent_of(axis for run in runs for axis in run)
    wanted = max(gpu.multiprocessors * 256 / lanes, length / 16)
    threads = min(power_above(wanted), power_above(length), 32)
    width = math.gcd(length, 4, power_above(length / threads))
    return Spread(runs, width, ceil_div(length, width * threads), threads)


def runs_in_turns(plan: Plan, loop: Loop) -> bool:
    """Whether steps can be written out together, with their loads ahead of earlier stores."""
    innermost = not any(other.step.parent is loop.step for other in plan.loops)
    rereads = any(load.buffer in plan.outputs and loop.step in load.axes for load in plan.loads)
    return innermost and loop.condition is None and not rereads


def _steps(
    plan: Plan, lanes: Spread, row: Spread, crowd: float, turn_bytes: float = TURN_BYTES
) -> int:
    """`crowd` is the number of threads for each multiprocessor, which share its registers."""
    steps: set[Step | None] = {loop.step for loop in plan.loops if runs_in_turns(plan, loop)}
    streams = [access for access in plan.accesses if innermost_step(access.axes) in steps]
    if not streams:
        return 1
    registers, loaded = 0.0, 0
    for load in (access for access in streams if isinstance(access, Load)):
        size = load.buffer.dtype.itemsize
        registers += max(
            math.prod(s.points for s in (lanes, row) if s.axes & load.axes) * size / 4, 1
        )
        loaded += extent_of(load.axes & (lanes.axes | row.axes)) * size
    budget = min(LOAD_REGISTERS, max(65536 / crowd - 48, 32))
    by_code = TURN_INSTRUCTIONS / max(plan.instructions * lanes.points * row.points, 1)
    by_loads = min(budget / (2 * registers), max(turn_bytes / loaded, 8)) if loaded else 8
    return power_below(min(MOST_STEPS, by_code, by_loads))
