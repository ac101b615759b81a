"""Lets an output take over an input's buffer where that is safe and saves a copy or memory.

An alias is compulsory: if XLA still needs the input, it copies it first. So a buffer is only taken
when it is ours to take and every other reader has finished.
"""

from collections.abc import Sequence

from jaxfuse.ir.affine import Step
from jaxfuse.ir.plan import Buffer, Fold, Plan, Store
from jaxfuse.planner import support
from jaxfuse.planner.cost import Setting
from jaxfuse.planner.cuts import wanted_from
from jaxfuse.planner.graph import Graph, Var
from jaxfuse.planner.steps import KernelStep, ProgramStep


def choose_aliases(graph: Graph, steps: Sequence[ProgramStep], setting: Setting) -> None:
    heirs = _heirs(graph, setting)
    promised = set(heirs.values())
    returned = {wanted_from(var, None) for var in graph.outputs}
    maker = {var: number for number, step in enumerate(steps) for var in step.results}
    readers: dict[Var, set[int]] = {}
    done_before: list[int] = []  # for each step, one bit for itself and each step that it needs
    for number, step in enumerate(steps):
        done_before.append(1 << number)
        for var in step.operands:
            readers.setdefault(var, set()).add(number)
            done_before[number] |= done_before[maker[var]] if var in maker else 0

    def dies_in(var: Var, number: int) -> bool:
        return var not in returned and all(
            done_before[number] >> reader & 1 and _makes_new_buffers(steps[reader])
            for reader in readers[var]
        )

    for number, step in enumerate(steps):
        if not isinstance(step, KernelStep):
            continue
        var_of = {var.buffer: var for var in (*step.operands, *step.results)}
        plans_reading: dict[Buffer, list[Plan]] = {}
        for plan in step.kernel.plans:
            for buffer in plan.inputs:
                plans_reading.setdefault(buffer, []).append(plan)
        taken: set[Buffer] = set()
        for buffer, (plan, *others) in plans_reading.items():
            var = var_of[buffer]
            if others or not dies_in(var, number):
                continue
            if var in heirs:
                candidates = [out for out in plan.outputs if var_of[out] is heirs[var]]
            elif var in maker and _makes_new_buffers(steps[maker[var]]):
                candidates = [out for out in plan.outputs if var_of[out] not in promised]
            else:
                continue
            for out in candidates:
                if (
                    out not in taken
                    and _same_type(var, var_of[out])
                    and _is_safe(plan, buffer, out)
                ):
                    step.kernel.in_place[buffer] = out
                    taken.add(out)
                    break


def _heirs(graph: Graph, setting: Setting) -> dict[Var, Var]:
    """The output that each donated input goes to: as in `jax.jit`, the first of its type."""
    given = {graph.inputs[i]: output for i, output in setting.reusable}
    heirs = {var: graph.outputs[output] for var, output in given.items() if output is not None}
    waiting: dict[object, list[Var]] = {}
    for var in reversed(graph.outputs):
        waiting.setdefault((var.shape, var.dtype), []).append(var)
    for var in graph.inputs:
        unpaired = var not in heirs and (var in given or var in graph.donated)
        if unpaired and (outputs := waiting.get((var.shape, var.dtype))):
            heirs[var] = outputs.pop()
    return heirs


def _same_type(a: Var, b: Var) -> bool:
    dtype_a, dtype_b = (getattr(var.aval, "dtype", var.dtype) for var in (a, b))
    return a.shape == b.shape and dtype_a == dtype_b


def _makes_new_buffers(step: ProgramStep) -> bool:
    """Other operations may hand on their operand's buffer, which then lives longer than it seems."""
    return isinstance(step, KernelStep) or step.node.kind in support.MATRIX_PRODUCTS


def _is_safe(plan: Plan, source: Buffer, target: Buffer) -> bool:
    """Each element must be read only by the thread that writes it, and no later than that."""
    stores = [store for store in plan.stores if store.buffer is target]
    domain = {*plan.lanes, *plan.row}
    if any(isinstance(store, Fold) or not domain <= store.axes for store in stores):
        return False
    if any(load.buffer is target for load in plan.loads) or len({_steps(s) for s in stores}) > 1:
        return False
    written = {store.offset for store in stores}
    loads = [load for load in plan.loads if load.buffer is source]
    return all(load.offset in written and not load.guards for load in loads)


def _steps(store: Store) -> frozenset[Step]:
    return frozenset(axis for axis in store.axes if isinstance(axis, Step))
