"""Loops in Equinox's style, which run while any lane of their vmaps is active, and mask others."""

import numpy as np

from fuzz.nests import COUNTED, Lanes, Loop, While, per_lane, vmapped
from fuzz.scope import NAMES, Scope
from jaxfuse.ir.dtypes import F32, I32

MODULUS = 13  # of all state
STEPS = 6


def write(scope):
    counts = [scope.rng.choice([2, 5, 5, 33]), scope.rng.choice([3, 5])]
    if scope.chance(0.08):
        return _checked_by_all(scope, counts[0])
    return _under_vmaps(scope, counts[: scope.rng.choice([0, 1, 1, 1, 2])])


def _under_vmaps(scope, counts):
    if counts:
        return vmapped(scope, counts[0], lambda lanes: _under_vmaps(lanes, counts[1:]))
    rng = scope.rng
    x = per_lane(scope, rng.choice([(), (), (3,), (5,)]), rng.choice([F32, I32]), (-9, 9))
    if scope.chance(0.75):
        return _solve(scope, x, rng.choice([0, 0, 1]))
    loop = Loop(scope, 2)
    state = loop.carry(x, MODULUS)
    loop.update(state, _solve(loop, state, 0)[0])
    return list(loop.close().values())


def _solve(scope, x, depth):
    """The first result is like `x`."""
    if not scope.loop and scope.chance(0.05):
        return _checked_in_predicate(scope, x)
    forms = [_by_equinox, _by_equinox, _by_hand, _of_one_problem, _counted]
    return scope.rng.choice(forms)(scope, x, depth)


def _by_equinox(scope, x, depth):
    rng, has_buffer = scope.rng, scope.chance(0.5)
    kind = rng.choice(["lax", "checkpointed"])
    most = rng.choice([3, 20] + [None] * (kind == "lax"))
    options = f"kind={kind!r}, max_steps={most}" + ", buffers=lambda s: s[1][1]" * has_buffer
    loop = While(scope, STEPS, f"library.while_loop({{}}, {{}}, {{}}, {options})")
    state = loop.carry(x, MODULUS)
    loop.update(state, new := _step(loop, state, depth))
    if has_buffer:
        shape = (rng.choice([STEPS, 40]), *x.shape)
        saved = loop.carry(scope.let(f"jnp.zeros({shape}, {NAMES[x.dtype]})"), MODULUS)
        loop.lines.append(f"{saved} = {saved}.at[{loop.counter}].set({new})")
    steps = loop.carry(scope.let("i32(0)"), STEPS)
    loop.update(steps, loop.let(f"{steps} + 1"))
    loop.test = _active(loop, state)
    first, *others = loop.close().values()
    return [first, *(y for y in others if scope.chance(0.7))]


def _by_hand(scope, x, depth):
    """Its count of steps is shared, so that of the slowest lane."""
    loop = While(scope, STEPS)
    state, steps = loop.carry(x, MODULUS), loop.carry(scope.let("i32(0)"), STEPS)
    active = _active(loop, state)
    loop.update(state, loop.let(f"jnp.where({active}, {_step(loop, state, depth)}, {state})"))
    loop.update(steps, loop.let(f"{steps} + 1"))
    loop.test = f"library.unvmap_any({active})"
    return list(loop.close().values())[: 1 + scope.chance(0.3)]


def _of_one_problem(scope, x, depth):
    """All elements of a lane's own vector count, and none of them is masked."""
    loop = While(scope, STEPS)
    state, bounds = loop.carry(x, MODULUS), per_lane(scope, x.shape, I32, (0, STEPS))
    if scope.lanes and scope.chance(0.3):
        bounds = scope.input((scope.lanes.count,), I32, (0, STEPS))
    active = f"{loop.counter} < {bounds}"
    new = _step(loop, state, depth)
    loop.update(state, loop.let(f"jnp.where(jnp.any({active}), {new}, {state})"))
    loop.test = f"library.unvmap_any({active})"
    return list(loop.close().values())


def _counted(scope, x, depth):
    """Nothing in it says which dimensions are the lanes."""
    loop = Loop(scope, STEPS, COUNTED)
    state = loop.carry(x, MODULUS)
    loop.update(state, _step(loop, state, depth))
    return list(loop.close().values())


def _active(loop, state):
    """A lane that is done stays so."""
    in_time = f"({loop.counter} < {per_lane(loop.outer, (), I32, (0, STEPS))})"
    return loop.rng.choice([in_time, f"{in_time} & (jnp.ravel({state})[0] % 5 != 0)"])


def _weights(loop, x):
    """An array that lanes share, as long as they are or as a lane's own, which may be state."""
    weights = loop.outer.input(loop.rng.choice([(loop.lanes.count,), x.shape]), I32, (0, 9))
    if loop.form not in COUNTED:  # a mask would give each lane its own
        return weights
    state = loop.carry(weights, MODULUS)
    loop.update(state, loop.wrapped(f"{state} + 2", I32, MODULUS))
    return state


