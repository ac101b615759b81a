"""Schedules for plans whose points are all independent: flat, by odd rows or in strips."""

from dataclasses import replace

from jaxfuse.ir.affine import Axis, Division
from jaxfuse.ir.gpu import Gpu
from jaxfuse.ir.plan import Load, NonNegative, Plan, extent_of
from jaxfuse.launch import traffic
from jaxfuse.launch.schedule import BLOCK, Run, Schedule, Spread, power_above, power_below
from jaxfuse.launch.tiles import schedule_tiles

THREAD_POINTS = 32  # the most that a thread takes
THREAD_INSTRUCTIONS = 2048  # for all its points, past which it takes no second group
INSTRUCTIONS_A_BYTE = 10  # past which arithmetic binds a kernel, not memory
CHEAP_POINT = 32  # instructions, up to which even a small array keeps its wide accesses
FULL_WAVE = 8  # blocks that a multiprocessor runs at once
ODD_ROW_BLOCKS = 4  # that an odd row must fill to get blocks of its own
STRIP_ROWS = 8  # that a thread takes of one column


def schedule_elementwise(
    plan: Plan, runs: tuple[Run, ...], gpu: Gpu, shares_launch: bool
) -> Schedule:
    if not runs:
        return Schedule(Spread(threads=BLOCK))
    special = schedule_tiles(plan, runs) or _strips(plan, runs) or _odd_rows(plan, runs)
    schedule = special or _flat(plan, runs, gpu, shares_launch)
    return replace(schedule, branches=_branches_pay(plan))


def _branches_pay(plan: Plan) -> bool:
    """A branch holds loads back, so it is for kernels that wait for arithmetic anyway."""
    moved = sum(buffer.nbytes for buffer in (*plan.inputs, *plan.outputs))
    chooses = any(isinstance(value, NonNegative) for value in plan.values)
    return chooses and plan.work > INSTRUCTIONS_A_BYTE * moved


def _flat(plan: Plan, runs: tuple[Run, ...], gpu: Gpu, shares_launch: bool) -> Schedule:
    """Walks the domain as one flat array, so dense operands stay wide on rows of any length."""
    axis = runs[-1][-1]
    record = traffic.record_bytes(plan, axis)
    if record > traffic.MERGED_SPAN:
        return Schedule(Spread(runs, threads=BLOCK), staged=True)
    width = min(
        traffic.vector_width(traffic.heavy(plan), axis),
        power_below(traffic.MERGED_SPAN / max(record, 1)),
        power_above(plan.size),
    )
    # A small array is done soonest when every multiprocessor has a share.
    share = power_below(plan.size / (gpu.multiprocessors * BLOCK))
    # The compiler would mix the groups' stores, and those of a record merge only in a row.
    is_one_store = record * width <= traffic.WIDEST_ACCESS
    unroll = min(
        2 if is_one_store and _second_group_pays(plan, axis, width) else 1,
        THREAD_POINTS // width,
        power_below(THREAD_INSTRUCTIONS / max(plan.instructions * width, 1)),
        power_below(share / (FULL_WAVE * width)),
    )
    if shares_launch:
        return Schedule(Spread(runs, width, unroll, BLOCK))
    if plan.instructions > CHEAP_POINT:
        width = min(width, share)
    return Schedule(Spread(runs, width, unroll, BLOCK // unroll))


def _second_group_pays(plan: Plan, axis: Axis, width: int) -> bool:
    """One wide load a thread saturates memory. More points pay where they share work."""
    accesses = traffic.heavy(plan)
    loads = [access for access in accesses if isinstance(access, Load)]
    read = {load.buffer for load in loads}
    loaded = sum(buffer.dtype.itemsize for buffer in read)
    moved = sum(buffer.dtype.itemsize for buffer in {access.buffer for access in accesses})
    computes = plan.instructions > INSTRUCTIONS_A_BYTE * moved
    overlaps = sum(traffic.share(load, axis) for load in loads) > 2 * len(read)
    return computes or overlaps or loaded * width < traffic.WIDEST_ACCESS


def _strips(plan: Plan, runs: tuple[Run, ...]) -> Schedule | None:
    """Where a column is costly to read or to find, a thread keeps one for several rows."""
    if len(runs) < 2 or extent_of(runs[-2]) < STRIP_ROWS:
        return None
    (*_, down, across), length = runs, extent_of(runs[-1])
    scattered = any(
        traffic.is_scattered(load, across[-1]) and load.axes.isdisjoint(down) for load in plan.loads
    )
    atoms = (atom for affine in plan.affines() for atom in affine.terms)
    divides = any(isinstance(atom, Division) and atom.axes <= set(across) for atom in atoms)
    short_and_odd = length < BLOCK and length % 4 != 0
    if not scattered and not (divides and short_and_odd and plan.instructions > CHEAP_POINT):
        return None
    threads = min(power_above(length), BLOCK)
    rows = min(STRIP_ROWS, power_below(THREAD_INSTRUCTIONS / max(plan.instructions, 1)))
    return Schedule(Spread(runs[:-1], 1, rows, BLOCK // threads), Spread(runs[-1:], 1, 1, threads))


def _odd_rows(plan: Plan, runs: tuple[Run, ...]) -> Schedule | None:
    """In a flat walk a group may straddle two odd rows, so each point would redo its row's work."""
    if len(runs) < 2:
        return None
    length, inner = extent_of(runs[-1]), frozenset(runs[-1])
    width = traffic.vector_width(traffic.heavy(plan), runs[-1][-1])
    has_row_work = any(value.axes and not value.axes & inner for value in plan.values)
    if length % width == 0 or length < ODD_ROW_BLOCKS * BLOCK * width or not has_row_work:
        return None
    return Schedule(Spread(runs[:-1]), Spread(runs[-1:], width, 1, BLOCK, realigned=True))
