"""Has XLA run a loop again, as it was written, in the rare case that a kernel cannot answer for.

One is a total that was sunk and has come out non-finite. An infinite factor makes the lanes' shares
infinities of both signs. Whether the total should be an infinity or a NaN then depends on the sign
of each step's sum, which no lane knows.

The other is a trap: a thread has come to a branch that calls the host. XLA takes that branch, and
so raises what `jax.jit` would.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import reduce

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxfuse import compat
from jaxfuse.ir import dtypes
from jaxfuse.planner.analyse.carries import totals_in
from jaxfuse.planner.analyse.uses import Use, uses_in
from jaxfuse.planner.graph import kinds
from jaxfuse.planner.graph.loops import LoopNode
from jaxfuse.planner.graph.nodes import Var
from jaxfuse.planner.read.inline import Notes
from jaxfuse.planner.refusal import Cause, Refusal
from jaxfuse.planner.rewrite.rewriter import Rewriter, Version


def can_recheck(loop: LoopNode) -> bool:
    """Not if an inner loop's total goes into the `ys`, where a `tanh` could hide its fault."""
    totals = totals_in(loop)
    uses = uses_in(loop, totals)
    return not any(Use.RETURNED in uses[total.final] for total in totals.difference(loop.carries))


def rechecked(version: Version, plain: Version, notes: Notes) -> Version:
    """`version` with a test of the totals that it has sunk out of the `plain` one."""
    loop, scope = plain.loop, Rewriter(notes)
    floats = (c for c in totals_in(loop) if dtypes.is_inexact(c.final.dtype))
    finals, now = {c.final for c in floats}, dict(zip(plain.results, version.results, strict=True))
    sunk = {n: now[var] for var, n in loop.written.items() if var in finals and var in now}

    def are_finite(totals: Sequence[Array]) -> Array:
        return reduce(lax.bitwise_and, (jnp.isfinite(total).all() for total in totals))

    checked = _unless(Cause.RECHECKS_TOTAL, are_finite, [*sunk.values()], scope, loop, sunk)
    scope.replaced.update(zip(sunk.values(), checked, strict=True))
    results = tuple(map(scope.now, version.results))
    return Version((*version.nodes, *scope.nodes), version.loop, results)


def recheck_traps(
    trapped: Var, scope: Rewriter, loop: LoopNode, results: Mapping[int, Var]
) -> list[Var]:
    """What stands for a kernel's results, which are given by their numbers in the equation."""
    return _unless(Cause.TRAPPED, lambda flags: ~flags[0].any(), [trapped], scope, loop, results)


def _unless(
    cause: Cause,
    all_is_well: Callable[[Sequence[Array]], Array],
    tested: Sequence[Var],
    scope: Rewriter,
    loop: LoopNode,
    results: Mapping[int, Var],
) -> list[Var]:
    def checked(*arrays: Array) -> list[Array]:
        given, rest = arrays[: len(tested)], arrays[len(tested) :]
        computed, operands = list(rest[: len(results)]), rest[len(results) :]

        @jax.named_scope("jaxfuse_recheck")
        def as_written() -> list[Array]:
            outputs = compat.rebind(loop.eqn, operands)
            return [outputs[number] for number in results]

        chosen: list[Array] = lax.cond(all_is_well(given), lambda: computed, as_written)
        return chosen

    arguments = [*tested, *results.values(), *map(scope.now, loop.operands)]
    outputs = scope.call(loop.eqn, checked, arguments)
    # As a plain `cond`, it would have its branches fused, and the same kernel run once more.
    branch = scope.nodes.pop()
    scope.nodes.append(replace(branch, kind=kinds.RECHECK, refusal=Refusal(cause)))
    return outputs