def _poisoned(scope, x, flags):
    """`x`, or 7 in every lane if any has a flag."""
    poison = "jnp.nan" if x.dtype == F32 else "jnp.iinfo(i32).max"
    branches = f"lambda x: jnp.full_like(x, {poison}), lambda x: x"
    spoiled = scope.let(f"lax.cond(library.unvmap_any({flags}), {branches}, {x})", x.bound)
    return scope.let(f"jnp.where({spoiled} < 99, {spoiled}, 7)", MODULUS)


def _checked_by_all(scope, count):
    """Each lane checks weights, or the state of all. The first takes no step and no branch."""
    outer = Loop(scope, 2, COUNTED)
    x = outer.carry(scope.given(np.arange(count, dtype=I32) % 7 + 1, MODULUS), MODULUS)
    marked = outer.let(f"{x} * (jnp.arange({count}) > 0)", MODULUS)
    flags = f"{marked} == {scope.rng.choice([0, 0, 99])}"
    lanes = Lanes(outer, count)
    steps = lanes.take(scope.given(np.arange(count, dtype=I32) % STEPS, STEPS), 0)
    loop = While(lanes, STEPS)
    state = loop.carry(start := lanes.take(x, 0), MODULUS)
    inner = Loop(loop, 3, COUNTED)
    y = inner.carry(state, MODULUS)
    new = inner.wrapped(f"{y} + 1", I32, MODULUS)
    place = scope.rng.choice(["with a counter", "on a counter", "on a vote", "of weights"])
    if place == "with a counter":
        new = _poisoned(inner, new, f"{inner.counter} + {flags}")
    elif place == "on a counter":
        new = _poisoned_if(inner, f"{inner.counter} == 1", new, flags)
    elif place == "of weights":
        weights = scope.given(np.arange(count, dtype=I32), count)
        seen = inner.carry(scope.let(f"{weights} < 0"), 1)
        hit = f"{weights} + {inner.counter} == {scope.rng.choice([0, 0, 99])}"
        inner.update(seen, inner.let(f"{seen} | ({hit})"))
        new = _poisoned(inner, new, seen)
    inner.update(y, new)
    loop.update(state, inner.close()[y])
    loop.test = f"{loop.counter} < {steps}"
    end = loop.close()[state]
    if place == "on a vote":
        end = _poisoned_if(lanes, f"library.unvmap_any({end} != {start})", end, flags)
    outer.update(x, *lanes.close([end]))
    return list(outer.close().values())


def _poisoned_if(scope, taken, x, flags):
    branch = Scope(scope.draft, scope)
    parameter = branch.declare(x.shape, x.dtype, x.bound, "p")
    if scope.chance(0.4):
        loop = While(branch, 2)
        state = loop.carry(parameter, MODULUS)
        loop.update(state, _poisoned(loop, state, f"{loop.counter} + {flags}"))
        loop.test = f"{loop.counter} < {scope.given(np.array(2, I32), 2)}"
        spoiled = loop.close()[state]
    else:
        spoiled = _poisoned(branch, parameter, flags)
    case = scope.define(branch, "case", [parameter], spoiled)
    result = scope.declare(x.shape, x.dtype, MODULUS)
    scope.lines.append(f"{result} = lax.cond({taken}, {case}, lambda x: x, {x})")
    return result


def _checked_in_predicate(scope, x):
    loop = While(scope, STEPS)
    state = loop.carry(x, MODULUS)
    loop.update(state, loop.wrapped(f"{state} + 1", x.dtype, MODULUS))
    vote = f"library.unvmap_any({state} == {scope.rng.randrange(2 * MODULUS)})"
    steps = f"lax.cond({vote}, lambda _: i32(2**31 - 1), lambda n: n, {loop.counter})"
    loop.test = f"{steps} < {STEPS}"
    return list(loop.close().values())


def _step(loop, x, depth):
    x = _solve(loop, x, depth - 1)[0] if depth else x
    terms = [loop.counter, 2, f"jnp.max({x})", f"jnp.flip({x})"]
    new = loop.summed([x, 1, loop.rng.choice(terms)], x.dtype, MODULUS)
    if loop.lanes and loop.chance(0.25):
        weights = _weights(loop, x)
        new = loop.summed([new, weights], x.dtype, MODULUS) if weights.shape == x.shape else new
        # The counter of a masked loop is each lane's own, and the branch masks nothing.
        vote = f"library.unvmap_any({weights} == {loop.counter if loop.form in COUNTED else 3})"
        return loop.let(f"lax.cond({vote}, lambda x: -x, lambda x: x, {new})", MODULUS)
    if loop.form in COUNTED and not loop.outer.loop and loop.chance(0.3):
        return _poisoned(loop, new, f"{x} == {loop.rng.randrange(2 * MODULUS)}")
    if loop.chance(0.6):
        return new
    needed = loop.let(f"jnp.ravel({x})[0] > {loop.rng.randrange(MODULUS)}")
    masked = f"lambda x: jnp.where({needed}, -x, x)"
    return loop.let(
        f"lax.cond(library.unvmap_any({needed}), {masked}, lambda x: x, {new})", MODULUS
    )
