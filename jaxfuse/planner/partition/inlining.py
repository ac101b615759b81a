"""Whether a plan had better compute again what another would store for it."""

from jaxfuse.ir.affine import Axis
from jaxfuse.ir.gpu import WIDEST_ACCESS, Gpu
from jaxfuse.ir.plan import Plan
from jaxfuse.ir.values import Load, extent_of
from jaxfuse.planner import limits

ADDED_WORK = 0.25  # of both plans' instructions, which a saved pass over memory is taken to hide


def is_worth_inlining(producer: Plan, consumer: Plan, merged: Plan, gpu: Gpu) -> bool:
    # A split consumer has the few blocks that its own work called for.
    is_spread = not consumer.split and _suits_a_thread(producer, gpu)
    if producer.row and not (is_spread or _pools(producer, merged)):
        return False
    added = merged.work - (1 + ADDED_WORK) * (producer.work + consumer.work)
    return gpu.compute_us(added) <= 1.5 * gpu.launch_us


def _pools(producer: Plan, merged: Plan) -> bool:
    """Two reductions in a row, for which each thread reads a small patch."""
    are_short = all(1 < extent_of(plan.row) <= limits.POOLED_TERMS for plan in (producer, merged))
    return are_short and len(merged.loads) <= limits.INLINED_TERMS


def _suits_a_thread(reduction: Plan, gpu: Gpu) -> bool:
    """Whether a thread for each result fills the GPU, and makes good use of what it loads."""
    lanes, row = extent_of(reduction.lanes), frozenset(reduction.row)
    if lanes < gpu.multiprocessors * gpu.resident_threads:
        return False
    large = (load for load in reduction.loads if 4 * extent_of(load.axes) > reduction.size)
    return not any(_is_a_long_run(load, row) for load in large)


def _is_a_long_run(load: Load, row: frozenset[Axis]) -> bool:
    """Whether its terms are neighbours in memory, and more than one access can take."""
    is_dense = any(abs(load.offset.terms.get(axis, 0)) == 1 for axis in row)
    return is_dense and extent_of(row & load.axes) * load.dtype.itemsize > WIDEST_ACCESS
