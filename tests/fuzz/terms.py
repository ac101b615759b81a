"""Linear and nearly linear functions of sums over lanes, for a loop to add to a total.

Every value is a whole number times a power of two. As written, nothing rounds, overflows or becomes
subnormal, in whichever order the terms of one sum are added, over lanes and over steps. But sums
are so large that adding up the two sides of a difference apart loses bits, a factor that is applied
too late comes after an overflow, and one that is applied too early may meet a zero.
"""

import math
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from fuzz.nests import drawn
from fuzz.scope import NAMES, Array, capacity
from jaxfuse.ir.dtypes import BF16, F16, F32, F64, I8, I32, kind


class Inexact(Exception):
    """The result could round or leave its dtype's range."""


@dataclass(frozen=True)
class Term:
    array: Array
    units: int  # its elements are whole multiples of 2**exponent, and at most so many
    exponent: int
    finite: bool = True  # or else any element may also be infinite or NaN

    def __str__(self):
        return self.array.name

    @property
    def shape(self):
        return self.array.shape

    @property
    def dtype(self):
        return self.array.dtype


def power(exponent, dtype, multiple=1):
    return f"{NAMES[dtype]}({multiple}{f' * 2.0**{exponent}' * (exponent != 0)})"


def choose_exponents(rng, dtype):
    """The range of a program's exponents. It is so narrow that XLA may fold any run of factors."""
    if dtype == I32 or rng.random() < 0.45:
        return range(-30, 60)
    info = np.finfo(dtype)
    return range(info.maxexp - 1) if rng.random() < 0.75 else range(info.minexp, -30)


