"""Loops that read and write carried arrays at several offsets a step.

The offsets of one array mostly move together, a few elements apart, so that the accesses of
neighbouring steps meet. A load or a store that passes another then changes the result.
"""

from dataclasses import dataclass

import numpy as np

from fuzz.nests import COUNTED, FORMS, Loop, branched, per_lane, with_lanes
from fuzz.scope import NAMES, Array, capacity, literal
from jaxfuse.ir.dtypes import BF16, F32, I8, I16, I32, U32

MODULUS = 61  # of every value that is written, so that 8-bit integers hold it too
GROWN = 1 << 20  # bounds an element to which every write of every step has added
_APPLIED = ("lax.neg", "lambda v: lax.rem(v, {five}) + {five}", "lambda v: lax.max(v, {five})")


@dataclass(frozen=True)
class _Walk:
    """How the steps move along one array."""

    axis: int
    extent: int
    stride: int
    start: int
    private: bool  # to a lane


@dataclass(frozen=True)
class _Known:
    """A value of the step from which written values and offsets may be computed."""

    value: Array
    private: bool


def write(scope):
    return with_lanes(scope, scope.rng.choice([2, 3, 7, 33]), _loop_over_arrays)


def _loop_over_arrays(scope, lanes):
    rng = scope.rng
    is_regular = scope.chance(0.45)  # as the loops are that get unrolled and prefetched
    steps = rng.choice([3, 5] if scope.draft.differentiated else [5, 9, 19, 20, 37])
    loop = Loop(scope, steps, COUNTED if is_regular else FORMS)
    dtype = rng.choice([F32, F32, I32, scope.widest_float])
    state = loop.carry(per_lane(scope, lanes, dtype, (-9, 9)), MODULUS)
    known = [_Known(state, private=True)]
    if scope.chance(0.1 if is_regular else 0.3) and not scope.draft.differentiated:
        known.append(_Known(_row_sum(loop, lanes, dtype), private=True))
    walks, arrays = zip(*(_array(loop, lanes, dtype) for _ in range(rng.choice([1, 1, 2]))))
    step = _Step(walks, lanes, dtype, reads_back=scope.chance(0.5), is_regular=is_regular)
    for array, following in zip(arrays, step.accesses(loop, arrays, known, rng.randint(2, 5))):
        loop.update(array, following)
    total = " + ".join(str(k.value) for k in known)
    loop.update(state, loop.wrapped(f"{total} + {literal(1, dtype)}", dtype, MODULUS))
    if scope.chance(0.3):
        loop.stack(known[-1].value)
    return list(loop.close().values())


def _row_sum(loop, lanes, dtype):
    """A sum over a lane's state, for which several threads share the lane."""
    width = loop.rng.choice([8, 12, 32, 33, 64, 128])
    row = loop.carry(per_lane(loop.outer, (*lanes, width), dtype, (-6, 6)))
    total = loop.wrapped(f"lax.reduce_sum({row}, ({len(lanes)},))", dtype, MODULUS)
    added = f"{total}[..., None]" if loop.chance(0.5) else literal(2, dtype)
    loop.update(row, loop.wrapped(f"{row} + {added}", dtype, 7))
    return total


def _array(loop, lanes, dtype):
    rng = loop.rng
    extent, stride = rng.choice([21, 101, 101, 130, 257]), rng.choice([1, 1, 1, -1, -1, 2, -2, 3])
    start = rng.choice([0, 1] if stride > 0 else [extent - 1, -stride * loop.steps])
    if loop.chance(0.2) and not loop.draft.differentiated:
        dtype = rng.choice([BF16, I8, I16, U32])
    private = loop.chance(0.75)
    axis = rng.randint(0, len(lanes)) if private else 0
    shape = (*lanes[:axis], extent, *lanes[axis:]) if private else (extent,)
    if loop.chance(0.25):
        init = loop.outer.let(f"jnp.zeros({shape}, {NAMES[dtype]})")
    elif private:
        init = per_lane(loop.outer, shape, dtype, (-9, 9))
    else:
        init = loop.outer.input(shape, dtype, (-9, 9))
    bound = capacity(dtype) if init.is_integer else min(GROWN, capacity(dtype))
    return _Walk(axis, extent, stride, start, private), loop.carry(init, bound)


