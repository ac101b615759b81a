"""What any schedule must satisfy, however it was chosen. The code generator relies on all of it."""

from collections.abc import Iterator, Sequence

from jaxfuse.errors import JaxfuseError
from jaxfuse.ir.device_limits import LARGEST_CLUSTER
from jaxfuse.ir.gpu import LARGEST_BLOCK, LARGEST_GRID, WARP
from jaxfuse.ir.hierarchy import Scope
from jaxfuse.ir.plan import Kernel, Plan
from jaxfuse.ir.powers import power_above
from jaxfuse.ir.values import extent_of
from jaxfuse.launch import traffic
from jaxfuse.launch.halos import halos_of
from jaxfuse.launch.schedule import Schedule

MOST_POINTS = 256  # of a thread, whose code is unrolled over them
STAGED_BLOCKS = range(WARP, 8 * WARP + 1, WARP)  # the sizes that records.cuh has room for
MOST_RESIDENT_THREADS = 1024  # that a multiprocessor of any GPU can hold


def check_schedules(kernel: Kernel, schedules: Sequence[Schedule]) -> None:
    """Raises on a contradiction, which would otherwise be a wrong result or a hang."""
    faults = list(_launch_faults(schedules))
    for plan, schedule in zip(kernel.plans, schedules, strict=True):
        found = (*_block_faults(schedule), *_plan_faults(plan, schedule))
        faults += [f"{fault} ({schedule.describe()})" for fault in found]
    if faults:
        raise JaxfuseError(f"Kernel {kernel.name} cannot run as scheduled: {faults[0]}.")


def _launch_faults(schedules: Sequence[Schedule]) -> Iterator[str]:
    if len({schedule.threads for schedule in schedules}) > 1:
        yield "its plans have blocks of different sizes"
    if len(schedules) > 1 and any(schedule.cluster > 1 for schedule in schedules):
        yield "a plan with clusters shares the launch"
    if len(schedules) > 1 and any(schedule.scratch for schedule in schedules):
        yield "a plan with scratch shares the launch"
    if (blocks := sum(schedule.blocks for schedule in schedules)) > LARGEST_GRID:
        yield f"it takes {blocks} blocks, and a grid holds {LARGEST_GRID}"


def _block_faults(schedule: Schedule) -> Iterator[str]:
    lanes, row = schedule.lanes, schedule.row
    if not 1 <= schedule.threads <= LARGEST_BLOCK:
        yield f"a block has {schedule.threads} threads"
    if schedule.threads * schedule.resident_blocks > MOST_RESIDENT_THREADS:
        yield f"{schedule.resident_blocks} blocks do not fit a multiprocessor"
    if not 1 <= lanes.points * row.points <= MOST_POINTS:
        yield f"a thread has {lanes.points * row.points} points"
    for spread in (each for each in (lanes, row) if each.outer):
        if any(extent_of(run) % side for run, side in zip(spread.runs, spread.patch, strict=True)):
            yield "a patch does not divide its runs"
    if row.realigned and lanes.points > 1:
        yield "a thread has several rows, and can be aligned with only one"
    if schedule.staged and (lanes.points > 1 or row.runs or lanes.threads not in STAGED_BLOCKS):
        yield "staged stores need a few whole warps, with one lane for each thread"
    if schedule.backward and schedule.cluster > 1:
        yield "the blocks of a cluster must keep their order"
    if schedule.cluster > LARGEST_CLUSTER:
        yield f"a cluster has {schedule.cluster} blocks"
    if schedule.cluster > 1 and (lanes.threads > 1 or schedule.lanes_adjacent):
        yield "a cluster has several rows"


def _plan_faults(plan: Plan, schedule: Schedule) -> Iterator[str]:
    lanes, row = schedule.lanes, schedule.row
    covered = lanes.axes | row.axes == {*plan.lanes, *plan.row}
    if not covered or (plan.row and row.axes != set(plan.row)):
        yield "the spreads are not those of the plan's axes"
    if lanes.repeats and not plan.splits_lanes:
        yield "some lanes have no block"
    if row.repeats and (plan.loops or plan.splits_lanes or not plan.row):
        yield "the row must be held whole"
    if plan.reductions and row.blocks != schedule.cluster and plan.scope is not Scope.GRID:
        yield "the blocks of a row are not one cluster"
    if schedule.staged and (plan.row or plan.loops):
        yield "only independent points may be staged"
    if plan.row and not plan.team and not _can_combine(plan, schedule):
        yield "the threads cannot combine their totals"
    if schedule.backward and (plan.team or plan.loops):
        yield "a loop's blocks find their scratch by their order"
    if plan.team:
        yield from _team_faults(plan, schedule)
    if plan.diverges and lanes.points > 1:
        yield "a thread has lanes that leave a loop at different times"
    if plan.overruns and (lanes.unroll > 1 or lanes.extent % lanes.width):
        yield "a point past the end of the lanes could keep a loop running"
    if any(loop.condition and loop.step in schedule.unrolled for loop in plan.loops):
        yield "a while loop has no number of steps to unroll"
    if schedule.index_bits < traffic.index_bits(plan, schedule):
        yield "the indices overflow"


def _team_faults(plan: Plan, schedule: Schedule) -> Iterator[str]:
    lanes, row = schedule.lanes, schedule.row
    is_in_order = [axis for run in row.runs for axis in run] == list(plan.row)
    is_covered = bool(plan.tiles) or row.threads * row.blocks == row.extent
    if not is_covered or row.points > 1 or not is_in_order:
        yield "the points of a team's row are not its threads"
    halos = halos_of(plan)
    if schedule.steps > halos.period or any(x.step in schedule.unrolled for x in halos.stale):
        yield "the ghosts of a tile cannot be refreshed in time"
    if schedule.paired and (row.threads >= WARP or plan.teams_part):
        yield "paired teams must share a warp, and take the same way"
    if lanes.points > 1 and any(lanes.axes & plan.values[n].axes for n in schedule.stashed):
        yield "a thread stashes the weights of several problems"
    if (
        schedule.lanes_adjacent
        or schedule.threads % WARP
        or (plan.scope > Scope.WARP and lanes.threads > 1)
    ):
        yield "a block is neither one team nor whole warps of teams"


def _can_combine(plan: Plan, schedule: Schedule) -> bool:
    """The terms of `across_threads` in reduce.cuh. Its shuffles name every thread of a warp."""
    lanes, row = schedule.lanes.threads, schedule.row.threads
    if row == 1 and (lanes == 1 or not plan.splits_lanes):
        return True
    strided = schedule.lanes_adjacent or plan.splits_lanes
    powers_of_two = row == power_above(row) and (not strided or lanes == power_above(lanes))
    return schedule.threads % WARP == 0 and (powers_of_two or (not strided and row % WARP == 0))
