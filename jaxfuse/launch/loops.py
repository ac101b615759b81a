"""Schedules for loops with a thread for each lane.

With few lanes they wait for memory, so they load many steps ahead. Occupancy is the number of
threads for each multiprocessor.
"""

import math
from collections.abc import Iterable
from dataclasses import replace

from jaxfuse.ir.affine import Step
from jaxfuse.ir.gpu import LOCAL_BYTES, VECTOR_WORDS, WARP, WORD, Gpu
from jaxfuse.ir.plan import Plan
from jaxfuse.ir.powers import power_above, power_below
from jaxfuse.ir.values import Load, Store, extent_of, innermost_step
from jaxfuse.launch import traffic
from jaxfuse.launch.schedule import Run, Schedule, Spread
from jaxfuse.launch.unrolling import unrolled_loops, unrolled_size


def schedule_loop(plan: Plan, runs: tuple[Run, ...], gpu: Gpu) -> Schedule:
    unrolled = unrolled_loops(plan, gpu)
    # How often the code may be repeated, for several lanes of a thread and several steps.
    copies = gpu.tuning.code_budget / unrolled_size(plan, unrolled)
    schedule = _fastest(plan, runs, power_below(copies), gpu)
    steps = min(schedule.steps, power_below(copies / schedule.lanes.points - 1))
    inner = [loop.step.extent for loop in plan.loops if loop.step.parent and not loop.condition]
    if steps < max(inner, default=0) < min(2 * steps, copies / schedule.lanes.points):
        steps = max(inner)  # with no loop for the rest, all indices into its arrays are constants
    state = sum(len(loop.carries) for loop in plan.loops)
    streamed = _registers_for(_streamed_loads(plan), schedule.lanes)
    return replace(
        schedule,
        steps=steps,
        unrolled=unrolled,
        loads_ahead=gpu.can_load_ahead(streamed, state),
        branches=branch_size(plan, steps, gpu),
    )


def branch_size(plan: Plan, steps: int, gpu: Gpu) -> int:
    """The unrolled steps of a lone scan overlap, which a branch in each would put an end to."""
    overlapping = steps if len(plan.loops) == 1 and not plan.loops[0].condition else 1
    worth = gpu.tuning.branch_instructions * overlapping
    return worth if plan.selects and (plan.instructions > worth or len(plan.loops) > 1) else 0


def _fastest(plan: Plan, runs: tuple[Run, ...], widest: int, gpu: Gpu) -> Schedule:
    tuning = gpu.tuning
    ends_apart = plan.diverges or plan.overruns
    is_divergent = ends_apart and plan.instructions > tuning.divergent_instructions
    if _walks_along_memory(plan, gpu) and not is_divergent:
        # Each lane has cache lines of its own. They are moved whole only if few are open at once.
        lanes = _walking_lanes(plan, runs, widest, gpu)
        steps = _unrolled_steps(plan, lanes, gpu, occupancy=1, enough_bytes=math.inf)
        return Schedule(lanes, steps=steps)
    width = min(_width(plan, runs[-1], gpu), widest) if runs else 1
    occupancy = extent_of(plan.lanes) // width / gpu.multiprocessors
    block = _divergent_block(plan, occupancy, gpu) if is_divergent else _block(occupancy, gpu)
    lanes = Spread(runs, width, threads=block)
    if all(loop.condition for loop in plan.loops):
        steps = power_below(tuning.while_instructions / max(plan.instructions * width, 1))
        return Schedule(lanes, steps=min(steps, tuning.unroll))
    return Schedule(
        lanes,
        steps=_unrolled_steps(plan, lanes, gpu, occupancy, gpu.bytes_in_flight),
        prefetch_iterations=tuning.prefetch_iterations if occupancy <= tuning.low_occupancy else 0,
    )


def _walks_along_memory(plan: Plan, gpu: Gpu) -> bool:
    leader = traffic.heavy(plan)[0]
    step = innermost_step(leader.axes)
    walkers = extent_of(leader.axes.intersection(plan.lanes))
    is_shared = walkers * WARP <= extent_of(plan.lanes)  # so that most loads hit the cache
    many_lanes = walkers > gpu.tuning.few_lanes and not is_shared
    return step is not None and traffic.is_contiguous(leader, step) and many_lanes


def _walking_lanes(plan: Plan, runs: tuple[Run, ...], widest: int, gpu: Gpu) -> Spread:
    """A thread takes the lanes that interleave, such as two channels, for wide accesses."""
    leader, tuning = traffic.heavy(plan)[0], gpu.tuning
    state = max(sum(len(loop.carries) for loop in plan.loops), 1)
    interleaved = extent_of(runs[-1]) if traffic.stride(leader, runs[-1][-1]) == 1 else 1
    is_plain = len(plan.loops) == 1 and not plan.local_buffers and not plan.diverges
    room = min(widest, VECTOR_WORDS, power_below(tuning.state_points / state)) if is_plain else 1
    width = math.gcd(interleaved, room)
    if plan.instructions > tuning.cheap_instructions:
        return Spread(runs, width, threads=WARP)
    # Lines that are stored in parts suffer more than those that are loaded.
    only_loads = not any(isinstance(access, Store) for access in _streams(plan))
    occupancy = extent_of(plan.lanes) / gpu.multiprocessors
    narrowest = _narrowest_warp(plan, occupancy, gpu.cached_local_bytes)
    return Spread(runs, width, threads=max(tuning.smallest_block * (1 + only_loads), narrowest))


