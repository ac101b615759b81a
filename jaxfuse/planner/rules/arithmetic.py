"""Elementwise operations: the rows of the op table, and those that expand into them."""

from collections.abc import Sequence

from jaxfuse.ir import dtypes
from jaxfuse.ir.affine import Position
from jaxfuse.ir.dtypes import BOOL, F32, I32
from jaxfuse.ir.ops import HALF_POWERS, OPS, Op
from jaxfuse.ir.values import Const, Value
from jaxfuse.planner.graph import kinds
from jaxfuse.planner.graph.nodes import Node, Var, constant_in
from jaxfuse.planner.refusal import Cause, Refusal, refusal
from jaxfuse.planner.rules.parameters import is_none, understands
from jaxfuse.planner.rules.table import Asking, Family, operands_at, rule
from jaxfuse.planner.rules.values import Values

_ROUNDING = ("round_away", "round_even")  # in the order of lax.RoundingMethod


def _op(node: Node) -> Op:
    if node.kind == "round":
        return OPS[_ROUNDING[node.params["rounding_method"]]]
    if node.kind == "pow" and node.output.dtype == node.inputs[1].dtype == F32:
        exponent = constant_in(node.inputs[1])
        return HALF_POWERS.get(0 if exponent is None else exponent.item(), OPS["pow"])
    return node.params.get("op") or OPS["add" if node.kind == "add_any" else node.kind]


def _objection(node: Node) -> Refusal | None:
    source, result = node.inputs[-1].dtype, node.output.dtype
    if source not in _op(node).dtypes:
        return refusal(Cause.NO_FORM_FOR_DTYPE, dtype=source)
    widens = node.kind == "bitcast_convert_type" and source.itemsize != result.itemsize
    if widens or (node.params.get("out_dtype") is not None and source != result):
        return refusal(Cause.CHANGES_DTYPE, source=source, result=result)
    return None


def _cost(node: Node) -> int:
    last = node.inputs[-1]
    return _op(node).cost_in(last.dtype, constant_in(last) is not None)


def _from_table(values: Values, node: Node, out: Var, position: Position) -> Asking[Value]:
    op, operands = _op(node), (yield from operands_at(node, position))
    return values.apply(op, *operands[: op.arity], dtype=out.dtype)


_PARAMETERS = {
    "convert_element_type": understands("new_dtype weak_type sharding"),
    "bitcast_convert_type": understands("new_dtype"),
    "conj": understands("input_dtype"),
    "mul": understands("out_dtype"),
    "round": understands(rounding_method=lambda method: method in range(len(_ROUNDING))),
    kinds.CUSTOM_OP: understands("op reference"),
}
# The ops that only other rules expand into.
_HELPERS = {"select", "threefry", "reduce_precision", "logaddexp", *_ROUNDING}
for _kind in {*OPS, "add_any", *_PARAMETERS} - _HELPERS:
    _params = _PARAMETERS.get(_kind, understands(accuracy=is_none))
    rule(_kind, Family.ARITHMETIC, _params, _cost, _objection)(_from_table)


@rule("contracted", Family.ARITHMETIC, None, cost=2)
def _contracted(values: Values, node: Node, out: Var, position: Position) -> Asking[Value]:
    a, b, c = yield from operands_at(node, position)
    a = values.apply("neg", a) if node.params["negate_product"] else a
    c = values.apply("neg", c) if node.params["negate_addend"] else c
    return values.apply("fma", a, b, c)


def _real_only(node: Node) -> Refusal | None:
    real = dtypes.kind(node.output.dtype) == "float"
    return None if real else refusal(Cause.NO_FORM_FOR_DTYPE, dtype=node.output.dtype)


@rule(
    "reduce_precision", Family.ARITHMETIC, understands("exponent_bits mantissa_bits"), 6, _real_only
)
def _reduce_precision(values: Values, node: Node, out: Var, position: Position) -> Asking[Value]:
    (x,) = yield from operands_at(node, position)
    bits = (values.const(node.params[name], I32) for name in ("exponent_bits", "mantissa_bits"))
    return values.apply("reduce_precision", x, *bits, dtype=out.dtype)


@rule(
    "integer_pow", Family.ARITHMETIC, understands("y"), lambda node: 2 + 10 * (node.params["y"] < 0)
)
def _integer_pow(values: Values, node: Node, out: Var, position: Position) -> Asking[Value]:
    """By repeated squaring, in the order that JAX multiplies in, so that it rounds alike."""
    (base,) = yield from operands_at(node, position)
    one, power = values.const(1, out.dtype), None
    for bit in reversed(f"{abs(node.params['y']):b}"):
        if bit == "1":
            power = base if power is None else values.apply("mul", power, base)
        base = values.apply("mul", base, base)
    return values.apply("div", one, power or one) if node.params["y"] < 0 else power or one


@rule(
    "polynomial",
    Family.ARITHMETIC,
    understands("unroll"),
    lambda node: len(node.inputs),
    _real_only,
)
def _polynomial(values: Values, node: Node, out: Var, position: Position) -> Asking[Value]:
    x, *coefficients = yield from operands_at(node, position)
    total = coefficients.pop()
    for coefficient in reversed(coefficients):
        if out.dtype in OPS["fma"].dtypes:
            total = values.apply("fma", total, x, coefficient)
        else:
            total = values.apply("add", values.apply("mul", total, x), coefficient)
    return total


@rule("select_n", Family.ARITHMETIC, cost=lambda node: len(node.inputs) - 2)
def _select_n(values: Values, node: Node, out: Var, position: Position) -> Asking[Value]:
    which, *cases = yield from operands_at(node, position)
    return choose(values, which, cases)


def choose(values: Values, which: Value, cases: Sequence[Value]) -> Value:
    """`cases[which]`, with `which` clamped."""
    if which.dtype == BOOL:
        return values.select(which, cases[-1], cases[0])
    if isinstance(which, Const):
        return cases[min(max(int(which.scalar), 0), len(cases) - 1)]
    chosen = cases[0]
    for number, case in enumerate(cases[1:], 1):
        reached = values.apply("ge", which, values.const(number, which.dtype), dtype=BOOL)
        chosen = values.select(reached, case, chosen)
    return chosen


@rule("iota", Family.ARITHMETIC, understands("dtype shape dimension sharding"), cost=1)
def _iota(values: Values, node: Node, out: Var, position: Position) -> Asking[Value]:
    yield from ()
    coordinate = position[node.params["dimension"]]
    if dtypes.is_integer(out.dtype):
        return values.index(coordinate, out.dtype)
    counter = I32 if max(out.shape) < 1 << 31 else dtypes.I64
    return values.cast(values.index(coordinate, counter), out.dtype)
