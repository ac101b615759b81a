"""Moves that hold a function: loops, branches, vmap, and calls that the planner looks through."""

from dataclasses import replace

from fuzz.arithmetic import binary
from fuzz.scope import Scope, capacity, grow, move, tuple_of
from jaxfuse.ir.dtypes import BOOL, F32, I32

DEEPEST = 3


def _parameter(inner, like, shape=None):
    parameter = inner.declare(like.shape if shape is None else shape, like.dtype, like.bound, "p")
    inner.arrays.append(parameter)
    return parameter


def _result_like(inner, like):
    """A value of the type of `like`, and within its bound, that uses what `inner` has made."""
    own = inner.pick(lambda x: x.shape == like.shape and x.name != like.name)
    result = inner.cast(own, like.dtype) if own else inner.operand(like.shape, like.dtype)
    return inner.tame(binary(inner, like, result) if inner.chance(0.7) else result, like.bound)


def _roomy(x):
    """`x` with a bound that leaves some room for later values in its place."""
    room = capacity(x.dtype)
    return replace(x, bound=room if x.is_integer else max(x.bound, min(room, 30)))


def _bind(scope, call, likes, pattern=tuple_of):
    results = [scope.declare(like.shape, like.dtype, like.bound) for like in likes]
    scope.lines.append(f"{pattern(results)} = {call}")
    return results


# ---- Kinds of loop state. Each gives its initial value, the body's name for it, and a function
# that writes its next value. ----


def _plain_state(scope, inner, x, length):
    init = _roomy(scope.operand(x.shape if scope.chance(0.7) else x.shape[:-1], scope.dtype()))
    state = _parameter(inner, init)
    return init, state, lambda: _result_like(inner, state)


def _second_counter(scope, inner, x, length):
    init, state = scope.operand((), I32), inner.declare((), I32, capacity(I32), "p")
    inner.counters.append(state)
    stride = scope.rng.choice([1, 2, -1])
    return _roomy(init), state, lambda: inner.let(f"lax.add({state}, i32({stride}))")


def _running_total(scope, inner, x, length):
    """A sum across lanes on every step, as in the gradient of a shared parameter."""
    dtype, summed = scope.rng.choice([F32, I32]), scope.rng.randint(min(x.rank, 1), x.rank)
    init = scope.tame(scope.operand(x.shape[summed:], dtype), 9)
    state, axes = inner.declare(init.shape, dtype, capacity(dtype), "p"), tuple(range(summed))

    def following():
        term = inner.tame(inner.operand(x.shape, dtype), 2)
        total = f"lax.reduce_sum({term}, {axes})"
        if inner.chance(0.3):
            weights = inner.tame(inner.operand(x.shape[:summed], dtype), 2)
            dims = (axes, axes), ((), ())
            total = f"lax.dot_general({term}, {weights}, {dims}, precision='highest')"
        return inner.let(f"lax.{inner.rng.choice(['add', 'add', 'sub'])}({state}, {total})")

    return replace(init, bound=state.bound), state, following


