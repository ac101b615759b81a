"""Moves that compute: elementwise ops, random numbers, reductions, and ops that only XLA has."""

import math

import numpy as np

from fuzz.scope import NAMES, capacity, literal, move, parts_dtype
from jaxfuse.ir.dtypes import BOOL, F32, F64, I32, U32, of_kind
from jaxfuse.ir.ops import OPS

# How an argument from -2 to 2 is scaled and shifted into each function's domain.
_ANYWHERE = (
    "exp exp2 expm1 logistic tanh sin cos atan sinh cosh asinh erf erfc bessel_i0e bessel_i1e"
)
FUNCTIONS = {
    **dict.fromkeys(_ANYWHERE.split(), (1, 0)),
    **dict.fromkeys(["log", "log1p", "sqrt", "rsqrt", "cbrt", "acosh", "lgamma"], (1, 3)),
    "digamma": (1, 4),
    **dict.fromkeys(["tan", "asin", "acos", "atanh", "erf_inv"], (0.25, 0)),
}
_INTEGER_OPS = (
    "add sub mul div rem max min bitwise_and bitwise_or bitwise_xor "
    "shift_left shift_right_logical shift_right_arithmetic"
)


def _is_real(x):
    return x.kind != "complex"


def _is_wide_float(x):
    return x.kind == "float" and x.dtype.itemsize > 1


def _lowers_anyhow(scope, x):
    """JAX writes some ops out as it lowers them, which fails on the 64-bit types of a region."""
    return scope.draft.x64 or x.dtype.itemsize < 8


def _partner(scope, x):
    """A second operand, in one of the forms that binary ops broadcast."""
    if scope.chance(0.2):
        return scope.let(literal(scope.rng.randint(-2, 3), x.dtype), 3)
    shape = tuple(1 if scope.chance(0.15) else n for n in x.shape)
    return scope.operand(shape, x.dtype, other_than=x)


