"""Running results outside loops, along any axis, with the work that joins their kernels."""

import math

from fuzz.scope import NAMES, grow
from jaxfuse.ir.dtypes import BF16, C64, F32, I8, I32, U32

_BOUND = 3  # of a term


def write(scope):
    rng = scope.rng
    length = rng.choice([1, 2, 7, 16, 17, 24, 33, 64, 100, 131, 256, 300])
    before = rng.choice([(), (), (1,), (3,), (5,), (2, 3)])
    after = rng.choice([(), (), (), (1,), (2,), (3,), (5,), (8,), (3, 2)])
    dtype = rng.choice([F32, F32, F32, scope.widest_float, I32, U32, I8, C64])
    x = scope.input((*before, length, *after), dtype, (-_BOUND, _BOUND))
    axis, results = len(before), []
    for _ in range(rng.choice([1, 1, 2, 3])):
        source = rng.choice([x, *results[-1:] * 2])
        along = rng.randrange(x.rank) if scope.chance(0.1) else axis
        y = _running(scope, scope.tame(source, _BOUND), along)
        results.append(_beside(scope, y, x, axis) if scope.chance(0.6) else y)
    ends = [_summary(scope, y, axis) for y in results if scope.chance(0.5)]
    if scope.chance(0.2) and not scope.draft.differentiated:
        scope.arrays.append(results[-1])
        grow(scope, 1)
        ends.append(scope.arrays[-1])
    return [*ends, *(y for y in results if not ends or scope.chance(0.4))]


def _running(scope, x, axis):
    forms = [_sum, _sum, _tree]
    forms += [_product, _extreme] * (x.kind != "complex") + [_log_sum] * (x.kind == "float")
    where = f"axis={axis}, reverse={scope.chance(0.3)}"
    return scope.rng.choice(forms)(scope, x, axis, where)


def _sum(scope, x, axis, where):
    if x.dtype == F32 and x.shape[axis] * _BOUND <= 256 and scope.chance(0.3):
        narrow = scope.let(f"lax.cumsum({scope.cast(x, BF16)}, {where})", 256)
        return scope.cast(narrow, F32)
    return scope.let(f"lax.cumsum({x}, {where})", _bound_of_sums(x, axis))


def _tree(scope, x, axis, where):
    return scope.let(f"lax.associative_scan(lax.add, {x}, {where})", _bound_of_sums(x, axis))


def _bound_of_sums(x, axis):
    return math.inf if x.is_integer else x.bound * x.shape[axis]


def _product(scope, x, axis, where):
    """Of signs, which keep a slope of one."""
    signs = f"{x} - lax.stop_gradient({x}) + jnp.where({x} < 0, -1, 1).astype({NAMES[x.dtype]})"
    return scope.let(f"lax.cumprod({signs}, {where})", math.inf if x.is_integer else 1)


def _extreme(scope, x, axis, where):
    """Of terms that drift, so that the last chunks still change it."""
    drift = f"(lax.broadcasted_iota(i32, {x.shape}, {axis}) // 8).astype({NAMES[x.dtype]})"
    op, sign = scope.rng.choice(["cummax", "cummin"]), scope.rng.choice("+-")
    bound = math.inf if x.is_integer else x.bound + x.shape[axis]
    return scope.let(f"lax.{op}({x} {sign} {drift}, {where})", bound)


def _log_sum(scope, x, axis, where):
    """So sharp that it gives the greatest term, and the logarithm of how often that came."""
    sums = f"lax.cumlogsumexp(lax.stop_gradient({x}) * 64, {where})"
    return scope.let(f"jnp.floor({sums} + 0.125)", 64 * x.bound + 8)


def _beside(scope, y, x, axis):
    """Some more work on a running result, which keeps its shape."""
    y, ends = scope.tame(y, 1000), (slice(None),) * axis
    column = scope.input(tuple(n if scope.chance(0.5) else 1 for n in x.shape), x.dtype, (-3, 3))
    forms = [f"{y} - {x}", f"{y} * {column}", f"{y} - jnp.roll({y}, 1, {axis})"]
    forms += [f"{y} - {y}[{(*ends, slice(-1, None))}]", f"jnp.flip({y}, {axis}) + {column}"]
    if x.kind != "complex":
        over = scope.rng.choice([axis, axis, None])
        forms += [f"{y} - jnp.max(lax.stop_gradient({y}), {over}, keepdims=True)"]
    return scope.let(scope.rng.choice(forms), math.inf if x.is_integer else 3003)


def _summary(scope, y, axis):
    if scope.chance(0.3):
        end = scope.rng.choice([-1, -1, 0, slice(-1, None)])
        return scope.let(f"{y}[{(*(slice(None),) * axis, end)}]", y.bound)
    over = scope.rng.choice([axis, axis, None, -1, 0])
    is_smooth = scope.draft.differentiated or y.kind == "complex"
    op = scope.rng.choice(["sum"] if is_smooth else ["sum", "sum", "max", "min", "argmax"])
    y = scope.roomy(y, y.size)
    return scope.let(f"jnp.{op}({y}, {over})", math.inf if y.is_integer else y.bound * y.size)
