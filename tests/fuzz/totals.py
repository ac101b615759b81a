"""Loops that add a function of sums over their lanes to a total, which a planner may move out."""

import math

from fuzz.nests import Loop, branched, per_lane, vmapped
from fuzz.scope import NAMES
from fuzz.terms import Terms, choose_exponents, power
from jaxfuse.ir.dtypes import F32, I32

UNITS = 1 << 22  # that one term may add over all steps. A float32 holds three such and a start.


def write(scope):
    return vmapped(scope, 3, _loop_with_totals) if scope.chance(0.1) else _loop_with_totals(scope)


def _loop_with_totals(scope):
    rng = scope.rng
    dtype = rng.choice([F32, F32, I32, scope.widest_float])
    inner_steps = rng.choice([2, 3, 5]) if scope.chance(0.2) else 1
    loop = Loop(scope, rng.choice([3, 9, 19] if inner_steps > 1 else [3, 9, 19, 40, 70]))
    lanes = rng.choice([101, 128, 128, 131, 256])
    shapes = [(lanes,), (lanes, rng.choice([2, 3])), (rng.choice([12, 107]),)]
    shapes = rng.choices(shapes[:2]) + rng.choices(shapes, (3, 3, 1), k=rng.randint(0, 1))
    states = [loop.carry(per_lane(scope, shape, dtype, (-1, 6))) for shape in shapes]
    room = UNITS // (loop.steps * inner_steps)
    terms = Terms(loop, _advance(loop, states), choose_exponents(rng, dtype), room)
    for _ in range(rng.choice([1, 1, 2])):
        total = (
            _nested_total(terms, inner_steps, dtype) if inner_steps > 1 else _total(terms, dtype)
        )
        if scope.chance(0.08):
            loop.stack(rng.choice([total, loop.nexts[total]]))
    return list(loop.close().values())


def _advance(loop, states):
    """The states before and after a step. Most values are positive, so that their sums are."""
    for state in states:
        change = loop.stream(state.shape[loop.rng.randint(0, 1) :], state.dtype, (0, 3))
        loop.update(state, loop.wrapped(f"{state} + {change}", state.dtype, 7))
    return [*states, *(loop.nexts[state] for state in states)]


def _addend(terms, dtype):
    """A term that is small enough to be added on every step."""
    while True:
        term = terms.any(dtype)
        highest = terms.highest(term.dtype, 4 * UNITS)
        if term.exponent <= highest:
            return term
        if scaled := terms.attempt(terms.rescaled, term, terms.rng.randint(0, highest)):
            return scaled


def _start(loop, term):
    """A total that starts at zero, or at a few of the term's units."""
    init = f"jnp.zeros({term.shape}, {NAMES[term.dtype]})"
    if loop.rng.choice([False, True]):
        units = loop.outer.input(term.shape, term.dtype, (-3, 3))
        init = f"lax.mul({units}, {power(term.exponent, term.dtype)})"
    return loop.carry(loop.outer.let(init), math.inf)


def _add(scope, total, term):
    """Mostly as a total is added to. `term - total` is no total at all."""
    forms = ["{0} + {1}"] * 8 + ["{1} + {0}", "{0} - {1}", "{0} - {1}", "{1} - {0}"]
    add = lambda inner, totals: [inner.let(scope.rng.choice(forms).format(totals[0], term))]
    return (branched(scope, [total], add) if scope.chance(0.05) else add(scope, [total]))[0]


def _add_another(terms, total, like):
    other = terms.attempt(terms.beside, like)
    return _add(terms.scope, total, other) if other else total


def _total(terms, dtype):
    loop, term = terms.scope, _addend(terms, dtype)
    total = _start(loop, term)
    following = _add(loop, _passed_through(loop, total) if loop.chance(0.1) else total, term)
    loop.update(total, _add_another(terms, following, term) if loop.chance(0.2) else following)
    return total


def _passed_through(loop, total):
    """By an inner loop that adds to it, but no sum."""
    inner = Loop(loop, 2)
    part = inner.carry(total, math.inf)
    inner.update(part, inner.let(f"{part} + (0 * {inner.counter}).astype({NAMES[total.dtype]})"))
    return inner.close()[part]


def _nested_total(terms, steps, dtype):
    """An inner loop adds to the outer total, or to one of its own that is added afterwards."""
    loop, inner = terms.scope, Loop(terms.scope, steps)
    states = [inner.carry(source) for source in terms.sources[:2]]
    term = _addend(Terms(inner, _advance(inner, states), terms.exponents, terms.room), dtype)
    total = _start(loop, term)
    is_shared = loop.chance(0.6)
    part = inner.carry(total if is_shared else loop.let(f"jnp.zeros_like({total})"), math.inf)
    inner.update(part, _add(inner, part, term))
    added = inner.close()[part]
    following = added if is_shared else _add(loop, total, added)
    loop.update(total, _add_another(terms, following, term) if loop.chance(0.4) else following)
    return total
