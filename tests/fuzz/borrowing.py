"""A lane's array that inner loops update in place, among carries that are dead or never change."""

from fuzz.nests import Lanes, Loop, While, branched, per_lane, with_lanes
from jaxfuse.ir.dtypes import I32

MODULUS = 13  # of all state


def write(scope):
    length, depth = scope.rng.choice([5, 20, 40, 70]), scope.rng.choice([1, 1, 2])

    def nest(inner, lanes):
        table = per_lane(inner, (*lanes, length), I32, (-9, 9))
        results = _loop(inner, table, per_lane(inner, lanes, I32, (-9, 9)), depth)
        return inner.most_of(results, 0.75)

    if scope.chance(0.2):
        return _coupled(scope, length)
    return with_lanes(scope, scope.rng.choice([2, 5, 33]), nest)


def _coupled(scope, length):
    """The lanes meet between the runs of their loop, so one thread may hold them all."""
    outer = Loop(scope, 2)
    shapes = (2, length), (2,)
    table, x = (outer.carry(scope.input(shape, I32, (-9, 9)), MODULUS) for shape in shapes)
    lanes = Lanes(outer, 2)
    new_table, new_x, *_ = lanes.close(_loop(lanes, lanes.take(table, 0), lanes.take(x, 0), 1))
    outer.update(table, new_table)
    outer.update(x, outer.wrapped(f"{new_x} + {new_x}[::-1] * 2", I32, MODULUS))
    return list(outer.close().values())


def _loop(scope, table, x, depth):
    """The table and `x` afterwards, and then any other results."""
    rng = scope.rng
    loop = (
        _stages(scope, x) if scope.loop and scope.chance(0.3) else Loop(scope, rng.choice([2, 4]))
    )
    first = [loop.carry(table, MODULUS), loop.carry(x, MODULUS)]
    for state, following in zip(first, _step(loop, first, depth)):
        loop.update(state, following)
    if scope.chance(0.3):
        constant = loop.carry(rng.choice([table, x]))
        same = f"jnp.where({loop.counter} > 1, {constant}, {constant})"
        loop.update(constant, rng.choice([constant, loop.let(same)]))
        added = f"{loop.nexts[first[1]]} + jnp.ravel({constant})[0]"
        loop.update(first[1], loop.wrapped(added, I32, MODULUS))
    if scope.chance(0.3):
        spare = loop.carry(x, MODULUS)
        loop.update(spare, _read(loop, rng.choice([first[0], loop.nexts[first[0]]]), spare))
    after = loop.close()
    return [after[state] for state in dict.fromkeys([*first, *after])]


def _stages(scope, x):
    """A short while loop that counts from one of a few constants, as over a solver's stages."""
    rng, loop = scope.rng, While(scope, 6)
    early = rng.choice([f"{scope.loop.counter} == 0", f"jnp.ravel({x})[0] > 0"])
    starts = [f"i32({rng.choice([-1, 0, 0, 1, 2, 4])})" for _ in range(2)]
    stage = loop.carry(scope.let("lax.select({}, {}, {})".format(early, *starts)), 6)
    loop.update(stage, loop.let(f"{stage} + 1"))
    loop.test = f"({stage} < 4)" + f" & ({loop.counter} < {rng.choice([2, 6])})" * scope.chance(0.4)
    loop.counters.append(stage)
    return loop


def _step(scope, arrays, depth):
    table, x = arrays
    moves = ["read", "write"] + ["loop", "loop", "loop", "branch"] * bool(depth)
    for move in [*scope.rng.choices(moves, k=scope.rng.randint(0, 2)), moves[1 + bool(depth)]]:
        if move == "read":
            x = _read(scope, scope.rng.choice([table, table, arrays[0]]), x)
        elif move == "write":
            table = _written(scope, table, x)
        elif move == "loop":
            table, x, *_ = _loop(scope, table, x, depth - 1)
        else:
            table, x = branched(scope, [table, x], lambda s, both: _step(s, both, depth - 1))
    return [table, _read(scope, table, x) if scope.chance(0.5) else x]


def _index(scope, table, x):
    counters = " + ".join(f"{t} * {scope.rng.choice([1, 1, 3])}" for t in scope.counters[-2:])
    is_computed = not x.shape and scope.chance(0.3)
    return f"({x if is_computed else counters}) % {table.shape[-1]}"


def _read(scope, table, x):
    element = f"jnp.asarray({table})[..., {_index(scope, table, x)}]"
    term = element if scope.chance(0.8) else f"jnp.max({table}, -1)"
    return scope.wrapped(f"{x} * 2 + {term}", I32, MODULUS)


def _written(scope, table, x):
    new = _read(scope, table, x) if scope.chance(0.6) else scope.wrapped(f"{x} + 1", I32, MODULUS)
    at = _index(scope, table, x)
    forms = [f"jnp.asarray({table}).at[..., {at}].set({new})"]
    forms.append(f"lax.dynamic_update_index_in_dim({table}, {new}, {at}, {table.rank - 1})")
    return scope.let(scope.rng.choice(forms), MODULUS)
