"""Reductions and matrix products: what each one accumulates, however its terms are swept."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import ml_dtypes
import numpy as np
from jax import lax

from jaxfuse.ir import dtypes
from jaxfuse.ir.affine import Position, all_positions
from jaxfuse.ir.dtypes import BOOL, F32, I32, I64, U32, U64
from jaxfuse.ir.ops import OPS
from jaxfuse.ir.values import Monoid, Value
from jaxfuse.planner.graph.nodes import Node, Var
from jaxfuse.planner.refusal import Cause, Refusal, refusal
from jaxfuse.planner.rules.parameters import understands
from jaxfuse.planner.rules.table import Asking, Element, Family, ask_all, family_of, rule
from jaxfuse.planner.rules.values import Values

_OPS = {
    "reduce_sum": "add",
    "reduce_prod": "mul",
    "reduce_max": "max",
    "reduce_min": "min",
    "reduce_and": "and",
    "reduce_or": "or",
    "reduce_xor": "xor",
    "argmax": "max",
    "argmin": "min",
    "dot_general": "add",
}


Accumulate = Callable[[Value | None, Sequence[Value], Position], Value]
"""Given the total so far, if any, the elements of a term and its position: the new total."""

Sweep = Callable[[Monoid, Accumulate], Asking[Value]]
"""Accumulates all terms: one by one, in an inner loop, or across threads."""


def depends_on_order(node: Node) -> bool:
    """Whether it is a reduction that rounds, so that the order of its terms shows."""
    return _OPS.get(node.kind) in ("add", "mul") and dtypes.is_inexact(node.output.dtype)


@dataclass(frozen=True)
class Reduction:
    """A reduction as `finish(combine(term(x) for x in operand))`. A product has two operands."""

    node: Node

    @property
    def operand(self) -> Var:
        return self.node.inputs[0]

    @property
    def is_product(self) -> bool:
        return self.node.kind == "dot_general"

    @cached_property
    def reduced(self) -> tuple[tuple[int, ...], ...]:
        """For each input, its dimensions that the terms run along."""
        if self.is_product:
            return tuple(map(tuple, self.node.params["dimension_numbers"][0]))
        return (tuple(sorted(map(int, self.node.params["axes"]))),)

    @cached_property
    def kept(self) -> tuple[dict[int, int], ...]:
        """For each input, where its other dimensions are in the result."""
        batch = self.node.params["dimension_numbers"][1] if self.is_product else [()]
        free, found = itertools.count(len(batch[0])), []
        for var, reduced, shared in zip(self.node.inputs, self.reduced, batch, strict=True):
            own = (d for d in range(len(var.shape)) if d not in (*reduced, *shared))
            found.append({d: n for n, d in enumerate(shared)} | {d: next(free) for d in own})
        return tuple(found)

    @property
    def dims(self) -> tuple[int, ...]:
        return self.reduced[0]

    @property
    def extents(self) -> tuple[int, ...]:
        return tuple(self.operand.shape[d] for d in self.dims)

    @property
    def length(self) -> int:
        return math.prod(self.extents)

    def elements(self, position: Position, term: Position) -> list[Element]:
        """Those of one term of one result."""
        found = []
        for var, reduced, kept in zip(self.node.inputs, self.reduced, self.kept, strict=True):
            at = dict(zip(reduced, term, strict=True)) | {d: position[n] for d, n in kept.items()}
            found.append((var, tuple(at[d] for d in range(len(var.shape)))))
        return found

    @property
    def finds_index(self) -> bool:
        return self.node.kind.startswith("arg")

    @property
    def has_one_pass(self) -> bool:
        """An index shares a word with its value, unless that is 64 bits wide itself."""
        return not self.finds_index or self.operand.dtype.itemsize < 8

    @property
    def accumulator(self) -> np.dtype:
        if self.finds_index:
            return U64
        dtype = self.node.output.dtype if self.is_product else self.operand.dtype
        return F32 if dtypes.is_narrow(dtype) else dtype

    def monoid(self, values: Values) -> Monoid:
        name = "max" if self.finds_index else _OPS[self.node.kind]
        return monoid_of(values, name, self.accumulator)

    def term(self, values: Values, elements: Sequence[Value], term: Position) -> Value:
        if not self.finds_index:
            factors = [values.cast(x, self.accumulator) for x in elements]
            return values.apply("mul", *factors) if self.is_product else factors[0]
        # The greatest word has the best value and, among equals, the first index.
        rank = _rank(values, elements[0], descending=self.node.kind == "argmin")
        index = values.apply("not", values.index(term[0], U32))
        high = values.apply("shift_left", values.cast(rank, U64), values.const(32, U64))
        return values.apply("or", high, values.cast(index, U64))

    def finish(self, values: Values, total: Value) -> Value:
        if self.finds_index:
            total = values.apply("not", values.cast(total, U32))
        return values.cast(total, self.node.output.dtype)

    def result(self, values: Values, sweep: Sweep) -> Asking[Value]:
        """One element of the result, given a way to sweep over its terms."""

        def combined(
            monoid: Monoid, term: Callable[[Sequence[Value], Position], Value]
        ) -> Asking[Value]:
            def accumulate(total: Value | None, elements: Sequence[Value], at: Position) -> Value:
                if total and self.is_product and total.dtype in OPS["fma"].dtypes:
                    return values.apply(
                        "fma", *(values.cast(x, total.dtype) for x in elements), total
                    )
                new = term(elements, at)
                return values.apply(monoid.op, total, new) if total else new

            return sweep(monoid, accumulate)

        if self.has_one_pass:
            total = yield from combined(self.monoid(values), partial(self.term, values))
            return self.finish(values, total)
        extreme = monoid_of(values, _OPS[self.node.kind], self.operand.dtype)
        best = yield from combined(extreme, lambda elements, _: elements[0])
        earliest = monoid_of(values, "min", I64)

        def index_if_best(elements: Sequence[Value], term: Position) -> Value:
            (x,) = elements
            is_nan = values.apply("ne", x, x, dtype=BOOL)
            wins = values.apply("or", values.apply("eq", x, best, dtype=BOOL), is_nan)
            return values.select(wins, values.index(term[0], I64), earliest.identity)

        return values.cast((yield from combined(earliest, index_if_best)), self.node.output.dtype)

    def term_by_term(
        self,
        values: Values,
        position: Position,
        terms: Sequence[Position],
        adds_identity: bool = True,
        chains: int = 1,
    ) -> Sweep:
        """The sweep that is unrolled over some terms, which it cuts into so many `chains`."""

        def sweep(monoid: Monoid, accumulate: Accumulate) -> Asking[Value]:
            totals: dict[int, Value] = {}
            for number, term in enumerate(terms):
                chain = number * chains // len(terms)
                elements = yield from ask_all(self.elements(position, term))
                totals[chain] = accumulate(totals.get(chain), elements, term)
            total = values.by_halves(monoid, list(totals.values()))
            # Starting from the identity, as XLA does, makes a sum of negative zeros positive.
            has_zeros = self.node.kind == "reduce_sum" and dtypes.is_inexact(total.dtype)
            return (
                values.apply("add", total, monoid.identity)
                if has_zeros and adds_identity
                else total
            )

        return sweep


def terms_of(node: Node) -> int:
    """How many values a node reduces to one; 0 if it is no reduction."""
    return Reduction(node).length if family_of(node) is Family.REDUCTION else 0


def has_parts(node: Node) -> bool:
    """Whether it is a reduction that gives the same for the totals of parts of its terms."""
    is_plain = family_of(node) is Family.REDUCTION and node.kind.startswith("reduce_")
    is_as_written = node.eqn is not None and node.inputs == node.operands and not node.is_sharded
    return is_plain and is_as_written and not dtypes.is_narrow(node.output.dtype)


def monoid_of(values: Values, name: str, dtype: np.dtype) -> Monoid:
    identity: object
    if name in ("max", "min", "logaddexp"):
        if dtypes.kind(dtype) == "float":
            lowest, highest = -np.inf, np.inf
        elif dtype == BOOL:
            lowest, highest = False, True
        else:
            lowest, highest = ml_dtypes.iinfo(dtype).min, ml_dtypes.iinfo(dtype).max
        identity = np.array(highest if name == "min" else lowest, dtype)
    else:
        identity = {"mul": 1, "and": -1}.get(name, 0)
    return Monoid(OPS[name], values.const(identity, dtype))


def _rank(values: Values, x: Value, descending: bool) -> Value:
    """A uint32 that sorts as argmax or argmin does: zeros are equal, and a NaN beats all."""
    sign = values.const(1 << 31, U32)
    if dtypes.kind(x.dtype) != "float":
        signed = dtypes.kind(x.dtype) == "signed"
        rank = values.apply("xor", values.cast(x, U32), sign) if signed else values.cast(x, U32)
        return values.apply("not", rank) if descending else rank
    x, zero = values.cast(x, F32), values.const(0, F32)
    x = values.apply("sub" if descending else "add", zero, x)
    bits = values.apply("bitcast_convert_type", x, dtype=I32)
    negative = values.cast(values.apply("shift_right_arithmetic", bits, values.const(31, I32)), U32)
    rank = values.apply("xor", values.cast(bits, U32), values.apply("or", negative, sign))
    return values.select(values.apply("ne", x, x, dtype=BOOL), values.const(-1, U32), rank)


def _objection(node: Node) -> Refusal | None:
    reduction = Reduction(node)
    if reduction.operand.dtype not in OPS[_OPS[node.kind]].dtypes:
        return refusal(Cause.NO_FORM_FOR_DTYPE, dtype=reduction.operand.dtype)
    if reduction.finds_index and reduction.length >= 1 << 32:
        return refusal(Cause.ROW_TOO_LONG)
    result = node.output.dtype
    for source in (var.dtype for var in node.inputs if reduction.is_product):
        # Otherwise it matters whether the factors are cast, or their products, or the sum.
        widens = dtypes.kind(source) == dtypes.kind(result) and source.itemsize < result.itemsize
        if source != result and not (widens and result.itemsize >= 4):
            return refusal(Cause.CHANGES_DTYPE, source=source, result=result)
    return None


def _names_no_algorithm(precision: Any) -> bool:
    """An algorithm is a tuple too. A kernel's product is as precise as any `Precision` asks."""
    pair = precision if type(precision) is tuple else [precision]
    return all(each is None or isinstance(each, lax.Precision) for each in pair)


_PRODUCT = understands(
    "dimension_numbers preferred_element_type out_sharding", precision=_names_no_algorithm
)
_PLAIN = " ".join(kind for kind in _OPS if kind.startswith("reduce_"))


@rule(_PLAIN, Family.REDUCTION, understands("axes out_sharding"), 1, _objection)
@rule("argmax argmin", Family.REDUCTION, understands("axes index_dtype"), 1, _objection)
@rule("dot_general", Family.REDUCTION, _PRODUCT, 1, _objection)
def _unrolled(values: Values, node: Node, out: Var, position: Position) -> Asking[Value]:
    reduction = Reduction(node)
    terms = all_positions(reduction.extents)
    return reduction.result(values, reduction.term_by_term(values, position, terms))
