"""Leaves a loop to XLA where its kernel would be the slower.

XLA pays for launches and for state in memory on every step, but it spreads each step over the
whole GPU and gives products to the tensor cores. A kernel loses when few threads get all the work,
when it repeats work in many, or when what it keeps outgrows the registers. The rates are rough
ones for an H100. XLA's are at the low end of what was measured, so a close call goes to XLA.
"""

from jaxfuse.ir.plan import WHILE_STEPS, Const, Plan, innermost_step
from jaxfuse.planner.graph.nodes import Node, Refusal, Var
from jaxfuse.planner.loops.body import Body
from jaxfuse.planner.rules import RULES, Family

# In microseconds.
XLA_STEP = 6.0
XLA_LAUNCH = 1.5  # for each product and reduction, which is a kernel of its own
THREAD_INSTRUCTION = 1e-3
THREAD_SPILL = 1e-2  # to reread one value, in a thread that has no other warp to hide it behind
GPU_INSTRUCTION = 1 / 3e7
BYTE = 1 / 3e6

REGISTERS = 224  # of a thread, for values that live from one step to the next


def check_profit(plan: Plan, written: Body) -> None:
    """`written` is the loop as the user has it, with its sums in place."""
    in_one_thread = plan.work / plan.size * THREAD_INSTRUCTION
    in_all_threads = plan.work * GPU_INSTRUCTION
    kept, spills = _spills(plan)
    if max(in_one_thread, in_all_threads) + spills <= _xla_time(written):
        return
    nodes = [node for body in written.nested() for node in body.nodes]
    product = max((n for n in nodes if n.kind == "dot_general"), key=_operand_size, default=None)
    if spills > max(in_one_thread, in_all_threads):
        raise Refusal(f"each lane would keep {kept} values, more than fit in registers", product)
    if in_one_thread > in_all_threads:
        raise Refusal("one thread would do work that XLA spreads over many", product)
    raise Refusal("its lanes would repeat work that XLA does once or on tensor cores", product)


def _operand_size(node: Node) -> int:
    return sum(var.size for var in node.inputs)


def _spills(plan: Plan) -> tuple[int, float]:
    """How many values a thread keeps through its loops, and the time to reread the excess."""
    in_loops = [value for value in plan.values if innermost_step(value.axes)]
    hoisted = {
        operand
        for value in in_loops
        for operand in value.operands
        if not innermost_step(operand.axes) and not isinstance(operand, Const)
    }
    kept = [*hoisted, *(carry for loop in plan.loops for carry in loop.carries)]
    excess = sum(max(value.dtype.itemsize, 4) for value in kept) - 4 * REGISTERS
    most = max((plan.repeats(loop.step.axes) for loop in plan.loops), default=0)
    return len(kept), max(excess, 0) * most * max(plan.size * BYTE, THREAD_SPILL / 4)


def _xla_time(body: Body) -> float:
    rewritten = [state.current for state in body.states if not body.updates_of(state)]
    moved: list[Var] = [*rewritten, *rewritten, *body.stacked.values()]
    step = XLA_STEP + sum(map(_xla_time, body.inner()))
    for node in body.nodes:
        if rule := RULES.get(node.kind):
            step += node.output.size * rule.cost(node) * GPU_INSTRUCTION
            if rule.family is Family.REDUCTION:
                step += XLA_LAUNCH
                moved += [*node.inputs, node.output]
    return (body.length or WHILE_STEPS) * (step + sum(var.nbytes for var in moved) * BYTE)
