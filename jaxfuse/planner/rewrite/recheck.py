"""Has XLA run a loop again, as it was written, if a total that was sunk has come out non-finite.

An infinite factor makes the lanes' shares infinities of both signs. Whether the total should be an
infinity or a NaN then depends on the sign of each step's sum, which no lane knows.
"""

from dataclasses import replace
from functools import partial, reduce

import jax.numpy as jnp
from jax import Array, lax

from jaxfuse import compat
from jaxfuse.ir import dtypes
from jaxfuse.planner.analyse.carries import totals_in
from jaxfuse.planner.analyse.uses import Use, uses_in
from jaxfuse.planner.graph import kinds
from jaxfuse.planner.graph.loops import LoopNode
from jaxfuse.planner.refusal import Cause, Refusal
from jaxfuse.planner.rewrite.rewriter import Rewriter


def can_recheck(loop: LoopNode) -> bool:
    """Not if an inner loop's total goes into the `ys`, where a `tanh` could hide its fault."""
    totals = totals_in(loop)
    uses = uses_in(loop, totals)
    return not any(Use.RETURNED in uses[total.final] for total in totals.difference(loop.carries))


def recheck(scope: Rewriter, loop: LoopNode) -> None:
    """Follows what has replaced `loop` in a scope."""
    totals = totals_in(loop)
    numbers = [
        number
        for number, carry in enumerate(loop.carries)
        if carry in totals and dtypes.kind(carry.final.dtype) in ("float", "complex")
    ]
    sunk = [scope.now(loop.outputs[number]) for number in numbers]
    arguments = [*sunk, *map(scope.now, loop.operands)]
    checked = scope.call(loop.eqn, partial(_checked, loop, numbers), arguments)
    # As a plain `cond`, it would have its branches fused, and their sums sunk once more.
    branch = scope.nodes.pop()
    scope.nodes.append(replace(branch, kind=kinds.RECHECK, refusal=Refusal(Cause.RECHECKS_TOTAL)))
    scope.replaced.update(zip(sunk, checked, strict=True))


def _checked(loop: LoopNode, numbers: list[int], *arrays: Array) -> list[Array]:
    sunk, operands = list(arrays[: len(numbers)]), arrays[len(numbers) :]

    def as_written() -> list[Array]:
        results = compat.rebind(loop.eqn, operands)
        return [results[number] for number in numbers]

    are_finite = reduce(lax.bitwise_and, (jnp.isfinite(total).all() for total in sunk))
    checked: list[Array] = lax.cond(are_finite, lambda: sunk, as_written)
    return checked
