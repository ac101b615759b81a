"""Sinks the scatters by which all lanes add to one table, such as the gradient of `table[state]`.

Threads cannot add to one array without atomics, so a step's entries go elsewhere, and the table is
put together after the loop, in float64 as any total is. There are two ways:

- A scan *stacks* the terms among its `ys`, and XLA scatters them all at once. That takes memory for
  each step, and its atomics wait for each other if the table is small.
- Each lane adds to its own *share* of the table. That takes memory for each lane, in any loop.

Terms whose place never changes, as at the two ends of `jnp.interp`, get a plain total either way.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import partial, reduce

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxfuse.ir import dtypes
from jaxfuse.planner.analyse.carries import totals_in
from jaxfuse.planner.analyse.invariance import computed_from
from jaxfuse.planner.graph import kinds
from jaxfuse.planner.graph.loops import Carried, LoopNode, Stacked
from jaxfuse.planner.graph.nodes import Node, Var
from jaxfuse.planner.refusal import Cause, Refusal
from jaxfuse.planner.rewrite.deferral import Deferred, deferred
from jaxfuse.planner.rewrite.entries import NOWHERE, Entry, entries_of, moved_from, moved_inputs
from jaxfuse.planner.rewrite.rewriter import Rewriter
from jaxfuse.planner.rewrite.summaries import recompute_ys, stacked
from jaxfuse.planner.rewrite.totals import accumulator
from jaxfuse.planner.rewrite.widening import wide, wide_dtype
from jaxfuse.planner.rules.reductions import terms_of

FEWEST_LANES = 8  # along a dimension of the terms, below which one lane writes them all


class Way(Enum):
    STACK = auto()
    SHARE = auto()


def tables_in(loop: LoopNode) -> list[Carried]:
    """The real totals of this very loop to which lanes add at computed places that they share."""

    def is_table(total: Carried) -> bool:
        nodes = loop.makers([total.next])
        updates = _updates(nodes)
        sums = [node for node in nodes if terms_of(node) >= FEWEST_LANES]
        after_sum = computed_from(nodes, (node.output for node in sums))
        after_update = computed_from(nodes, (node.output for node in updates))
        return any(node.refusal or node.output in after_sum for node in updates) or any(
            node.output in after_update for node in sums
        )

    totals = totals_in(loop)
    real = (c for c in loop.carries if c in totals and dtypes.kind(c.current.dtype) != "complex")
    return [total for total in real if total.current.size < NOWHERE and is_table(total)]


def _updates(nodes: Sequence[Node]) -> list[Node]:
    updating = (*kinds.SUMMING_SCATTERS, "dynamic_update_slice")
    return [node for node in nodes if node.kind in updating and moved_inputs(node)]


def sink_tables(way: Way, scope: Rewriter, loop: LoopNode, is_inner: bool = False) -> None:
    # The scatters that an inner loop leaves are entries of an outer table.
    body = scope.body_of(loop, partial(sink_tables, way, is_inner=True))
    draft = scope.draft(loop, body)
    step = _Step(way if draft.control.length else Way.SHARE, draft, body, scope, is_inner)
    sunk = {total: finish for total in tables_in(draft) if (finish := step.sink(total))}
    if not sunk:
        scope.add_loop(draft, body.nodes)
        return
    carries = [*(carry for carry in draft.carries if carry not in sunk), *step.carries]
    ys = [*draft.ys, *step.ys.values()]
    recompute_ys(step.ys, scope, scope.inner().add_loop(draft, body.nodes, carries, ys))
    for total, finish in sunk.items():
        scope.replaced[total.final] = finish()


@dataclass
class _Parts:
    """What a loop leaves of the sum of one array over all steps."""

    shares: list[Var] = field(default_factory=list)  # the flattened table, then lanes
    entries: list[Entry] = field(default_factory=list)


@dataclass
class _Step:
    """Collects the carries and `ys` that take the place of a loop's tables."""

    way: Way
    loop: LoopNode
    body: Rewriter
    scope: Rewriter
    is_inner: bool
    carries: list[Carried] = field(default_factory=list)
    ys: dict[Var, Stacked] = field(default_factory=dict)

    def sink(self, total: Carried) -> Callable[[], Var] | None:
        """Gives the function that adds the nodes of the final value, once the loop is in place."""
        loop, scope = self.loop, self.scope
        # Only a result can be rechecked.
        function = Deferred(total) if self.is_inner else _after_scatters(loop, total)
        found = {
            var: entries_of(var, total.current, loop, self.body, scope) for var in function.summed
        }
        tables = {var: entries for var, entries in found.items() if entries is not None}
        terms = (entry.terms for entries in tables.values() for entry in entries)
        if found != tables or not computed_from(loop.body, [total.current]).isdisjoint(terms):
            return None
        parts = {var: self._parts(var, entries) for var, entries in tables.items()}
        if function.needs_recheck:
            scope.to_recheck.add(total)

        def finish() -> Var:
            sums = {var: self._put_together(var, some) for var, some in parts.items()}
            return function.final(scope, loop, sums)

        return finish

    def _parts(self, table: Var, entries: Sequence[Entry]) -> _Parts:
        varying = {*self.loop.defined, *(var for node in self.body.nodes for var in node.outputs)}
        parts, by_lanes = _Parts(), dict[tuple[int, ...], list[Entry]]()
        for entry in entries:
            if entry.places not in varying:
                own = self._carry(entry.terms, entry.terms.shape, _add_terms, [entry.terms])
                parts.entries.append(Entry(own, entry.places, entry.is_negated))
            elif self.way is Way.STACK:
                terms, places = map(self._stack, (entry.terms, entry.places))
                parts.entries.append(Entry(terms, places, entry.is_negated))
            else:
                lanes = tuple(entry.terms.shape[d] for d in _lane_dims(entry.terms.shape))
                by_lanes.setdefault(lanes, []).append(entry)
        for lanes, group in by_lanes.items():
            add = partial(_add_entries, [entry.is_negated for entry in group])
            parts.shares.append(self._carry(table, (table.size, *lanes), add, _arrays(group)))
        return parts

    def _stack(self, var: Var) -> Var:
        if var not in self.ys:
            self.ys[var] = stacked(var, self.loop)
        return self.ys[var].whole

    def _carry(
        self, like: Var, shape: tuple[int, ...], add: Callable[..., list[Array]], added: list[Var]
    ) -> Var:
        self.carries.append(accumulator(self.body, self.loop, shape, like.dtype, add, added))
        return self.carries[-1].final

    def _put_together(self, table: Var, parts: _Parts) -> Var:
        negated, count = [entry.is_negated for entry in parts.entries], len(parts.shares)

        def together(*arrays: Array) -> list[Array]:
            with jax.enable_x64():
                sums = [lax.reduce_sum(share, range(1, share.ndim)) for share in arrays[:count]]
                flat = reduce(lax.add, sums or [jnp.zeros(table.size, wide_dtype(table.dtype))])
                (flat,) = _add_entries(negated, flat, *arrays[count:])
                return [lax.reshape(flat, table.shape)]

        arrays = [self.scope.now(var) for var in (*parts.shares, *_arrays(parts.entries))]
        nodes, first = self.scope.nodes, len(self.scope.nodes)
        (result,) = self.scope.call(self.loop.eqn, together, arrays)
        if not self.is_inner:
            nodes[first:] = _left_to_scatters(nodes[first:])
        return result


