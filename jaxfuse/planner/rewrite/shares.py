"""Linear operations on arrays that are kept as the lanes' shares of a sum, in a wide type."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxfuse.ir import dtypes
from jaxfuse.ir.dtypes import C128
from jaxfuse.planner.graph import kinds
from jaxfuse.planner.graph.nodes import Node, Var, constant_in
from jaxfuse.planner.read import decompositions
from jaxfuse.planner.rewrite.widening import on_wide, wide, wide_dtype
from jaxfuse.planner.rules.reductions import Reduction

LaneExtents = tuple[int, ...]
Shares = dict[LaneExtents, Array]
"""An array as a sum over lanes. `{(200,): a, (): b}` stands for `a.sum(0) + b`."""


def shares_of(
    node: Node,
    linear: Sequence[int],
    lanes: Sequence[int],
    shares: Mapping[Var, Shares],
    whole: Mapping[Var, Array],
) -> dict[Var, Shares]:
    """Those of a node's results, from the shares of its linear inputs and its other inputs whole.

    Of a sum or a product, the terms along `lanes` are left as they are.
    """

    def given(n: int) -> Shares:
        var = node.inputs[n]
        if n in linear and var in shares:
            return shares[var]
        return {} if n in linear and constant_in(var) == 0 else {(): wide(whole[var])}

    if node.kind == "dot_general":
        side = linear[0] if linear else 0
        other = wide(whole[node.inputs[1 - side]])
        return {node.output: _of_product(node, lanes, side, given(side), other)}
    inputs = {n: given(n) for n in linear}
    if node.kind == "reduce_sum":
        return {node.output: _of_sum(Reduction(node), lanes, inputs[0])}
    others = {n: whole[var] for n, var in enumerate(node.inputs) if n not in linear}
    if node.kind in ("mul", "div"):
        (factor,) = map(wide, others.values())
        by = partial(
            lax.mul, factor if node.kind == "mul" else lax.div(jnp.ones_like(factor), factor)
        )
        return {node.output: {k: _on_each_lane(k, by, x) for k, x in inputs[linear[0]].items()}}
    results = {var: Shares() for var in node.outputs}
    for key in dict.fromkeys(key for some in inputs.values() for key in some):
        operands = {n: some[key] for n, some in inputs.items() if key in some}
        applied = _on_each_lane(key, partial(_apply, node, others), operands)
        for var, share in zip(node.outputs, applied, strict=True):
            results[var][key] = share
    return results


def _apply(node: Node, others: Mapping[int, Array], shares: Mapping[int, Array]) -> list[Array]:
    """A linear node of one lane's shares, with zeros for the inputs that have none."""
    (first, share), shape = next(iter(shares.items())), node.output.shape
    if node.kind in ("identity", "convert_element_type"):
        is_real = dtypes.kind(node.output.dtype) != "complex"
        return [lax.reshape(jnp.real(share) if is_real else share.astype(C128), shape)]
    is_only_addend = node.kind in ("add", "add_any") or (node.kind == "sub" and first == 0)
    if is_only_addend and len(shares) == 1 and share.shape == shape:
        return [share]
    given = {**others, **shares}
    operands = [
        given[n]
        if n in given
        else decompositions.zeros(var.aval.update(dtype=wide_dtype(var.dtype), weak_type=False))
        for n, var in enumerate(node.inputs)
    ]
    if node.kind in kinds.SUMMING_SCATTERS:  # whose parameters hold an addition of the narrow type
        dims, mode = node.params["dimension_numbers"], node.params["mode"]
        scatter = lax.scatter_add if node.kind == "scatter-add" else lax.scatter_sub
        return [scatter(operands[0], operands[1], operands[2], dims, mode=mode)]
    return on_wide(node, operands)


def _of_sum(reduction: Reduction, lanes: Sequence[int], shares: Shares) -> Shares:
    """Lanes move to the front, the longest first, and the other dimensions are summed at once."""
    result = Shares()
    for key, share in shares.items():
        rank = len(key)
        summed = [rank + d for d in reduction.dims]
        kept = [*range(rank), *(summed[n] for n in lanes)]
        kept.sort(key=lambda d: -share.shape[d])
        inner = [d for d in summed if d not in kept]
        moved = lax.transpose(
            share, [*kept, *inner, *(d for d in range(rank, share.ndim) if d not in summed)]
        )
        total = lax.reduce_sum(moved, range(len(kept), len(kept) + len(inner)))
        new_key = total.shape[: len(kept)]
        result[new_key] = lax.add(result[new_key], total) if new_key in result else total
    return result


def _of_product(
    node: Node, lanes: Sequence[int], side: int, shares: Shares, other: Array
) -> Shares:
    """Lanes become batch dimensions of the product. `shares` are of the factor on that `side`."""
    product = Reduction(node)
    lanes = sorted(lanes, key=lambda n: -product.extents[n])
    batch = node.params["dimension_numbers"][1]
    summed = [[d for n, d in enumerate(dims) if n not in lanes] for dims in product.reduced]
    kept = [[*(dims[n] for n in lanes), *shared] for dims, shared in zip(product.reduced, batch)]
    numbers, dtype = ((summed[0], summed[1]), (kept[0], kept[1])), wide_dtype(node.output.dtype)

    def multiply(share: Array) -> Array:
        left, right = (other, share) if side else (share, other)
        return lax.dot_general(left, right, numbers, preferred_element_type=dtype)

    extents = tuple(product.extents[n] for n in lanes)
    return {key + extents: _on_each_lane(key, multiply, x) for key, x in shares.items()}


def _on_each_lane(key: LaneExtents, function: Callable[..., Any], shares: object) -> Any:
    return reduce(lambda f, _: jax.vmap(f), key, function)(shares)
