"""Lets an output take over an input's buffer where that is safe and saves a copy or memory.

An alias is compulsory: if XLA still needs the input, it copies it first. So a buffer is only taken
when it is ours to take and every other reader has finished.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

from jaxfuse.ir.hierarchy import Scope
from jaxfuse.ir.plan import Plan
from jaxfuse.ir.values import Buffer, Partial, steps_in
from jaxfuse.planner.graph import kinds
from jaxfuse.planner.graph.nodes import Graph, Var
from jaxfuse.planner.read.support import wanted_from
from jaxfuse.planner.sequence.steps import KernelStep, ProgramStep
from jaxfuse.planner.setting import Setting


def choose_aliases(graph: Graph, steps: Sequence[ProgramStep], setting: Setting) -> None:
    targets = _donation_targets(graph, setting)
    promised = set(targets.values())
    returned = {wanted_from(var, None) for var in graph.outputs}
    temporaries = {var for step in steps if _makes_new_buffers(step) for var in step.results}

    def may_take(result: Var, operand: Var) -> bool:
        if operand in targets:
            return result is targets[operand]
        return operand in temporaries and result not in promised

    for step, dying in _dying_operands(steps):
        var_of = {var.buffer: var for var in (*step.operands, *step.results)}
        readers = Counter(buffer for plan in step.kernel.plans for buffer in plan.inputs)
        for plan in step.kernel.plans:
            free = [var_of[buffer] for buffer in plan.outputs]
            for operand in (var_of[buffer] for buffer in plan.inputs if readers[buffer] == 1):
                if operand not in dying or operand in returned:
                    continue
                for result in free:
                    fits = may_take(result, operand) and _same_type(operand, result)
                    if fits and _is_safe(plan, operand.buffer, result.buffer):
                        step.kernel.in_place[operand.buffer] = result.buffer
                        free.remove(result)
                        break


def _dying_operands(steps: Sequence[ProgramStep]) -> Iterator[tuple[KernelStep, set[Var]]]:
    """Each kernel, with the operands whose other readers it needs, and so is sure to run after."""
    readers: dict[Var, list[int]] = {}
    for number, step in enumerate(steps):
        for var in step.operands:
            readers.setdefault(var, []).append(number)
    ancestry: dict[Var, int] = {}  # of each live array: one bit for each step that it needs
    for number, step in enumerate(steps):
        done = 1 << number
        for var in step.operands:
            done |= ancestry.get(var, 0)

        def has_let_go(reader: int, done: int = done) -> bool:
            return bool(done >> reader & 1) and _makes_new_buffers(steps[reader])

        last_read = [var for var in step.operands if readers[var][-1] == number]
        if isinstance(step, KernelStep):
            yield step, {var for var in last_read if all(map(has_let_go, readers[var]))}
        for var in last_read:
            ancestry.pop(var, None)
        ancestry.update((var, done) for var in step.results if var in readers)


def _donation_targets(graph: Graph, setting: Setting) -> dict[Var, Var]:
    """The output that each donated input goes to: as in `jax.jit`, the first of its type."""
    given = {graph.inputs[i]: output for i, output in setting.reusable}
    targets = {var: graph.outputs[output] for var, output in given.items() if output is not None}
    waiting: dict[object, list[Var]] = {}
    for var in reversed(graph.outputs):
        waiting.setdefault((var.shape, var.dtype), []).append(var)
    for var in graph.inputs:
        unpaired = var not in targets and (var in given or var in graph.donated)
        if unpaired and (outputs := waiting.get((var.shape, var.dtype))):
            targets[var] = outputs.pop()
    return targets


def _same_type(a: Var, b: Var) -> bool:
    dtype_a, dtype_b = (getattr(var.aval, "dtype", var.dtype) for var in (a, b))
    return a.shape == b.shape and dtype_a == dtype_b


def _makes_new_buffers(step: ProgramStep) -> bool:
    """Other operations may hand on an operand's buffer, which then lives longer than it seems."""
    return isinstance(step, KernelStep) or step.node.kind in kinds.MATRIX_PRODUCTS


def _is_safe(plan: Plan, source: Buffer, target: Buffer) -> bool:
    """Each element must be read only by the threads that have it, and before it is written.

    In a team that can be several threads, and a barrier then keeps the order.
    """
    stores = [store for store in plan.stores if store.buffer is target]
    loads = [load for load in plan.loads if load.buffer is source]
    domain = {*plan.lanes, *(() if plan.team else plan.row)}
    if any(isinstance(store, Partial) or not domain <= store.axes for store in stores):
        return False
    if any(load.buffer is target for load in plan.loads):
        return False
    if plan.scope is Scope.GRID and any(steps_in(store.axes) for store in stores):
        return False  # that barrier would cost more than the memory is worth
    in_one_loop = len({steps_in(x.axes) for x in stores} | {steps_in(x.axes) for x in loads}) == 1
    written = {(store.offset, store.guards) for store in stores}
    return in_one_loop and all((load.offset, load.guards) in written for load in loads)
