"""Tells each kernel what it can make of the one before it."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from jaxfuse.ir.gpu import Gpu
from jaxfuse.planner.graph.nodes import Var
from jaxfuse.planner.refusal import Cause
from jaxfuse.planner.sequence.steps import KernelStep, ProgramStep


def in_succession(steps: Iterable[ProgramStep], gpu: Gpu) -> Iterator[ProgramStep]:
    """A sweep leaves the end of a large array in the L2 cache, so the next one starts there."""
    follows_kernel, cached_ends = False, set[Var]()
    for step in steps:
        if isinstance(step, KernelStep):
            large = {v for v in (*step.operands, *step.results) if 2 * v.nbytes > gpu.l2_bytes}
            backward = step.kernel.has_any_order and not cached_ends.isdisjoint(large)
            kernel = replace(step.kernel, follows_kernel=follows_kernel, backward=backward)
            step, follows_kernel = replace(step, kernel=kernel), True
            if large:
                cached_ends = set() if backward else large
        elif step.refusal.cause is not Cause.FREE_VIEW:
            follows_kernel, cached_ends = False, set()
        yield step