class Terms:
    """Writes terms in `scope` from `sources`: small numbers that change, with lanes on axis 0."""

    def __init__(self, scope, sources, exponents, room):
        self.scope, self.rng = scope, scope.rng
        self.sources, self.exponents, self.room = sources, exponents, room

    def any(self, dtype):
        """A sum, after a few random operations."""
        term = None
        while term is None:
            term = self.attempt(self.sum, dtype)
        for _ in range(self.rng.choice([0, 1, 1, 2, 2, 3, 5])):
            (operation,) = self.rng.choices(list(_OPERATIONS), _OPERATIONS.values())
            if term.dtype == I32 and self.scope.chance(0.25):  # only they can be an index too
                operation = _selected
            term = self.attempt(operation, self, term) or term
        return term

    def attempt(self, function, *args):
        """What `function` returns, or None, with its lines taken back, if that is not exact."""
        written = len(self.scope.lines)
        try:
            return function(*args)
        except Inexact:
            del self.scope.lines[written:]
            return None

    def let(self, expression, units, exponent, *operands):
        array = self.scope.let(expression)
        self.require(array.dtype, units, exponent)
        if units > self.room:
            raise Inexact
        return Term(array, max(units, 1), exponent, all(term.finite for term in operands))

    def require(self, dtype, units, exponent):
        highest = self.highest(dtype, units)
        lowest = ml_dtypes.finfo(dtype).minexp if kind(dtype) == "float" else 0
        if exponent not in self.exponents or not lowest <= exponent <= highest:
            raise Inexact

    def highest(self, dtype, units):
        """The largest exponent that so many units may have."""
        if kind(dtype) != "float":
            return 0
        return ml_dtypes.finfo(dtype).maxexp - 1 - max(units, 1).bit_length()

    def exponent(self, dtype, units):
        """Often one at the edge of the range."""
        if dtype == I32:
            return 0
        low = max(self.exponents[0], np.finfo(dtype).minexp)
        high = min(self.exponents[-1], self.highest(dtype, units))
        if low < 0 < high:
            return self.rng.choice([0, 0, 0, -1, -2, 3])
        edge = high if low >= 0 else low
        return self.rng.choice([edge, edge, self.rng.randint(low, high)])

    def constant(self, multiple, exponent, dtype):
        """XLA divides by multiplying, so the reciprocal must be a normal number too."""
        most = ml_dtypes.finfo(dtype).maxexp - 2 if kind(dtype) == "float" else 0
        if abs(exponent) + abs(multiple).bit_length() - 1 > most and exponent:
            raise Inexact
        return power(exponent, dtype, multiple)

    def rescaled(self, term, exponent):
        if exponent == term.exponent:
            return term
        shift = exponent - term.exponent
        op, shift = self.rng.choice([("mul", shift), ("mul", shift), ("div", -shift)])
        scaled = f"lax.{op}({term}, {self.constant(1, shift, term.dtype)})"
        return self.let(scaled, term.units, exponent, term)

    # ---- Sums over lanes ----

    def sum(self, dtype, exponent=None, scalar=False):
        source = self.scope.cast(self.rng.choice(self.sources), dtype)
        axes = (0,) if self.scope.chance(0.7) and not scalar else tuple(range(source.rank))
        count = math.prod(source.shape[d] for d in axes)
        forms = [self._plain, self._plain, self._weighted]
        forms += [self._mean] * 3 * (dtype != I32 and count.bit_count() == 1)
        forms += [self._difference] * 2
        return self.rng.choice(forms)(source, axes, count, exponent)

    def beside(self, term):
        """Another sum with the type and the exponent of `term`, or now and then no sum at all."""
        if self.scope.chance(0.25):
            other = self.scope.cast(self.scope.loop.stream((), I32, (-3, 3)), term.dtype)
            other = self.let(self._scaled(other, term.exponent), 3, term.exponent)
        else:
            other = self.sum(term.dtype, term.exponent, scalar=not term.shape)
        if other.shape == term.shape:
            return other
        spread = f"jnp.full({term.shape}, jnp.ravel({other})[-1])"
        return self.let(spread, other.units, other.exponent)

    def _scaled(self, x, exponent, dtype=None):
        return f"({x}) * {self.constant(1, exponent, dtype or x.dtype)}" if exponent else str(x)

    def _plain(self, source, axes, count, exponent):
        units = count * source.bound
        exponent = self.exponent(source.dtype, units) if exponent is None else exponent
        total = f"lax.reduce_sum({self._scaled(source, exponent)}, {axes})"
        return self.let(total, units, exponent)

    def _mean(self, source, axes, count, exponent):
        units, shift = count * source.bound, count.bit_length() - 1
        exponent = self.exponent(source.dtype, units) if exponent is None else exponent + shift
        self.require(source.dtype, units, exponent)
        mean = f"jnp.mean({self._scaled(source, exponent)}, {axes})"
        return self.let(mean, units, exponent - shift)

    def _weighted(self, source, axes, count, exponent):
        units = count * source.bound * 2
        exponent = self.exponent(source.dtype, units) if exponent is None else exponent
        weights = self.scope.input(source.shape[: len(axes)], source.dtype, (-1, 2))
        operands = f"{self._scaled(source, exponent)}, {weights}"
        total = f"lax.dot_general({operands}, {((axes, axes), ((), ()))}, precision='highest')"
        return self.let(total, units, exponent)

    def _difference(self, source, axes, count, exponent):
        """Of two sums that each use nearly all the bits of the dtype, and nearly cancel."""
        dtype = source.dtype
        most = 1 << (52 if dtype == F64 else 23)
        exponent = self.exponent(dtype, most) if exponent is None else exponent
        self.require(dtype, most, exponent)
        level = most // count - 32
        levels = self.scope.generator().integers(level // 2, level, source.shape)
        large = self.scope.given(levels.astype(dtype))
        other, units = self._nearly(large, source, count)
        sides = [self._scaled(side, exponent, dtype) for side in (f"{large} + {source}", other)]
        sums = [f"lax.reduce_sum({self.scope.let(side)}, {axes})" for side in sides]
        return self.let(self.rng.choice(["{} - {}", "-{} + {}"]).format(*sums), units, exponent)

    def _nearly(self, large, source, count):
        """An array whose sum is near that of `large + source`, and how far off it can be."""
        scope, dtype, lanes = self.scope, source.dtype, source.shape[0]
        form = self.rng.choice(["one lane", "one lane", "all lanes", "all lanes", "other shape"])
        if form == "one lane":
            lane = f"lax.broadcasted_iota(i32, {source.shape}, 0) == {scope.loop.counter}"
            return f"{large} + {source} + ({lane}).astype({NAMES[dtype]})", count // lanes
        if form == "all lanes":
            other = f"{large} + lax.abs({source} - {power(0, dtype, 3)})"
        else:
            zeros = [(0, 5, 0), *[(0, 0, 0)] * (source.rank - 1)]
            small = scope.cast(
                scope.loop.stream((lanes + 5, *source.shape[1:]), I32, (0, 3)), dtype
            )
            other = f"lax.pad({large}, {power(0, dtype, 0)}, {zeros}) + {small}"
        return other, 2 * count * source.bound


# ---- Operations on a term ----


def _factor(terms, term, numbers):
    """One of `numbers`: as a constant, as an input, or anew on every step."""
    scope = terms.scope
    if scope.chance(0.35):
        return f"{NAMES[term.dtype]}({terms.rng.choice(numbers)!r})".replace("inf", "np.inf")
    shape, generator = term.shape if scope.chance(0.3) else (), scope.generator()
    return drawn(scope, lambda: np.asarray(generator.choice(numbers, shape), term.dtype), math.inf)


def _multiplied(terms, term, exponent=None):
    multiples = terms.rng.choice([[1], [-1, 1], [1, 2, 3], [-2, 0, 1]])
    units = term.units * max(map(abs, multiples))
    exponent = terms.exponent(term.dtype, units) if exponent is None else exponent
    shift = exponent - term.exponent
    terms.constant(3, shift, term.dtype)
    factor = _factor(terms, term, [m * 2.0**shift if shift else m for m in multiples])
    operands = terms.rng.sample([term, factor], 2)
    return terms.let("lax.mul({}, {})".format(*operands), units, exponent, term)


def _divided(terms, term):
    """Of integers it truncates, so it is not linear."""
    if term.dtype == I32:
        return terms.let(f"lax.div({term}, {_factor(terms, term, [2, 3, -7])})", term.units, 0)
    exponent = terms.exponent(term.dtype, 2 * term.units)
    shift = term.exponent - exponent
    terms.constant(3, shift, term.dtype)
    divisor = _factor(terms, term, [2.0**shift, -(2.0**shift), 2.0 ** (shift - 1)])
    return terms.let(f"lax.div({term}, {divisor})", 2 * term.units, exponent, term)


def _made_infinite(terms, term):
    """A sum that is not zero becomes infinite, where a term of it that is zero would be NaN."""
    if term.dtype == I32:
        raise Inexact
    op, singular = terms.rng.choice([("mul", math.inf), ("mul", -math.inf), ("div", 0.0)])
    factor = _factor(terms, term, [singular, *[1.0] * terms.rng.choice([0, 0, 3])])
    return Term(terms.scope.let(f"lax.{op}({term}, {factor})"), term.units, term.exponent, False)


def _added(terms, term):
    other = terms.beside(term)
    first, second = terms.rng.sample([term, other], 2)
    total = f"{first} {terms.rng.choice('+-')} {second}"
    return terms.let(total, term.units + other.units, term.exponent, term)


def _reused(terms, term):
    """`s + w * s`, a few times over, which doubles the paths from the sum each time."""
    for _ in range(terms.rng.randint(1, 3)):
        scaled = _multiplied(terms, term, term.exponent)
        term = terms.let(f"{term} + {scaled}", term.units + scaled.units, term.exponent, term)
    return term


def _times_a_sum(terms, term):
    if terms.scope.chance(0.3):
        return terms.let(f"{term} * {term}", term.units**2, 2 * term.exponent, term)
    source = terms.rng.choice(terms.sources)
    count = terms.rng.choice([12, source.shape[0], source.shape[0]])
    counted = f"jnp.sum({source}[:{count}] > 2, dtype={NAMES[term.dtype]})"
    units = term.units * count * source.size // source.shape[0]
    return terms.let(f"{term} * {counted}", units, term.exponent, term)


def _unary(terms, term):
    level = terms.constant(term.units // 3, term.exponent, term.dtype)
    forms = [f"-{term}", f"-{term}", f"lax.abs({term})", f"lax.max({term}, {level})"]
    return terms.let(terms.rng.choice(forms), term.units, term.exponent, term)


def _cast(terms, term):
    """To another dtype that may hold a total, or through a narrow one and back."""
    wide = [dtype for dtype in (F32, I32, F64) if dtype != F64 or terms.scope.draft.x64]
    dtype = terms.rng.choice([d for d in (*wide, *wide, BF16, F16, I8) if d != term.dtype])
    cast = f"lax.convert_element_type({term}, {NAMES[dtype]})"
    there_and_back = f"lax.convert_element_type({cast}, {NAMES[term.dtype]})"
    if dtype == I8 and term.dtype == I32:  # which wraps
        return terms.let(there_and_back, 128, 0)
    if dtype == I32 and term.finite and term.exponent < 8:  # which may truncate
        return terms.let(cast, math.ceil(term.units * 2.0**term.exponent), 0)
    if kind(dtype) != "float" or term.units > capacity(dtype):
        raise Inexact
    terms.require(dtype, term.units, term.exponent)
    return terms.let(cast if dtype in wide else there_and_back, term.units, term.exponent, term)


def _rearranged(terms, term):
    flat, size = f"jnp.ravel({term})", term.array.size
    forms = [(f"{flat}[::-1]", 1), (f"{flat}[{size // 2}:]", 1), (f"jnp.stack([{flat}] * 2)", 1)]
    forms += [(f"lax.reduce_sum({flat}, (0,))", size)] * 2 + [(f"lax.cumsum({flat})", size)]
    expression, copies = terms.rng.choice(forms)
    return terms.let(expression, copies * term.units, term.exponent, term)


def _padded(terms, term):
    """It is linear only where it pads with zeros."""
    multiple = terms.rng.choice([0, 1, -2])
    fill = terms.constant(multiple, term.exponent, term.dtype)
    config = terms.rng.choice([(1, 0, 0), (0, 2, 0), (1, 1, 1)])
    padded = f"lax.pad(jnp.ravel({term}), {fill}, [{config}])"
    return terms.let(padded, max(term.units, 2), term.exponent, term)


def _joined(terms, term):
    other = term if terms.scope.chance(0.2) else terms.beside(term)
    pieces = ", ".join(f"jnp.ravel({piece})" for piece in terms.rng.sample([term, other], 2))
    joined = f"jnp.{terms.rng.choice(['concatenate', 'stack'])}([{pieces}])"
    return terms.let(joined, max(term.units, other.units), term.exponent, term)


def _selected(terms, term):
    """The index only selects, also where it is one of the cases or comes from a sum."""
    scope = terms.scope
    if scope.chance(0.8):
        index = scope.loop.stream(term.shape, I32, (0, 1))
    else:
        level = terms.constant(term.units // 3, term.exponent, term.dtype)
        index = scope.let(f"({term} > {level}).astype(i32)", 1)
    if term.exponent == 0 and scope.chance(0.7 if term.dtype == I32 else 0.2):
        other = Term(scope.cast(index, term.dtype), 1, 0)
    else:
        other = terms.beside(term)
    cases = terms.rng.sample([term, other], 2)
    selected = "lax.select_n({}, {}, {})".format(index, *cases)
    return terms.let(selected, max(term.units, other.units), term.exponent, term)


_OPERATIONS = {
    _multiplied: 4,
    _divided: 2,
    _made_infinite: 1.2,
    _added: 3,
    _reused: 1.5,
    _times_a_sum: 0.8,
    _unary: 1,
    _cast: 3,
    _rearranged: 1.5,
    _padded: 1,
    _joined: 1,
    _selected: 3,
}
