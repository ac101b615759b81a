"""Schedules for reductions of a stack, such as of shifted slices of one array.

Each point would compute every piece and select one, or work out its window's shift. Instead, a
thread takes the whole row if the stack lies along it, so that both are constants in its code.
Otherwise it branches.
"""

import math
from collections import Counter

from jaxfuse.ir.affine import Axis
from jaxfuse.ir.gpu import Gpu
from jaxfuse.ir.plan import Plan
from jaxfuse.ir.powers import power_below
from jaxfuse.ir.values import Load, extent_of
from jaxfuse.launch import traffic
from jaxfuse.launch.schedule import Run, Schedule, Spread

MOST_PIECES = 64  # that a thread takes
MANY_PIECES = 8  # from which a branch for each beats the selects


def is_over_a_stack(plan: Plan, gpu: Gpu) -> bool:
    """Whether the row only chooses among values or windows, and no large array lies along it."""
    row = frozenset(plan.row)
    if plan.split or not plan.lanes or extent_of(row) > MOST_PIECES:
        return False
    chooses = any(test.axes <= row for test in plan.position_tests)
    along_both = [load for load in plan.loads if load.axes & row and load.axes - row]
    return all(_slides(load, row, gpu) for load in along_both) if along_both else chooses


def _slides(load: Load, row: frozenset[Axis], gpu: Gpu) -> bool:
    """Whether lanes and row step along one dimension, so that neighbours' windows overlap."""
    reached = math.prod(c.hi - c.lo + 1 for c in load.position)
    is_shared = any(c.axes & row and c.axes - row for c in load.position)
    is_reread = gpu.tuning.paired_reuse * min(reached, load.buffer.size) <= extent_of(load.axes)
    return is_shared and is_reread and not traffic.is_gathered(load, load.axes)


def schedule_pieces(plan: Plan, lanes: tuple[Run, ...], row: tuple[Run, ...], gpu: Gpu) -> Schedule:
    tuning, length = gpu.tuning, extent_of(plan.row)
    held = max(length, sum(not load.axes.isdisjoint(plan.lanes) for load in plan.loads))
    spare = extent_of(plan.lanes) / gpu.wave_threads
    record = traffic.record_bytes(plan, lanes[-1][-1])
    width = min(
        traffic.dividing_width(plan, lanes[-1]),
        power_below(min(2 * tuning.batch.points / held, spare)),
        power_below(traffic.MERGED_SPAN / max(record, 1)),
    )
    unroll = power_below(min(tuning.streamed_points / held, spare) / width)
    return Schedule(Spread(lanes, width, unroll, tuning.block), Spread(row, length))


def branches_for_pieces(plan: Plan, gpu: Gpu) -> int:
    """`Schedule.branches`, for a reduction whose lanes may choose among many pieces."""
    choices = Counter(test.axes for test in plan.position_tests)
    are_many = (count >= MANY_PIECES for axes, count in choices.items() if axes <= {*plan.lanes})
    return gpu.tuning.piece_instructions if any(are_many) else 0
