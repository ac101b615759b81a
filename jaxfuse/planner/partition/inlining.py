"""Whether a plan had better compute again what another would store for it."""

from jaxfuse.ir.affine import Axis
from jaxfuse.ir.gpu import LARGEST_BLOCK, WIDEST_ACCESS, Gpu
from jaxfuse.ir.plan import Plan
from jaxfuse.ir.values import Load, extent_of
from jaxfuse.planner import limits

# What a saved pass over memory is taken to pay for: a share of both plans' work, and a little more.
ADDED_WORK, ADDED_LAUNCHES = 0.25, 1.5


def is_worth_inlining(producer: Plan, consumer: Plan, merged: Plan, gpu: Gpu) -> bool:
    if producer.row and not (_pools(producer, merged) or _suits_threads(producer, consumer, gpu)):
        return False
    added = merged.work - (1 + ADDED_WORK) * (producer.work + consumer.work)
    return gpu.compute_us(added) <= ADDED_LAUNCHES * gpu.launch_us


def _pools(producer: Plan, merged: Plan) -> bool:
    """Two reductions in a row, for which each thread reads a small patch."""
    are_short = all(1 < extent_of(plan.row) <= limits.POOLED_TERMS for plan in (producer, merged))
    return are_short and len(merged.loads) <= limits.INLINED_TERMS


def _suits_threads(reduction: Plan, consumer: Plan, gpu: Gpu) -> bool:
    """Whether the consumer's threads fill the GPU, and each can take whole results by itself."""
    if consumer.loops or consumer.split:  # these have only the threads that their own work needs
        return False
    threads = extent_of(consumer.lanes) * min(extent_of(consumer.row), LARGEST_BLOCK)
    if min(threads, extent_of(reduction.lanes)) < gpu.wave_threads:
        return False
    large = (load for load in reduction.loads if 4 * extent_of(load.axes) > reduction.size)
    return not any(_is_a_long_run(load, frozenset(reduction.row)) for load in large)


def _is_a_long_run(load: Load, row: frozenset[Axis]) -> bool:
    """Whether its terms are neighbours in memory, and more than one access can take."""
    is_dense = any(abs(load.offset.terms.get(axis, 0)) == 1 for axis in row)
    return is_dense and extent_of(row & load.axes) * load.dtype.itemsize > WIDEST_ACCESS
