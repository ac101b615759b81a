"""Planning and code follow the jaxpr, and not its shapes, trip counts or number of paths."""

import functools
import sys

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxfuse
from common import slow
from jaxfuse.ir.code_size import CodeSize
from jaxfuse.ir.gpu import H100
from jaxfuse.planner import limits
from jaxfuse.planner.program import plan_program
from jaxfuse.planner.setting import Setting, Target

LANES = 1500


def shaped(*shapes):
    return [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]


def planning_work(function, *args):
    """The calls of Python functions in the planner: a measure of time that does not vary."""
    jaxpr, calls = jax.make_jaxpr(function)(*args), 0

    def count(frame, event, _):
        nonlocal calls
        calls += event == "call" and frame.f_globals["__name__"].startswith("jaxfuse")

    sys.setprofile(count)
    try:
        plan_program(jaxpr, "f", Setting(), Target())
    finally:
        sys.setprofile(None)
    return calls


def longest_source(function, *args):
    return max((k.source.count("\n") for k in jaxfuse.explain(function, *args).kernels), default=0)


def a_sum_used_twice_in_each_line(lines):
    def step(carry, w):
        h, total = carry
        return (
            h * 0.9,
            total + functools.reduce(lambda s, _: s + w * s, range(lines), h.sum()),
        ), None

    return lambda x, ws: lax.scan(step, (x, 0.0), ws)[0][1], *shaped((LANES,), (19,))


def short_scans_inside_each_other(depth):
    def nested(depth, h):
        if depth == 0:
            return jnp.sin(h)
        last, ys = lax.scan(lambda h, _: (nested(depth - 1, h),) * 2, h, length=16)
        return last + ys[0]

    return functools.partial(nested, depth), *shaped((LANES,))


def a_stencil_of_stencils(layers):
    smooth = lambda u, _: jnp.roll(u, 1, 1) + jnp.roll(u, -2, 1) * u
    step = lambda _, u: functools.reduce(smooth, range(layers), u)
    return lambda u: lax.fori_loop(0, 19, step, u), *shaped((LANES, 30))


def scatters_of_gathers(lines):
    def step(h, at):
        return functools.reduce(lambda h, _: h.at[at].add(h[at]), range(lines), h), None

    shapes = (jax.ShapeDtypeStruct(shape, jnp.int32) for shape in [(4000, 256), (100, 16)])
    return functools.partial(lax.scan, step), *shapes


@pytest.mark.parametrize(
    "make",
    [
        a_sum_used_twice_in_each_line,
        short_scans_inside_each_other,
        a_stencil_of_stencils,
        slow(scatters_of_gathers),
    ],
)
def test_twice_the_lines_are_not_much_more_than_twice_the_work(make):
    assert planning_work(*make(6)) < 3 * planning_work(*make(3))


def writes_into_an_array(size):
    fill = lambda n: lax.fori_loop(0, n, lambda i, y: y.at[i].set(1.0), jnp.zeros(size))
    return fill, jax.ShapeDtypeStruct((), jnp.int32)


def dense_steps(size):
    step = lambda w: lambda h, _: (jnp.tanh(h @ w), h)
    return lambda h, w: lax.scan(step(w), h, length=size), *shaped((4, size), (size, size))


@pytest.mark.parametrize("make", [writes_into_an_array, dense_steps])
def test_larger_shapes_and_trip_counts_are_no_more_work(make):
    assert planning_work(*make(200_000)) < 1.1 * planning_work(*make(2000))


def test_noise_before_a_loop_is_not_inlined_for_each_weight():
    def function(w1, w2, w3, s):
        w2 = w2 + 0.05 * jax.random.normal(jax.random.key(0), (len(s), *w2.shape))
        step = lambda w2: lambda s, _: (s + 0.01 * jnp.tanh(jnp.tanh(s @ w1) @ w2) @ w3, None)
        return jax.vmap(lambda w2, s: lax.scan(step(w2), s, length=200)[0])(w2, s)

    assert 0 < longest_source(function, *shaped((4, 16), (16, 16), (16, 4), (8192, 4))) < 1500


def test_a_reverse_loop_over_a_table_is_not_unrolled():
    def partition(t, e):
        step = lambda a, e: (jax.nn.logsumexp(a[:, None] + t, 0) + e, None)
        return jax.nn.logsumexp(lax.scan(step, e[0], e[1:])[0])

    function = jax.grad(lambda t, e: jax.vmap(partition, (None, 0))(t, e).mean(), (0, 1))
    assert 0 < longest_source(function, *shaped((37, 37), (64, 256, 37))) < 3000


def test_a_long_chain_is_cut_into_kernels_that_compile_quickly():
    function = lambda x: functools.reduce(lambda x, _: lax.tan(x), range(1400), x)
    kernels = jaxfuse.explain(function, *shaped((1 << 24,))).kernels
    calls = [kernel.source.count("jf::tan") for kernel in kernels]
    assert sum(calls) >= 1400
    assert max(calls) < H100.tuning.code_budget / 20


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_what_a_loop_computes_only_once_counts_against_its_code_too(dtype):
    def function(h, *weights):
        for _ in range(8):
            weights = list(map(lax.tan, weights))
        step = lambda _, h: functools.reduce(lambda h, w: h * w + 1, weights, h)
        return lax.fori_loop(0, 19, step, h)

    jaxpr = jax.make_jaxpr(function)(*[jax.ShapeDtypeStruct((LANES,), dtype)] * 60)
    (plan,) = plan_program(jaxpr, "f", Setting(), Target()).steps[-1].kernel.plans
    assert plan.loops and CodeSize(plan).unrolled({}) < H100.tuning.code_budget


def test_a_chain_of_reductions_that_is_longer_than_the_stack():
    function = lambda x: functools.reduce(lambda x, _: x - x.max(1)[:, None], range(400), x)
    limit = sys.getrecursionlimit()
    jaxpr = jax.make_jaxpr(function)(*shaped((64, 256)))
    sys.setrecursionlimit(250)
    try:
        program = plan_program(jaxpr, "f", Setting(), Target())
    finally:
        sys.setrecursionlimit(limit)
    assert sum(len(plan.reductions) for step in program.steps for plan in step.kernel.plans) == 400


def test_the_layers_of_a_model_are_searched_once():
    def layers(weights, xs):
        for w in weights:
            xs = lax.scan(lambda h, x, w=w: (jnp.tanh(h @ w + x),) * 2, xs[0], xs)[1]
        return xs

    (w,), (xs,) = shaped((64, 64)), shaped((100, 32, 64))
    assert planning_work(layers, [w] * 5, xs) < 3.5 * planning_work(layers, [w], xs)
    first, *others = jaxfuse.explain(layers, [w] * 3, xs).kernels
    assert [kernel.launch for kernel in others] == [first.launch] * 2


def test_factorizations_past_the_budget_stay_with_xla(monkeypatch):
    def inverses(a, b):
        return jnp.linalg.inv(a), jnp.linalg.inv(b)

    monkeypatch.setattr(limits, "REGION_EFFORT", 10)
    report = jaxfuse.explain(inverses, *shaped((LANES, 3, 3), (LANES, 4, 4)))
    reasons = [left.reason for left in report.left_to_xla if left.primitive == "lu"]
    assert report.kernels and len(reasons) == 1 and "too long to compile" in reasons[0]