def _left_to_scatters(nodes: Sequence[Node]) -> list[Node]:
    """XLA widens the terms as it scatters them. The loop's kernel would store them wide."""
    scatter = next((node.eqn for node in nodes if node.kind == "scatter-add"), None)
    merged = Refusal(Cause.MERGES_WITH_CONSUMER, eqn=scatter)
    widening = ("convert_element_type", "neg")
    return [replace(node, refusal=merged) if node.kind in widening else node for node in nodes]


def _after_scatters(loop: LoopNode, total: Carried) -> Deferred:
    """From the first node on that does more than move elements, as for `softmax(logits)[state]`."""
    nodes = loop.makers([total.next])
    updates = [node.output for node in _updates(nodes)]
    scattered, moved = computed_from(nodes, updates), moved_from(nodes, updates)
    mixed = computed_from(nodes, (var for var in scattered if var not in moved))
    return deferred(loop, total, scattered, mixed)


def _arrays(entries: Sequence[Entry]) -> list[Var]:
    return [var for entry in entries for var in (entry.terms, entry.places)]


def _lane_dims(shape: Sequence[int]) -> list[int]:
    return [d for d, extent in enumerate(shape) if extent >= FEWEST_LANES]


def _add_terms(total: Array, terms: Array) -> list[Array]:
    return [lax.add(total, wide(terms))]


def _add_entries(negated: Sequence[bool], table: Array, *arrays: Array) -> list[Array]:
    """To a flattened table, or to the lanes' shares of one. `arrays` are terms and their places."""
    for is_negated, terms, places in zip(negated, arrays[::2], arrays[1::2], strict=True):
        lanes = tuple(_lane_dims(terms.shape)) if table.ndim > 1 else ()
        dims = lax.ScatterDimensionNumbers(
            update_window_dims=(),
            inserted_window_dims=(0,),
            scatter_dims_to_operand_dims=(0,),
            operand_batching_dims=tuple(range(1, table.ndim)),
            scatter_indices_batching_dims=lanes,
        )
        terms = lax.neg(wide(terms)) if is_negated else wide(terms)
        table = lax.scatter_add(table, lax.expand_dims(places, [-1]), terms, dims, mode="drop")
    return [table]
