"""The generator's three stages, for the body of one device function."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

from jaxfuse.codegen import statements as s
from jaxfuse.codegen.lowering.body import lower
from jaxfuse.codegen.passes import optimize
from jaxfuse.codegen.printer import print_body
from jaxfuse.ir.plan import Plan
from jaxfuse.ir.values import Buffer
from jaxfuse.launch.schedule import Schedule, Spread


class Function(NamedTuple):
    body: str
    shared_bytes: int


def write_function(
    plan: Plan,
    schedule: Schedule,
    resized: Spread | None = None,
    in_place: Mapping[Buffer, Buffer] = MappingProxyType({}),
) -> Function:
    statements = optimize(lower(plan, schedule, resized, in_place), plan, schedule)
    allocated = (x for x in statements if isinstance(x, s.Allocate))
    ends = (
        x.home.offset + x.array.size * x.array.dtype.itemsize
        for x in allocated
        if isinstance(x.home, s.Shared)
    )
    return Function(print_body(statements), max(ends, default=0))