@move(24)
def binary(scope, x, y=None):
    x, y = scope.rng.sample([x, y or _partner(scope, x)], 2)
    if x.kind == "bool":
        return scope.let(f"lax.bitwise_{scope.rng.choice(['and', 'or', 'xor'])}({x}, {y})")
    if x.is_integer:
        op = scope.rng.choice(["add", *_INTEGER_OPS.split()])
        if op in ("div", "rem"):  # XLA has two answers for 0 / 0, as it turns x / x into 1
            y = f"lax.select({y} == 0, lax.full_like({y}, 3), {y})"
        return scope.let(f"lax.{op}({x}, {y})")
    op = scope.rng.choice(["add", "add", "sub", "mul", "mul", *["max", "min"] * _is_real(x)])
    room = capacity(x.dtype)
    if op == "mul":
        terms = 1 if _is_real(x) else 2
        x, y = (scope.tame(v, math.isqrt(room // terms)) for v in (x, y))
        return scope.let(f"lax.mul({x}, {y})", terms * x.bound * y.bound)
    x, y = (scope.tame(v, room // 2) for v in (x, y))
    return scope.let(f"lax.{op}({x}, {y})", x.bound + y.bound)


@move(6)
def unary(scope, x):
    if x.kind == "bool":
        return scope.let(f"lax.bitwise_not({x})")
    if x.is_integer:
        ops = ["neg", "bitwise_not", "population_count", "clz", "sign", "square"]
        return scope.let(f"lax.{scope.rng.choice(ops + ['abs'] * (x.kind == 'signed'))}({x})")
    if x.kind == "complex":
        return scope.let(f"lax.{scope.rng.choice(['neg', 'conj', 'real', 'imag'])}({x})", x.bound)
    if scope.chance(0.3):
        power = scope.rng.randint(0, 3)
        x = scope.tame(x, int(capacity(x.dtype) ** 0.33))
        return scope.let(f"lax.integer_pow({x}, {power})", max(x.bound**power, 1))
    if scope.chance(0.1) and x.dtype == F32:
        return scope.let(f"lax.reduce_precision({x}, 8, 2)", 2 * x.bound)
    if scope.chance(0.4):
        rounding = scope.rng.choice(["floor", "ceil", "round"])
        return scope.let(f"lax.{rounding}(lax.mul({x}, {literal(0.5, x.dtype)}))", x.bound)
    return scope.let(f"lax.{scope.rng.choice(['neg', 'abs', 'sign'])}({x})", x.bound)


@move(4, _is_wide_float)
def function(scope, x):
    """Rounded down at a threshold that lies far from each of the five values it can take."""
    if not _lowers_anyhow(scope, x):
        return None
    name = scope.rng.choice(list(FUNCTIONS))
    scale, shift = FUNCTIONS[name]
    values = OPS[name].evaluate(F64, np.arange(-2.0, 3.0) * scale + shift)
    gain = 2.0 ** math.floor(math.log2(4 / max(abs(values))))
    offset = max(np.arange(32) / 32, key=lambda c: min(0.5 - abs((values * gain + c) % 1 - 0.5)))

    def affine(v, a, b):
        return f"lax.add(lax.mul({v}, {literal(a, x.dtype)}), {literal(b, x.dtype)})"

    x = scope.tame(x, 2)
    if not scope.draft.finite:
        x = scope.let(f"lax.select(lax.is_finite({x}), {x}, lax.full_like({x}, 1))", 2)
    y = scope.let(f"lax.{name}({affine(x, scale, shift)})")
    return scope.let(f"lax.floor({affine(y, gain, offset)})", 5)


@move(2, _is_wide_float)
def quotient(scope, x):
    """Of an odd multiple of a half by a small whole number, which is never near a whole one."""
    x, y = scope.tame(x, 6), scope.tame(_partner(scope, x), 3)
    numerator = f"lax.add({x}, {literal(0.5, x.dtype)})"
    denominator = f"lax.add(lax.abs({y}), {literal(1, x.dtype)})"
    return scope.let(f"lax.floor(lax.div({numerator}, {denominator}))", 7)


@move(3, lambda x: x.kind == "complex")
def over_a_real(scope, x):
    """Likewise for each part, which stays finite."""
    real = parts_dtype(x.dtype)
    x, y = scope.tame(x, 6), scope.tame(scope.operand(x.shape[scope.rng.randint(0, 1) :], real), 3)
    divisor = f"(lax.abs({y}) + 1).astype({NAMES[x.dtype]})"
    if scope.chance(0.3) or not scope.draft.finite:
        divisor = literal(scope.rng.choice([-3, 5]), x.dtype)
    z = scope.let(f"({x} + {literal(0.5 + 0.5j, x.dtype)}) / {divisor}")
    return scope.let(f"lax.complex(lax.floor(lax.real({z})), lax.floor(lax.imag({z})))", 7)


@move(6)
def select(scope, x):
    test = scope.rng.choice(["eq", "ne", *["lt", "le", "gt", "ge"] * _is_real(x)])
    which = scope.let(f"lax.{test}({x}, {_partner(scope, x)})")
    if scope.chance(0.2):
        return which
    cases = [x, scope.operand(x.shape, x.dtype, x)]
    if scope.chance(0.2):
        cases.append(scope.operand(x.shape, x.dtype))
        which = f"lax.clamp(i32(0), {scope.operand(x.shape, I32)}, i32(2))"
    bound = max(case.bound for case in cases)
    return scope.let(f"lax.select_n({which}, {', '.join(map(str, cases))})", bound)


@move(5)
def cast(scope, x):
    if x.is_integer and scope.chance(0.2):
        other = np.dtype(f"{'i' if x.kind == 'unsigned' else 'u'}{x.dtype.itemsize}")
        return scope.let(f"lax.bitcast_convert_type({x}, {NAMES[other]})")
    return scope.cast(x, scope.dtype())


@move(3, lambda x: x.rank > 0)
def iota(scope, x):
    """Index arithmetic, which the planner does symbolically as long as it cannot wrap."""
    if x.dtype == F32 and scope.chance(0.2):
        counted = scope.let(f"lax.broadcasted_iota(f32, {x.shape}, 0)", x.shape[0])
        return binary(scope, x, counted)
    dtype = scope.rng.choice([I32, I32, *(d for d in scope.draft.dtypes if d.kind in "iu")])
    counted = f"lax.broadcasted_iota({NAMES[dtype]}, {x.shape}, {scope.rng.randrange(x.rank)})"
    for done in range(scope.rng.randint(0, 3)):
        op = scope.rng.choice(["add", "sub", "mul", "div", "rem", "max", "min"])
        number = scope.rng.choice([-3, -1, 0, 1, 2, 3, 4, 8, 100])
        # XLA's compiler dies of SIGFPE where it divides by zero an index that has only one value.
        if op in ("div", "rem") and number == 0 and (done or 1 in x.shape):
            number = 5
        other = literal(number, dtype)
        if scope.chance(0.3) and op not in ("div", "rem"):
            other = f"lax.broadcasted_iota({NAMES[dtype]}, {x.shape}, {x.rank - 1})"
        counted = f"lax.{op}({counted}, {other})"
    return binary(scope, x, scope.cast(scope.let(counted), x.dtype))


@move(1, lambda x: x.size > 0)
def random(scope, x):
    key = f"jax.random.key({scope.operand((), U32)})"
    if scope.chance(0.3):
        key = f"jax.random.wrap_key_data({scope.operand((2,), U32)})"
    if scope.chance(0.15):
        return scope.let(f"jax.random.key_data(jax.random.split({key}, {scope.extent()}))")
    if scope.chance(0.4):
        key = f"jax.random.fold_in({key}, {scope.index((), 9)})"
    elif scope.chance(0.4):
        key = f"jax.random.split({key}, 3)[{scope.rng.randrange(3)}]"
    draws = [
        f"jax.random.bits({key}, {x.shape}, {scope.rng.choice(['u8', 'u16', 'u32'])})",
        f"jax.random.bernoulli({key}, f32(0.5), {x.shape})",
        f"lax.floor(jax.random.uniform({key}, {x.shape}, f32) * 8).astype(i32)",
    ]
    return binary(scope, x, scope.cast(scope.let(scope.rng.choice(draws)), x.dtype))


def _axes(scope, x):
    if scope.chance(0.5):
        return tuple(range(x.rank - scope.rng.choice([1, 1, min(2, x.rank)]), x.rank))
    return tuple(sorted(scope.rng.sample(range(x.rank), scope.rng.randint(1, x.rank))))


@move(12, lambda x: x.rank > 0)
def reduce(scope, x, axes=None):
    """Often goes on to use the result beside its operand, as a norm or a softmax does."""
    axes = axes or _axes(scope, x)
    length = math.prod(x.shape[d] for d in axes)
    ops = ["sum", "sum", "sum"]
    ops += ["max", "min"] * (_is_real(x) and length > 0)
    ops += ["argmax", "argmin"] * (_is_real(x) and length > 0 and _lowers_anyhow(scope, x))
    ops += ["and", "or", "xor"] * (x.dtype in of_kind("bool", "signed", "unsigned"))
    ops += ["prod"] * (x.dtype != BOOL and _is_real(x) and not scope.draft.differentiated)
    op = scope.rng.choice(ops)
    if op.startswith("arg"):
        axes = axes[-1:]
        total = scope.let(f"lax.{op}({x}, {axes[0]}, i32)", x.shape[axes[0]])
    elif op == "sum":
        terms = scope.roomy(x, length)
        bound = math.inf if terms.is_integer else terms.bound * length
        total = scope.let(f"lax.reduce_sum({terms}, {axes})", bound)
    elif op == "prod" and not x.is_integer:
        total = scope.let(f"lax.reduce_prod({scope.tame(x, 1)}, {axes})", 1)
    else:
        bound = math.inf if x.is_integer else x.bound
        total = scope.let(f"lax.reduce_{op}({x}, {axes})", bound)
    if scope.chance(0.4):
        return total
    alike = scope.cast(total, x.dtype)
    spread = scope.let(f"lax.expand_dims({alike}, {axes})", alike.bound)
    made = [total, binary(scope, x, spread)]
    if scope.chance(0.5):
        others = tuple(d for d in range(x.rank) if d not in axes)
        again = reduce(scope, made[-1], scope.rng.choice([axes, axes, others]))
        made += again if isinstance(again, list) else [again]
    return made


@move(2, lambda x: x.rank > 1 and x.size > 0 and x.kind in ("float", "signed"))
def marginal_and_total(scope, x):
    axes = scope.rng.sample(range(x.rank), scope.rng.randint(2, x.rank))
    op = scope.rng.choice(["sum", "max"])
    x = scope.roomy(x, x.size)
    bound = math.inf if x.is_integer else x.bound * x.size
    counts = scope.rng.randint(1, len(axes) - 1), len(axes)
    return [scope.let(f"lax.reduce_{op}({x}, {tuple(sorted(axes[:n]))})", bound) for n in counts]


@move(2, lambda x: 0 < x.rank < 4 and x.size > 0)
def sliding_window(scope, x):
    """Reduces over a stack of shifted slices."""
    axis, at = scope.rng.randrange(x.rank), scope.rng.choice([0, x.rank])
    count = scope.rng.randint(1, min(x.shape[axis], 6))
    if count * x.size > scope.largest:
        return None
    length = x.shape[axis] - count + 1
    slices = f"[lax.slice_in_dim({x}, k, k + {length}, 1, {axis}) for k in range({count})]"
    return reduce(scope, scope.let(f"jnp.stack({slices}, {at})", x.bound), (at,))


@move(3, lambda x: x.rank > 0 and x.dtype in (F32, I32))
def product(scope, x):
    length, columns = x.shape[-1], scope.rng.choice([2, 3, scope.extent()])
    rows = x.size // max(length, 1)
    if max(rows, length) * columns > scope.largest or 36 * length > capacity(F32):
        return None
    x, y = scope.tame(x, 6), scope.tame(scope.operand((length, columns), x.dtype), 6)
    dims = ((x.rank - 1,), (0,)), ((), ())
    return scope.let(f"lax.dot_general({x}, {y}, {dims}, precision='highest')", 36 * length)


@move(3)
def opaque(scope, x):
    if scope.in_loop and scope.chance(0.8):
        return None
    if x.rank and _is_real(x) and scope.chance(0.15):
        return scope.let(f"lax.sort({x}, dimension={scope.rng.randrange(x.rank)})", x.bound)
    return scope.let(f"lax.optimization_barrier({x})", x.bound)
