"""Moves that only rearrange elements: views, joins, gathers and scatters."""

import math

from fuzz.scope import NAMES, literal, move, tuple_of


def _has_axes(x):
    return x.rank > 0


def _has_elements(x):
    return x.rank > 0 and x.size > 0


def _with(shape, axis, *extents):
    return (*shape[:axis], *extents, *shape[axis + 1 :])


@move(3)
def another_input(scope, x):
    shape = x.shape if scope.chance(0.4) else scope.shape(12 if scope.in_loop else scope.largest)
    return scope.input(shape, scope.dtype())


@move(4, _has_elements)
def reshape(scope, x):
    shape, left = [], x.size
    for _ in range(scope.rng.randint(0, 3)):
        shape.append(scope.rng.choice([n for n in range(1, min(left, 40) + 1) if left % n == 0]))
        left //= shape[-1]
    shape.insert(scope.rng.randint(0, len(shape)), left)
    return scope.let(f"lax.reshape({x}, {tuple(shape)})", x.bound)


@move(4, lambda x: x.rank > 1)
def transpose(scope, x):
    return scope.let(f"lax.transpose({x}, {scope.rng.sample(range(x.rank), x.rank)})", x.bound)


@move(2, _has_axes)
def reverse(scope, x):
    axes = scope.rng.sample(range(x.rank), scope.rng.randint(1, x.rank))
    return scope.let(f"lax.rev({x}, {tuple(axes)})", x.bound)


@move(3, lambda x: x.rank < 4)
def broadcast(scope, x):
    axis, extent = scope.rng.randint(0, x.rank), scope.extent()
    if x.size * extent > scope.largest:
        return None
    if x.rank and scope.chance(0.2):
        return scope.let(f"jnp.tile({x}, {_with((1,) * x.rank, axis % x.rank, extent)})", x.bound)
    shape = (*x.shape[:axis], extent, *x.shape[axis:])
    dims = tuple(d for d in range(x.rank + 1) if d != axis)
    return scope.let(f"lax.broadcast_in_dim({x}, {shape}, {dims})", x.bound)


