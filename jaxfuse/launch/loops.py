"""Schedules for loops. With few lanes they wait for memory, so they load many steps ahead.

A `crowd` is a number of threads, or of lanes, for each multiprocessor.
"""

import math

from jaxfuse.ir.affine import Step
from jaxfuse.ir.gpu import WARP, Gpu
from jaxfuse.ir.plan import Load, Loop, Plan, extent_of, innermost_step
from jaxfuse.launch import traffic
from jaxfuse.launch.schedule import Run, Schedule, Spread, ceil_div, power_above, power_below

SMALLEST_BLOCK, CROWDED_BLOCK = 8, 128  # threads
THIN_CROWD = 256  # threads, up to which they cannot hide each other's waits for memory
DENSE_CROWD = 512  # threads, from which they take the larger block
PAIRED_STREAMS = 96  # the crowd of lanes from which a thread loads two at once
PAIRED_STATES = 1024  # and from which it takes two that load nothing
FEW_LANES = 4  # whose cache lines stay open however they are walked

CHEAP_STEP = 32  # instructions, up to which a lane that walks along memory only waits for it
PAIRED_STEP = 256  # instructions, up to which the steps of two lanes overlap
STATE_VALUES = 16  # of all the lanes of a thread
ROW_POINTS, ROW_WIDTH = 16, 4  # the most that a thread takes of a row, and side by side

REGISTERS = 65536  # of a multiprocessor
WORKING_REGISTERS = 48  # of a thread, for all but its loads
FEWEST_LOAD_REGISTERS, LOAD_REGISTERS = 32, 128  # for this turn's loads and the next one's
REGISTER_BYTES = 4

USUAL_STEPS, MOST_STEPS = 8, 64  # of a turn
WHILE_INSTRUCTIONS = 128  # of a while loop's turn
TURN_INSTRUCTIONS = 2048  # past which a scan's turn outgrows the instruction cache
TURN_BYTES = 3 << 19  # that all lanes load in a turn; three such turns in flight saturate memory
WARM_TURNS = 3


def schedule_loop(
    plan: Plan, runs: tuple[Run, ...], row_runs: tuple[Run, ...], gpu: Gpu
) -> Schedule:
    row = _row(row_runs, extent_of(plan.lanes), gpu)
    if _walks_along_memory(plan) and not row_runs:
        # Each lane has cache lines of its own. They are moved whole only if few are open at once.
        lanes = Spread(runs, threads=SMALLEST_BLOCK if plan.instructions <= CHEAP_STEP else WARP)
        return Schedule(lanes, steps=_steps(plan, lanes, row, crowd=1, turn_bytes=math.inf))
    width = _width(plan, runs[-1], gpu) if runs and not row_runs else 1
    crowd = extent_of(plan.lanes) // width * row.threads / gpu.multiprocessors
    lanes = Spread(runs, width, threads=_block(crowd, row) // row.threads)
    if all(loop.condition for loop in plan.loops):
        steps = power_below(WHILE_INSTRUCTIONS / max(plan.instructions, 1))
        return Schedule(lanes, steps=min(steps, USUAL_STEPS))
    warm = WARM_TURNS if crowd <= THIN_CROWD else 0
    return Schedule(lanes, row, steps=_steps(plan, lanes, row, crowd), prefetch_iterations=warm)


def runs_in_turns(plan: Plan, loop: Loop) -> bool:
    """Whether steps can be written out together, with their loads ahead of earlier stores."""
    rereads = any(load.buffer in plan.outputs and loop.step in load.axes for load in plan.loads)
    return is_innermost(plan, loop) and loop.condition is None and not rereads


def is_innermost(plan: Plan, loop: Loop) -> bool:
    return not any(other.step.parent is loop.step for other in plan.loops)


def _walks_along_memory(plan: Plan) -> bool:
    leader = traffic.heavy(plan)[0]
    step = innermost_step(leader.axes)
    many_lanes = extent_of(plan.lanes) > FEW_LANES
    return step is not None and traffic.is_contiguous(leader, step) and many_lanes


def _block(crowd: float, row: Spread) -> int:
    """Small blocks spread few lanes over all the multiprocessors. Shuffles need whole warps."""
    if crowd >= DENSE_CROWD:
        return CROWDED_BLOCK
    return WARP if row.threads > 1 else min(max(power_above(crowd), SMALLEST_BLOCK), WARP)


def _width(plan: Plan, run: Run, gpu: Gpu) -> int:
    """Lanes to a thread, for wider accesses or for more instructions that can overlap."""
    if any(loop.condition for loop in plan.loops):
        return 1
    state = max(sum(len(loop.carries) for loop in plan.loops), 1)
    crowd = extent_of(plan.lanes) / gpu.multiprocessors
    streams = [a for a in traffic.heavy(plan) if innermost_step(a.axes) and run[-1] in a.axes]
    if not streams:
        widest = 2 if crowd >= PAIRED_STATES and plan.instructions <= PAIRED_STEP else 1
    elif all(traffic.is_contiguous(access, run[-1]) for access in streams):
        wanted = max(power_below(crowd / THIN_CROWD), 2) if crowd >= PAIRED_STREAMS else 1
        widest = min(traffic.vector_width(streams, run[-1]), wanted)
    else:
        widest = 1
    return math.gcd(min(widest, power_below(STATE_VALUES / state)), extent_of(run))


def _row(runs: tuple[Run, ...], lanes: int, gpu: Gpu) -> Spread:
    """The row is held whole, within one warp, so that a step needs no barrier."""
    length = extent_of(axis for run in runs for axis in run)
    wanted = max(gpu.multiprocessors * THIN_CROWD / lanes, length / ROW_POINTS)
    threads = min(power_above(wanted), power_above(length), WARP)
    width = math.gcd(length, ROW_WIDTH, power_above(length / threads))
    return Spread(runs, width, ceil_div(length, width * threads), threads)


def _steps(
    plan: Plan, lanes: Spread, row: Spread, crowd: float, turn_bytes: float = TURN_BYTES
) -> int:
    """As many as the instruction cache, the registers and the memory system have room for."""
    steps: set[Step | None] = {loop.step for loop in plan.loops if runs_in_turns(plan, loop)}
    streams = [access for access in plan.accesses if innermost_step(access.axes) in steps]
    if not streams:
        return 1
    by_code = TURN_INSTRUCTIONS / max(plan.instructions * lanes.points * row.points, 1)
    loads = [access for access in streams if isinstance(access, Load)]
    if not loads:
        return power_below(min(USUAL_STEPS, by_code))
    registers, loaded = 0.0, 0  # by a thread, and in bytes by all lanes, for one step
    for load in loads:
        size = load.buffer.dtype.itemsize
        points = math.prod(spread.points for spread in (lanes, row) if spread.axes & load.axes)
        registers += max(points * size / REGISTER_BYTES, 1)
        loaded += extent_of(load.axes & (lanes.axes | row.axes)) * size
    spare = max(REGISTERS / crowd - WORKING_REGISTERS, FEWEST_LOAD_REGISTERS)
    by_registers = min(spare, LOAD_REGISTERS) / (2 * registers)
    by_memory = max(turn_bytes / loaded, USUAL_STEPS)
    return power_below(min(MOST_STEPS, by_code, by_registers, by_memory))
