"""Sinks the sums over lanes that a loop only adds to a total.

The cotangent of a parameter that lanes share is carried as `total + f(v)`, where `f` sums over the
lanes on every step. As `f` is linear, each lane can add up its own share of it, and the lanes are
summed once, after the loop. That changes the order of the terms of one sum, and nothing else:

- All of `f` is applied to each lane's terms within the step. A difference of sums so becomes a sum
  of differences, and no factor waits until a sum has overflowed.
- Shares are float64. A lane's share can grow far beyond any sum that the program forms, since it is
  no longer cancelled by the other lanes on each step. A float64 total has no such room, and is sunk
  only if `f` is a sum over one set of lanes, with no factor that could be large.
- An infinite factor would turn the shares into infinities of both signs, whose sum is a NaN. So it
  counts as a huge one, and is remembered: the total is then an infinity with the sum's sign, or
  a NaN if that sum was zero.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfuse.ir import dtypes
from jaxfuse.ir.dtypes import C128, F64
from jaxfuse.planner.analyse.carries import totals_in
from jaxfuse.planner.analyse.invariance import computed_from
from jaxfuse.planner.analyse.uses import linear_in
from jaxfuse.planner.graph.loops import Carried, LoopNode
from jaxfuse.planner.graph.nodes import Node, Var, constant, constant_in
from jaxfuse.planner.rewrite.rewriter import Rewriter
from jaxfuse.planner.rules.reductions import Reduction

Sunk = dict[Var, Sequence[int]]
"""The results of the sums to sink, each with the dimensions of its terms that are lanes."""

Shares = dict[tuple[int, ...] | None, Array]
"""An array as the sum over some leading dimensions of others, by the extents of those.

Under None it has a witness, which is zero unless an infinite factor has made it a NaN.
"""

_HUGE = 2.0**400  # stands for an infinite factor, and two of them still fit float64
_BEYOND = 2.0**150  # no sum of float32 reaches it, and any with that factor passes it, or is zero


def sink_totals(sunk: Sunk, scope: Rewriter, loop: LoopNode) -> Sunk:
    """Gives the sums that finish its totals, which a loop around it can sink in turn."""
    body, finishing = scope.inner(), Sunk()
    for node in loop.body:
        if isinstance(node, LoopNode):
            sunk = sunk | sink_totals(sunk, body, node)
        else:
            body.keep(node)
    sunk_now = {scope.now(var): lanes for var, lanes in sunk.items()}
    draft = scope.inner().add_loop(loop, body.nodes)
    candidates = totals_in(draft).intersection(draft.carries)
    carries, accumulators = list(draft.carries), {}
    for carry in (carry for carry in draft.carries if carry in candidates):
        if increments := _increments(body, draft, carry, sunk_now):
            accumulators[carry] = {
                lanes: _accumulator(body, loop, x) for lanes, x in increments.items()
            }
            carries.remove(carry)
            carries += accumulators[carry].values()
    scope.add_loop(draft, body.nodes, carries if accumulators else None)
    for carry, shares in accumulators.items():
        first, finals = len(scope.nodes), [scope.now(share.final) for share in shares.values()]
        finish = partial(_finish, list(shares))
        (scope.replaced[carry.final],) = scope.call(loop.eqn, finish, [carry.init, *finals])
        sums = (node for node in scope.nodes[first:] if node.kind == "reduce_sum")
        finishing |= {node.output: range(len(node.params["axes"])) for node in sums}
    return finishing


def _increments(
    body: Rewriter, loop: LoopNode, total: Carried, sunk: Sunk
) -> dict[tuple[int, ...] | None, Var]:
    """Adds to the body the lanes' shares of what a step adds to a total, if that has a sunk sum."""
    has_sum, linear = {total.current: 1}, {}  # the total itself has no share in the increment
    for node in loop.makers([total.next]):
        if node.output in sunk or any(node.inputs[n] in has_sum for n in linear_in(node, has_sum)):
            has_sum[node.output], linear[node] = 1, linear_in(node, has_sum)
    nodes = _leading_to(total.next, linear, has_sum)
    is_wide = any(node.output.dtype in (F64, C128) for node in nodes)  # shares can be no wider
    if not any(node.output in sunk for node in nodes):
        return {}
    if is_wide and any(_may_enlarge(node, linear[node]) for node in nodes):
        return {}
    operands = [
        (var, n in linear[node] and var in has_sum)
        for node in nodes
        for n, var in enumerate(node.inputs)
    ]
    arguments = list(dict.fromkeys(var for var, is_shared in operands if not is_shared))
    if not computed_from(loop.body, [total.current]).isdisjoint(arguments):
        return {}  # it goes through an inner loop, which has no sum to sink
    found: list[tuple[int, ...] | None] = []

    def increments(*arrays: Array) -> list[Array]:
        whole, shares = dict(zip(arguments, arrays, strict=True)), {total.current: Shares()}
        with jax.enable_x64():
            for node in nodes:
                shares[node.output] = _shares(
                    node, linear[node], sunk.get(node.output, ()), shares, whole
                )
        found[:] = shares[total.next]
        return list(shares[total.next].values())

    results = body.call(loop.eqn, increments, arguments)
    # Sums over different lanes must be added up apart, which takes a wider type to be harmless.
    is_split = is_wide and len(set(found) - {None}) > 1
    return {} if is_split else dict(zip(found, results, strict=True))


