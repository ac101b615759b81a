"""Takes out of a scan the matrix products that need not be serial, and gives them to XLA whole.

The product of `xs` with weights is one product before the loop. The gradient of weights that lanes
share is carried as `total + h.T @ g`: the loop can stack `h` and `g` instead, and one product after
it sums over steps and lanes at once. Only the order of the terms of one sum changes.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

import jax
from jax import Array, lax

from jaxfuse.ir import dtypes
from jaxfuse.planner.analyse.carries import totals_in
from jaxfuse.planner.analyse.invariance import computed_from
from jaxfuse.planner.graph import kinds
from jaxfuse.planner.graph.loops import Carried, LoopNode
from jaxfuse.planner.graph.nodes import Node, Var, constant_in, producers
from jaxfuse.planner.rewrite.rewriter import Rewriter
from jaxfuse.planner.rewrite.summaries import carried_in, for_all_steps, stacked
from jaxfuse.planner.rewrite.totals import applied_to_sums, wide
from jaxfuse.planner.rules import Family, family_of
from jaxfuse.planner.rules.reductions import Reduction, terms_of

FEWEST_TERMS = 16  # of a product, below which its result is dearer to load than to compute

# What may lie between a product and its total. None has a factor, which would have to move.
_ADDS_OR_MOVES = frozenset({
    "add", "add_any", "identity", "reshape", "squeeze", "transpose", "pad", "concatenate", "stack",
})  # fmt: skip


def products_ahead(loop: LoopNode) -> list[Node]:
    """Those of a scan's own step whose factors are made of its `xs` and of constants."""
    if loop.is_map:
        return []
    ahead = computed_from(loop.body, loop.xs) - carried_in(loop)
    products = (n for n in loop.body if n.kind == "dot_general" and n.output in ahead)
    return [node for node in products if terms_of(node) >= FEWEST_TERMS]


def hoist_products(scope: Rewriter, loop: LoopNode) -> None:
    """Their results become new `xs`."""
    products, wholes = products_ahead(loop), loop.xs
    stays = lambda var: var in loop.xs or var not in loop.defined
    needed = producers((node.output for node in products), lambda node: node.inputs, stays)
    for_all_steps(scope, needed, wholes)
    body, step = scope.inner(), next(node for node in loop.body if node.kind == "step")
    for node in loop.body:
        if node in products:
            inputs = wholes[node.output], loop.control.count
            scope.replaced[node.output] = element = node.output.like()
            body.nodes.append(replace(step, inputs=inputs, operands=inputs, outputs=(element,)))
        else:
            body.keep(node)
    scope.add_loop(loop, body.nodes)


def stack_totals(products: Collection[Node], scope: Rewriter, loop: LoopNode) -> None:
    """The totals to which a step adds nothing but some of these `products` leave the loop."""
    candidates = totals_in(loop).intersection(loop.carries)
    found = {c: _increment(loop, c, products) for c in loop.carries if c in candidates}
    totals = {total: increment for total, increment in found.items() if increment}
    summed = dict.fromkeys(node for _, some in totals.values() for node in some)
    carried, kept = carried_in(loop), {y.element for y in loop.ys}

    def stays(var: Var) -> bool:
        """Views leave, so that what is stacked has the state's layout, and can replace an `xs`."""
        is_computed = var in carried and not (var.node and _is_view(var.node))
        return var in loop.xs or var in kept or is_computed or var not in loop.defined

    operands = [var for node in summed for var in node.inputs]
    moved = list(producers(operands, lambda node: node.inputs, stays))
    inputs = dict.fromkeys([*operands, *(var for node in moved for var in node.inputs)])
    added = [stacked(v, loop) for v in inputs if stays(v) and v in carried and v not in kept]
    carries = [carry for carry in loop.carries if carry not in totals]
    scope.add_loop(loop, loop.body, carries, ys := [*loop.ys, *added])
    wholes = loop.xs | {y.element: scope.now(y.whole) for y in ys}
    for_all_steps(scope, moved, wholes)
    whole_sums = {
        node: scope.call(node.eqn, partial(_over_steps, node), [wholes[v] for v in node.inputs])[0]
        for node in summed
    }
    for total, (linear, some) in totals.items():
        finish = partial(_finish, total, linear, some)
        arrays = [total.init, *map(whole_sums.__getitem__, some)]
        (scope.replaced[total.final],) = scope.call(loop.eqn, finish, arrays)


def _is_view(node: Node) -> bool:
    return family_of(node) in (Family.RESHAPE, Family.VIEW) and node.kind != kinds.TRAP


def _increment(
    loop: LoopNode, total: Carried, sums: Collection[Node]
) -> tuple[list[Node], list[Node]] | None:
    """The nodes that lead from some sums to the next total, and those sums."""
    stop = lambda var: var is total.current or var.node in sums or constant_in(var) == 0
    outside = lambda var: stop(var) or var not in loop.defined
    linear = list(producers([total.next], lambda node: node.inputs, outside))
    made = {node.output for node in linear}
    leaves = dict.fromkeys(var for node in linear for var in node.inputs if var not in made)
    if not all(node.kind in _ADDS_OR_MOVES for node in linear) or not all(map(stop, leaves)):
        return None
    found = [var.node for var in leaves if var.node and var.node in sums]
    changing = computed_from(loop.body, [*loop.xs, *(carry.current for carry in loop.carries)])
    is_plain = dtypes.kind(total.current.dtype) == "float"
    changes = all(changing.issuperset(node.inputs) for node in found)
    # The program's own sum of two products could be a difference, as in `a @ b + (-c) @ d`.
    is_cotangent = all(node.kind != "add" for node in linear)
    is_one_sum = len(found) == 1 or (len(found) > 1 and is_cotangent)
    return (linear, found) if is_one_sum and changes and is_plain else None


def _over_steps(node: Node, *stacks: Array) -> list[Array]:
    """The sum of a product's results on all steps, as wide as it adds up its own terms."""
    reduction = Reduction(node)
    summed = [(0, *(d + 1 for d in dims)) for dims in reduction.reduced]
    left, right = ([d + 1 for d in dims] for dims in node.params["dimension_numbers"][1])
    options = {name: node.params[name] for name in ("precision", "out_sharding")}
    numbers = (summed[0], summed[1]), (left, right)
    wide_type = reduction.accumulator
    return [
        lax.dot_general(stacks[0], stacks[1], numbers, preferred_element_type=wide_type, **options)
    ]


def _finish(
    total: Carried, linear: Sequence[Node], sums: Sequence[Node], init: Array, *arrays: Array
) -> list[Array]:
    with jax.enable_x64():
        given = {node.output: wide(x) for node, x in zip(sums, arrays, strict=True)}
        nodes = {node: range(len(node.inputs)) for node in linear}
        added = applied_to_sums(nodes, total, given, {})
        result = added if constant_in(total.init) == 0 else lax.add(wide(init), added)
        return [lax.convert_element_type(result, init.dtype)]
