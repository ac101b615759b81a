"""Takes out of a scan the matrix products that need not be serial, and gives them to XLA whole.

The product of `xs` with weights is one product before the loop. The gradient of weights that lanes
share is carried as `total + h.T @ g`: the loop can stack `h` and `g` instead, and one product after
it sums over steps and lanes at once. Only the order of the terms of one sum changes.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Set
from dataclasses import replace
from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from jaxfuse.ir import dtypes
from jaxfuse.planner.analyse.carries import totals_in
from jaxfuse.planner.analyse.facts import Facts
from jaxfuse.planner.analyse.invariance import computed_from
from jaxfuse.planner.analyse.uses import Use
from jaxfuse.planner.graph import kinds
from jaxfuse.planner.graph.loops import Carried, LoopNode
from jaxfuse.planner.graph.nodes import Node, Var, constant_in, producers
from jaxfuse.planner.rewrite.deferral import Deferred, deferred
from jaxfuse.planner.rewrite.recheck import can_recheck
from jaxfuse.planner.rewrite.rewriter import Rewriter
from jaxfuse.planner.rewrite.summaries import carried_in, for_all_steps, stacked
from jaxfuse.planner.rules import Family, family_of
from jaxfuse.planner.rules.reductions import Reduction, terms_of

FEWEST_TERMS = 16  # of a product, below which its result is dearer to load than to compute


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


def stackable_products(loop: LoopNode, facts: Facts) -> set[Node]:
    """Those in a nest of scans that only go into a total."""
    if not loop.control.length:
        return set()
    own = {node for node in _of_changing_factors(loop) if facts.uses[node.output] is Use.TOTAL}
    return own.union(*(stackable_products(inner, facts) for inner in loop.inner_loops))


def _of_changing_factors(loop: LoopNode) -> list[Node]:
    changing = computed_from(loop.body, [*loop.xs, *(carry.current for carry in loop.carries)])
    return [n for n in loop.body if n.kind == "dot_general" and changing.issuperset(n.inputs)]


def stack_totals(products: Set[Node], scope: Rewriter, loop: LoopNode) -> None:
    """The totals to which a step adds nothing but some of these `products` leave the loop."""
    results, may_recheck = {node.output for node in products}, can_recheck(loop)

    def stack_inner(scope: Rewriter, loop: LoopNode) -> None:
        if any(node.output in results for node in loop.operations()):
            stack(scope, loop)
        else:
            scope.keep(loop)

    def stack(scope: Rewriter, loop: LoopNode) -> None:
        draft = scope.draft(loop, scope.body_of(loop, stack_inner))
        own = {node.output for node in _of_changing_factors(draft)}
        own.intersection_update(map(scope.now, results))
        candidates = totals_in(draft)
        found = (_increment(draft, carry, own) for carry in draft.carries if carry in candidates)
        totals = {f.total: f for f in found if f and (may_recheck or not f.needs_recheck)}
        scope.to_recheck.update(total for total in totals if totals[total].needs_recheck)
        # What leaves an inner scan is a product of the step around it.
        results.update(_multiply_afterwards(totals, own, scope, draft))

    stack(scope, loop)


def _multiply_afterwards(
    totals: Mapping[Carried, Deferred], results: Set[Var], scope: Rewriter, loop: LoopNode
) -> Iterable[Var]:
    """Adds the loop without these totals. Gives the results of the products that follow it."""
    terms = {var for function in totals.values() for var in function.summed}
    summed = [node for node in loop.body if node.output in terms & results]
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
    products, whole_sums = [], dict[Var, Var]()
    for group in _with_one_factor(summed):
        first, pieces = group[0], [wholes[node.inputs[0]] for node in group]
        factors = [wholes[first.inputs[1]], *pieces]
        products += scope.call(first.eqn, partial(_over_steps, first), factors)
        parts = scope.call(first.eqn, partial(_parted, first, len(group)), products[-1:])
        whole_sums.update(zip((node.output for node in group), parts, strict=True))
    for total, function in totals.items():
        sums = {var: whole_sums[var] for var in function.summed if var in results}
        scope.replaced[total.final] = function.final(scope, loop, sums)
    return products


def _with_one_factor(products: Iterable[Node]) -> Iterable[list[Node]]:
    """Groups those that differ only in their left factor, as the gates of a cell do.

    XLA would join them too, but inside its product, and then take seconds longer to tune that.
    """
    groups: dict[Hashable, list[Node]] = defaultdict(list)
    for node in products:
        left, right = node.inputs
        can_join = len(_free_dims(node)) == 1 and not node.is_sharded
        alike = right, left.shape, left.dtype, node.output.dtype, *node.params.values()
        groups[alike if can_join else node].append(node)
    return groups.values()


def _free_dims(product: Node) -> list[int]:
    """Those of its left factor that are neither summed nor a batch."""
    (summed, _), (batch, _) = product.params["dimension_numbers"]
    return [d for d in range(len(product.inputs[0].shape)) if d not in (*summed, *batch)]


def _is_view(node: Node) -> bool:
    return family_of(node) in (Family.RESHAPE, Family.VIEW) and node.kind != kinds.TRAP


def _increment(loop: LoopNode, total: Carried, products: Set[Var]) -> Deferred | None:
    """What a step adds to a total, if that is a function of one sum of these products alone."""
    has_sum = computed_from(loop.body, products)
    function = deferred(loop, total, has_sum, has_sum - products)
    terms = {var for var in function.summed if constant_in(var) != 0}
    # The program's own sum of two products could be a difference, as in `a @ b + (-c) @ d`.
    joins = (node for node in function.nodes if node.kind in ("add", "sub"))
    is_one_sum = not any(has_sum.issuperset(node.inputs) for node in joins)
    is_real = dtypes.kind(total.current.dtype) == "float"
    return function if function.nodes and terms <= products and is_one_sum and is_real else None


def _over_steps(node: Node, shared: Array, *pieces: Array) -> list[Array]:
    """The sum of a product's results on all steps, as wide as it adds up its own terms."""
    reduction = Reduction(node)
    summed = [(0, *(d + 1 for d in dims)) for dims in reduction.reduced]
    left, right = ([d + 1 for d in dims] for dims in node.params["dimension_numbers"][1])
    options = {name: node.params[name] for name in ("precision", "out_sharding")}
    numbers = (summed[0], summed[1]), (left, right)
    joined = lax.concatenate(pieces, 1 + _free_dims(node)[0]) if pieces[1:] else pieces[0]
    wide_type = reduction.accumulator
    return [lax.dot_general(joined, shared, numbers, preferred_element_type=wide_type, **options)]


def _parted(node: Node, count: int, result: Array) -> list[Array]:
    _, (batch, _) = node.params["dimension_numbers"]
    return jnp.split(result, count, len(batch)) if count > 1 else [result]
