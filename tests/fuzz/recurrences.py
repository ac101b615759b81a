"""Counted loops whose state is affine in itself, which a planner may split over time."""

import math

from fuzz.nests import COUNTED, Loop, branched, per_lane, with_lanes
from fuzz.scope import NAMES, literal
from jaxfuse.ir.dtypes import F32, I32

# Each ends all trust in a split. The last is finite, and exact until it overflows.
POISONS = ("np.inf", "-np.inf", "np.nan", "2.0**60")


def write(scope):
    return with_lanes(scope, scope.rng.choice([2, 5, 33]), _recurrence)


def _recurrence(scope, lanes):
    """Factors are 0 or of magnitude 1, so all values are small integers unless there is poison."""
    rng = scope.rng
    loop = Loop(scope, rng.choice([4, 9, 16, 23, 37]), COUNTED)
    dtype = rng.choice([F32, F32, scope.widest_float])
    shape = (*lanes, *rng.choice([(), (), (2,), (3,)]))
    is_poisoned = not scope.draft.differentiated and scope.chance(0.35)
    bound = math.inf if is_poisoned else 9 + 3 * loop.steps
    count = rng.choice([1, 1, 2])
    states = [loop.carry(per_lane(scope, shape, dtype, (-9, 9)), bound) for _ in range(count)]
    for state, source in zip(states, rng.sample(states, count), strict=True):
        for _ in range(rng.choice([1, 2])):
            source = _linear(loop, source, len(lanes))
        loop.update(state, _driven(loop, source, is_poisoned))
    seen = [*states, *(loop.nexts[state] for state in states)]
    for _ in range(rng.choice([0, 1, 1, 2])):
        form = rng.choice(["{0}", "{0}", "jnp.maximum({0}, {1})", "-jnp.abs({0})"])
        loop.stack(loop.let(form.format(*rng.choices(seen, k=2)), bound))
    if not is_poisoned:
        _follow(loop, seen)
    return list(loop.close().values())


def _linear(loop, x, lane_rank):
    rng, name = loop.rng, NAMES[x.dtype]
    factor = lambda: loop.stream(x.shape[rng.randint(0, x.rank) :], x.dtype, (-1, 1))
    forms = [
        lambda: f"{factor()} * {x}",
        lambda: f"{x} - jnp.abs({factor()}) * {x}",
        lambda: f"{x} / (1 - 2 * jnp.abs({factor()}))",
        lambda: f"jnp.where({loop.stream((), I32, (0, 9))} == 0, 1, -{x})",
        lambda: f"{x} * (1 - {loop.counter} % 2 * 2).astype({name})",
    ]
    if x.rank > lane_rank:
        rotation = f"np.roll(np.eye({x.shape[-1]}, dtype={name}), 1, 0)"
        forms += [
            lambda: f"jnp.roll({x}, 1, -1)",
            lambda: f"jnp.flip({x}, -1).at[..., 0].set(2)",
            lambda: f"jnp.matmul({x}, {rotation}, precision='highest')",
        ]
    return loop.let(rng.choice(forms)(), x.bound)


def _driven(loop, x, is_poisoned):
    add = lambda inner, xs: [inner.let(f"{xs[0]} + {drive}", x.bound)]
    drive = loop.stream(x.shape[loop.rng.randint(0, x.rank) :], x.dtype, (-3, 3))
    if is_poisoned:
        poison = f"{NAMES[x.dtype]}({loop.rng.choice(POISONS)})"
        where = loop.stream(x.shape[: loop.rng.choice([0, x.rank])], I32, (0, loop.steps))
        x = loop.let(f"{x} * jnp.where({where} == 0, {poison}, {literal(1, x.dtype)})")
    return (branched(loop, [x], add) if loop.chance(0.15) else add(loop, [x]))[0]


def _follow(loop, seen):
    """Carries that the others do not wait for: one more integral, a total, and a last value."""
    x, outer = loop.rng.choice(seen), loop.outer
    zeros = lambda shape: outer.let(f"jnp.zeros({shape}, {NAMES[x.dtype]})", 0)
    if loop.chance(0.3):
        integral = loop.carry(zeros(x.shape), loop.steps * x.bound)
        loop.update(integral, loop.let(f"{x} - {integral}", integral.bound))
    if loop.chance(0.3):
        total = loop.carry(zeros(()), loop.steps * x.size * x.bound)
        loop.update(total, loop.let(f"{total} + jnp.abs({x}).sum()", total.bound))
    if loop.chance(0.2):
        loop.update(loop.carry(zeros(x.shape), x.bound), loop.let(f"jnp.abs({x})", x.bound))
