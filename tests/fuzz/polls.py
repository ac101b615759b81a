"""While loops that run while any lane is active, whether or not they spare those that are done."""

from fuzz.nests import Loop, While, branched
from fuzz.traps import trapped
from jaxfuse.ir.dtypes import F32, I8, I32

MODULUS = 13  # of all state
STEPS = 6  # after which no lane is active


def write(scope):
    rng = scope.rng
    count = rng.choice([2, 5, 5, 33, 40])
    lanes = rng.choice([(count,)] * 5 + [(count, 3), (count, 1), (5, 5)])
    arrays, places = [], []
    for _ in range(rng.choice([1, 1, 2])):
        # Another dimension is often as long as the lanes, which invites mistaking it for them.
        other = rng.choice([(), (), (3,), (lanes[0],), (lanes[0],)])
        first = rng.choice([0, len(other)])
        shape = (*other[:first], *lanes, *other[first:])
        arrays.append(scope.input(shape, rng.choice([F32, I32]), (-9, 9)))
        places.append(tuple(range(first, first + len(lanes))))
    return _nest(scope, arrays, _Lanes(lanes, places), rng.choice([0, 0, 0, 1, 1, 2]))


class _Lanes:
    """Their shape, and for each array of the state the dimensions that they are."""

    def __init__(self, shape, places):
        self.shape, self.places = shape, places

    def of_first(self, arrays):
        """One element of the first array for each lane."""
        at = (":" if d in self.places[0] else "0" for d in range(arrays[0].rank))
        return f"{arrays[0]}[{', '.join(at)}].astype(i32)"


def _nest(scope, arrays, lanes, depth):
    """The new arrays. At the top there may be other results too, and some of them missing."""

    def inside(inner, arrays):
        return _nest(inner, arrays, lanes, depth - 1)[: len(arrays)]

    if not depth or scope.chance(0.25):
        return _poll(scope, arrays, lanes, inside if depth else None)
    if scope.loop is scope and scope.chance(0.5):
        return branched(scope, arrays, inside)
    loop = Loop(scope, scope.rng.choice([2, 3]))
    states = [loop.carry(x, MODULUS) for x in arrays]
    for state, following in zip(states, inside(loop, states)):
        loop.update(state, following)
    return list(loop.close().values())


def _poll(scope, arrays, lanes, inside):
    rng, loop = scope.rng, While(scope, STEPS)
    states = [loop.carry(x, MODULUS) for x in arrays]
    is_apart = scope.chance(0.1)  # the predicate has a trap of its own, and masks nothing
    activity = _checked_countdown if is_apart else rng.choice(_ACTIVITIES)
    active = activity(loop, lanes.shape, lanes.of_first(states))
    tests = [rng.choice([f"jnp.any({active})", f"jnp.any({active})", f"~jnp.all(~({active}))"])]
    others = [f"{loop.counter} < 3", f"{loop.counter} != {scope.input((), I32, (0, STEPS))}"]
    others += [f"jnp.any({states[0]} != 4)", f"jnp.sum({states[0]}) % 5 != 1"]
    tests += rng.choices(others, [3, 3, 1, 1]) * scope.chance(0.35)
    loop.test = " & ".join(f"({test})" for test in rng.sample(tests, len(tests)))
    noise, steps = _noise(loop), loop.carry(scope.let("i32(0)"), STEPS)
    loop.update(steps, loop.let(f"{steps} + 1"))
    for state, x, place in zip(states, inside(loop, states) if inside else states, lanes.places):
        new = _stepped(loop, x, noise, lanes.of_first(states), lanes.shape)
        masks = [active, f"({active}) & ({noise} > 0)", f"jnp.flip({active})", None]
        (mask,) = [None] if is_apart else rng.choices(masks, [12, 2, 1, 3])
        spread = f"lax.broadcast_in_dim({mask}, {x.shape}, {place})"
        loop.update(state, loop.let(f"jnp.where({spread}, {new}, {state})") if mask else new)
    log = _log(loop) if not scope.depth and scope.chance(0.6 if is_apart else 0.1) else None
    after = loop.close()
    results = [after[state] for state in states]
    if scope.depth:
        if scope.chance(0.15):
            results[0] = scope.summed([results[0], after[steps]], states[0].dtype, MODULUS)
        return results
    rest = [y for x, y in after.items() if x is log or (x not in states and scope.chance(0.2))]
    return [y for y in results if scope.chance(0.85)] + rest or results


