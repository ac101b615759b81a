"""Running results, such as `cumsum`. A loop computes each as a phase, all elements together."""

from dataclasses import dataclass

import numpy as np

from jaxfuse.ir import dtypes
from jaxfuse.ir.affine import Affine, Position
from jaxfuse.ir.dtypes import F32
from jaxfuse.ir.ops import OPS
from jaxfuse.ir.values import Monoid, Value
from jaxfuse.planner.graph.nodes import Node, Var
from jaxfuse.planner.refusal import Cause, Refusal, refusal
from jaxfuse.planner.rules.parameters import understands
from jaxfuse.planner.rules.reductions import monoid_of
from jaxfuse.planner.rules.table import Asking, Family, rule
from jaxfuse.planner.rules.values import Values

RUNNING = {
    "cumsum": "add",
    "cumprod": "mul",
    "cummax": "max",
    "cummin": "min",
    "cumlogsumexp": "logaddexp",
}
"""The op that each kind combines its terms with."""


@dataclass(frozen=True)
class Running:
    node: Node

    @property
    def operand(self) -> Var:
        return self.node.inputs[0]

    @property
    def axis(self) -> int:
        return int(self.node.params["axis"])

    @property
    def reverse(self) -> bool:
        return bool(self.node.params["reverse"])

    @property
    def length(self) -> int:
        return self.operand.shape[self.axis]

    @property
    def accumulator(self) -> np.dtype:
        """Term by term, a bfloat16 sum of ones would stop at 256."""
        return F32 if dtypes.is_narrow(self.operand.dtype) else self.operand.dtype

    def monoid(self, values: Values) -> Monoid:
        return monoid_of(values, RUNNING[self.node.kind], self.accumulator)

    def moved(self, position: Position, coordinate: Affine) -> Position:
        """Another element of the same sequence."""
        return (*position[: self.axis], coordinate, *position[self.axis + 1 :])


def _objection(node: Node) -> Refusal | None:
    has_form = node.output.dtype in OPS[RUNNING[node.kind]].dtypes
    return None if has_form else refusal(Cause.NO_FORM_FOR_DTYPE, dtype=node.output.dtype)


def _cost(node: Node) -> int:
    return 2 * OPS[RUNNING[node.kind]].cost


@rule(" ".join(RUNNING), Family.RUNNING, understands("axis reverse"), _cost, _objection)
def _term_by_term(values: Values, node: Node, out: Var, position: Position) -> Asking[Value]:
    """One element by itself, for the analyses that evaluate a few."""
    running = Running(node)
    monoid, own = running.monoid(values), position[running.axis]
    total: Value = monoid.identity
    for k in reversed(range(running.length)) if running.reverse else range(running.length):
        term = yield running.operand, running.moved(position, Affine(k))
        combined = values.apply(monoid.op, total, values.cast(term, total.dtype))
        total = values.select(
            values.holds([k - own if running.reverse else own - k]), combined, total
        )
    return values.cast(total, out.dtype)
