"""Lowers a plan's loops, phases among them. One iteration of a scan may take several steps."""

from collections.abc import Sequence

from jaxfuse.codegen import statements as s
from jaxfuse.codegen.lowering.builder import negated
from jaxfuse.codegen.lowering.points import Point
from jaxfuse.codegen.lowering.thread import BATCH, Thread
from jaxfuse.ir.affine import ZERO, Affine, Step
from jaxfuse.ir.plan import (
    AfterLoop,
    Carry,
    Final,
    Load,
    Loop,
    Plan,
    Reduce,
    StepStart,
    Value,
    innermost_step,
    postorder,
)
from jaxfuse.launch.schedule import Schedule

SMALL_STEP = 64  # instructions, below which the compiler is asked to unroll single steps
SMALL_STEP_UNROLL = 4

CarryVariables = dict[tuple[Carry, Point], s.Variable]


class Loops:
    def __init__(self, plan: Plan, thread: Thread, schedule: Schedule) -> None:
        self.plan, self.schedule = plan, schedule
        self.thread, self.builder, self.order = thread, thread.builder, thread.order
        self._ends: dict[Loop, list[AfterLoop]] = {loop: [] for loop in plan.loops}
        self._streams: dict[Step | None, list[Load]] = {}  # loads that depend on no other value
        for value in plan.values if plan.loops else ():
            if isinstance(value, AfterLoop):
                self._ends[value.loop].append(value)
            elif isinstance(value, Load) and not value.operands:
                self._streams.setdefault(innermost_step(value.axes), []).append(value)
        self._parents = {loop.step.parent for loop in plan.loops}

    def emit_storing(self, parent: Step | None) -> None:
        """Emit the loops directly inside `parent` that store, unless a value has needed them."""
        for loop in self.order.effects(parent).loops:
            if loop not in self.builder.bound:
                self.emit(loop)

    def emit(self, loop: Loop) -> None:
        thread, builder, points = self.thread, self.builder, self.thread.points()
        thread.evaluate([*loop.after, *loop.inits], points)
        thread.evaluate(self.order.inputs(loop), points)
        carries: CarryVariables = {
            (carry, point): builder.variable(carry.dtype, thread.operand(init, point), "s")
            for carry, init in zip(loop.carries, loop.inits, strict=True)
            for point in thread.distinct(carry.axes, points)
        }
        steps = 1 if loop.step in self._parents else self.schedule.steps
        if loop.condition:
            self._while(loop, loop.condition, carries, steps)
        else:
            self._scan(loop, carries, min(steps, loop.step.extent))
        builder.bound[loop] = s.TRUE
        for end in self._ends[loop]:
            for point in thread.distinct(end.axes, points):
                if isinstance(end, Final):
                    thread.bind(end, point, builder.let(end.dtype, carries[end.carry, point]))
                else:
                    thread.bind(end, point, s.TRUE)

    def _while(self, loop: Loop, condition: Value, carries: CarryVariables, steps: int) -> None:
        thread, builder = self.thread, self.builder
        with builder.nested() as body:
            for _ in range(steps):
                with builder.scope():
                    self._read(carries)
                    thread.evaluate([condition], [Point()])
                    builder.add(s.If(negated(thread.operand(condition, Point())), [s.Jump.BREAK]))
                    self._steps(loop, carries, 1)
        builder.add(s.Forever(body))

    def _scan(self, loop: Loop, carries: CarryVariables, steps: int) -> None:
        iterations, rest = divmod(loop.step.extent, steps)
        self._for(loop, carries, 0, iterations, steps)
        if rest:
            self._for(loop, carries, iterations * steps, rest, 1)

    def _for(
        self, loop: Loop, carries: CarryVariables, first: int, iterations: int, steps: int
    ) -> None:
        thread, builder = self.thread, self.builder
        is_main = loop.step not in self._parents and iterations > 1 and first == 0
        pipelined = is_main and self.schedule.loads_ahead
        is_small = steps == 1 and self.plan.instructions < SMALL_STEP
        with builder.loop(
            s.Symbol(builder.index_type, "t", iterations - 1),
            ZERO,
            Affine(iterations),
            Affine(1),
            unroll=SMALL_STEP_UNROLL if is_small else 1,
            store_batch=min(steps, BATCH),
            pipelined=pipelined,
            prefetch=self.schedule.prefetch_iterations,
        ) as iteration:
            thread.steps[loop.step] = [iteration * steps + first + t for t in range(steps)]
            if pipelined:
                thread.load(self._streams.get(loop.step, ()), thread.points(range(steps)))
            self._read(carries)
            self._steps(loop, carries, steps)
        del thread.steps[loop.step]

    def _read(self, carries: CarryVariables) -> None:
        for (carry, point), variable in carries.items():
            self.thread.bind(carry, point, self.builder.let(carry.dtype, variable, "c"))

    def _steps(self, loop: Loop, carries: CarryVariables, count: int) -> None:
        """Whole steps, one after the other. Only what no step can change is computed early."""
        thread, reads = self.thread, self.order.reads(loop)
        following = dict(zip(loop.carries, loop.nexts, strict=True))
        early = _free_of_state(reads, loop.step) if count > 1 else []
        at_once = max(1, BATCH // len(thread.points()))
        for t in range(count):
            if t % at_once == 0:
                thread.evaluate(early, thread.points(range(t, min(t + at_once, count))))
            thread.evaluate(reads, thread.points([t]))
            latest = {
                (carry, point): thread.operand(following[carry], point._replace(step=t))
                for carry, point in carries
            }
            for (carry, point), value in latest.items() if t + 1 < count else ():
                thread.bind(carry, point._replace(step=t + 1), value)
            self.emit_storing(loop.step)
            thread.store(self.order.effects(loop.step).stores, thread.points([t]))
        for place, variable in carries.items():
            self.builder.add(s.Assign(variable, latest[place]))


def _free_of_state(roots: Sequence[Value], step: Step) -> list[Value]:
    """What changes with the step but need not wait for the step before."""
    free: dict[Value, None] = {}
    waiting: set[Value] = set()
    for value in postorder(roots, lambda value: step in value.axes):
        if step not in value.axes:
            continue
        if isinstance(value, Carry | StepStart | Reduce) or not waiting.isdisjoint(value.operands):
            waiting.add(value)
        else:
            free[value] = None
    return list(free)
