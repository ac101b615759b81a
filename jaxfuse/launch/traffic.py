"""What a plan's accesses say about its axes: their order in memory, and which act as one."""

import math
from collections.abc import Iterable, Sequence

from jaxfuse.ir.affine import Affine, Axis, Quotient, Remainder
from jaxfuse.ir.gpu import VECTOR_WORDS, WIDEST_ACCESS, WORD, Gpu
from jaxfuse.ir.plan import Plan, once_per_plan
from jaxfuse.ir.values import Computed, Load, Store, extent_of
from jaxfuse.launch.schedule import Run, Schedule

# The records that records.cuh stages are longer than the first of these, and at most the second.
# The L1 cache merges a warp's stores while its threads are at most a sector apart. Past that, each
# takes a part of a sector to the L2 cache, and a kernel can take four times as long.
MERGED_SPAN, LARGEST_RECORD = 32, 256  # bytes

HEAVY_FRACTION = 4  # an access counts if it has at least one in so many of the largest's points


def stride(access: Load | Store, axis: Axis) -> int:
    return abs(access.offset.terms.get(axis, 0))


def pace(access: Load | Store, axis: Axis) -> float:
    """The stride, on average where the index is divided: a half, where a byte holds two codes."""
    return abs(_slope(access.offset, axis))


def _slope(affine: Affine, axis: Axis) -> float:
    """Over a few points. In those, a small divisor moves the quotient, and a large one the rest."""
    slope = float(affine.terms.get(axis, 0))
    for atom, coefficient in affine.terms.items():
        if isinstance(atom, Quotient) and atom.divisor <= VECTOR_WORDS:
            slope += coefficient * _slope(atom.operand, axis) / atom.divisor
        elif isinstance(atom, Remainder) and atom.divisor > VECTOR_WORDS:
            slope += coefficient * _slope(atom.operand, axis)
    return slope


def span(access: Load | Store, axis: Axis) -> int:
    """The stride in bytes."""
    return stride(access, axis) * access.buffer.dtype.itemsize


def record_bytes(plan: Plan, axis: Axis) -> int:
    """How far apart neighbours along `axis` store, in the output where that is the most."""
    spans = (span(store, axis) for store in plan.stores)
    return max((each for each in spans if each <= LARGEST_RECORD), default=0)


def is_scattered(access: Load | Store, axis: Axis) -> bool:
    """Whether neighbours along `axis` are too far apart to make good use of a cache line."""
    return span(access, axis) > WIDEST_ACCESS


def is_gathered(load: Load, axes: Iterable[Axis]) -> bool:
    """Whether its position is computed, and anew along some of `axes`."""
    computed = (atom for atom in load.offset.terms if isinstance(atom, Computed))
    return any(not atom.axes.isdisjoint(axes) for atom in computed)


def share(access: Load | Store, axis: Axis) -> float:
    """How much of what it passes along `axis` an access takes: a third, of vectors of three."""
    return 1 / max(stride(access, axis), 1)


@once_per_plan
def heavy(plan: Plan) -> Sequence[Load | Store]:
    """The accesses that make up the traffic, the largest first and stores before loads."""
    points = {access: min(extent_of(access.axes), access.buffer.size) for access in plan.accesses}
    most = max(points.values())
    found = [access for access in plan.accesses if HEAVY_FRACTION * points[access] >= most]
    return sorted(found, key=lambda a: (-len(a.axes), isinstance(a, Load), -points[a]))


def heavy_loads(plan: Plan) -> int:
    """How many loads share a thread's registers; at least one."""
    return max(1, sum(isinstance(access, Load) for access in heavy(plan)))


def buffer_bytes(plan: Plan) -> int:
    return sum(buffer.nbytes for buffer in (*plan.inputs, *plan.outputs))


def is_compute_bound(plan: Plan, gpu: Gpu, padding: float = 1) -> bool:
    """`padding` is how many points its threads compute for each that exists."""
    return padding * plan.work > gpu.instructions_per_byte * buffer_bytes(plan)


def is_over_pairs(plan: Plan) -> bool:
    """Whether the domain combines smaller arrays, so that every element is used many times."""
    domain = {*plan.lanes, *plan.row}
    return not any(domain <= access.axes for access in plan.accesses)


def runs_of(plan: Plan, axes: Sequence[Axis]) -> tuple[Run, ...]:
    """The axes in memory order, joined wherever outer stride = inner stride x extent for all."""
    leader = heavy(plan)[0]
    if all(pace(leader, axis) for axis in axes):
        axes = sorted(axes, key=lambda axis: -pace(leader, axis))
    strides = [affine.terms for affine in plan.affines]
    runs: list[list[Axis]] = []
    for axis in axes:
        if runs and all(s.get(runs[-1][-1], 0) == s.get(axis, 0) * axis.extent for s in strides):
            runs[-1].append(axis)
        else:
            runs.append([axis])
    return tuple(map(tuple, runs))


def vector_width(accesses: Iterable[Load | Store], axis: Axis) -> int:
    """The points along `axis` that fill the widest access of the widest operand.

    Narrower operands get narrower accesses, which keeps every one of them fully coalesced.
    """
    footprints = []
    for access in accesses:
        if axis in access.axes:
            step = stride(access, axis)
            interleaved = step & -step if is_contiguous(access, axis) else 1
            footprints.append(access.buffer.dtype.itemsize * interleaved)
    return max(1, WIDEST_ACCESS // max(footprints, default=WORD))


def dividing_width(plan: Plan, run: Run) -> int:
    """The widest groups that a run is a whole number of."""
    return math.gcd(vector_width(heavy(plan), run[-1]), extent_of(run))


def is_contiguous(access: Load | Store, axis: Axis) -> bool:
    """Whether it is dense along `axis`, or one of a few that interleave, like x[:, 0] of pairs."""
    return 0 < stride(access, axis) <= VECTOR_WORDS


def index_bits(plan: Plan, schedule: Schedule) -> int:
    """From the largest offset, with room for points past the end that are computed but not used."""
    reach = max(
        abs(affine.offset) + sum(abs(c) * atom.hi for atom, c in affine.terms.items())
        for affine in plan.affines
    )
    largest = max(reach, plan.size, *(access.buffer.size for access in plan.accesses))
    spreads = schedule.lanes, schedule.row
    padding = math.ceil(math.prod(spread.padded / spread.extent for spread in spreads))
    # A loop over chunks counts past the last one, by one for each block.
    counters = [s.padded + s.blocks * s.points * s.threads for s in spreads if s.repeats]
    scratch = [plan.local_buffers[n].size * schedule.threads for n in schedule.scratch]
    return 32 if max([largest * padding, *counters, *scratch]) < 1 << 31 else 64
