"""Raw gathers and scatters, with every parameter drawn at random."""

import math
from dataclasses import dataclass

import numpy as np

from fuzz.nests import anywhere, drawn, subject
from fuzz.scope import capacity, literal
from jaxfuse.ir.dtypes import I8, I16, I32, I64, U8, U16, U32, U64

_APPLIED = ("lax.neg", "lambda v: lax.min(v, {two})", "lambda v: lax.rem(v, {two}) + {two}")


@dataclass(frozen=True)
class _Windows:
    """Where the windows of a gather or scatter lie in its operand, and in its result or update."""

    shape: tuple[int, ...]  # of the operand
    sizes: tuple[int, ...]  # of a window
    batching: tuple[int, ...]  # dimensions of the operand that pair with those of the indices
    collapsed: tuple[int, ...]
    indexed: tuple[int, ...]
    places: tuple[int, ...]  # the shape of the indices in one batch
    order: tuple[int, ...]  # of the batching dimensions and then the places, in the indices
    window_dims: tuple[int, ...]  # in the result or update

    @property
    def batch_shape(self):
        return tuple(self.shape[d] for d in self.batching)

    @property
    def stacked_shape(self):
        """Of all the windows together."""
        dropped = (*self.batching, *self.collapsed)
        sizes = iter(n for d, n in enumerate(self.sizes) if d not in dropped)
        counts = iter((*self.batch_shape, *self.places)[d] for d in self.order)
        rank = len(self.order) + len(self.window_dims)
        return tuple(next(sizes if d in self.window_dims else counts) for d in range(rank))

    @property
    def numbers(self):
        """The arguments of both kinds of dimension numbers, which correspond."""
        paired = tuple(self.order.index(k) for k in range(len(self.batching)))
        return self.window_dims, self.collapsed, self.indexed, self.batching, paired


def _windows(scope, apart):
    """With `apart`, there are no more of them than fit side by side."""
    rng = scope.rng
    while True:
        shape = [rng.choice([1, 2, 3, 3, 4, 5, 7]) for _ in range(rng.randint(1, 4))]
        if scope.chance(0.15):  # longer than 8-bit indices reach
            shape[rng.randrange(len(shape))] = rng.choice([130, 300])
        roles = rng.choices(["batching", "collapsed", "window"], (1, 2, 2), k=len(shape))
        batching, collapsed, kept = (
            tuple(d for d, role in enumerate(roles) if role == wanted)
            for wanted in ("batching", "collapsed", "window")
        )
        free = [*collapsed, *kept]
        if not free or any(shape[d] > 100 for d in batching):
            continue
        sizes = [rng.randint(1, min(n, 5)) if d in kept else 1 for d, n in enumerate(shape)]
        indexed = tuple(rng.sample(free, rng.randint(1, len(free))))
        places = tuple(rng.choice([1, 2, 2, 3, 5]) for _ in range(rng.choice([0, 1, 1, 2])))
        count = len(batching) + len(places)
        window_dims = tuple(sorted(rng.sample(range(count + len(kept)), len(kept))))
        order = tuple(rng.sample(range(count), count))
        windows = _Windows(
            tuple(shape), tuple(sizes), batching, collapsed, indexed, places, order, window_dims
        )
        fits = not apart or math.prod(places) <= math.prod(_cells(windows, I8))
        largest = 40 if scope.in_loop else 1000
        small = math.prod(n for n in shape if n < 100) <= largest and math.prod(shape) <= 1200
        if fits and small and math.prod(windows.stacked_shape) <= largest and count + len(kept) < 5:
            return windows


def _last_starts(windows, dtype):
    """The greatest starts that are in range, and that the dtype can hold."""
    return [min(windows.shape[d] - windows.sizes[d], np.iinfo(dtype).max) for d in windows.indexed]


