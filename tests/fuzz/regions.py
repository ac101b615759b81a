"""Regions of a program that turn 64-bit types on, or off, for themselves alone."""

from dataclasses import replace

import jax
import numpy as np

from fuzz.nests import SCANS, Loop, subject
from fuzz.scope import NAMES, NARROWED, Scope, grow, literal, tuple_of
from jaxfuse.ir.dtypes import F32, F64, I32, I64


def write(scope):
    """A region at the top, perhaps with a loop in it, or in the body of a loop."""
    if scope.chance(0.7):
        return _region(scope, scope.operand(_shape(scope), F32), may_loop=True)
    loop = Loop(scope, scope.rng.choice([2, 3, 5]))
    for y in _region(loop, subject(loop, _shape(scope), F32), may_loop=False):
        loop.stack(y)
    return list(loop.close().values())


def _shape(scope):
    """Of lanes, and of the values that each has."""
    return (*scope.rng.choice([(), (), (5,), (131,)]), scope.rng.choice([2, 2, 3, 4]))


def _region(scope, x, may_loop):
    x64 = not scope.draft.x64
    inner = Scope(replace(scope.draft, dtypes=[F64, I64, F32] if x64 else [F32, I32]), scope)
    inner.loop, inner.arrays = None, []  # no value may cross the border but `x` and the results
    with jax.enable_x64(x64):
        x = inner.cast(inner.tame(x, 9), F64 if x64 else F32)
        results = [_in_loop(inner, x) if may_loop and scope.chance(0.55) else _compute(inner, x)]
        inner.arrays += results
        grow(inner, scope.rng.choice([0, 0, 1, 2]))
        results = [inner.cast(y, NARROWED.get(y.dtype, y.dtype)) for y in inner.arrays]
    function = scope.define(inner, "region", [], tuple_of(results))
    after = [scope.declare(y.shape, y.dtype, y.bound) for y in results]
    scope.lines += [f"with jax.enable_x64({x64}):", f"    {tuple_of(after)} = {function}()"]
    return after


def _in_loop(scope, x):
    loop = Loop(scope, scope.rng.choice([2, 3, 9]), (*SCANS, "fori"))
    state = loop.carry(x, 9)
    changed = f"{_compute(loop, state)} + {loop.counter}.astype({NAMES[x.dtype]})"
    loop.update(state, loop.wrapped(changed, x.dtype, 7))
    return loop.close()[state]


def _compute(scope, x):
    """Small whole numbers from others, by way of values that need most of the dtype's bits."""
    operation = scope.rng.choice([*[_solved, _multiplied] * 2, _sorted, _summed, _as_integers])
    return operation(scope, x, 30 if x.dtype == F64 else 8)


def _solved(scope, x, bits):
    """Pivots that are powers of two make elimination exact. A narrower dtype loses the last."""
    generator, size = scope.generator(), x.shape[-1]
    lower = np.tril(generator.choice([-0.5, 0.5], (size, size)), -1) + np.eye(size)
    pivots = [*generator.choice([1, -1, 2], size - 1), 2.0**-bits]
    upper = np.triu(generator.choice([-1, 1], (size, size)), 1) + np.diag(pivots)
    matrix = f"np.array({generator.permutation(lower @ upper).tolist()}, {NAMES[x.dtype]})"
    scale = f"(1 + ({x}[..., :1, None] > 0)).astype({NAMES[x.dtype]})"  # so that it is not hoisted
    matrix = scope.let(f"{matrix} * {scale}")
    sides = f"jnp.sum({matrix} * {x}[..., None, ::-1], -1, keepdims=True)"
    return scope.let(f"jnp.round(jnp.linalg.solve({matrix}, {sides})[..., 0])", x.bound)


def _multiplied(scope, x, bits):
    size, lift = x.shape[-1], literal(2**bits, x.dtype)
    table = scope.generator().integers(-2, 3, (size, size)).tolist()
    weights = scope.rng.choice(
        [
            lambda: scope.input((size, size), x.dtype, (-2, 2)),
            lambda: scope.let(f"jnp.array({table}, {NAMES[x.dtype]})"),
            lambda: scope.let(f"jnp.ones({(size, size)})"),
        ]
    )()
    product = scope.let(f"jnp.matmul({x} + {lift}, {weights}, precision='highest')")
    return scope.let(f"{product} - {lift} * jnp.sum({weights}, 0)", 2 * size * x.bound)


def _sorted(scope, x, bits):
    lift = literal(2**bits, x.dtype)
    function = scope.rng.choice(["jnp.sort({}, -1)", f"lax.cummax({{}}, {x.rank - 1})"])
    return scope.let(f"{function.format(f'{x} + {lift}')} - {lift}", x.bound)


def _summed(scope, x, bits):
    lift, axis = 2**bits, scope.rng.choice([0, -1])
    total = scope.let(f"jnp.sum({x} + {literal(lift, x.dtype)}, {axis}, keepdims=True)")
    excess = literal(lift * x.shape[axis], x.dtype)
    return scope.let(f"{total} - {excess} + {x}", (x.shape[axis] + 1) * x.bound)


def _as_integers(scope, x, bits):
    """`int` means another dtype inside the region than around it."""
    shifted = scope.let(f"({x}.astype(int) << {bits + 8}) + 5")
    return scope.let(f"({shifted} % 11).astype({NAMES[x.dtype]})", 10)
