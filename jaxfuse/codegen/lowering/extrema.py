"""Hides the integer minima and maxima of a loop's step from NVRTC's optimizer.

It seeks a closed form for a chain of them, which for an edit distance takes forty times as long as
all the rest. A clamp to a literal stays in view, since its range simplifies addresses.
"""

from dataclasses import replace

from jaxfuse.ir.dtypes import is_integer
from jaxfuse.ir.ops import OPS, Op
from jaxfuse.ir.values import Apply, Const, innermost_step

_OPAQUE = {op: replace(op, cuda=f"jf::ptx::opaque({op.cuda})") for op in (OPS["min"], OPS["max"])}


def op_to_emit(value: Apply) -> Op:
    if value.op not in _OPAQUE or not is_integer(value.dtype) or not innermost_step(value.axes):
        return value.op
    is_clamp = any(isinstance(argument, Const) for argument in value.arguments)
    return value.op if is_clamp else _OPAQUE[value.op]