@dataclass(frozen=True)
class _Step:
    """Writes the accesses of a step. Values are computed in `dtype`, whatever the arrays hold."""

    walks: tuple[_Walk, ...]
    lanes: tuple[int, ...]
    dtype: np.dtype
    reads_back: bool
    is_regular: bool  # with no inner loop or branch, no wide window and no whole rewrite

    def accesses(self, scope, arrays, known, count, nests=True):
        """The arrays after `count` writes. What is read between them is added to `known`."""
        arrays = list(arrays)
        for _ in range(count):
            while self.reads_back and scope.chance(0.45):
                which = scope.rng.randrange(len(arrays))
                known.append(self._read(scope, arrays[which], self.walks[which], known))
            if nests and not self.is_regular and scope.chance(0.25):
                nest = scope.rng.choice([branched, _repeated])
                arrays = nest(scope, arrays, lambda s, a: self.accesses(s, a, [*known], 2, False))
            else:
                which = scope.rng.randrange(len(arrays))
                arrays[which] = self._write(scope, arrays[which], self.walks[which], known)
        return arrays

    def _offset(self, scope, walk, known):
        rng, outer, inner = scope.rng, scope.counters[0], scope.counters[-1]
        usual = f"{walk.stride} * {outer} + {walk.start + rng.randint(-2, 2)}"
        usual += f" + {rng.choice([1, 1, -1, 2])} * {inner}" * (inner is not outer)
        form = rng.choice([*["usual"] * 9, "other", "constant", "ring", "streamed", "computed"])
        if form == "other":
            return f"{rng.choice([-2, -1, 1, 2])} * {inner} + {rng.randrange(walk.extent)}"
        if form == "constant":
            return f"i32({(walk.start + walk.stride * rng.randint(0, 4)) % walk.extent})"
        if form == "ring":
            return f"({usual}) % {rng.choice([2, 3, 5, walk.extent])}"
        if form == "streamed":
            return f"{usual} + {scope.loop.stream((), I32, (-2, 2))}"
        scalars = [k.value for k in _usable(known, walk) if not k.value.shape]
        if form == "computed" and scalars:
            return f"{usual} + {scope.cast(rng.choice(scalars), I32)} % 4"
        return usual

    def _read(self, scope, array, walk, known):
        offset = self._offset(scope, walk, known)
        if scope.chance(0.5):
            mode = scope.rng.choice(["mode='clip'", "mode='fill', fill_value=2"])
            read = scope.let(f"{_at(array, walk, offset)}.get({mode})", array.bound)
        else:
            width = scope.rng.choice([1, 1, 2, 3, 20])
            window = f"lax.dynamic_slice_in_dim({array}, {offset}, {width}, {walk.axis})"
            terms = scope.cast(scope.wrapped(window, array.dtype, MODULUS), self.dtype)
            read = scope.let(f"lax.reduce_sum({terms}, ({walk.axis},))", width * MODULUS)
        read = scope.cast(scope.wrapped(read, read.dtype, MODULUS), self.dtype)
        return _Known(read, walk.private)

    def _value(self, scope, array, walk, known, width):
        """What a write stores: `width` elements along the array, or one if that is None."""
        rng, name = scope.rng, NAMES[self.dtype]
        terms = [
            f"({rng.randint(1, 5)} * {scope.loop.counter} + {rng.randrange(9)}).astype({name})"
        ]
        usable = _usable(known, walk)
        terms += [str(k.value) for k in usable[-2:] if scope.chance(0.7)]
        if scope.chance(0.3):
            terms.append(str(scope.loop.stream((), self.dtype, (-9, 9))))
        if self.lanes and not walk.private and scope.chance(0.15):
            terms.append(f"jnp.sum({known[0].value}, dtype={name})")
        shape = self.lanes if walk.private else ()
        value = f"jnp.broadcast_to({' + '.join(terms)}, {shape})"
        if width:
            shape = (*shape[: walk.axis], width, *shape[walk.axis :])
            along = f"lax.broadcasted_iota({name}, {shape}, {walk.axis})"
            value = f"jnp.expand_dims({value}, {walk.axis}) + {along}"
        return scope.cast(scope.wrapped(value, self.dtype, MODULUS), array.dtype)

    def _write(self, scope, array, walk, known):
        rng, offset = scope.rng, self._offset(scope, walk, known)
        if not self.is_regular and scope.chance(0.06):
            rewrites = [f"jnp.roll({array}, 1, {walk.axis})", f"jnp.flip({array}, {walk.axis})"]
            return scope.let(rng.choice([*rewrites, f"lax.neg({array})"]), array.bound)
        if scope.chance(0.35):
            widths = [1, 1, 2, 2, 3, 5] + [8, 20, 100] * (not self.is_regular)
            width = min(rng.choice(widths), walk.extent)
            value = self._value(scope, array, walk, known, width)
            written = f"lax.dynamic_update_slice_in_dim({array}, {value}, {offset}, {walk.axis})"
            return scope.let(written, array.bound)
        ops = ["set"] * 6 + ["min", "max"] * self.reads_back
        ops += ["add", "add"] * (self.reads_back and array.dtype != BF16)
        ops += ["mul", "apply"] * (self.reads_back and not scope.draft.differentiated)
        op, width = rng.choice(ops), rng.choice([None, None, None, 2, 3])
        # Clipping could bring two indices together, and which of them sets is not defined.
        mode = "drop" if width and op == "set" else rng.choice(["clip", "drop"])
        at = _at(array, walk, f"{offset} + lax.iota(i32, {width})" if width else offset)
        if op == "apply":
            value = rng.choice(_APPLIED).format(five=literal(5, array.dtype))
        else:
            value = self._value(scope, array, walk, known, width)
            value = f"lax.sign({value})" if op == "mul" and not array.is_integer else value
        op = "multiply" if op == "mul" else op
        return scope.let(f"{at}.{op}({value}, mode='{mode}')", array.bound)


def _usable(known, walk):
    """An array stays shared only as long as nothing of one lane reaches it."""
    return [k for k in known if walk.private or not k.private]


def _at(array, walk, index):
    return f"jnp.asarray({array}).at[{':, ' * walk.axis}{index}]"


def _repeated(scope, arrays, write):
    inner = Loop(scope, 2 if scope.draft.differentiated else scope.rng.choice([2, 3, 6, 17]))
    states = [inner.carry(array) for array in arrays]
    for state, following in zip(states, write(inner, states)):
        inner.update(state, following)
    return list(inner.close().values())