def _may_enlarge(node: Node, linear: Sequence[int]) -> bool:
    """Whether it could make terms overflow, though their sum does not. A mean's factor cannot."""
    if node.kind not in ("mul", "div"):
        return False
    factor = constant_in(node.inputs[1 - linear[0]])
    size = np.nan if factor is None else np.abs(factor)
    return not (size <= 1 if node.kind == "mul" else size >= 1)


def _leading_to(
    result: Var, linear: Mapping[Node, list[int]], has_sum: Mapping[Var, int]
) -> list[Node]:
    """The linear nodes that a result is made of by way of linear inputs alone, in order."""
    wanted, found = {result}, []
    for node in reversed(list(linear)):
        if node.output in wanted:
            found.append(node)
            wanted.update(node.inputs[n] for n in linear[node] if node.inputs[n] in has_sum)
    return found[::-1]


def _shares(
    node: Node,
    linear: Sequence[int],
    lanes: Sequence[int],
    shares: Mapping[Var, Shares],
    whole: Mapping[Var, Array],
) -> Shares:
    """Those of a node's result, from the shares of its linear inputs and its other inputs whole."""
    if node.kind == "dot_general":
        return _of_product(Reduction(node), lanes, *(_wide(whole[var]) for var in node.inputs))

    def shares_of(var: Var) -> Shares:
        if var in shares:
            return shares[var]
        return {} if constant_in(var) == 0 else {(): _wide(whole[var])}

    inputs = {n: shares_of(node.inputs[n]) for n in linear}
    if node.kind == "reduce_sum":
        return _of_sum(Reduction(node), lanes, inputs[0])
    others = {n: whole[var] for n, var in enumerate(node.inputs) if n not in linear}
    if node.kind in ("mul", "div"):
        ((position, factor),) = others.items()
        return _scaled(node, inputs[linear[0]], node.inputs[position], _wide(factor))
    result = Shares()
    for key in dict.fromkeys(key for some in inputs.values() for key in some):
        given = {n: some[key] for n, some in inputs.items() if key in some}
        result[key] = _on_each_lane(key, partial(_apply, node, others), given)
    return result


def _apply(node: Node, others: Mapping[int, Array], shares: Mapping[int, Array]) -> Array:
    """A linear node of one lane's shares, with zeros for the inputs that have none."""
    (first, share), shape = next(iter(shares.items())), node.output.shape
    if node.kind in ("identity", "convert_element_type"):
        is_real = dtypes.kind(node.output.dtype) != "complex"
        return lax.reshape(jnp.real(share) if is_real else share.astype(C128), shape)
    is_only_addend = node.kind in ("add", "add_any") or (node.kind == "sub" and first == 0)
    if is_only_addend and len(shares) == 1 and share.shape == shape:
        return share
    given = {**others, **shares}
    operands = [
        given[n] if n in given else jnp.zeros_like(var.aval, _wide_dtype(var.dtype))
        for n, var in enumerate(node.inputs)
    ]
    params = node.eqn.primitive.get_bind_params(node.eqn.params)
    result: Array = node.eqn.primitive.bind(*operands, **params)
    return result


