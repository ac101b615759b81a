"""Sinks the sums over lanes that a loop only adds to a total.

The cotangent of a parameter that lanes share is carried as `total + f(v)`, where `f` sums over the
lanes on every step. As `f` is linear, each lane can add up its own share of it, and the lanes are
summed once, after the loop. That changes the order of the terms of one sum, and nothing else:

- All of `f` is applied to each lane's terms within the step. A difference of sums so becomes a sum
  of differences, and no factor waits until a sum has overflowed.
- Shares are float64. A lane's share can grow far beyond any sum that the program forms, since it is
  no longer cancelled by the other lanes on each step. A float64 total has no such room, so its
  sums must all be over the same lanes.
- A factor that is known only at run time could make shares infinite, and needs a `recheck`.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core.primitives import add_jaxvals_p

from jaxfuse import compat
from jaxfuse.ir import dtypes
from jaxfuse.ir.dtypes import C128, F64
from jaxfuse.planner.analyse.carries import totals_in
from jaxfuse.planner.analyse.invariance import computed_from
from jaxfuse.planner.analyse.uses import linear_in, linear_part
from jaxfuse.planner.graph.loops import Carried, LoopNode
from jaxfuse.planner.graph.nodes import Node, Var, constant, constant_in
from jaxfuse.planner.read import support
from jaxfuse.planner.rewrite.recheck import can_recheck
from jaxfuse.planner.rewrite.rewriter import Rewriter
from jaxfuse.planner.rewrite.shares import LaneExtents, Shares, shares_of
from jaxfuse.planner.rewrite.widening import wide, wide_dtype

Sunk = dict[Var, Sequence[int]]
"""The results of the sums to sink, each with the dimensions of its terms that are lanes."""


def sink_totals(sunk: Sunk, scope: Rewriter, loop: LoopNode) -> None:
    _sink(dict(sunk), can_recheck(loop), scope, loop)


def _sink(sunk: Sunk, may_recheck: bool, scope: Rewriter, loop: LoopNode) -> None:
    """The sums that finish its totals join `sunk`, so that a loop around it sinks them further."""
    body = scope.body_of(loop, partial(_sink, sunk, may_recheck))
    sunk_now = {scope.now(var): lanes for var, lanes in sunk.items()}
    draft = scope.draft(loop, body)
    candidates = totals_in(draft)
    carries, accumulators = list(draft.carries), {}
    for carry in (carry for carry in draft.carries if carry in candidates):
        if increments := _increments(body, draft, carry, sunk_now, may_recheck):
            accumulators[carry] = {
                lanes: accumulator(body, loop, x.shape, x.dtype, _add_increment, [x])
                for lanes, x in increments.items()
            }
            carries.remove(carry)
            carries += accumulators[carry].values()
    scope.add_loop(draft, body.nodes, carries)
    for carry, shares in accumulators.items():
        first, finals = len(scope.nodes), [scope.now(share.final) for share in shares.values()]
        finish = partial(_finish, list(shares))
        (scope.replaced[carry.final],) = scope.call(loop.eqn, finish, [carry.init, *finals])
        sums = (node for node in scope.nodes[first:] if node.kind == "reduce_sum")
        sunk |= {node.output: range(len(node.params["axes"])) for node in sums}


def _increments(
    body: Rewriter, loop: LoopNode, total: Carried, sunk: Sunk, may_recheck: bool
) -> dict[LaneExtents, Var]:
    """Adds to the body the lanes' shares of what a step adds to a total, if it can be sunk."""
    has_sum, linear = {total.current: 1}, {}  # the total itself has no share in the increment
    for node in loop.makers([total.next]):
        positions = linear_in(node, has_sum)
        if node.output in sunk or any(node.inputs[n] in has_sum for n in positions):
            has_sum |= dict.fromkeys(node.outputs, 1)
            linear[node] = positions
    nodes = linear_part(total.next, linear)
    if not any(node.output in sunk for node in nodes):
        return {}
    is_wide = any(node.output.dtype in (F64, C128) for node in nodes)  # as wide as its shares
    may_overflow = any(_may_overflow(node, linear[node], is_wide) for node in nodes)
    if may_overflow and not may_recheck:
        return {}
    operands = [
        (var, n in linear[node] and var in has_sum)
        for node in nodes
        for n, var in enumerate(node.inputs)
    ]
    arguments = list(dict.fromkeys(var for var, has_shares in operands if not has_shares))
    if not computed_from(loop.body, [total.current]).isdisjoint(arguments):
        return {}  # it goes through an inner loop, which has no sum to sink
    found: list[LaneExtents] = []

    def increments(*arrays: Array) -> list[Array]:
        whole, shares = dict(zip(arguments, arrays, strict=True)), {total.current: Shares()}
        with jax.enable_x64():
            for node in nodes:
                shares |= shares_of(node, linear[node], sunk.get(node.output, ()), shares, whole)
        found[:] = shares[total.next]
        return list(shares[total.next].values())

    results = body.call(loop.eqn, increments, arguments)
    if is_wide and len(found) > 1:  # shares that are added up apart need a wider type
        return {}
    if may_overflow:
        body.to_recheck.add(total)
    return dict(zip(found, results, strict=True))


def _may_overflow(node: Node, linear: Sequence[int], is_wide: bool) -> bool:
    """Whether a factor could make shares infinite. That of a mean cannot."""
    is_product = node.kind in ("mul", "div", "dot_general")
    if not (is_product and linear and dtypes.is_inexact(node.output.dtype)):
        return False
    factor = constant_in(node.inputs[1 - linear[0]])
    size = np.nan if factor is None else float(abs(np.asarray(factor)))
    most = 1 if is_wide else 2.0**128
    return not (size >= 1 / most if node.kind == "div" else size <= most)


def accumulator(
    body: Rewriter,
    loop: LoopNode,
    shape: tuple[int, ...],
    dtype: np.dtype,
    add: Callable[..., list[Array]],
    added: Sequence[Var],
) -> Carried:
    """A wide carry that starts at zero, and that each step takes to `add(carry, *added)`."""

    def zeros(like: Array) -> list[Array]:
        with jax.enable_x64():
            fits = like.shape == shape  # then it keeps the sharding too
            return [jnp.zeros_like(like, wide_dtype(dtype), None if fits else shape)]

    current = support.var_of(compat.trace_like(loop.eqn, zeros, [added[0].aval]).out_avals[0])
    (following,) = body.call(loop.eqn, add, [current, *added])
    zero = constant(0, current.dtype, shape)
    zero.aval = current.aval
    return Carried(zero, current, following, following.like())


def _add_increment(share: Array, increment: Array) -> list[Array]:
    """As a cotangent is added, so that a share is changed in place if the increment is sparse."""
    return [add_jaxvals_p.bind(share, increment)]


def _finish(keys: Sequence[LaneExtents], init: Array, *finals: Array) -> list[Array]:
    with jax.enable_x64():
        pairs = zip(keys, finals, strict=True)
        total = reduce(lax.add, (lax.reduce_sum(x, range(len(key))) for key, x in pairs))
        return [lax.convert_element_type(lax.add(wide(init), total), init.dtype)]