def _log(loop):
    """A large array that lanes share, and that each step reads and writes."""
    log, at = loop.carry(loop.outer.let("jnp.zeros(600, i32)"), 4 * STEPS), loop.counter
    loop.update(log, loop.let(f"jnp.asarray({log}).at[{at}].set({log}[{at} - 1] + 1)"))
    return log


def _noise(loop):
    """A scalar that changes on each step, and that all lanes share."""
    if loop.chance(0.8):
        return loop.rng.choice([loop.counter, loop.stream((), I32, (0, 3))])
    key = loop.carry(loop.outer.let("jax.random.PRNGKey(3)"))
    keys = loop.let(f"jax.random.split({key})")
    loop.update(key, loop.let(f"{keys}[0]"))
    return loop.let(f"({keys}[1, 0] % 5).astype(i32)", 4)


def _stepped(loop, x, noise, first, lanes):
    axis, terms = loop.rng.randrange(x.rank), [x, 1, noise]
    if loop.chance(0.25):
        terms.append(f"jnp.roll({x}, 1, {axis})")
    if loop.chance(0.1):
        terms.append(f"jnp.max({x}, {axis}, keepdims=True)")
    if loop.chance(0.25) and lanes == x.shape[axis : axis + 1]:
        terms.append(f"lax.broadcast_in_dim({first}, {x.shape}, ({axis},))")
    new = loop.summed(terms, x.dtype, MODULUS)
    return trapped(loop, new) if loop.chance(0.15) else new


# ---- What makes a lane active. Each gives an expression of the loop's counter and state. ----


def _bounds(loop, lanes, dtype=I32):
    return loop.outer.input(lanes, dtype, (0, loop.rng.choice([0, 2, STEPS, STEPS, STEPS, STEPS])))


def _ragged(loop, lanes, _):
    test = loop.rng.choice(["{0} < {1}", "{0} < {1}", "{1} > {0}", "~({0} >= {1})", "{0} <= {1}"])
    return test.format(loop.counter, _bounds(loop, lanes))


def _countdown(loop, lanes, _):
    fuel = loop.carry(_bounds(loop, lanes, loop.rng.choice([I32, F32])), 4 * STEPS)
    forms = ["jnp.where({0} > 0, {0} - 1, {0})", "{0} - ({0} > 0)", "{0} + -1", "{0} - 1"]
    loop.update(fuel, loop.let(loop.rng.choice(forms).format(fuel)))
    return f"{fuel} > 0"


def _checked_countdown(loop, lanes, _):
    """The host can end a lane early."""
    fuel = loop.carry(_bounds(loop, lanes), STEPS)
    left = loop.let(f"jnp.where({fuel} > 0, {fuel} - 1, {fuel})")
    taken = f"jnp.any({left} == {loop.rng.randrange(STEPS)})"
    spent = "lambda x: jnp.minimum(library.on_host(x), x)"
    loop.update(fuel, loop.let(f"lax.cond({taken}, {spent}, lambda x: x, {left})"))
    return f"{fuel} > 0"


def _flagged(loop, lanes, first):
    done = loop.carry(loop.outer.let(f"{_bounds(loop, lanes)} == 0"))
    stops = f"({first} % 4 == 0) | ({loop.counter} >= {STEPS})"
    loop.update(done, loop.let(loop.rng.choice([f"{done} | {stops}"] * 3 + [stops])))
    return f"~{done}"


def _flickering(loop, lanes, first):
    return f"(({first} + {loop.counter}) % 3 == 0) & ({loop.counter} < {STEPS})"


def _either(loop, lanes, first):
    a, b = (loop.rng.choice([_ragged, _countdown, _wrapping])(loop, lanes, first) for _ in "ab")
    return f"({a}) {loop.rng.choice('||&')} ({b})"


def _wrapping(loop, lanes, _):
    """Its counter overflows while other lanes are active, and wakes a lane for two steps."""
    narrow = loop.carry(loop.outer.let("i8(126)"))
    loop.update(narrow, loop.let(f"{narrow} + i8(1)"))
    return f"{narrow} < {loop.outer.input(lanes, I8, (-128, -126))}"


_ACTIVITIES = [_ragged, _ragged, _countdown, _countdown, _flagged, _flickering, _either, _either]
