"""Moves that hold a function: loops, branches, vmap, and calls that the planner looks through."""

from dataclasses import replace

from fuzz.arithmetic import binary
from fuzz.scope import LARGEST, Scope, capacity, grow, move, tuple_of
from jaxfuse.ir.dtypes import BOOL, I32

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


def _start_loop(scope, x):
    """The initial state, the scope of the body, and the state and the counter as it sees them."""
    inits = [_roomy(x)]
    for _ in range(scope.rng.choice([0, 0, 1, 2])):
        shape = x.shape if scope.chance(0.7) else x.shape[:-1]
        inits.append(_roomy(scope.operand(shape, scope.dtype())))
    inner = Scope(scope.draft, scope)
    inner.in_loop = True
    counter = inner.declare((), I32, capacity(I32), "t")
    inner.counters.append(counter)
    return inits, inner, [_parameter(inner, init) for init in inits], counter


@move(3)
def scan(scope, x):
    length = scope.rng.choice([1, 2, 3, 5, 9, min(scope.extent(), 12)])
    if scope.depth >= DEEPEST or x.size * length > LARGEST:
        return None
    inits, inner, state, counter = _start_loop(scope, x)
    xs, steps = [f"lax.iota(i32, {length})"], [counter]
    for _ in range(scope.rng.randint(0, 2)):
        shape = x.shape[scope.rng.choice([0, 0, 0, 1]) :]
        xs.append(scope.operand((length, *shape), scope.dtype()))
        steps.append(_parameter(inner, xs[-1], shape))
    inner.lines.append(f"{tuple_of(state)}, {tuple_of(steps)} = state, step")
    grow(inner, scope.rng.randint(1, 3))
    nexts = [_result_like(inner, carry) for carry in state]
    ys = [inner.pick() for _ in range(scope.rng.randint(0, 2))]
    ys = [y for y in ys if y.size * length <= LARGEST and y.rank < 5]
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
    start, stop = scope.rng.randint(0, 1), scope.rng.randint(0, 6)
    if not scope.draft.differentiated and scope.chance(0.6):
        start, stop = f"i32({start})", scope.tame(scope.operand((), I32), 6)
    inits, inner, state, counter = _start_loop(scope, x)
    inner.lines.append(f"{tuple_of(state)}, {counter} = state, lax.convert_element_type(n, i32)")
    grow(inner, scope.rng.randint(1, 3))
    nexts = [_result_like(inner, carry) for carry in state]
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
    inside = scope.rng.choice([scan, scan, counted_loop, counted_loop, branch, vmap])
    if inside is not vmap or parameters[0].rank:
        inner.arrays += inside(inner, parameters[0]) or []
    grow(inner, scope.rng.randint(0, 1))
    fitting = [y for y in inner.arrays if y.size * lanes <= LARGEST and y.rank < 5]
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