def _scaled(node: Node, shares: Shares, source: Var, factor: Array) -> Shares:
    if node.kind == "div":
        factor = lax.div(jnp.ones_like(factor), factor)
    scale = lambda key, x, by: _on_each_lane(key, partial(lax.mul, by), x)
    known = constant_in(source)
    is_finite = known is not None and np.isfinite(known) and (node.kind == "mul" or known != 0)
    if is_finite or factor.dtype != F64:
        return {key: scale(key, x, factor) for key, x in shares.items()}
    bounded = jnp.where(jnp.isinf(factor), jnp.sign(factor) * _HUGE, factor)
    witness = shares.get(None, jnp.zeros_like(node.output.aval, F64))
    scaled: Shares = {key: scale(key, x, bounded) for key, x in shares.items() if key is not None}
    return {**scaled, None: scale(None, witness, factor)}


def _of_sum(reduction: Reduction, lanes: Sequence[int], shares: Shares) -> Shares:
    """Lanes move to the front, the longest first, and the other dimensions are summed at once."""
    result = Shares()
    for key, share in shares.items():
        rank = len(key or ())
        summed = [rank + d for d in reduction.dims]
        kept = [*range(rank), *(summed[n] for n in lanes if key is not None)]
        kept.sort(key=lambda d: -share.shape[d])
        inner = [d for d in summed if d not in kept]
        moved = lax.transpose(
            share, [*kept, *inner, *(d for d in range(rank, share.ndim) if d not in summed)]
        )
        total = lax.reduce_sum(moved, range(len(kept), len(kept) + len(inner)))
        new_key = None if key is None else total.shape[: len(kept)]
        result[new_key] = lax.add(result[new_key], total) if new_key in result else total
    return result


def _of_product(product: Reduction, lanes: Sequence[int], left: Array, right: Array) -> Shares:
    """Lanes become batch dimensions of the product."""
    lanes = sorted(lanes, key=lambda n: -product.extents[n])
    batch = product.node.params["dimension_numbers"][1]
    summed = [[d for n, d in enumerate(dims) if n not in lanes] for dims in product.reduced]
    kept = [[*(dims[n] for n in lanes), *shared] for dims, shared in zip(product.reduced, batch)]
    dtype = _wide_dtype(product.node.output.dtype)
    share = lax.dot_general(
        left, right, ((summed[0], summed[1]), (kept[0], kept[1])), preferred_element_type=dtype
    )
    return {share.shape[: len(lanes)]: share}


def _on_each_lane(
    key: tuple[int, ...] | None, function: Callable[..., Array], shares: object
) -> Array:
    return reduce(lambda f, _: jax.vmap(f), key or (), function)(shares)


def _accumulator(body: Rewriter, loop: LoopNode, increment: Var) -> Carried:
    current = increment.like()
    (following,) = body.call(loop.eqn, lambda x, y: [lax.add(x, y)], [current, increment])
    zero = constant(0, increment.dtype, increment.shape)
    zero.aval = increment.aval
    return Carried(zero, current, following, increment.like())


def _finish(keys: Sequence[tuple[int, ...] | None], init: Array, *finals: Array) -> list[Array]:
    shares = dict(zip(keys, finals, strict=True))
    with jax.enable_x64():
        sums = [lax.reduce_sum(x, range(len(key))) for key, x in shares.items() if key is not None]
        total = reduce(lax.add, sums)
        if None in shares:
            total = _with_infinities(total, shares[None])
        return [lax.convert_element_type(lax.add(_wide(init), total), init.dtype)]


def _with_infinities(total: Array, witness: Array) -> Array:
    if total.dtype == C128:
        parts = (_with_infinities(part(total), part(witness)) for part in (lax.real, lax.imag))
        return lax.complex(*parts)
    infinite = jnp.where(jnp.abs(total) > _BEYOND, total * jnp.inf, jnp.nan)
    return jnp.where(jnp.isnan(witness), infinite, total)


def _wide(x: Array) -> Array:
    return lax.convert_element_type(x, _wide_dtype(x.dtype))


def _wide_dtype(dtype: np.dtype) -> np.dtype:
    """Integers wrap around alike in any order, and stay as they are."""
    return {"float": F64, "complex": C128}.get(dtypes.kind(dtype), dtype)
