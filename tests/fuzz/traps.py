"""Branches that call the host, which no lane takes, or one, or all."""

from fuzz.nests import COUNTED, SCANS, Loop, branched
from jaxfuse.ir.dtypes import F32, I32

MODULUS = 13  # of all state


def write(scope):
    rng = scope.rng
    shape = (rng.choice([2, 5, 33, 40]), *rng.choice([(), (), (3,), (12,)]))
    arrays = [scope.input(shape, rng.choice([F32, I32]), (-9, 9)) for _ in range(2)]
    if scope.chance(0.2):
        steps = Loop(scope, 4, SCANS)  # with no carry, so a map
        steps.stack(_step(steps, [steps.stream(shape, F32, (-9, 9)), arrays[1]], 1)[0])
        return list(steps.close().values())
    return _loop(scope, arrays, rng.choice([0, 1, 2]))[: rng.choice([1, 2, 3])]


def trapped(scope, x, other=None, flags=None):
    """`x`, or what the host makes of it. `other` is an array of the same shape to test it with."""
    rng, counter = scope.rng, scope.loop.counter
    marks = scope.generator().permutation(x.size).reshape(x.shape)
    one = f"({scope.given(marks.astype(I32))} == 0) & ({counter} == {rng.randrange(4)})"
    tests = [f"{x} > 99", f"{x} > 99", f"{x} == {rng.randrange(12)}", one, one, f"{counter} == 1"]
    if other and x.rank == 1:
        tests += [f"{x}[:, None] - {other} == {rng.randrange(10, 20)}"] * 2
    flags = flags or rng.choice(tests)
    same = rng.choice(["lambda x: x", "lambda x: x", "lambda x: -x"])
    calls = [f"jnp.any({flags}), library.on_host, {same}"] * 4
    calls.append(f"jnp.all(~({flags})), {same}, library.on_host")
    return scope.let(f"lax.cond({rng.choice(calls)}, {x})", x.bound + 1)


def _loop(scope, arrays, depth):
    loop = Loop(scope, scope.rng.choice([2, 4]))
    states = [loop.carry(x, MODULUS) for x in arrays]
    for state, following in zip(states, _step(loop, states, depth)):
        loop.update(state, following)
    if scope.chance(0.3) and not scope.depth:
        loop.stack(trapped(loop, states[0]))
    if not scope.depth and loop.form in COUNTED and scope.chance(0.3):
        _replace_rows(loop, states[0])
    return list(loop.close().values())


def _replace_rows(loop, x):
    """Fills an array, of whose first value only the test of a trap reads anything."""
    marks = loop.generator().permutation(loop.steps * x.size).reshape(loop.steps, *x.shape)
    rows = loop.carry(loop.outer.given(marks.astype(x.dtype), marks.size), marks.size + x.bound)
    row = trapped(loop, x, flags=f"lax.dynamic_index_in_dim({rows}, {loop.counter}, 0) == 1")
    loop.update(
        rows, loop.let(f"lax.dynamic_update_index_in_dim({rows}, {row}, {loop.counter}, 0)")
    )


def _path(scope, x):
    """The `ys` of an inner scan."""
    loop = Loop(scope, scope.rng.choice([3, 12]), SCANS)
    state = loop.carry(x, MODULUS)
    loop.update(state, loop.wrapped(f"{state} + 2", x.dtype, MODULUS))
    path = loop.stack(state)
    return loop.close()[path]


def _step(scope, arrays, depth):
    x, y = arrays
    terms = [scope.loop.counter, 3, f"jnp.max({x}, -1, keepdims=True)" if x.rank > 1 else 1]
    x = scope.summed([x, scope.rng.choice(terms)], x.dtype, MODULUS)
    y = scope.wrapped(f"{y} * 2 + 1", y.dtype, MODULUS)
    if depth and scope.chance(0.4):
        x, y = branched(scope, [x, y], lambda inner, both: _step(inner, both, depth - 1))
    elif depth:
        x, y = _loop(scope, [x, y], depth - 1)[:2]
    if not depth and scope.chance(0.2):
        return [trapped(scope, x, flags=f"{_path(scope, x)} == {scope.rng.choice([5, 99])}"), y]
    return [trapped(scope, x, y) if not depth or scope.chance(0.3) else x, y]