def _history(scope, inner, x, length):
    """An array of which each step reads and writes one slice."""
    extent = max(scope.rng.choice([length, length, length + 1, 100 // (x.size + 1)]), 1)
    axis = scope.rng.randint(0, x.rank)
    init = _roomy(scope.operand((*x.shape[:axis], extent, *x.shape[axis:]), x.dtype))
    state = inner.declare(init.shape, init.dtype, init.bound, "p")

    def at():
        t = inner.rng.choice(inner.counters)
        index = inner.rng.choice([t, t, t, f"{t} - 1", f"{t} + 1", f"{extent - 1} - {t}"])
        return f"jnp.asarray({state}).at[{':, ' * axis}{index}]"

    if scope.chance(0.5):
        inner.arrays.append(inner.let(f"{at()}.get(mode='clip')", init.bound))

    def following():
        new = inner.tame(inner.operand(x.shape, x.dtype), init.bound)
        op = inner.rng.choice(["set", "add"]) if x.is_integer else "set"
        return inner.let(f"{at()}.{op}({new}, mode='{inner.rng.choice(['clip', 'drop'])}')")

    return init, state, following


def _start_loop(scope, x, length):
    """The scope of the body, its counter, and the three columns of its state."""
    inner = Scope(scope.draft, scope)
    inner.in_loop = True
    counter = inner.declare((), I32, capacity(I32), "t")
    inner.counters.append(counter)
    first = _parameter(inner, _roomy(x))
    states = [(_roomy(x), first, lambda: _result_like(inner, first))]
    kinds = [_plain_state, _plain_state, _second_counter, _running_total]
    kinds += [_history] * 2 * (x.size * (length + 1) <= scope.largest and x.rank < 4)
    for add_state in scope.rng.sample(kinds, scope.rng.choice([0, 1, 1, 2])):
        states.append(add_state(scope, inner, x, length))
    return inner, counter, *zip(*states)


@move(3)
def scan(scope, x):
    length = scope.rng.choice([1, 2, 3, 5, 9, min(scope.extent(), 12)])
    if scope.depth >= DEEPEST or x.size * length > scope.largest:
        return None
    inner, counter, inits, state, finishers = _start_loop(scope, x, length)
    xs, steps = [f"lax.iota(i32, {length})"], [counter]
    for _ in range(scope.rng.randint(0, 2)):
        shape = x.shape[scope.rng.choice([0, 0, 0, 1]) :]
        xs.append(scope.operand((length, *shape), scope.dtype()))
        steps.append(_parameter(inner, xs[-1], shape))
    inner.lines.insert(0, f"{tuple_of(state)}, {tuple_of(steps)} = state, step")
    grow(inner, scope.rng.randint(0, 3))
    nexts = [finish() for finish in finishers]
    ys = [inner.pick() for _ in range(scope.rng.randint(0, 2))]
    ys = [y for y in ys if y.size * length <= scope.largest and y.rank < 5]
    body = scope.define(inner, "body", ["state", "step"], f"{tuple_of(nexts)}, {tuple_of(ys)}")
    options = f"reverse={scope.chance(0.3)}, unroll={scope.rng.choice([1, 1, 1, 2])}"
    return _bind(
        scope,
        f"lax.scan({body}, {tuple_of(inits)}, {tuple_of(xs)}, {options})",
        [*inits, *(replace(y, shape=(length, *y.shape)) for y in ys)],
        lambda results: f"{tuple_of(results[: len(inits)])}, {tuple_of(results[len(inits) :])}",
    )


@move(2)
def counted_loop(scope, x):
    """With traced bounds it is a while loop, and under vmap each lane has its own."""
    if scope.depth >= DEEPEST:
        return None
    length = scope.rng.randint(0, 6)
    start, stop = scope.rng.choice([0, 0, 1]), length
    if not scope.draft.differentiated and scope.chance(0.6):
        start, stop = f"i32({start})", scope.tame(scope.operand((), I32), 6)
    inner, counter, inits, state, finishers = _start_loop(scope, x, length)
    inner.lines.insert(0, f"{tuple_of(state)}, {counter} = state, lax.convert_element_type(n, i32)")
    grow(inner, scope.rng.randint(0, 3))
    nexts = [finish() for finish in finishers]
    body = scope.define(inner, "body", ["n", "state"], tuple_of(nexts))
    return _bind(scope, f"lax.fori_loop({start}, {stop}, {body}, {tuple_of(inits)})", inits)


@move(1.5)
def branch(scope, x):
    if scope.depth >= DEEPEST:
        return None
    x, branches = _roomy(x), []
    for _ in range(scope.rng.choice([2, 2, 3])):
        inner = Scope(scope.draft, scope)
        parameter = _parameter(inner, x)
        grow(inner, scope.rng.randint(0, 1))
        branches.append(scope.define(inner, "case", [parameter], _result_like(inner, parameter)))
    if len(branches) == 2:
        call = f"lax.cond({scope.operand((), BOOL)}, {', '.join(branches)}, {x})"
    else:
        call = f"lax.switch({scope.cast(scope.index((), 3), I32)}, {tuple_of(branches)}, {x})"
    return _bind(scope, call, [x], lambda results: results[0])


@move(4, lambda x: x.rank > 0)
def vmap(scope, x):
    """Mostly of a loop, which is how loops come to have lanes with a small state each."""
    if scope.depth >= DEEPEST - 1 or scope.in_loop:
        return None
    axis = max(range(x.rank), key=lambda d: x.shape[d] * scope.rng.random())
    lanes, inner = x.shape[axis], Scope(scope.draft, scope)
    operands = [x, scope.operand((lanes,), scope.rng.choice([I32, x.dtype]))]
    parameters = [_parameter(inner, operands[1], ())]
    parameters.insert(0, _parameter(inner, x, (*x.shape[:axis], *x.shape[axis + 1 :])))
    inner.arrays = parameters[::-1] if scope.chance(0.5) else inner.arrays
    inside = scope.rng.choice([scan, scan, counted_loop, counted_loop, branch, vmap])
    if inside is not vmap or parameters[0].rank:
        inner.arrays += inside(inner, parameters[0]) or []
    grow(inner, scope.rng.randint(0, 1))
    fitting = [y for y in inner.arrays if y.size * lanes <= scope.largest and y.rank < 5]
    results = (fitting or parameters)[-2:]
    places = [scope.rng.randint(0, y.rank) for y in results]
    function = scope.define(inner, "lane", parameters, tuple_of(results))
    return _bind(
        scope,
        f"jax.vmap({function}, ({axis}, 0), {tuple_of(places)}){tuple_of(operands)}",
        [replace(y, shape=(*y.shape[:d], lanes, *y.shape[d:])) for y, d in zip(results, places)],
    )


@move(1)
def call(scope, x):
    if scope.depth >= DEEPEST:
        return None
    inner = Scope(scope.draft, scope)
    parameter = _parameter(inner, x)
    grow(inner, 2)
    function = scope.define(inner, "call", [parameter], tuple_of(inner.arrays[-1:]))
    wrapper = scope.rng.choice(["jax.jit", "jax.checkpoint"])
    return _bind(scope, f"{wrapper}({function})({x})", inner.arrays[-1:])
