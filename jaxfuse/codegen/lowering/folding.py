"""Folds what unrolling has made constant, so that passes see constant indices and no dead selects.

Floats are left to the compiler: NumPy's functions do not round as the GPU's do.
"""

from collections.abc import Sequence

from jaxfuse.codegen import statements as s
from jaxfuse.ir.dtypes import BOOL, is_exact
from jaxfuse.ir.ops import OPS
from jaxfuse.ir.values import Apply


def folded(value: Apply, operands: Sequence[s.Operand]) -> s.Operand | None:
    op, literals = value.op, [x for x in operands if isinstance(x, s.Literal)]
    if not literals or op is not OPS.get(op.name):
        return None
    if op.name == "select" and isinstance(operands[0], s.Literal):
        return operands[2] if operands[0] == s.TRUE else operands[1]
    if op.name in ("and", "or") and value.dtype == BOOL:
        known, other = operands if operands[0] is literals[0] else reversed(operands)
        return other if (known == s.TRUE) == (op.name == "and") else known
    dtypes = value.dtype, *(literal.dtype for literal in literals)
    if len(literals) < len(operands) or not all(map(is_exact, dtypes)):
        return None
    return s.Literal.of(op.evaluate(value.dtype, *(x.scalar for x in literals)).flat[0])
