"""Writes a plan's loops. State stays in registers, and a scan runs several steps a turn."""

from collections.abc import Sequence

from jaxfuse.codegen.points import Point
from jaxfuse.codegen.thread import BATCH, Thread
from jaxfuse.codegen.writer import Symbol
from jaxfuse.ir.affine import Affine, Step
from jaxfuse.ir.dtypes import C_TYPES
from jaxfuse.ir.plan import Carry, Final, Loop, Plan, Reduce, Value, innermost_step, postorder
from jaxfuse.launch.loops import is_innermost, runs_in_turns
from jaxfuse.launch.schedule import Schedule

SMALL_STEP = 64  # instructions, below which the compiler is asked to unroll single steps
SMALL_STEP_UNROLL = 4

State = dict[tuple[Carry, Point], str]


class Loops:
    def __init__(self, plan: Plan, thread: Thread, schedule: Schedule) -> None:
        self.plan, self.thread, self.writer = plan, thread, thread.writer
        self.steps_a_turn, self.warm = schedule.steps, schedule.prefetch_iterations

    def write_children(self, parent: Step | None) -> None:
        """Write the loops directly inside `parent` that store. Others are written when needed."""
        for loop in self.plan.loops:
            stores = any(loop.step in store.axes for store in self.plan.stores)
            if loop.step.parent is parent and stores and loop not in self.writer.names:
                self.write(loop)

    def write(self, loop: Loop) -> None:
        thread, points = self.thread, self.thread.points()
        stored = [
            v for store in self.plan.stores if loop.step in store.axes for v in store.operands
        ]
        inner = [
            v
            for other in self.plan.loops
            if other is not loop and loop.step in other.step.axes
            for v in (*other.inits, *other.body)
        ]
        thread.evaluate(loop.inits, points)
        thread.hoist([*loop.body, *stored, *inner], frozenset([loop.step]), points)
        state: State = {
            (carry, point): self.writer.variable(
                C_TYPES[carry.dtype], thread.name(init, point), "s"
            )
            for carry, init in zip(loop.carries, loop.inits, strict=True)
            for point in thread.distinct(carry.axes, points)
        }
        if loop.condition:
            self._while(loop, loop.condition, state)
        else:
            self._scan(loop, state)
        self.writer.names[loop] = "written"
        for value in self.plan.values:
            if isinstance(value, Final) and value.loop is loop:
                for point in thread.distinct(value.axes, points):
                    thread.bind(value, point, state[value.carry, point])

    def _while(self, loop: Loop, condition: Value, state: State) -> None:
        steps = self.steps_a_turn if is_innermost(self.plan, loop) else 1
        with self.writer.block("while (true)"):
            for _ in range(steps):
                with self.writer.block(""):
                    self._read(state)
                    self.thread.evaluate([condition], [Point()])
                    self.writer.line(f"if (!{self.thread.name(condition, Point())}) break;")
                    self._turn(loop, state, 1)

    def _scan(self, loop: Loop, state: State) -> None:
        length = loop.step.extent
        steps = min(self.steps_a_turn, length) if runs_in_turns(self.plan, loop) else 1
        done = 0
        if steps > 1:
            self._turns(loop, state, 0, length // steps, steps)
            done = length // steps * steps
        if done < length:
            self._turns(loop, state, done, length - done, 1)

    def _turns(self, loop: Loop, state: State, first: int, turns: int, steps: int) -> None:
        thread, writer = self.thread, self.writer

        def enter(turn: Affine) -> None:
            thread.steps[loop.step] = [turn * steps + first + t for t in range(steps)]

        may_run_ahead = runs_in_turns(self.plan, loop) and turns > 1 and first == 0
        loads = [load for load in self.plan.loads if innermost_step(load.axes) is loop.step]
        ahead = [load for load in loads if may_run_ahead and not load.operands]
        points = thread.points(range(steps))
        advance = thread.load_ahead(ahead, points, enter, turns, "0")
        name = writer.fresh("turn")
        small = steps == 1 and self.plan.instructions < SMALL_STEP
        writer.line(f"#pragma unroll {SMALL_STEP_UNROLL if small else 1}")
        with writer.block(f"for ({writer.index_type} {name} = 0; {name} < {turns}; ++{name})"):
            if ahead and self.warm:
                thread.warm_cache(ahead, points, enter, turns, f"{name} + {self.warm}")
            enter(Affine.of(Symbol(name, turns - 1)))
            advance(f"{name} + 1")
            self._read(state)
            self._turn(loop, state, steps)
        del thread.steps[loop.step]

    def _read(self, state: State) -> None:
        for (carry, point), variable in state.items():
            self.thread.bind(carry, point, self.writer.variable("const auto", variable, "c"))

    def _turn(self, loop: Loop, state: State, steps: int) -> None:
        thread = self.thread
        stores = [store for store in self.plan.stores if innermost_step(store.axes) is loop.step]
        stored = [value for store in stores for value in store.operands]
        following = dict(zip(loop.carries, loop.nexts, strict=True))
        ahead = _free_of_state([*loop.nexts, *stored], loop.step) if steps > 1 else []
        at_once = max(1, BATCH // len(thread.points()))
        for start in range(0, steps, BATCH):
            batch = range(start, min(start + BATCH, steps))
            for t in batch:
                if t % at_once == 0:
                    thread.evaluate(ahead, thread.points(range(t, min(t + at_once, steps))))
                self.write_children(loop.step)
                thread.evaluate([*loop.nexts, *stored], thread.points([t]))
                latest = {
                    (carry, point): thread.name(following[carry], point._replace(step=t))
                    for carry, point in state
                }
                for (carry, point), name in latest.items() if t + 1 < steps else ():
                    thread.bind(carry, point._replace(step=t + 1), name)
            thread.store(stores, thread.points(batch))
        for place, variable in state.items():
            self.writer.line(f"{variable} = {latest[place]};")


def _free_of_state(roots: Sequence[Value], step: Step) -> list[Value]:
    """What changes with the step but need not wait for the step before."""
    free: dict[Value, None] = {}
    waiting: set[Value] = set()
    for value in postorder(roots, lambda value: step in value.axes):
        if step not in value.axes:
            continue
        if isinstance(value, Carry | Reduce) or not waiting.isdisjoint(value.operands):
            waiting.add(value)
        else:
            free[value] = None
    return list(free)
