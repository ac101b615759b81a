"""The passes along a row that a plan's reductions take, where one needs the result of another."""

from jaxfuse.ir.plan import Load, Plan, Reduce, Value, postorder


def phases(plan: Plan) -> dict[Reduce, int]:
    """For each reduction, how many others must finish before it, one after another."""
    depth: dict[Value, int] = {}
    for value in plan.values:
        below = (depth[operand] + isinstance(operand, Reduce) for operand in value.operands)
        depth[value] = max(below, default=0)
    return {reduction: depth[reduction] for reduction in plan.reductions}


def passes_over_memory(plan: Plan) -> int:
    """How many sweeps along the row would load from it, if none kept anything for the next."""
    row = frozenset(plan.row)

    def along_row(value: Value) -> bool:
        return bool(value.axes & row)

    sweeps: dict[int | None, list[Value]] = {None: [s.value for s in plan.stores if s.axes & row]}
    for reduction, phase in phases(plan).items():
        sweeps.setdefault(phase, []).append(reduction.operand)
    return sum(
        any(isinstance(value, Load) and along_row(value) for value in postorder(roots, along_row))
        for roots in sweeps.values()
    )
