"""Runs every lane of a loop for as many steps as XLA would, with no barrier between threads.

A first loop counts the steps until each lane is done, and keeps only what that takes. A second runs
all lanes as far as the largest count. If a lane that is done could become active again, XLA then
tests the predicate and runs what steps remain, which are few or none.

`jax.random.poisson` needs this, as it overwrites accepted samples until the last lane has one.
"""

from collections.abc import Iterable
from dataclasses import replace

from jax import Array, lax

from jaxfuse.ir.dtypes import I32
from jaxfuse.planner.analyse.masks import stays_done
from jaxfuse.planner.analyse.predicates import Poll, poll_of
from jaxfuse.planner.graph import kinds
from jaxfuse.planner.graph.loops import Carried, LoopNode
from jaxfuse.planner.graph.nodes import Node, Var
from jaxfuse.planner.read import support
from jaxfuse.planner.read.decompositions import zeros
from jaxfuse.planner.refusal import Cause, Refusal
from jaxfuse.planner.rewrite.fission import copied
from jaxfuse.planner.rewrite.prune import drop_dead
from jaxfuse.planner.rewrite.rewriter import Rewriter


def can_run_in_lockstep(loop: LoopNode, poll: Poll) -> bool:
    """XLA can go on only from a state that the loop has as it was written, and no trap spoils."""
    is_as_written = all(carry.written is not None for carry in loop.carries)
    return (is_as_written and not loop.has_traps) or stays_done(loop, poll)


def run_in_lockstep(scope: Rewriter, loop: LoopNode) -> None:
    """Of a loop whose predicate is a vote."""
    poll = poll_of(loop)
    assert poll is not None
    first, second = Rewriter(scope.notes), Rewriter(scope.notes)
    steps = _count_steps(first, copied(first.inner(), loop))
    is_final = stays_done(loop, poll)
    wanted = [carry.final for carry in loop.carries if carry.is_used or not is_final]
    counted = _for_steps(steps, second.inner(), copied(second.inner(), loop))
    _prune(map(second.now, wanted), second, counted)
    scope.nodes += [*first.nodes, *second.nodes]
    finals = {final: second.now(final) for final in wanted}
    scope.replaced |= finals if is_final else _finished_by_xla(scope, loop, finals)


def _prune(wanted: Iterable[Var], scope: Rewriter, loop: LoopNode) -> None:
    """No trap goes: only a trap may end the first loop, and the second answers for all of them."""
    watched = [carry.current for carry in loop.carries] if loop.has_traps else []
    drop_dead([*wanted, *watched], scope, loop)


def _count_steps(scope: Rewriter, loop: LoopNode) -> Var:
    poll = poll_of(loop)
    assert poll is not None

    def add_active(count: Array, flags: Array) -> list[Array]:
        return [count + lax.convert_element_type(flags if poll.when_active else ~flags, I32)]

    (none,) = scope.call(loop.eqn, lambda: [zeros(poll.flags.aval.update(dtype=I32))], [])
    body, current = scope.inner(), none.like()
    body.keep_all(loop.body)
    (following,) = body.call(loop.eqn, add_active, [current, poll.flags])
    counts = Carried(none, current, following, none.like())
    counting = scope.inner().add_loop(loop, body.nodes, [*loop.carries, counts])
    _prune([scope.now(counts.final)], scope, counting)
    return scope.call(loop.eqn, lambda counts: [counts.max()], [scope.now(counts.final)])[0]


def _for_steps(steps: Var, scope: Rewriter, loop: LoopNode) -> LoopNode:
    body, left = scope.inner(), steps.like()
    body.keep_all(loop.body)
    following, goes_on = body.call(loop.eqn, lambda left: [left - 1, left > 0], [left])
    carries = [*loop.carries, Carried(steps, left, following, steps.like())]
    control = replace(loop.control, predicate=goes_on)
    return scope.add_loop(loop, body.nodes, carries, control=control)


def _finished_by_xla(scope: Rewriter, loop: LoopNode, finals: dict[Var, Var]) -> dict[Var, Var]:
    """A carry that was pruned changes no result, so XLA may start it again."""
    operands, first = list(loop.operands), len(loop.operands) - len(loop.eqn.outvars)
    for final, number in loop.written.items():
        operands[first + number] = finals[final]
    outputs = tuple(support.var_of(var.aval) for var in loop.eqn.outvars)
    refusal = Refusal(Cause.LAST_LANES)
    scope.nodes.append(
        Node(kinds.RECHECK, tuple(operands), outputs, loop.params, loop.eqn, refusal)
    )
    return {final: outputs[number] for final, number in loop.written.items()}
