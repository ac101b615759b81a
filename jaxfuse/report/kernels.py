"""Turns the planner's kernels into records."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

from jaxfuse.codegen.kernel import generate
from jaxfuse.ir.gpu import Gpu
from jaxfuse.ir.keys import kernel_key
from jaxfuse.ir.plan import Kernel
from jaxfuse.ir.printer import format_kernel
from jaxfuse.ir.values import Apply, Buffer, Partial, Reduce, extent_of
from jaxfuse.launch.choose import choose_schedules
from jaxfuse.launch.schedule import Schedule
from jaxfuse.planner.graph.loops import LoopNode
from jaxfuse.planner.graph.nodes import Node, Var
from jaxfuse.planner.mapping.mapping import MappedLoop
from jaxfuse.planner.rules import MOVES, family_of
from jaxfuse.planner.sequence.steps import KernelStep
from jaxfuse.report.mappings import storage_words, team_words
from jaxfuse.report.records import KernelReport, Launch


class _Generated(NamedTuple):
    launch: Launch
    source: str
    plan: str
    schedule: Schedule  # of the first plan


class Describer:
    """Describes kernels for one GPU. Those of repeated layers are generated only once."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self._generated: dict[Hashable, _Generated] = {}

    def describe(self, step: KernelStep, inside: str) -> KernelReport:
        kernel, key = step.kernel, kernel_key(step.kernel)
        if key not in self._generated:
            self._generated[key] = self._generate(kernel)
        launch, source, plan, schedule = self._generated[key]
        loop = next((node for node in step.nodes if isinstance(node, MappedLoop)), None)
        moved = _bytes_moved(kernel)
        return KernelReport(
            name=kernel.name,
            ops=tuple(dict.fromkeys(_op_names(kernel))),
            operands=tuple(map(_type_of, step.operands)),
            results=tuple(map(_type_of, step.results)),
            in_place=tuple(kernel.aliases.items()),
            bytes_moved=moved,
            bytes_saved=max(_bytes_unfused(step) - moved, 0),
            launch=launch,
            lines=tuple(dict.fromkeys(filter(None, (n.line for n, _ in _runs(step.nodes))))),
            inside=inside,
            plan=plan,
            source=source,
            team=team_words(loop) if loop else "",
            storage=storage_words(loop, kernel.plans[0], schedule) if loop else "",
        )

    def _generate(self, kernel: Kernel) -> _Generated:
        schedules = choose_schedules(kernel, self.gpu)
        code = generate(kernel, schedules)
        counts = Counter(schedule.describe() for schedule in schedules)
        launch = Launch(
            grid=code.grid[0],
            block=code.block[0],
            vector_width=max(max(s.lanes.width, s.row.width) for s in schedules),
            index_bits=max(s.index_bits for s in schedules),
            schedule="\n".join(text + f" ({n} plans)" * (n > 1) for text, n in counts.items()),
        )
        return _Generated(launch, code.source, format_kernel(kernel), schedules[0])


def _type_of(var: Var) -> str:
    return f"{getattr(var.aval, 'dtype', var.dtype).name}[{','.join(map(str, var.shape))}]"


def _op_names(kernel: Kernel) -> Iterator[str]:
    for plan in kernel.plans:
        for loop in plan.loops:
            if loop.reduces:
                yield f"reduce_{loop.reduces.name}"
            elif not loop.is_phase:
                yield "while" if loop.condition else "scan"
        for node in (*plan.values, *plan.stores):
            if isinstance(node, Apply):
                yield node.op.label
            elif isinstance(node, Reduce | Partial):
                yield f"reduce_{node.monoid.op.name}"


def _bytes_moved(kernel: Kernel) -> int:
    """A slice or a look-up reads only a part of its operand."""
    points: Counter[Buffer] = Counter()
    for plan in kernel.plans:
        for load in (load for load in plan.loads if load.after is None):
            points[load.buffer] += extent_of(load.axes)
    read = sum(min(points[b], b.size) * b.dtype.itemsize for b in kernel.inputs)
    return read + sum(buffer.nbytes for buffer in kernel.outputs)


def _runs(nodes: Iterable[Node], times: int = 1) -> Iterator[tuple[Node, int]]:
    """Each node, those in loops too, and how often it runs. A while loop counts as one step."""
    for node in nodes:
        yield node, times
        if isinstance(node, LoopNode):
            yield from _runs(node.body, times * (node.control.length or 1))


def _bytes_unfused(step: KernelStep) -> int:
    """The traffic if each operation read its operands and wrote its result, with views free."""
    stored: dict[Var, int] = {}  # the bytes behind a view

    def size(var: Var) -> int:
        return 0 if var.constant is not None else stored.get(var, var.nbytes)

    # The second half of a split reduction has the node of the whole, but reads partial results.
    at_hand = {*step.operands, *(var for node in step.nodes for var in node.outputs)}
    finishing = {n for n in step.nodes if any(size(v) and v not in at_hand for v in n.inputs)}
    total = 0
    for node, times in _runs(node for node in step.nodes if node not in finishing):
        read = sum(map(size, set(node.inputs)))
        if family_of(node) in MOVES:
            stored |= {var: min(read, var.nbytes) for var in node.outputs}
        elif not isinstance(node, LoopNode):
            total += times * (read + sum(var.nbytes for var in node.outputs))
    return total
