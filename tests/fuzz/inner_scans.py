"""Loops that go on to use what an inner scan has stacked."""

from fuzz.nests import SCANS, Loop, per_lane, with_lanes
from fuzz.scope import NAMES
from jaxfuse.ir.dtypes import F32, I32

MODULUS = 13  # of all state


def write(scope):
    return with_lanes(
        scope, scope.rng.choice([2, 5, 33]), scope.rng.choice([_outer_loop, _streams])
    )


def _streams(scope, lanes):
    init = per_lane(scope, (*lanes, scope.rng.choice([3, 40])), F32, (-9, 9))
    return list(_nest(scope, init, scope.rng.choice([1, 1, 2])))


def _nest(scope, init, depth):
    """The end and the `ys` of scans in scans. The `ys` may have to wait for some loop to end."""
    if depth == 0:
        return _sweep(scope, init, scope.rng.choice([2, 5]), None)
    rng, loop = scope.rng, Loop(scope, scope.rng.choice([2, 3]), SCANS)
    state = loop.carry(init, MODULUS)
    scans = [_nest(loop, state, depth - 1) for _ in range(rng.choice([1, 1, 2]))]
    ends = [state, *(last for last, _ in scans)]
    ends.append(_sweep(loop, rng.choice(ends), 3, None)[0])
    loop.update(state, rng.choice(ends[1:]))
    less = lambda ys: loop.wrapped(f"{ys} - {rng.choice(ends)}", F32, MODULUS)
    stacks = [loop.stack(less(ys) if scope.chance(0.4) else ys) for _, ys in scans]
    end, after = loop.stack(rng.choice(ends)), loop.close()
    between = tuple(range(1, depth + 1))
    terms = [after[stack] for stack in stacks[:1]] + [f"jnp.max({after[s]})" for s in stacks[1:]]
    terms += [f"jnp.expand_dims({after[end]}, {between})"] * scope.chance(0.6)
    return after[state], scope.wrapped(" - ".join(map(str, terms)), F32, MODULUS)


def _outer_loop(scope, lanes):
    rng, differentiated = scope.rng, scope.draft.differentiated
    loop = Loop(scope, 2 if differentiated else rng.choice([2, 3, 5]))
    length = rng.choice([2, 5] if differentiated else [1, 2, 5, 16, 17, 17, 24, 40, 101])
    dtype = rng.choice([F32, F32, scope.widest_float, I32])
    shape = (*lanes, *rng.choice([(), (), (), (3,)]))
    state = loop.carry(per_lane(scope, shape, dtype, (-9, 9)), MODULUS)
    carried = None
    if scope.chance(0.4):
        carried = loop.carry(per_lane(scope, (length, *shape), dtype, (-9, 9)), MODULUS)
    last, ys = _sweep(loop, state, length, carried)
    if scope.chance(0.3):  # back over the first one's results, as a tridiagonal solver goes
        last, ys = _sweep(loop, last, length, _rearranged(loop, ys))
    if carried:
        loop.update(carried, _rearranged(loop, ys))
    used = _summary(loop, ys) if scope.chance(0.75) else state
    loop.update(state, loop.wrapped(f"{last} + {used}", dtype, MODULUS))
    if scope.chance(0.5):
        loop.stack(rng.choice([lambda: ys, lambda: _rearranged(loop, ys), lambda: used])())
    return list(loop.close().values())


def _sweep(scope, init, length, xs):
    """The last state of an inner scan, and what it has stacked."""
    inner = Loop(scope, length, SCANS)
    state = inner.carry(init, MODULUS)
    x = inner.element(xs) if xs else inner.stream((), init.dtype, (-3, 3))
    count = f"({inner.counter} + {scope.counter}).astype({NAMES[init.dtype]})"
    following = inner.wrapped(f"{x} - {state} + {count}", init.dtype, MODULUS)
    inner.update(state, following)
    stacked = inner.stack(scope.rng.choice([state, following, following]))
    after = inner.close()
    return after[state], after[stacked]


def _rearranged(scope, ys):
    forms = [f"{ys}", f"{ys}", f"{ys}[::-1]", f"jnp.roll({ys}, 1, 0)", f"-{ys}"]
    forms.append(f"jnp.asarray({ys}).at[{scope.counter}].set(1, mode='drop')")
    return scope.let(scope.rng.choice(forms), ys.bound)


def _summary(scope, ys):
    length, name = ys.shape[0], NAMES[ys.dtype]
    weights = f"(np.arange({length}) % 3 - 1).astype({name})"
    forms = [
        f"jnp.sum({ys}, 0, {name})",
        f"jnp.sum({ys}[1:] * {ys}[:-1], 0, {name})",
        f"jnp.max({ys}, 0)",
        f"jnp.argmin({ys}, 0).astype({name})",
        f"jnp.tensordot({weights}, {ys}, 1, precision='highest')",
        f"{ys}[{scope.rng.randrange(length)}]",
        f"lax.dynamic_index_in_dim({ys}, {scope.counter} * 7 % {length}, 0, False)",
        f"jnp.take_along_axis({ys}, {ys}[:1].astype(i32) % {length}, 0, mode='clip')[0]",
    ]
    return scope.let(scope.rng.choice(forms), length * MODULUS**2)