@move(5, _has_elements)
def slice_(scope, x):
    axis = scope.rng.randrange(x.rank)
    extent = x.shape[axis]
    start = scope.rng.randrange(extent if scope.chance(0.5) else min(extent, 2))
    if scope.chance(0.25):
        return scope.let(f"lax.index_in_dim({x}, {start}, {axis}, keepdims=False)", x.bound)
    if scope.chance(0.25):
        sizes = (start, extent - start) if extent % 2 else (extent // 2,) * 2
        return [scope.let(f"lax.split({x}, {sizes}, {axis})[{k}]", x.bound) for k in (0, 1)]
    limit = extent if scope.chance(0.5) else scope.rng.randint(start + 1, extent)
    stride = scope.rng.choice([1, 1, 1, 2, 3])
    return scope.let(f"lax.slice_in_dim({x}, {start}, {limit}, {stride}, {axis})", x.bound)


@move(5, lambda x: x.rank < 5)
def join(scope, x):
    if 3 * x.size > scope.largest:
        return None
    stacks = x.rank == 0 or scope.chance(0.3)
    axis, pieces = scope.rng.randrange(x.rank + stacks), [x]
    for _ in range(scope.rng.randint(1, 2)):
        equal = stacks or scope.chance(0.5)
        shape = x.shape if equal else _with(x.shape, axis, scope.rng.choice([0, 1, 1, 2, 5]))
        pieces.append(scope.operand(shape, x.dtype) if math.prod(shape) <= scope.largest else x)
    scope.rng.shuffle(pieces)
    function, bound = "jnp.stack" if stacks else "lax.concatenate", max(p.bound for p in pieces)
    return scope.let(f"{function}({tuple_of(pieces)}, {axis})", bound)


@move(2, _has_elements)
def rotate(scope, x):
    """Joins pieces of one array, as a roll or a rotary embedding does."""
    axis = scope.rng.randrange(x.rank)
    extent = x.shape[axis]
    cut = extent // 2 if scope.chance(0.6) else scope.rng.randint(0, extent)
    first, second = (
        f"lax.slice_in_dim({x}, {a}, {b}, 1, {axis})" for a, b in ((0, cut), (cut, extent))
    )
    return scope.let(f"lax.concatenate(({second}, {first}), {axis})", x.bound)


@move(3, lambda x: _has_elements(x) and x.rank < 4)
def shifted_slices(scope, x):
    """Stacks the windows of a filter, in either direction, and at times with one out of order."""
    rng, axes = scope.rng, scope.rng.sample(range(x.rank), min(x.rank, 2))
    starts, sizes = [[0] * x.rank], list(x.shape)
    for d in axes:
        shifts = range(0, rng.randint(1, min(x.shape[d], 5)), rng.choice([1, 1, 2]))
        starts = [_with(at, d, n) for at in starts for n in shifts[:: rng.choice([1, 1, -1])]]
        sizes[d] -= shifts[-1]
    if len(starts) * math.prod(sizes) > 4 * scope.largest:
        return None
    if scope.chance(0.15):
        starts.insert(0, starts.pop())
    strides = [rng.choice([1, 1, 1, 2]) for _ in sizes]
    piece = f"lax.slice({x}, at, np.add(at, {sizes}).tolist(), {strides})"
    return scope.let(f"jnp.stack([{piece} for at in {starts}], {rng.randint(0, x.rank)})", x.bound)


@move(1, lambda x: x.rank > 0 and x.kind != "bool")
def table(scope, x):
    """An array that the program closes over."""
    values = f"(np.arange({x.shape[-1]}) % 5).astype({NAMES[x.dtype]})"
    return scope.let(f"lax.broadcast({values}, {x.shape[:-1]})", 4)


@move(3, _has_axes)
def pad(scope, x):
    config, size = [], 1
    for n in x.shape:
        low, high = (scope.rng.choice([0, 0, 0, 1, 2, 4, -1 if n > 1 else 0]) for _ in range(2))
        config.append((low, high, scope.rng.choice([0, 0, 0, 0, 1, 2])))
        size *= low + high + n * (config[-1][2] + 1)
    if size > scope.largest:
        return None
    fill = scope.operand((), x.dtype) if scope.chance(0.3) else scope.let(literal(1, x.dtype), 1)
    return scope.let(f"lax.pad({x}, {fill}, {config})", max(x.bound, fill.bound))


@move(4, _has_elements)
def window(scope, x):
    axis = scope.rng.randrange(x.rank)
    extent = scope.rng.choice([1, scope.rng.randint(1, x.shape[axis])])
    start = scope.index((), x.shape[axis])
    if scope.chance(0.6):
        return scope.let(f"lax.dynamic_slice_in_dim({x}, {start}, {extent}, {axis})", x.bound)
    update = scope.operand(_with(x.shape, axis, extent), x.dtype)
    target = f"lax.full_like({x}, 0)" if scope.chance(0.4) else x
    updated = f"lax.dynamic_update_slice_in_dim({target}, {update}, {start}, {axis})"
    return scope.let(updated, max(x.bound, update.bound))


@move(4, lambda x: _has_elements(x) and x.rank < 5)
def gather(scope, x):
    axis, count = scope.rng.randrange(x.rank), scope.rng.choice([1, 2, scope.extent()])
    if x.size // x.shape[axis] * count > scope.largest:
        return None
    mode = scope.rng.choice(["mode='clip'", "mode='fill', fill_value=1"])
    bound = max(x.bound, 1)
    if scope.chance(0.4):
        at = scope.index(_with(x.shape, axis, count), x.shape[axis])
        return scope.let(f"jnp.take_along_axis({x}, {at}, {axis}, {mode})", bound)
    shape = scope.rng.choice([(), (count,), (count, 1)])
    at = [scope.index(shape, n) for n in x.shape[axis : axis + scope.rng.randint(1, 2)]]
    index = ", ".join([":"] * axis + [*map(str, at)])
    return scope.let(f"jnp.asarray({x}).at[{index}].get({mode})", bound)


@move(2, lambda x: _has_elements(x) and x.kind not in ("bool", "complex"))
def scatter(scope, x):
    """Only a sum may meet the same index twice, as the order of other writes is not defined."""
    op = scope.rng.choice(["set", "set", "add", "add", "max", "min"])
    axis, places = scope.rng.randrange(x.rank), (3,) if op == "add" and scope.chance(0.4) else ()
    update = scope.operand(_with(x.shape, axis, *places), x.dtype)
    if op == "add":
        x = scope.roomy(x, 4)
        update = scope.roomy(update, 4)
    target = f"lax.full_like({x}, 0)" if scope.chance(0.5) else f"jnp.asarray({x})"
    index = ", ".join([":"] * axis + [str(scope.index(places, x.shape[axis]))])
    mode = scope.rng.choice(["clip", "drop"])
    bound = math.inf if x.is_integer else x.bound + 3 * update.bound
    return scope.let(f"{target}.at[{index}].{op}({update}, mode='{mode}')", bound)
