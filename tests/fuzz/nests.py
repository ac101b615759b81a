"""Loops, vmaps and branches of a random form, whose bodies a family writes."""

import numpy as np

from fuzz.arithmetic import binary
from fuzz.scope import NAMES, Scope, capacity, tuple_of
from jaxfuse.ir.dtypes import I32

SCANS = ("scan", "scan", "reverse scan")
COUNTED = (*SCANS, "fori")  # the forms that JAX can differentiate
FORMS = (*COUNTED, "fori", "traced fori", "while")


class Loop(Scope):
    """The body of a loop of at most `steps` steps. Its counter stays in `range(steps)`."""

    def __init__(self, outer, steps, forms=FORMS):
        super().__init__(outer.draft, outer)
        self.outer, self.steps, self.loop, self.in_loop = outer, steps, self, True
        self.form = self.rng.choice(
            [form for form in forms if form in COUNTED or not self.draft.differentiated]
        )
        self.counter = self.declare((), I32, steps, "t")
        self.counters.append(self.counter)
        self.inits, self.nexts, self.xs, self.ys = {}, {}, {}, {}

    def carry(self, init, bound=None):
        """State that starts as `init`, and that the caller keeps within `bound`."""
        state = self.declare(init.shape, init.dtype, init.bound if bound is None else bound, "p")
        self.inits[state], self.nexts[state] = init, state
        return state

    def update(self, state, following):
        assert (following.shape, following.dtype) == (state.shape, state.dtype)
        self.nexts[state] = following

    def element(self, xs):
        """This step's element of an array from outside the loop."""
        if self.form not in SCANS:
            return self.let(f"lax.dynamic_index_in_dim({xs}, {self.counter}, 0, False)", xs.bound)
        element = self.declare(xs.shape[1:], xs.dtype, xs.bound, "p")
        self.xs[element] = xs
        return element

    def stream(self, shape, dtype, span):
        """New numbers on every step."""
        return self.element(self.outer.input((self.steps, *shape), dtype, span))

    def stack(self, y):
        """Keeps `y` of every step. Returns the key of all of them in the result of `close`."""
        shape = (self.steps, *y.shape)
        if self.form in SCANS:
            stacked = self.declare(shape, y.dtype, y.bound)
            self.ys[stacked] = y
            return stacked
        stacked = self.carry(self.outer.let(f"jnp.zeros({shape}, {NAMES[y.dtype]})"), y.bound)
        written = f"lax.dynamic_update_index_in_dim({stacked}, {y}, {self.counter}, 0)"
        self.update(stacked, self.let(written))
        return stacked

    def close(self):
        """Adds the loop to the outer scope. Maps each state and stack to its value after it."""
        after = {x: self.outer.declare(x.shape, x.dtype, x.bound) for x in (*self.inits, *self.ys)}
        finals = tuple_of(after[state] for state in self.inits)
        if self.form in SCANS:
            line = f"{finals}, {tuple_of(after[y] for y in self.ys)} = {self._scan()}"
        elif self.form == "while":
            line = f"_, {finals} = {self._while()}"
        else:
            line = f"{finals} = {self._fori()}"
        self.outer.lines.append(line)
        return after

    def _scan(self):
        elements = tuple_of([self.counter, *self.xs])
        self.lines.insert(0, f"{tuple_of(self.inits)}, {elements} = state, step")
        result = f"{tuple_of(self.nexts.values())}, {tuple_of(self.ys.values())}"
        body = self.outer.define(self, "body", ["state", "step"], result)
        xs = tuple_of([f"lax.iota(i32, {self.steps})", *self.xs.values()])
        reverse = self.form == "reverse scan"
        return f"lax.scan({body}, {tuple_of(self.inits.values())}, {xs}, reverse={reverse})"

    def _fori(self):
        bounds = f"0, {self.steps}" if self.form == "fori" else f"i32(0), {self._traced_steps()}"
        counter = "lax.convert_element_type(n, i32)"
        self.lines.insert(0, f"{tuple_of(self.inits)}, {self.counter} = state, {counter}")
        body = self.outer.define(self, "body", ["n", "state"], tuple_of(self.nexts.values()))
        return f"lax.fori_loop({bounds}, {body}, {tuple_of(self.inits.values())})"

    def _while(self):
        steps = self._traced_steps()
        start, test, stride = self.rng.choice(
            [("i32(0)", f"s[0] < {steps}", "+ 1"), (f"{steps} - 1", "s[0] >= 0", "- 1")]
        )
        if self.chance(0.3):  # the state itself may end it early
            test = f"({test}) & (jnp.ravel(s[1][0])[0] != 3)"
        self.lines.insert(0, f"{self.counter}, {tuple_of(self.inits)} = state")
        result = f"{self.counter} {stride}, {tuple_of(self.nexts.values())}"
        body = self.outer.define(self, "body", ["state"], result)
        inits = tuple_of(self.inits.values())
        return f"lax.while_loop(lambda s: {test}, {body}, ({start}, {inits}))"

    def _traced_steps(self):
        span = (0, 1) if self.chance(0.1) else (self.steps // 2, self.steps)
        return (
            per_lane(self.outer, (), I32, span) if self.chance(0.6) else self.input((), I32, span)
        )


class While(Loop):
    """A loop that runs while `test` holds, which is an expression of its counter and its state."""

    def __init__(self, outer, steps, call="lax.while_loop({}, {}, {})"):
        super().__init__(outer, steps, ["while"])
        self.call, self.test = call, None

    def stop_unless(self, tests):
        """Chooses one of these for its test. It still takes no more than its steps."""
        self.test = f"({self.counter} < {self.steps}) & ({self.rng.choice(tests)})"

    def _while(self):
        unpack = f"{self.counter}, {tuple_of(self.inits)} = state"
        predicate = Scope(self.draft, self.outer)
        predicate.lines.append(unpack)
        self.lines.insert(0, unpack)
        test = self.outer.define(predicate, "test", ["state"], self.test)
        result = f"{self.counter} + 1, {tuple_of(self.nexts.values())}"
        body = self.outer.define(self, "body", ["state"], result)
        inits = tuple_of(f"jnp.asarray({init})" for init in self.inits.values())
        return self.call.format(test, body, f"(jnp.int32(0), {inits})")


def any_loop(scope, steps, scans):
    """Now and then a `While`, which still needs its test. Else a scan with that probability."""
    if scope.chance(0.15) and not scope.draft.differentiated:
        return While(scope, steps)
    return Loop(scope, steps, SCANS if scope.chance(scans) else FORMS)


class Lanes(Scope):
    """The body of a vmap. What it does not take through `own` is shared by all lanes."""

    def __init__(self, outer, count):
        super().__init__(outer.draft, outer)
        self.outer, self.count, self.lanes, self.operands = outer, count, self, {}

    def own(self, shape, dtype, span):
        axis = self.rng.choice([0, 0, len(shape)])
        batched = (*shape[:axis], self.count, *shape[axis:])
        return self.take(per_lane(self.outer, batched, dtype, span), axis)

    def take(self, operand, axis):
        """A lane's part of an array from outside."""
        shape = (*operand.shape[:axis], *operand.shape[axis + 1 :])
        parameter = self.declare(shape, operand.dtype, operand.bound, "p")
        self.operands[parameter] = operand, axis
        return parameter

    def close(self, results):
        if not self.operands:
            self.own((), I32, (0, 1))
        operands, axes = zip(*self.operands.values())
        function = self.outer.define(self, "lane", self.operands, tuple_of(results))
        after = [self.outer.declare((self.count, *y.shape), y.dtype, y.bound) for y in results]
        call = f"jax.vmap({function}, {axes}){tuple_of(operands)}"
        self.outer.lines.append(f"{tuple_of(after)} = {call}")
        return after


def vmapped(scope, count, write):
    lanes = Lanes(scope, count)
    return lanes.close(write(lanes))


def with_lanes(scope, count, write):
    """Calls `write(scope, lanes)` for one problem, for many under vmap, or for many along an axis.

    `lanes` is the leading shape that it must give its state.
    """
    form = scope.rng.choice(["one", "vmap", "vmap", "axis", "axis"])
    if form == "vmap":
        return vmapped(scope, count, lambda inner: write(inner, ()))
    return write(scope, (count,) if form == "axis" else ())


def per_lane(scope, shape, dtype, span):
    """A new input, of which each lane has its own if there is a vmap around `scope`."""
    return scope.lanes.own(shape, dtype, span) if scope.lanes else scope.input(shape, dtype, span)


def branched(scope, arrays, write):
    """`write(scope, arrays)` on some steps of a loop, and `arrays` as they are on the others."""
    counter = scope.loop.counter
    taken = scope.rng.choice(
        [
            lambda: f"{counter} % 3 != 1",
            lambda: f"{scope.loop.stream((), I32, (0, 2))} > 0",
            lambda: f"{counter} >= {per_lane(scope, (), I32, (0, 4))}",
        ]
    )()
    inner = Scope(scope.draft, scope)
    parameters = [inner.declare(x.shape, x.dtype, x.bound, "p") for x in arrays]
    case = scope.define(inner, "case", parameters, tuple_of(write(inner, parameters)))
    after = [scope.declare(x.shape, x.dtype, x.bound) for x in arrays]
    call = f"lax.cond({taken}, {case}, lambda *same: same, *{tuple_of(arrays)})"
    scope.lines.append(f"{tuple_of(after)} = {call}")
    return after


def drawn(scope, draw, bound):
    """An input that holds `draw()`. In a loop, there is mostly a new one for each step."""
    if scope.loop and scope.chance(0.7):
        steps = np.stack([draw() for _ in range(scope.loop.steps)])
        return scope.loop.element(scope.given(steps, bound))
    return scope.given(draw(), bound)


# ---- For families of one operation, which runs outside a loop or inside one ----


def anywhere(scope, write):
    """The results of `write(scope)`: alone, or on each step of a loop, which may have lanes."""

    def in_loop(outer):
        loop = Loop(outer, outer.rng.choice([2, 3, 5]))
        loop.stack(write(loop))
        return list(loop.close().values())

    form = scope.rng.choice(["alone", "alone", "loop", "loop", "lanes"])
    if form == "lanes":
        return vmapped(scope, scope.rng.choice([2, 5, 33]), in_loop)
    return in_loop(scope) if form == "loop" else [write(scope)]


def subject(scope, shape, dtype):
    """An operand. In a loop it is state, so that what uses it cannot move out."""
    if scope.loop is not scope:
        return scope.operand(shape, dtype)
    bound = min(9, capacity(dtype))
    state = scope.carry(per_lane(scope.outer, shape, dtype, (-bound, bound)))
    following = binary(scope, state, scope.stream(shape, dtype, (-1, 1)))
    scope.update(state, scope.tame(following, bound))
    return state
