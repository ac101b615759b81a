"""What reading sees through: others' primitives, branches on constants, searches and clocks."""

import math

import numpy as np

from fuzz.nests import Loop, anywhere, subject
from fuzz.scope import NAMES, tuple_of
from jaxfuse.ir.dtypes import BF16, F16, F32, I32

_CALLS = ["shifted({0}, by=2)", "extremes({0}, 1 - {0})", "unchanged({0})", "largest({0})"]
_CALLS += ["nested({0})", "ascending({0})", "halvings({0})", "weighted({0})"]


def write(scope):
    form = scope.rng.choice([_primitives, _constant_branch, _search, _noise_by_the_clock])
    return anywhere(scope, form) if form is _search else form(scope)


def _primitives(scope):
    x = scope.input(scope.shape(200) or (3,), scope.rng.choice([F32, I32]), (-9, 9))
    if not x.size or scope.chance(0.4):
        return [_called(scope, x) if x.size else x]
    loop = Loop(scope, 3)
    state = loop.carry(x, 13)
    loop.update(state, loop.wrapped(f"{state} + {_called(loop, state)}", x.dtype, 13))
    return list(loop.close().values())


def _called(scope, x):
    for call in scope.rng.choices(_CALLS, k=scope.rng.randint(1, 3)):
        x = scope.let(f"library.{call.format(x)}[{scope.rng.choice([0, -1])}]", x.bound + 2)
    return x


def _constant_branch(scope):
    rng, x = scope.rng, scope.input(scope.shape(200), F32, (-9, 9))
    a, b = (rng.choice([-7, -1, 0, 0, 1, 2, 3, 100]) for _ in range(2))
    ops = ["add", "sub", "mul", "shift_left", *["div", "rem"] * bool(a or b)]  # 0 / 0 crashes XLA
    indices = [
        f"lax.{rng.choice(ops)}(i32({a}), i32({b}))",
        f"lax.mul(i8({a}), i8({b})).astype(i32)",
        f"lax.div(f32({a}), f32({b})).astype(i32)",
        f"jnp.argmax(jnp.arange(5, dtype=i32) * {a} % 3).astype(i32)",
        f"jnp.sum(jnp.arange({rng.choice([3, 50])}, dtype=i32) < {a}, dtype=i32)",
        f"lax.dynamic_index_in_dim(jnp.arange(3, dtype=i32), lax.neg(i32({a})), 0, False)",
        f"jnp.any(lax.div(jnp.full(3, {a}, f32), f32({b})) >= 0).astype(i32)",
        f"jnp.pad(jnp.full(2, {a}, i32), 1)[{b % 4}] + {scope.input((), I32, (0, 1))} * 0",
    ]
    which, cases = rng.choice(indices), [f"lambda x: x * {n} + 1" for n in (2, 3, -1)]
    if scope.chance(0.5):
        return [scope.let(f"lax.switch({which}, {tuple_of(cases)}, {x})", 28)]
    return [scope.let(f"lax.cond({which} > 0, {cases[0]}, {cases[1]}, {x})", 28)]


def _search(scope):
    rng = scope.rng
    dtype = rng.choice([F32, F32, BF16, F16, scope.widest_float])
    numbers = np.array([-np.inf, -2, -0.0, 0.0, 0.0, 1, 2, np.inf, np.nan, -np.nan])
    draw = lambda count: scope.generator().choice(numbers, count)
    table = scope.given(np.sort(draw(rng.choice([1, 2, 7, 30]))).astype(dtype), math.inf)
    factors = scope.given(draw(count := rng.choice([3, 40])).astype(dtype), math.inf)
    keys = f"{factors} * jnp.sign({subject(scope, (count,), I32)}).astype({NAMES[dtype]})"
    method = rng.choice(["scan", "scan", "scan_unrolled", "compare_all"])
    side = rng.choice(["left", "right"])
    return scope.let(f"jnp.searchsorted({table}, {keys}, {side!r}, method={method!r})", 30)


def _noise_by_the_clock(scope):
    rng, loop = scope.rng, Loop(scope, 12)
    state = loop.carry(scope.input((rng.choice([3, 40]),), I32, (-9, 9)), 13)
    steps = f"jnp.ceil(f32({rng.choice([6.5, 10, 99.1, 250])}))"
    span, fraction = f"f32({rng.choice([1, 3, 0.7])})", f"({loop.counter}.astype(f32) / {steps})"
    time = rng.choice([fraction, f"{span} * {fraction}", f"{fraction} * {span}"])
    if scope.chance(0.5):  # the next step reads it, and a select may hold it back
        earlier = loop.carry(scope.let("jnp.zeros((), f32)"), math.inf)
        following = f"jnp.where({loop.counter} == 5, {earlier}, {time})"
        loop.update(earlier, loop.let(following))
        time = earlier
    key = f"jax.random.fold_in(jax.random.key(1), lax.bitcast_convert_type({time}, i32))"
    noise = f"jax.random.bits({key}, {state.shape}, jnp.uint8).astype(i32)"
    loop.update(state, loop.wrapped(f"{state} + {noise}", I32, 13))
    return [loop.close()[state]]
