"""Writes a random program as Python source, a line at a time.

Every float holds a whole number, and a bound on its magnitude keeps it within what its dtype
represents exactly. No rounding then happens, so no order of summation, contraction or excess
precision can excuse a difference, and results are compared for equality.
"""

import itertools
import math
from dataclasses import dataclass, field
from random import Random

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax import lax

from fuzz import library
from jaxfuse.ir import dtypes
from jaxfuse.ir.dtypes import BOOL, C64, F32, F64, I32, I64, kind

NAMES = {dtype: name.lower() for name, dtype in vars(dtypes).items() if isinstance(dtype, np.dtype)}
NAMES[BOOL] = "bool_"
GLOBALS = {"jax": jax, "jnp": jnp, "lax": lax, "np": np, "library": library}
GLOBALS |= {name: dtype.type for dtype, name in NAMES.items()}
NARROWED = {F64: F32, I64: I32}


@dataclass(frozen=True)
class Array:
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    bound: int  # on the magnitude of each finite element, or of each part of a complex one

    def __str__(self):
        return self.name

    @property
    def size(self):
        return math.prod(self.shape)

    @property
    def rank(self):
        return len(self.shape)

    @property
    def kind(self):
        return kind(self.dtype)

    @property
    def is_integer(self):
        return dtypes.is_integer(self.dtype)


def capacity(dtype):
    """The largest bound that an array of this dtype may have."""
    if kind(dtype) in ("float", "complex"):
        return 2 ** min(ml_dtypes.finfo(dtype).nmant + 1, 22)
    return 1 if dtype == BOOL else 1 << 8 * dtype.itemsize


def literal(value, dtype):
    return f"{NAMES[dtype]}({abs(value) if kind(dtype) == 'unsigned' else value})"


def parts_dtype(dtype):
    return F32 if dtype == C64 else F64


@dataclass
class Draft:
    """What all the scopes of one program share. Few extents and dtypes make arrays meet."""

    rng: Random
    extents: list[int]
    dtypes: list[np.dtype]
    differentiated: bool
    finite: bool
    largest: int  # elements of an array
    x64: bool  # where the program is called, whatever a region of it sets
    inputs: dict[str, np.ndarray] = field(default_factory=dict)
    ordered: set[str] = field(default_factory=set)  # inputs whose elements must stay in place
    stand_ins: dict[str, object] = field(default_factory=lambda: dict(GLOBALS))
    numbers: itertools.count = field(default_factory=itertools.count)

    def fresh(self, prefix):
        return f"{prefix}{next(self.numbers)}"


