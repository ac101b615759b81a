"""The passes along a row that a plan's reductions take, where one needs the result of another."""

from jaxfuse.ir.plan import Plan
from jaxfuse.ir.values import Load, Reduce, Value, postorder


def sweep_numbers(plan: Plan) -> dict[Reduce, int]:
    """For each reduction, how many others must finish before it, one after another."""
    depth: dict[Value, int] = {}
    for value in plan.values:
        below = (depth[operand] + isinstance(operand, Reduce) for operand in value.operands)
        depth[value] = max(below, default=0)
    return {reduction: depth[reduction] for reduction in plan.reductions}


def sweeps(plan: Plan) -> list[list[Value]]:
    """What each pass computes along the row, if none keeps anything for the next."""
    row = frozenset(plan.row)

    def along_row(value: Value) -> bool:
        return bool(value.axes & row)

    roots: dict[int | None, list[Value]] = {}
    for reduction, number in sweep_numbers(plan).items():
        roots.setdefault(number, []).append(reduction.operand)
    roots[None] = [value for store in plan.stores for value in store.operands]
    return [list(filter(along_row, postorder(each, along_row))) for each in roots.values()]


def passes_over_memory(plan: Plan) -> int:
    """How many sweeps along the row would load from it, if none kept anything for the next."""
    return sum(any(isinstance(value, Load) for value in sweep) for sweep in sweeps(plan))
