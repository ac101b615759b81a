"""Raw `dot_general`, with every parameter drawn at random."""

import math

from fuzz import algorithms
from fuzz.nests import anywhere, subject
from fuzz.scope import NAMES, capacity, literal
from jaxfuse.ir.dtypes import BF16, BOOL, C64, F16, F32, F64, I8, I16, I32, I64, U8, U32, kind

LIFT = 4096  # added to small numbers, it needs more bits than 16-bit floats and TF32 have
_DTYPES = (F32, F32, BF16, F16, I32, I16, I8, U8, U32, BOOL, C64)
_PRECISIONS = (None, None, "default", "high", "highest", ("highest", "default"))


def write(scope):
    return anywhere(scope, _product) + (anywhere(scope, _product) if scope.chance(0.3) else [])


def _product(scope):
    shapes, dims, terms = _dimensions(scope)
    if scope.draft.differentiated:  # cotangents are too large for a lower precision
        x, y = (scope.tame(x, 6) for x in _operands(scope, shapes, [F32, scope.draft.dtypes[2]]))
        return scope.let(f"lax.dot_general({x}, {y}, {dims}, 'highest')", 36 * terms)
    form = scope.rng.choice([_of_any_dtypes] * 3 + [_of_fractions, _by_algorithm])
    return form(scope, shapes, dims, terms)


def _dimensions(scope):
    """The shapes of the operands, their dimension numbers, and how many terms a sum has."""
    rng = scope.rng
    while True:
        batch, summed, left, right = (
            [(role, k, rng.choice([1, 2, 2, 3, 3, 4, 7])) for k in range(rng.choice(counts))]
            for role, counts in enumerate([(0, 0, 1, 2), (0, 1, 1, 1, 2, 3), (0, 1, 2), (0, 1)])
        )
        size = math.prod(extent for *_, extent in (*batch, *summed, *left, *right))
        terms = math.prod(extent for *_, extent in summed)
        if size <= (100 if scope.in_loop else 1000) and terms <= 64 and len(batch + left) < 4:
            break
    sides = [
        rng.sample(side, len(side)) for side in (batch + summed + left, batch + summed + right)
    ]
    dims = tuple(
        tuple(tuple(side.index(axis) for axis in shared) for side in sides)
        for shared in (summed, batch)
    )
    return [tuple(extent for *_, extent in side) for side in sides], dims, terms


def _operands(scope, shapes, dtypes):
    makers = [subject, lambda scope, shape, dtype: scope.operand(shape, dtype)]
    scope.rng.shuffle(makers)
    return [make(scope, shape, dtype) for make, shape, dtype in zip(makers, shapes, dtypes)]


def _call(scope, x, y, dims, result):
    precision, name = scope.rng.choice(_PRECISIONS), NAMES.get(result)
    call = f"lax.dot_general({x}, {y}, {dims}, {precision!r}, preferred_element_type={name})"
    if precision is None and scope.chance(0.5):
        setting = scope.rng.choice(["bfloat16", "tensorfloat32", "float32"])
        return f"jax.default_matmul_precision('{setting}')(lambda: {call})()"
    return call


def _of_any_dtypes(scope, shapes, dims, terms):
    rng = scope.rng
    possible = [*_DTYPES, *[F64, I64] * scope.draft.x64]
    dtypes = [rng.choice(possible)] * 2 if scope.chance(0.5) else rng.choices(possible, k=2)
    results = [None, None, *(dtype for dtype in possible if _may_give(dtypes, dtype))]
    result = rng.choice(results)
    involved = [*dtypes, result] if result else dtypes
    x, y = _operands(scope, shapes, dtypes)
    if all(kind(dtype) in ("signed", "unsigned") for dtype in involved):  # they may wrap
        return scope.let(_call(scope, x, y, dims, result))
    # The sum must be exact in every type that XLA might add it up in.
    widens = result and all(_holds(result, dtype) for dtype in dtypes)
    room = min(_largest(dtype) for dtype in ([result] if widens else involved))
    terms *= 2 if C64 in dtypes else 1
    bound = min(max(math.isqrt(room // terms), 1), 100)
    x, y = (scope.tame(v, bound) for v in (x, y))
    if any(kind(dtype) in ("unsigned", "bool") for dtype in involved):
        x, y = (f"lax.abs({v})" if v.kind in ("signed", "float") else v for v in (x, y))
    return scope.let(_call(scope, x, y, dims, result), terms * bound**2)


def _may_give(dtypes, result):
    """JAX narrows only floats, and a complex product has no real result."""
    if C64 in dtypes:
        return result == C64
    has_float = any(kind(dtype) == "float" for dtype in dtypes)
    is_wide = (4 if result == C64 else result.itemsize) >= max(d.itemsize for d in dtypes)
    return has_float or (is_wide and (result != BOOL or set(dtypes) == {BOOL}))


def _holds(wide, narrow):
    return wide.itemsize > narrow.itemsize and kind(wide) == "float"


def _largest(dtype):
    if kind(dtype) in ("float", "complex"):
        return capacity(dtype)
    return capacity(F32) if dtype == BOOL else capacity(dtype) // 2 - 1


def _of_fractions(scope, shapes, dims, terms):
    """Halves with an integer result: the sum is truncated, and not the factors."""
    dtype = scope.rng.choice([F32, F32, scope.widest_float])
    x, y = (
        f"lax.mul({scope.tame(v, 9)}, {literal(0.5, dtype)})"
        for v in _operands(scope, shapes, [dtype] * 2)
    )
    return scope.let(_call(scope, x, y, dims, scope.rng.choice([I32, I32, I16])), 21 * terms)


def _by_algorithm(scope, shapes, dims, terms):
    rng = scope.rng
    x, y = (scope.tame(v, 9) for v in _operands(scope, shapes, [F32, F32]))
    form = rng.choice(["preset", "rounding", "rounding", "highest"])
    if form == "preset":
        call = f"dot_by('{rng.choice(algorithms.PRESETS)}', {x}, {y}, {dims}, {scope.chance(0.3)})"
        return scope.let(call, 81 * terms)
    operands = f"{x} + {literal(LIFT, F32)}, {y}, {dims}"
    if form == "highest":
        call = f"jax.default_matmul_precision('highest')(lambda: lax.dot_general({operands}))()"
    else:
        call = f"dot_by({rng.choice(['bf16', 'f16'])}, {operands})"
    return scope.let(call, (LIFT + 32) * 9 * terms)
