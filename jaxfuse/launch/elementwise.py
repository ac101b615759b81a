"""Schedules for plans whose points are all independent: flat, by odd rows or in strips."""

from dataclasses import replace

from jaxfuse.ir.affine import Axis, Division
from jaxfuse.ir.gpu import VECTOR_WORDS, WIDEST_ACCESS, WORD, Gpu
from jaxfuse.ir.plan import Plan
from jaxfuse.ir.powers import power_above, power_below
from jaxfuse.ir.values import Load, extent_of
from jaxfuse.launch import traffic
from jaxfuse.launch.schedule import Run, Schedule, Spread
from jaxfuse.launch.tiles import schedule_tiles


def schedule_elementwise(
    plan: Plan, runs: tuple[Run, ...], gpu: Gpu, shares_launch: bool
) -> Schedule:
    if not runs:
        return Schedule(Spread(threads=gpu.tuning.block))
    schedule = (
        schedule_tiles(plan, runs, gpu)
        or _strips(plan, runs, gpu)
        or _odd_rows(plan, runs, gpu)
        or _records(plan, runs, gpu)
        or _flat(plan, runs, gpu, shares_launch)
    )
    return replace(schedule, branches=_branches(plan, gpu))


def _branches(plan: Plan, gpu: Gpu) -> int:
    """A branch holds loads back, so it is for kernels that wait for arithmetic anyway."""
    if not plan.selects or not traffic.is_compute_bound(plan, gpu):
        return 0
    worth = gpu.tuning.piece_instructions if plan.position_tests else gpu.tuning.side_instructions
    return worth if plan.instructions > worth else 0


def _flat(plan: Plan, runs: tuple[Run, ...], gpu: Gpu, shares_launch: bool) -> Schedule:
    """Walks the domain as one flat array, so dense operands stay wide on rows of any length."""
    axis, block = runs[-1][-1], gpu.tuning.block
    record = traffic.record_bytes(plan, axis)
    if record > traffic.MERGED_SPAN:
        return Schedule(Spread(runs, threads=block), staged=True)
    widest = traffic.vector_width(traffic.heavy(plan), axis)
    only_stores = not any(isinstance(access, Load) for access in traffic.heavy(plan))
    if only_stores and len(runs) > 1 and extent_of(runs[-1]) % widest:
        # Small operands are then loaded point by point, by threads that must stay close together.
        widest = traffic.vector_width(plan.accesses, axis)
    width = min(
        widest,
        power_below(traffic.MERGED_SPAN / max(record, 1)),
        power_above(plan.size),
    )
    # A small array is done soonest when every multiprocessor has a share.
    share = power_below(plan.size / (gpu.multiprocessors * block))
    # The compiler would mix the groups' stores, and those of a record merge only in a row.
    is_one_store = record * width <= WIDEST_ACCESS
    unroll = min(
        2 if is_one_store and _second_group_pays(plan, axis, width, gpu) else 1,
        power_below(gpu.cached_instructions / max(plan.instructions * width, 1)),
        power_below(plan.size / (gpu.wave_blocks * block * width)),
    )
    if shares_launch:
        return Schedule(Spread(runs, width, unroll, block))
    if 2 * plan.instructions > gpu.tuning.cheap_instructions:
        width = min(width, share)
    return Schedule(Spread(runs, width, unroll, block // unroll))


def _second_group_pays(plan: Plan, axis: Axis, width: int, gpu: Gpu) -> bool:
    """One wide load a thread saturates memory. More points pay where they share work."""
    accesses = traffic.heavy(plan)
    loads = [access for access in accesses if isinstance(access, Load)]
    read = {load.buffer for load in loads}
    loaded = sum(buffer.dtype.itemsize for buffer in read)
    moved = sum(buffer.dtype.itemsize for buffer in {access.buffer for access in accesses})
    computes = plan.instructions > gpu.instructions_per_byte * moved
    overlaps = sum(traffic.share(load, axis) for load in loads) > 2 * len(read)
    return computes or overlaps or loaded * width < WIDEST_ACCESS


def _records(plan: Plan, runs: tuple[Run, ...], gpu: Gpu) -> Schedule | None:
    """A thread takes whole records, such as a pixel's 3 channels, to do their common work once."""
    length, inner = extent_of(runs[-1]), frozenset(runs[-1])
    record = traffic.record_bytes(plan, runs[-1][-1])
    is_odd = length != power_above(length) and 0 < length * record < traffic.MERGED_SPAN
    common = sum(value.cost for value in plan.values if value.axes and not value.axes & inner)
    if len(runs) < 2 or not is_odd or common < gpu.tuning.record_instructions:
        return None
    if traffic.record_bytes(plan, runs[-2][-1]) != length * record:  # a part of a longer one
        return None
    together = power_below(WORD / record)  # so that their stores are whole words
    return Schedule(Spread(runs, length * together, 1, gpu.tuning.block))


def _strips(plan: Plan, runs: tuple[Run, ...], gpu: Gpu) -> Schedule | None:
    """Where a column is costly to read or to find, a thread keeps one for several rows."""
    tuning = gpu.tuning
    if len(runs) < 2 or extent_of(runs[-2]) < tuning.unroll:
        return None
    (*_, down, across), length = runs, extent_of(runs[-1])
    scattered = any(
        traffic.is_scattered(load, across[-1]) and load.axes.isdisjoint(down) for load in plan.loads
    )
    atoms = (atom for affine in plan.affines for atom in affine.terms)
    divides = any(isinstance(atom, Division) and atom.axes <= set(across) for atom in atoms)
    short_and_odd = length < tuning.block and length % VECTOR_WORDS != 0
    is_costly = plan.instructions > tuning.cheap_instructions
    if not scattered and not (divides and short_and_odd and is_costly):
        return None
    threads = min(power_above(length), tuning.block)
    rows = min(tuning.unroll, power_below(gpu.cached_instructions / max(plan.instructions, 1)))
    lanes = Spread(runs[:-1], 1, rows, tuning.block // threads)
    return Schedule(lanes, Spread(runs[-1:], 1, 1, threads))


def _odd_rows(plan: Plan, runs: tuple[Run, ...], gpu: Gpu) -> Schedule | None:
    """In a flat walk a group may straddle two odd rows, so each point would redo its row's work."""
    if len(runs) < 2:
        return None
    length, inner, block = extent_of(runs[-1]), frozenset(runs[-1]), gpu.tuning.block
    width = traffic.vector_width(traffic.heavy(plan), runs[-1][-1])
    is_long = length >= gpu.tuning.odd_row_blocks * block * width
    has_row_work = any(value.axes and not value.axes & inner for value in plan.values)
    if length % width == 0 or not is_long or not has_row_work:
        return None
    return Schedule(Spread(runs[:-1]), Spread(runs[-1:], width, 1, block, realigned=True))
