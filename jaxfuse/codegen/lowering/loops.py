"""Lowers a plan's loops, phases among them. One iteration of a scan may take several steps."""

from collections.abc import Mapping, Sequence

from jaxfuse.codegen import statements as s
from jaxfuse.codegen.lowering.builder import holds, negated
from jaxfuse.codegen.lowering.ghosts import Ghosts
from jaxfuse.codegen.lowering.points import Point
from jaxfuse.codegen.lowering.thread import BATCH, Thread
from jaxfuse.codegen.lowering.tiles import TileShare
from jaxfuse.ir.affine import ZERO, Affine, Step
from jaxfuse.ir.dtypes import BOOL
from jaxfuse.ir.hierarchy import Scope
from jaxfuse.ir.order import temporaries_of
from jaxfuse.ir.plan import Plan
from jaxfuse.ir.values import (
    AfterLoop,
    Carry,
    Final,
    Load,
    Loop,
    Published,
    Reduce,
    StepStart,
    Value,
    innermost_step,
    postorder,
)
from jaxfuse.launch.schedule import Schedule

SMALL_STEP = 64  # instructions, below which the compiler is asked to unroll single steps
SMALL_STEP_UNROLL = 4

State = Mapping[tuple[Carry, Point], s.Operand]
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
            elif isinstance(value, Load) and not (value.operands or value.buffer in plan.tables):
                self._streams.setdefault(innermost_step(value.axes), []).append(value)
        self._ghosts: dict[Loop, Ghosts] = {}
        self._temporaries = temporaries_of(plan)
        self._with_values = {innermost_step(value.axes) for value in plan.values if plan.loops}
        self._around_loops = {loop.step.parent for loop in plan.loops}
        # Few teams cannot hide each other's waits, so a step loads ahead even if it has phases.
        inner = (x for x in plan.loops if not (plan.team and (x.is_phase or x.reduces)))
        self._around_serial_loops = {loop.step.parent for loop in inner}

    def emit_storing(self, parent: Step | None) -> None:
        """Emit the loops directly inside `parent` that store, unless a value has needed them."""
        for loop in self.order.effects(parent).loops:
            if loop not in self.builder.bound:
                self.emit(loop)

    def emit(self, loop: Loop) -> None:
        thread, builder, points = self.thread, self.builder, self.thread.points()
        thread.evaluate([*loop.after, *loop.inits], points)
        thread.evaluate(self.order.inputs(loop), points)
        state: State = {
            (carry, point): thread.operand(init, point)
            for carry, init in zip(loop.carries, loop.inits, strict=True)
            for point in thread.distinct(carry.axes, points)
        }
        run = self._unrolled if loop.step in self.schedule.unrolled else self._rolled
        state = run(loop, state)
        builder.bound[loop] = s.TRUE
        for end in self._ends[loop]:
            for point in thread.distinct(end.axes, points):
                if isinstance(end, Final):
                    thread.bind(end, point, self._read(end.carry, state[end.carry, point], "v"))
                else:
                    thread.bind(end, point, s.TRUE)

    def _unrolled(self, loop: Loop, state: State) -> State:
        """Each step has a constant for its number, and no variable hides the constants it makes."""
        for t in range(loop.step.extent):
            self.thread.steps[loop.step] = [Affine(t)]
            with self.builder.scope():
                self._begin(loop, state)
                state = self._steps(loop, state, 1)
        del self.thread.steps[loop.step]
        return state

    def _rolled(self, loop: Loop, inits: State) -> State:
        variable = self.builder.variable
        carries = {(c, point): variable(c.dtype, init, "s") for (c, point), init in inits.items()}
        steps = 1 if loop.step in self._around_loops else self.schedule.steps
        if loop.is_phase and loop.step not in self._with_values:  # as `zeros`: stores can be wide
            steps = max(steps, BATCH)
        ghosts = self._ghosts_of(loop, carries)
        if loop.condition:
            self._while(loop, loop.condition, carries, steps)
        else:
            self._scan(loop, carries, min(steps, loop.step.extent))
        if ghosts:
            ghosts.refresh()
        return carries

    def _ghosts_of(self, loop: Loop, carries: CarryVariables) -> Ghosts | None:
        thread, halos = self.thread, self.thread.halos
        if loop not in halos.stale or not isinstance(thread.row, TileShare):
            return None
        state = [variable for (carry, _), variable in carries.items() if carry in halos.stale[loop]]
        period = halos.period if loop in halos.innermost else 1
        self._ghosts[loop] = Ghosts(thread.row, thread.shared, state, period)
        return self._ghosts[loop]

    def _while(self, loop: Loop, condition: Value, carries: CarryVariables, steps: int) -> None:
        thread, builder = self.thread, self.builder
        with builder.nested() as body:
            for _ in range(steps):
                with builder.scope():
                    self._begin(loop, carries)
                    points = thread.distinct(condition.axes, thread.points())
                    thread.evaluate([condition], points)
                    tests = tuple(thread.operand(condition, point) for point in points)
                    goes_on = tests[0]
                    if len(tests) > 1:
                        goes_on = builder.let(BOOL, s.Logical(tests, s.Logical.Kind.ANY))
                    if self.plan.teams_part:
                        # A team past the last problem is still here, and might never end.
                        inside = holds(builder.guards(thread.lanes.inside(0)))
                        both = s.Logical((goes_on, inside), s.Logical.Kind.ALL)
                        goes_on = builder.let(BOOL, both)
                    builder.add(s.If(negated(goes_on), [s.Jump.BREAK]))
                    self._assign(carries, self._steps(loop, carries, 1))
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
        is_main = loop.step not in self._around_serial_loops and iterations > 1 and first == 0
        pipelined = is_main and self.schedule.loads_ahead
        prefetches = pipelined or (is_main and self.plan.team)
        prefetch = self.schedule.prefetch_iterations if prefetches else 0
        copies = self.schedule.steps if loop.step in self._around_loops else 1
        is_small = steps == 1 and copies * self.plan.instructions < SMALL_STEP
        with builder.loop(
            s.Symbol(builder.index_type, "t", iterations - 1),
            ZERO,
            Affine(iterations),
            Affine(1),
            unroll=SMALL_STEP_UNROLL if is_small else 1,
            store_batch=min(steps, BATCH),
            pipelined=pipelined,
            prefetch=prefetch,
        ) as iteration:
            thread.steps[loop.step] = [iteration * steps + first + t for t in range(steps)]
            if pipelined or prefetch:
                thread.load(self._streams.get(loop.step, ()), thread.points(range(steps)))
            self._begin(loop, carries, steps)
            self._assign(carries, self._steps(loop, carries, steps))
        del thread.steps[loop.step]

    def _begin(self, loop: Loop, state: State, steps: int = 1) -> None:
        if loop in self._ghosts:
            self._ghosts[loop].before(steps)
        self._discard_temporaries(loop)
        for (carry, point), held in state.items():
            self.thread.bind(carry, point, self._read(carry, held, "c"))

    def _read(self, carry: Carry, held: s.Operand, prefix: str) -> s.Operand:
        return self.builder.let(carry.dtype, held, prefix) if isinstance(held, s.Variable) else held

    def _steps(self, loop: Loop, carries: State, count: int) -> State:
        """Whole steps, one after the other. Only what no step can change is computed early."""
        thread, reads = self.thread, self.order.reads(loop)
        following = dict(zip(loop.carries, loop.nexts, strict=True))
        # To publish early would cost a grid one more barrier, where else the step's own will do.
        is_ahead = count > 1 and (self.plan.scope is not Scope.GRID or loop.reduces)
        early = _free_of_state(reads, loop.step) if is_ahead else []
        if self.plan.team and not (loop.is_phase or loop.reduces):
            # These save waits. What is read back from shared memory would fill the registers.
            early = [value for value in early if isinstance(value, Published | Reduce)]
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
        return latest

    def _assign(self, carries: CarryVariables, state: State) -> None:
        for place, variable in carries.items():
            self.builder.add(s.Assign(variable, state[place]))

    def _discard_temporaries(self, loop: Loop) -> None:
        thread = self.thread
        for buffer in self._temporaries.get(loop.step, ()):
            for owner in thread.distinct(buffer.owners, thread.points()):
                self.builder.add(s.Discard(thread.array(buffer, owner)))


def _free_of_state(roots: Sequence[Value], step: Step) -> list[Value]:
    """What changes with the step but need not wait for the step before."""
    free: dict[Value, None] = {}
    waiting: set[Value] = set()
    for value in postorder(roots, lambda value: step in value.axes):
        if step not in value.axes:
            continue
        if isinstance(value, Carry | StepStart) or not waiting.isdisjoint(value.operands):
            waiting.add(value)
        else:
            free[value] = None
    return list(free)
