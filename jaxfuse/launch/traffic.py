"""What a plan's accesses say about its axes: their order in memory, and which act as one."""

from collections.abc import Iterable, Sequence

from jaxfuse.ir.affine import Axis
from jaxfuse.ir.plan import Load, Plan, Store, extent_of
from jaxfuse.launch.schedule import Run

WIDEST_ACCESS = 16  # bytes


def stride(access: Load | Store, axis: Axis) -> int:
    return abs(access.offset.terms.get(axis, 0))


def heavy(plan: Plan) -> list[Load | Store]:
    """The accesses that make up the traffic, the largest first and stores before loads."""

    def points(access: Load | Store) -> int:
        return min(extent_of(access.axes), access.buffer.size)

    most = max(map(points, plan.accesses))
    found = [access for access in plan.accesses if 4 * points(access) >= most]
    return sorted(found, key=lambda a: (-len(a.axes), isinstance(a, Load), -points(a)))


def runs_of(plan: Plan, axes: Sequence[Axis]) -> tuple[Run, ...]:
    """The axes in memory order, joined wherever outer stride = inner stride x extent for all."""
    leader = heavy(plan)[0]
    if all(stride(leader, axis) for axis in axes):
        axes = sorted(axes, key=lambda axis: -stride(leader, axis))
    strides = [affine.terms for affine in set(plan.affines())]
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
            interleaved = step & -step if 0 < step <= 4 else 1
            footprints.append(access.buffer.dtype.itemsize * interleaved)
    return max(1, WIDEST_ACCESS // max(footprints, default=4))


def is_contiguous(access: Load | Store, axis: Axis) -> bool:
    return 0 < stride(access, axis) <= 4


def index_bits(plan: Plan, padding: int) -> int:
    """From the largest offset, with room for points past the end that are computed but not used."""
    reach = max(
        abs(affine.offset) + sum(abs(c) * atom.hi for atom, c in affine.terms.items())
        for affine in plan.affines()
    )
    largest = max(reach, plan.size, *(access.buffer.size for access in plan.accesses))
    return 32 if largest * padding < 1 << 31 else 64