def _cells(windows, dtype):
    """How many windows fit side by side, along each indexed dimension."""
    lasts = _last_starts(windows, dtype)
    return [last // windows.sizes[d] + 1 for last, d in zip(lasts, windows.indexed)]


def _starts(generator, windows, dtype, mode, apart, is_sorted):
    """The starts of one batch, a row each. With `apart` no two windows meet, clipped or not."""
    count, lasts = math.prod(windows.places), np.array(_last_starts(windows, dtype))
    if apart:
        cells = _cells(windows, dtype)
        chosen = generator.choice(math.prod(cells), count, replace=False)
        sizes = np.array([windows.sizes[d] for d in windows.indexed])
        starts = np.stack(np.unravel_index(chosen, cells), -1) * sizes
        starts += generator.integers(0, lasts % sizes + 1)
    else:
        starts = generator.integers(0, lasts + 1, (count, len(lasts)))
    if mode != "promise_in_bounds":
        # JAX narrows 64-bit indices before it tests their range.
        limits = np.iinfo(I32 if dtype.itemsize == 8 else dtype)
        far = generator.choice([1, 1, 2, 1000, 1 << 40], starts.shape)
        below = starts == 0 if apart and mode == "clip" else generator.random(starts.shape) < 0.5
        outside = np.where(below, -far, lasts + far)
        outside = np.clip(outside, max(limits.min, np.iinfo(dtype).min), limits.max)
        true_lasts = np.array([windows.shape[d] - windows.sizes[d] for d in windows.indexed])
        moves = (outside < 0) | (outside > true_lasts)
        if apart and mode == "clip":  # only where clipping undoes it
            moves &= np.clip(outside, 0, true_lasts) == starts
        starts = np.where(moves & (generator.random(starts.shape) < 0.35), outside, starts)
    return np.sort(starts, 0) if is_sorted else starts


def _indices(scope, windows, mode, apart, is_scattered):
    """The indices, and the hints that are true of them."""
    dtype = scope.rng.choice([I32, I32, I32, U32, I16, U16, I8, U8, *[I64, U64] * scope.draft.x64])
    # On the CPU, jax 0.10 drops updates that are in range if the dtype cannot hold an extent.
    if is_scattered and max(windows.shape) > np.iinfo(dtype).max:
        dtype = I16
    is_sorted = len(windows.indexed) == 1 and not windows.batching and scope.chance(0.4)
    # Two starts out of range may be equal.
    is_unique = apart and mode == "promise_in_bounds" and scope.chance(0.7)
    generator = scope.generator()

    def draw():
        batches = range(math.prod(windows.batch_shape))
        starts = [_starts(generator, windows, dtype, mode, apart, is_sorted) for _ in batches]
        starts = np.reshape(starts, (*windows.batch_shape, *windows.places, -1))
        return starts.transpose(*windows.order, -1).astype(dtype)

    hints = f"indices_are_sorted={is_sorted}, unique_indices={is_unique}"
    return drawn(scope, draw, capacity(dtype)), f"{hints}, mode='{mode}'"


def _keys(scope, shape):
    return f"jax.random.wrap_key_data({subject(scope, (*shape, 2), U32)})"


def _from_keys(scope, keys, rank):
    bits = f"{'jax.vmap(' * rank}lambda k: jax.random.bits(k, (), u32){')' * rank}"
    return scope.let(f"({scope.rng.choice(['jax.random.key_data', bits])})({keys})")


def _gather(scope):
    rng, apart = scope.rng, scope.chance(0.3)
    windows = _windows(scope, apart)
    mode = rng.choice(["clip", "fill", "fill", "fill", "promise_in_bounds"])
    indices, options = _indices(scope, windows, mode, apart, scope.draft.differentiated)
    numbers = f"lax.GatherDimensionNumbers{windows.numbers}"
    arguments = f"{indices}, {numbers}, {windows.sizes}, {options}"
    if scope.chance(0.25):
        fill = rng.choice([None, None, 7])
        keys = f"lax.gather({_keys(scope, windows.shape)}, {arguments}, fill_value={fill})"
        return _from_keys(scope, keys, len(windows.stacked_shape))
    x = subject(scope, windows.shape, scope.dtype())
    fills = {
        "bool": [True, False, 0, 1],
        "signed": [0, -3, True, literal(5, x.dtype)],
        "unsigned": [0, 3, literal(5, x.dtype)],
        "float": [0, -3, 2.0, -0.0, "np.nan", "-np.inf", literal(5, x.dtype)],
        "complex": [0, 2.0, 1 - 2j, "np.nan"],
    }
    fill = None if scope.chance(0.3) else rng.choice(fills[x.kind])
    bound = math.inf if x.is_integer else max(x.bound, 5)
    y = scope.let(f"lax.gather({x}, {arguments}, fill_value={fill})", bound)
    if x.kind in ("float", "complex") and fill in (None, "np.nan", "-np.inf"):
        # Later moves need finite numbers, so each kind of fill gets one to stand for it.
        y = scope.let(f"jnp.where({y} != {y}, {literal(4, y.dtype)}, {y})", bound)
        if x.kind == "float":
            y = scope.let(f"jnp.where({y} == -np.inf, {literal(5, y.dtype)}, {y})", bound)
    return y


def _scatter_ops(dtype, differentiated):
    """Among them "keys", which sets PRNG keys."""
    if dtype.kind == "b":
        return ["scatter", "scatter_min", "scatter_max"]
    ops = ["scatter", "scatter_add", "scatter_sub"]
    if dtype.kind == "c":
        return ops
    ops += ["scatter_min", "scatter_max"]
    return ops + ["scatter_mul", "scatter_apply", "scatter_apply", "keys"] * (not differentiated)


def _scatter(scope):
    """Windows meet only where the order of their updates cannot matter."""
    rng, dtype = scope.rng, scope.dtype()
    op = rng.choice(_scatter_ops(dtype, scope.draft.differentiated))
    apart = op in ("scatter", "keys") or capacity(dtype) < 256 or scope.chance(0.3)
    windows = _windows(scope, apart)
    mode = rng.choice(["clip", "clip", "drop", "drop", "promise_in_bounds"])
    indices, options = _indices(scope, windows, mode, apart, is_scattered=True)
    options = f"lax.ScatterDimensionNumbers{windows.numbers}, {options}"
    if op == "keys":
        target, update = (_keys(scope, shape) for shape in (windows.shape, windows.stacked_shape))
        keys = f"lax.scatter({target}, {indices}, {update}, {options})"
        return _from_keys(scope, keys, len(windows.shape))
    state = subject(scope, windows.shape, dtype)
    x = state if dtype.kind == "b" else scope.tame(state, capacity(dtype) // 2)
    if op == "scatter_apply":
        function = rng.choice(_APPLIED).format(two=literal(2, dtype))
        shape = f"update_shape={windows.stacked_shape}"
        y = f"lax.scatter_apply(jnp.asarray({x}), {indices}, {function}, {options}, {shape})"
        bound = max(x.bound, 3)
    else:
        update = scope.operand(windows.stacked_shape, dtype)
        meeting = 1 if apart else math.prod(windows.places)
        if not x.is_integer and dtype.kind != "b":
            room = 1 if op == "scatter_mul" else capacity(dtype) // 2 // meeting
            update = scope.tame(update, room)
        y = f"lax.{op}({x}, {indices}, {update}, {options})"
        bound = x.bound + meeting * update.bound
    y = scope.let(y, math.inf if x.is_integer else bound)
    if scope.in_loop and scope.chance(0.6):
        scope.update(state, scope.tame(y, state.bound))
    return y


def write_gather(scope):
    return anywhere(scope, _gather)


def write_scatter(scope):
    return anywhere(scope, _scatter)
