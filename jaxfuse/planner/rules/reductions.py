"""Reductions: what each one accumulates, and short ones written out, as in a loop's body."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

import ml_dtypes
import numpy as np

from jaxfuse.ir import dtypes
from jaxfuse.ir.affine import Affine, Position, along
from jaxfuse.ir.dtypes import BOOL, F32, F64, I32, I64, U32, U64
from jaxfuse.ir.ops import OPS
from jaxfuse.ir.plan import Monoid, Value, axes_of
from jaxfuse.planner import limits
from jaxfuse.planner.graph.nodes import Node, Refusal, Var
from jaxfuse.planner.rules.table import Asking, Family, rule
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
}
Across = Callable[[Monoid, Sequence[Value]], Value]


@dataclass(frozen=True)
class Reduction:
    """A reduction as `finish(combine(term(x) for x in operand))`."""

    node: Node

    @property
    def operand(self) -> Var:
        return self.node.inputs[0]

    @property
    def dims(self) -> tuple[int, ...]:
        return tuple(sorted(map(int, self.node.params["axes"])))

    @property
    def length(self) -> int:
        return math.prod(self.operand.shape[d] for d in self.dims)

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
        return F32 if dtypes.is_narrow(self.operand.dtype) else self.operand.dtype

    def monoid(self, values: Values) -> Monoid:
        name = "max" if self.finds_index else _OPS[self.node.kind]
        return _monoid(values, name, self.accumulator)

    def term(self, values: Values, x: Value, position: Position) -> Value:
        if not self.finds_index:
            return values.cast(x, self.accumulator)
        # The greatest word has the best value and, among equals, the first index.
        rank = _rank(values, x, descending=self.node.kind == "argmin")
        index = values.apply("not", values.index(position[self.dims[0]], U32))
        high = values.apply("shift_left", values.cast(rank, U64), values.const(32, U64))
        return values.apply("or", high, values.cast(index, U64))

    def finish(self, values: Values, total: Value) -> Value:
        if self.finds_index:
            total = values.apply("not", values.cast(total, U32))
        return values.cast(total, self.node.output.dtype)

    def result(
        self, values: Values, items: Sequence[tuple[Value, Position]], across: Across
    ) -> Value:
        """The whole reduction, given the elements and the way to combine them."""
        if self.has_one_pass:
            terms = [self.term(values, x, position) for x, position in items]
            return self.finish(values, across(self.monoid(values), terms))
        elements = [x for x, _ in items]
        best = across(_monoid(values, _OPS[self.node.kind], self.operand.dtype), elements)
        earliest, indices = _monoid(values, "min", I64), []
        for x, position in items:
            is_nan = values.apply("ne", x, x, dtype=BOOL)
            wins = values.apply("or", values.apply("eq", x, best, dtype=BOOL), is_nan)
            index = values.index(position[self.dims[0]], I64)
            indices.append(values.select(wins, index, earliest.identity))
        return values.cast(across(earliest, indices), self.node.output.dtype)


def _monoid(values: Values, name: str, dtype: np.dtype) -> Monoid:
    identity: object
    if name in ("max", "min"):
        if dtypes.kind(dtype) == "float":
            lowest, highest = -np.inf, np.inf
        elif dtype == BOOL:
            lowest, highest = False, True
        else:
            lowest, highest = ml_dtypes.iinfo(dtype).min, ml_dtypes.iinfo(dtype).max
        identity = np.array(lowest if name == "max" else highest, dtype)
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


def _objection(node: Node) -> str | None:
    reduction = Reduction(node)
    if reduction.operand.dtype not in OPS[_OPS[node.kind]].dtypes:
        return f"{node.primitive} has no kernel form for {reduction.operand.dtype.name}"
    if reduction.finds_index and reduction.length >= 1 << 32:
        return "its row has 2**32 elements or more"
    return None


def _written_out(extents: Sequence[int]) -> list[list[Affine]]:
    if math.prod(extents) > limits.UNROLLED_TERMS:
        raise Refusal(f"it sums more than {limits.UNROLLED_TERMS} terms on every step")
    return [[Affine(k) for k in range(n)] for n in extents]


@rule(" ".join(_OPS), Family.REDUCTION, "axes index_dtype out_sharding", 1, _objection)
def _reduce_term_by_term(values: Values, node: Node, out: Var, position: Position) -> Asking[Value]:
    """`row`, set by the analysis of the loop, is a dimension that is spread over threads."""
    reduction = Reduction(node)
    spread_dim, row = node.params.get("row", (None, None))
    local = [d for d in reduction.dims if d != spread_dim]
    extents = [reduction.operand.shape[d] for d in local]
    choices = dict(zip(local, _written_out(extents), strict=True))
    if row:
        if row in axes_of(position):
            raise Refusal("it mixes the values of a lane in more ways than a sum")
        choices[spread_dim] = [along(row)]
    kept, items = iter(position), []
    dims = range(len(reduction.operand.shape))
    for at in itertools.product(*(choices.get(d) or [next(kept)] for d in dims)):
        items.append(((yield reduction.operand, at), at))

    def across(monoid: Monoid, terms: Sequence[Value]) -> Value:
        total = reduce(lambda a, b: values.apply(monoid.op, a, b), terms)
        if row:
            return values.reduce(monoid, total, [row])
        # Starting from the identity, as XLA does, makes a sum of negative zeros positive.
        has_zeros = monoid.op is OPS["add"] and dtypes.kind(total.dtype) in ("float", "complex")
        return values.apply("add", total, monoid.identity) if has_zeros else total

    return reduction.result(values, items, across)


def _plain_product(node: Node) -> str | None:
    precision = node.params["precision"]
    if precision is not None and not isinstance(precision, tuple):
        return "it asks for a particular algorithm"
    return "it multiplies booleans" if node.output.dtype == BOOL else None


@rule(
    "dot_general",
    Family.REDUCTION,
    "dimension_numbers precision preferred_element_type out_sharding",
    objection=_plain_product,
)
def _dot_in_loop(values: Values, node: Node, out: Var, position: Position) -> Asking[Value]:
    contracted, batch = node.params["dimension_numbers"]
    dtype, total = F32 if dtypes.is_narrow(out.dtype) else out.dtype, None
    for term in itertools.product(*_written_out([node.inputs[0].shape[d] for d in contracted[0]])):
        free, factors = iter(position[len(batch[0]) :]), []
        for var, summed, shared in zip(node.inputs, contracted, batch, strict=True):
            given = dict(zip([*summed, *shared], [*term, *position], strict=False))
            at = tuple(given[d] if d in given else next(free) for d in range(len(var.shape)))
            factors.append(values.cast((yield var, at), dtype))
        if total is not None and dtype in (F32, F64):
            total = values.apply("fma", *factors, total)
        else:
            product = values.apply("mul", *factors)
            total = product if total is None else values.apply("add", total, product)
    assert total is not None
    return values.cast(total, out.dtype)