class Scope:
    """The body of one function. Must be used under a trace, which finds each line's type."""

    def __init__(self, draft, outer=None):
        self.draft, self.rng, self.largest = draft, draft.rng, draft.largest
        self.arrays = list(outer.arrays[-3:]) if outer else []
        self.depth = outer.depth + 1 if outer else 0
        self.in_loop = bool(outer and outer.in_loop)
        self.counters = list(outer.counters) if outer else []
        self.loop = outer.loop if outer else None  # the innermost `nests.Loop` around it
        self.lanes = outer.lanes if outer else None  # likewise, `nests.Lanes`
        self.lines = []
        self.used = set()

    def chance(self, probability):
        return self.rng.random() < probability

    def most_of(self, arrays, probability):
        """Each with this probability, or all if that leaves none."""
        return [x for x in arrays if self.chance(probability)] or arrays

    @property
    def widest_float(self):
        return F64 if self.draft.x64 else F32

    def generator(self):
        return np.random.default_rng(self.rng.getrandbits(32))

    # ---- Making arrays ----

    def let(self, expression, bound=math.inf):
        name = self.draft.fresh("v")
        value = self.draft.stand_ins[name] = eval(expression, self.draft.stand_ins)
        self.lines.append(f"{name} = {expression}  # {NAMES[value.dtype]}{list(value.shape)}")
        return Array(name, value.shape, value.dtype, min(bound, capacity(value.dtype)))

    def again(self, x):
        """A second array from the line that has just made `x`, for the planner to merge."""
        name, _, rest = "".join(self.lines[-1:]).partition(" = ")
        return [self.let(rest.partition("  #")[0], x.bound)] if name == x.name else []

    def declare(self, shape, dtype, bound, prefix="v"):
        """An array that the caller binds: a parameter, or a result of control flow."""
        name = self.draft.fresh(prefix)
        self.draft.stand_ins[name] = np.zeros(shape, dtype)
        return Array(name, tuple(shape), dtype, bound)

    def input(self, shape, dtype, span=None):
        if dtype in NARROWED and not self.draft.x64:
            return self.cast(self.input(shape, NARROWED[dtype], span), dtype)
        numbers = self.generator()
        bound = min(self.rng.choice([2, 9, 100]), capacity(dtype))
        low, high = span or (-bound, bound)
        low = max(low, 0) if kind(dtype) in ("bool", "unsigned") else low
        data = numbers.integers(low, high + 1, shape).astype(dtype)
        if kind(dtype) == "complex":
            data = data + 1j * numbers.integers(low, high + 1, shape).astype(dtype)
        elif kind(dtype) == "float" and not self.draft.finite:
            special = numbers.choice([np.nan, np.inf, -np.inf, -np.inf, -0.0], shape).astype(dtype)
            data = np.where(numbers.random(shape) < 0.05, special, data)
        elif kind(dtype) in ("signed", "unsigned") and not span and self.chance(0.3):
            limits, high = np.iinfo(dtype), capacity(dtype)
            data = numbers.integers(limits.min, limits.max, shape, dtype, endpoint=True)
        array = self.declare(shape, dtype, max(-low, high), "x")
        self.draft.inputs[array.name] = np.asarray(data, dtype)
        return array

    def given(self, data, bound=math.inf):
        """An input with just these elements, such as indices that must be sorted."""
        array = self.declare(data.shape, data.dtype, bound, "x")
        self.draft.inputs[array.name] = np.asarray(data)
        self.draft.ordered.add(array.name)
        return array

    def cast(self, x, dtype):
        if x.dtype == dtype:
            return x
        if x.kind == "complex" and kind(dtype) != "complex":
            x = self.let(f"lax.{self.rng.choice(['real', 'imag'])}({x})", x.bound)
        exact = kind(dtype) in ("float", "complex")
        x = self.tame(x, capacity(dtype)) if exact else x
        wraps = kind(dtype) == "unsigned" or (x.bound >= capacity(dtype) // 2 and not exact)
        saturates = x.kind == "float" and not exact and not self.draft.finite
        bound = math.inf if wraps or saturates else x.bound
        return self.let(f"lax.convert_element_type({x}, {NAMES[dtype]})", bound)

    def tame(self, x, bound):
        """`x`, or else its remainder, within `bound`."""
        if x.bound <= bound:
            return x
        modulus = min(int(bound) + 1, 7)
        if x.kind != "complex":
            return self.let(f"lax.rem({x}, {literal(modulus, x.dtype)})", modulus - 1)
        divisor = literal(modulus, parts_dtype(x.dtype))
        real, imag = (f"lax.rem(lax.{part}({x}), {divisor})" for part in ("real", "imag"))
        return self.let(f"lax.complex({real}, {imag})", modulus - 1)

    def wrapped(self, expression, dtype, modulus):
        """The remainder of an exact expression, which keeps a loop's state from growing."""
        return self.let(f"lax.rem({expression}, {literal(modulus, dtype)})", modulus - 1)

    def summed(self, terms, dtype, modulus):
        """Likewise of a sum, whose terms may have any dtypes."""
        total = f"jnp.asarray({' + '.join(map(str, terms))}, {NAMES[dtype]})"
        return self.wrapped(total, dtype, modulus)

    def roomy(self, x, terms):
        """`x` in a form of which `terms` elements sum exactly."""
        if x.kind == "bool":
            return self.cast(x, I32)
        if x.is_integer:
            return x
        x = self.cast(x, F32) if terms > capacity(x.dtype) else x
        return self.tame(x, capacity(x.dtype) // max(terms, 1))

    # ---- Choosing arrays ----

    def extent(self):
        return self.rng.choice(self.draft.extents)

    def dtype(self):
        return self.rng.choice(self.draft.dtypes)

    def shape(self, largest):
        shape = [self.extent() for _ in range(self.rng.choice([0, 1, 1, 2, 2, 2, 2, 3, 3, 4]))]
        while math.prod(shape) > largest:
            shape.pop(0)
        return tuple(shape)

    def pick(self, wanted=lambda _: True):
        """An array that is `wanted`, most likely a recent one. None if there is none."""
        found = [x for x in self.arrays if wanted(x)]
        if not found:
            return None
        chosen = found[-1 - min(int(self.rng.expovariate(0.7)), len(found) - 1)]
        self.used.add(chosen)
        return chosen

    def operand(self, shape, dtype, other_than=None):
        """An array of this type: a view of an earlier one where one fits, or else a new input."""
        shape = tuple(shape)
        earlier = [x for x in self.arrays if x is not other_than]
        for x in self.rng.sample(earlier, min(len(earlier), 4)):
            if (view := self._view(x, shape)) is not None:
                self.used.add(x)
                return self.cast(view, dtype)
        kept = tuple(n if self.chance(0.8) else 1 for n in shape)
        return self._view(self.input(kept, dtype), shape)

    def index(self, shape, extent):
        """Indices into `extent` elements, some of them out of range."""
        if self.counters and not shape and self.chance(0.7):
            return self.rng.choice(self.counters)
        if shape and self.chance(0.2):
            iota = f"lax.broadcasted_iota(i32, {shape}, {self.rng.randrange(len(shape))})"
            scale, shift = self.rng.choice([1, 1, 2, -1]), self.rng.choice([0, 0, 1, -1, extent])
            return self.let(f"lax.add(lax.mul({iota}, i32({scale})), i32({shift}))")
        if self.chance(0.3):
            return self.tame(self.operand(shape, I32), 6)
        dtype = self.rng.choice([I32, I32, I32, dtypes.U32, dtypes.I16 if extent < 32767 else I32])
        return self.input(shape, dtype, (-2, extent + 1))

    def _view(self, x, shape):
        if x.shape == shape:
            return x
        if sorted(x.shape) == sorted(shape) and self.chance(0.7):
            orders = itertools.permutations(range(x.rank))
            order = next(o for o in orders if tuple(x.shape[d] for d in o) == shape)
            return self.let(f"lax.transpose({x}, {order})", x.bound)
        placements = [
            dims
            for dims in itertools.combinations(range(len(shape)), x.rank)
            if all(n in (1, shape[d]) for n, d in zip(x.shape, dims))
        ]
        if placements:
            dims = self.rng.choice(placements)
            return self.let(f"lax.broadcast_in_dim({x}, {shape}, {dims})", x.bound)
        if x.size == math.prod(shape):
            return self.let(f"lax.reshape({x}, {shape})", x.bound)
        if x.rank == len(shape) and all(n >= m for n, m in zip(x.shape, shape)):
            starts = [self.rng.randint(0, n - m) for n, m in zip(x.shape, shape)]
            limits = [start + m for start, m in zip(starts, shape)]
            return self.let(f"lax.slice({x}, {starts}, {limits})", x.bound)
        return None

    # ---- Functions ----

    def source(self, name, parameters, result):
        body = [*self.lines, f"return {result}"]
        return [f"def {name}({', '.join(map(str, parameters))}):", *(f"    {s}" for s in body)]

    def define(self, inner, prefix, parameters, result):
        """Adds the scope `inner` as a local function, and returns its name."""
        name = self.draft.fresh(prefix)
        self.lines += inner.source(name, parameters, result)
        return name


def tuple_of(items):
    return f"({''.join(f'{item}, ' for item in items).rstrip()})"


MOVES = {}


def move(weight, wanted=lambda _: True):
    """Registers a way to go on from a `wanted` array. It returns new arrays, or None to pass."""

    def register(function):
        MOVES[function] = (weight, wanted)
        return function

    return register


def grow(scope, count):
    weights = [weight for weight, _ in MOVES.values()]
    while count > 0:
        (function,) = scope.rng.choices(list(MOVES), weights)
        x = scope.pick(MOVES[function][1])
        made = function(scope, x) if x else None
        if made:
            scope.arrays += made if isinstance(made, list) else [made]
            count -= 1
            if not isinstance(made, list) and Random(str(scope.lines[-1:])).random() < 0.05:
                scope.arrays += scope.again(made)