def _block(occupancy: float, gpu: Gpu) -> int:
    """Small blocks spread few lanes over all the multiprocessors."""
    if occupancy >= gpu.busy_threads:
        return gpu.small_block
    return min(max(power_above(occupancy), gpu.tuning.smallest_block), WARP)


def _divergent_block(plan: Plan, occupancy: float, gpu: Gpu) -> int:
    """A warp runs every way that one of its lanes takes, so few lanes get many narrow warps.

    A block stays until its slowest lane is done, so many lanes get small blocks.
    """
    tuning = gpu.tuning
    if occupancy >= gpu.busy_threads:
        return tuning.divergent_block
    wanted = min(power_above(occupancy / tuning.divergent_warps), WARP)
    return max(wanted, _narrowest_warp(plan, occupancy, gpu.l1_bytes))


def _narrowest_warp(plan: Plan, occupancy: float, cache_bytes: int) -> int:
    """However few threads a warp has, its local arrays take whole lines of the L1 cache."""
    warp_bytes = WARP * min(sum(buffer.nbytes for buffer in plan.local_buffers), LOCAL_BYTES)
    cached_warps = max(cache_bytes // max(warp_bytes, 1), 1)
    return min(power_above(occupancy / cached_warps), WARP)


def _width(plan: Plan, run: Run, gpu: Gpu) -> int:
    """Lanes to a thread, for wider accesses or for more instructions that can overlap."""
    if plan.local_buffers or plan.diverges:
        return 1
    tuning = gpu.tuning
    occupancy = extent_of(plan.lanes) / gpu.multiprocessors  # at one lane for each thread
    streams = [a for a in traffic.heavy(plan) if innermost_step(a.axes) and run[-1] in a.axes]
    state = max(sum(len(loop.carries) for loop in plan.loops), 1)
    if any(loop.condition for loop in plan.loops):
        widest = gpu.sharing_lanes(extent_of(plan.lanes), state, *_shared_and_own_work(plan))
    elif not streams:
        stays_busy = occupancy / 2 >= gpu.busy_threads
        widest = 2 if stays_busy and plan.instructions <= tuning.paired_instructions else 1
    elif occupancy >= tuning.vector_occupancy and all(
        traffic.is_contiguous(access, run[-1]) for access in streams
    ):
        wanted = max(power_below(occupancy / tuning.low_occupancy), 2)
        widest = min(traffic.vector_width(streams, run[-1]), wanted)
    else:
        widest = 1
    return math.gcd(min(widest, power_below(tuning.state_points / state)), extent_of(run))


def _shared_and_own_work(plan: Plan) -> tuple[int, int]:
    in_loops = [value for value in plan.values if innermost_step(value.axes)]
    shared = sum(value.cost for value in in_loops if value.axes.isdisjoint(plan.lanes))
    return shared, sum(value.cost for value in in_loops) - shared


def _unrolled_steps(
    plan: Plan, lanes: Spread, gpu: Gpu, occupancy: float, enough_bytes: float
) -> int:
    """As many as the instruction cache and the registers have room for.

    More than the usual number are of use only until all lanes load `enough_bytes` in them.
    """
    if not _streams(plan):
        return 1
    by_code = gpu.cached_instructions / max(plan.instructions * lanes.points, 1)
    if not (loads := _streamed_loads(plan)):
        return power_below(min(gpu.tuning.unroll, by_code))
    loaded = sum(extent_of(load.axes & lanes.axes) * load.buffer.dtype.itemsize for load in loads)
    # They hold the loads of two iterations: this one's and the next one's.
    by_registers = _load_registers(occupancy, gpu) / (2 * _registers_for(loads, lanes))
    by_memory = max(enough_bytes / loaded, gpu.tuning.unroll)
    return power_below(min(by_code, by_registers, by_memory))


def _streams(plan: Plan) -> list[Load | Store]:
    """The accesses of the innermost scans, which alone are unrolled."""
    steps: set[Step | None] = {loop.step for loop in plan.loops if not loop.condition}
    steps -= {loop.step.parent for loop in plan.loops}
    accesses: tuple[Load | Store, ...] = (*plan.loads, *plan.stores)
    return [x for x in accesses if innermost_step(x.axes) in steps and x.buffer not in plan.tables]


def _streamed_loads(plan: Plan) -> list[Load]:
    return [access for access in _streams(plan) if isinstance(access, Load) and not access.after]


def _registers_for(loads: Iterable[Load], lanes: Spread) -> float:
    """Those of a thread, for one step."""

    def points(load: Load) -> int:
        return lanes.points if lanes.axes & load.axes else 1

    return sum(max(points(load) * load.buffer.dtype.itemsize / WORD, 1) for load in loads)


def _load_registers(occupancy: float, gpu: Gpu) -> float:
    """What a thread can spare for loads while all threads stay resident, within limits."""
    fewest, most = gpu.tuning.load_registers
    return min(max(gpu.registers / occupancy - gpu.tuning.loop_working_registers, fewest), most)
