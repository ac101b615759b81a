"""Loops whose lanes add to one table at computed places, as the gradient of a lookup does."""

import math

from fuzz.nests import Loop, branched, per_lane, vmapped
from fuzz.scope import NAMES
from jaxfuse.ir.dtypes import F32, I32


def write(scope):
    return vmapped(scope, 3, _loop_with_table) if scope.chance(0.1) else _loop_with_table(scope)


def _loop_with_table(scope):
    rng = scope.rng
    dtype = rng.choice([F32, F32, I32, scope.widest_float])
    loop = Loop(scope, rng.choice([3, 9, 19, 40]))
    lanes = rng.choice([(17,), (101,), (128,), (33, 3), (9, 12)])
    state = loop.carry(per_lane(scope, lanes, dtype, (-1, 6)), 6)
    shape = rng.choice([(1,), (2,), (5,), (40,), (70,), (6, 3), (4, 9), (2, 5, 4)])
    zeros = scope.let(f"jnp.zeros({shape}, {NAMES[dtype]})", 0)
    total = loop.carry(rng.choice([zeros, scope.input(shape, dtype, (-3, 3))]), math.inf)
    loop.update(total, _added_to(loop, total, _advance(loop, state)))
    if scope.chance(0.05):
        loop.stack(loop.nexts[total])
    return list(loop.close().values())


def _advance(loop, state):
    change = loop.stream(state.shape, state.dtype, (0, 3))
    loop.update(state, loop.wrapped(f"{state} + {change}", state.dtype, 7))
    return loop.nexts[state]


def _added_to(scope, total, state, depth=0):
    for _ in range(scope.rng.choice([1, 1, 2, 3] if depth == 0 else [1])):
        form = scope.rng.choice(["add"] * 4 + ["scatter"] + ["branch", "loop"] * (depth < 2))
        if form == "branch":
            write = lambda inner, totals: [_added_to(inner, totals[0], state, depth + 1)]
            (total,) = branched(scope, [total], write)
        elif form == "loop":
            total = _in_a_loop(scope, total, state, depth + 1)
        elif form == "scatter":
            total = _scattered(scope, total, state)
        else:
            sign = scope.rng.choice("+++-")
            total = scope.let(f"{total} {sign} {_increment(scope, total.shape, state)}")
    return total


def _in_a_loop(scope, total, state, depth):
    """An inner loop adds to the table, or to one of its own that is added afterwards."""
    inner, is_shared = Loop(scope, scope.rng.choice([2, 3])), scope.chance(0.5)
    part = inner.carry(total if is_shared else scope.let(f"jnp.zeros_like({total})"), math.inf)
    inner.update(part, _added_to(inner, part, _advance(inner, inner.carry(state, 6)), depth))
    added = inner.close()[part]
    return added if is_shared else scope.let(f"{total} + {added}")


def _increment(scope, shape, state, depth=0):
    """Terms of the lanes in an array of this shape, by way of up to three linear operations."""
    rng, dtype = scope.rng, state.dtype
    of = lambda other: _increment(scope, other, state, depth + 1)
    first, rest = shape[0], shape[1:]
    zero, summed = f"{NAMES[dtype]}(0)", f"jnp.sum({state}, dtype={NAMES[dtype]})"
    outside = scope.loop.outer
    while outside.loop and scope.chance(0.8):
        outside = outside.loop.outer

    def padded():
        gap = rng.choice([0, 1])
        inner = rng.randint(1, (first + gap) // (gap + 1))
        low = rng.randint(0, room := first - inner - gap * (inner - 1))
        config = [(low, room - low, gap), *[(0, 0, 0)] * len(rest)]
        return f"lax.pad({of((inner, *rest))}, {zero}, {config})"

    def window():
        sizes = tuple(rng.choice([1, 1, extent]) for extent in shape)
        starts = [f"{scope.loop.counter} * {rng.randint(0, 2)} - 1" for _ in shape]
        update = f"jnp.broadcast_to({summed}, {sizes})"
        zeros = f"jnp.zeros({shape}, {NAMES[dtype]})"
        return f"lax.dynamic_update_slice({zeros}, {update}, [{', '.join(starts)}])"

    def mask():
        return f"{scope.loop.stream(rng.choice([(), shape]), I32, (0, 2))} > 0"

    scatter = lambda: _scattered(scope, scope.let(f"jnp.zeros({shape}, {NAMES[dtype]})"), state)
    leaves = [scatter] * 5 + [window, lambda: f"jnp.full({shape}, {summed})"]
    operations = [
        padded,
        lambda: f"-{of(shape)}",
        lambda: f"{of(shape)} {rng.choice('+-')} {of(shape)}",
        lambda: f"{of(shape[::-1])}.T",
        lambda: f"{of((math.prod(shape),))}.reshape({shape})",
        lambda: f"jnp.flip({of(shape)}, 0)",
        lambda: f"lax.reduce_sum({of((2, *shape))}, [0])",
        lambda: f"jnp.where({mask()}, {of(shape)}, {rng.choice([zero, of(shape)])})",
        lambda: f"{of(shape)} * {outside.input(rng.choice([(), shape]), dtype, (-2, 2))}",
        lambda: f"lax.slice_in_dim({of((2 * first + 1, *rest))}, 1, None, 2)",
        lambda: (
            f"lax.pad({of((first + 1, *rest))}, {zero}, {[(-2, 1, 0), *[(0, 0, 0)] * len(rest)]})"
        ),
        lambda: f"lax.split({of((first + 3, *rest))}, (2, {first}, 1))[1]",
        lambda: f"lax.sub(*jnp.unstack({of((*shape, 2))}, axis=-1))",
    ]
    if dtype == F32:
        turned = lambda: _scattered(scope, scope.let(f"jnp.zeros({shape}, jnp.complex64)"), state)
        operations += [lambda: f"library.cast_to_real({turned()})"] * 3
    if first > 1:
        operations += [lambda: f"jnp.concatenate([{of((1, *rest))}, {of((first - 1, *rest))}])"]
    if first == 2 and rest:
        operations += [lambda: f"jnp.stack([{of(rest)}, {of(rest)}])"] * 4
    return scope.let(str(rng.choice(operations if scope.chance(0.6 - depth / 5) else leaves)()))


def _scattered(scope, table, state):
    """Some indices are out of range. A lane adds to one element, or to a row."""
    rng, rank = scope.rng, scope.rng.randint(1, table.rank)
    sources = [f"{state}.astype(i32)", scope.loop.stream(state.shape, I32, (-2, 9))]
    indices = [f"{rng.choice(sources)} * {1 + extent // 7} - 1" for extent in table.shape[:rank]]
    row = (1,) * (table.rank - rank)
    terms = rng.choice([f"({state} - 3).reshape({state.shape + row})"] * 4 + ["1"])
    mode = rng.choice(["clip", "drop"])
    update = f"{rng.choice(['add', 'add', 'add', 'subtract'])}({terms}, mode='{mode}')"
    return scope.let(f"jnp.asarray({table}).at[{', '.join(indices)}].{update}")
