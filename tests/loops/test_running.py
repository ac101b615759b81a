"""Running results outside loops: along rows, down columns and in chunks, with their gradients."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxfuse
from benchmarks.workloads import select
from jaxfuse.planner import limits
from jaxfuse.planner.regions.layouts import Sequences
from loops.loop_checks import assert_same, integers, loop_plans, normal, uniform

KINDS = ["cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"]
LAYOUTS = {  # under `low_limits`
    "short": ((40, 7), 1),
    "rows": ((5, 50), 1),
    "interleaved": ((2, 20, 3), 1),
    "strided": ((36, 9), 0),
    "columns": ((2, 70, 9), 1),
    "chunks of rows": ((2, 150), 1),
    "chunks of columns": ((150, 9), 0),
    "chunks of chunks": ((2100,), 0),
}
EACH_WAY = ["rows", "columns", "chunks of rows"]
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture
def low_limits(monkeypatch):
    for name, value in {"ROW_VALUES": 64, "CHUNK_VALUES": 32, "COLUMN_TERMS": 100}.items():
        monkeypatch.setattr(limits, name, value)


def explained(function, *shapes):
    return jaxfuse.explain(function, *(jax.ShapeDtypeStruct(s, np.float32) for s in shapes))


def assert_all_in_kernels(launches, function, *args):
    assert_same(jaxfuse.fuse(function), function, *args)
    assert launches
    left = jaxfuse.explain(function, *args).left_to_xla
    assert all(entry.reason == "it has an empty array" for entry in left)


@functools.cache
def both_ways(kinds, axis):
    ops = [getattr(lax, kind) for kind in kinds]
    return lambda x: [op(x, axis, reverse) for op in ops for reverse in (False, True)]


@functools.cache
def with_neighbours(axis, reverse):
    def function(x):
        path = lax.cumsum(0.1 * x, axis, reverse)
        fall = lax.cummax(path, axis, reverse) - path
        return fall, fall.max(axis), jnp.sum(path * x)

    return function


@pytest.mark.usefixtures("low_limits")
@pytest.mark.parametrize("reverse", [slow(False), True])
@pytest.mark.parametrize("layout", [n if n in EACH_WAY else slow(n) for n in LAYOUTS])
def test_chains_and_reductions_join_them(backend, launches, layout, reverse):
    shape, axis = LAYOUTS[layout]
    assert_all_in_kernels(launches, with_neighbours(axis, reverse), normal(*shape))
    assert (len(launches) > 2) == layout.startswith("chunks")
    assert bool(loop_plans(launches)) == (layout == "columns")


@pytest.mark.slow
@pytest.mark.usefixtures("low_limits")
@pytest.mark.parametrize("reverse", [False, True])
def test_threads_walk_down_long_chunks(backend, launches, monkeypatch, reverse):
    monkeypatch.setattr(Sequences, "chunk", lambda *_: 70)
    assert_all_in_kernels(launches, with_neighbours(0, reverse), normal(151, 9))
    assert len(loop_plans(launches)) == 2


@pytest.mark.slow
@pytest.mark.usefixtures("low_limits")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_op_in_each_layout(backend, launches, layout, kind):
    shape, axis = LAYOUTS[layout]
    assert_all_in_kernels(launches, both_ways((kind,), axis), uniform(0.9, 1.1, *shape))


@pytest.mark.slow
@pytest.mark.usefixtures("low_limits")
@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf, -0.0])
@pytest.mark.parametrize("layout", ["short", "chunks of columns", *EACH_WAY])
def test_special_values_are_those_of_jit(backend, launches, layout, special):
    shape, axis = LAYOUTS[layout]
    x = np.moveaxis(np.sign(normal(*shape)), axis, -1).copy()
    x[0, ..., : shape[axis] // 2] = x[1, ..., shape[axis] // 3] = special
    x = np.moveaxis(x, -1, axis)
    function = both_ways(tuple(KINDS), axis)
    assert_all_in_kernels(launches, function, x)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.jit(function)(x)
    for got, want in zip(jaxfuse.fuse(function)(x), expected, strict=True):
        np.testing.assert_array_equal(np.signbit(got)[want == 0], np.signbit(want)[want == 0])


@pytest.mark.slow
@pytest.mark.usefixtures("low_limits")
@pytest.mark.parametrize("dtype", ["int8", "uint32", "int64", "float64", "complex64"])
@pytest.mark.parametrize("layout", EACH_WAY)
def test_other_dtypes(backend, launches, layout, dtype):
    shape, axis = LAYOUTS[layout]
    is_exact = np.issubdtype(dtype, np.integer)
    x = 2 * integers(-50, 50, *shape) + 1 if is_exact else uniform(0.9, 1.1, *shape)
    with jax.enable_x64(dtype in ("int64", "float64")):
        kinds = tuple(KINDS[: 2 if dtype == "complex64" else 4])
        assert_all_in_kernels(launches, both_ways(kinds, axis), x.astype(dtype))


@pytest.mark.usefixtures("low_limits")
@pytest.mark.parametrize("layout", [slow("rows"), slow("columns"), "chunks of columns"])
def test_a_narrow_sum_accumulates_in_float32(backend, launches, layout):
    shape, axis = LAYOUTS[layout]
    x = np.full(shape, 37, np.float32)
    sums = jaxfuse.fuse(lambda x: lax.cumsum(x, axis))(x.astype(jnp.bfloat16))
    assert launches
    assert (sums == np.cumsum(x, axis).astype(jnp.bfloat16)).all()


@functools.cache
def gradient(kind, axis):
    return jax.value_and_grad(lambda x: jnp.sum(jnp.sin(getattr(lax, kind)(x, axis))))


@pytest.mark.usefixtures("low_limits")
@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        (kind, layout) if (kind, layout) == ("cumprod", "rows") else slow(kind, layout)
        for kind in KINDS
        for layout in ["interleaved", *EACH_WAY]
    ],
)
def test_gradients(backend, launches, kind, layout):
    shape, axis = LAYOUTS[layout]
    assert_all_in_kernels(launches, gradient(kind, axis), uniform(0.9, 1.1, *shape))


def test_a_backward_pass_does_not_repeat_one():
    """Another team would round otherwise, and no element would equal the saved maximum."""
    function = jaxfuse.fuse(lambda x: jnp.cumsum(x, 1).max(1).sum())
    jaxpr = str(jax.make_jaxpr(jax.grad(function))(normal(5, 50)))
    assert jaxpr.count("reverse=False") == 1


@pytest.mark.parametrize(("name", "kernels"), [("cumsum_drawdown", 1), slow("nerf_render_grad", 3)])
def test_a_team_holds_each_row_of_a_benchmark_program(name, kernels):
    (workload,) = select([name])
    report = jaxfuse.explain(workload.fn, *workload.shapes())
    assert len(report.kernels) == kernels and not report.left_to_xla


@pytest.mark.parametrize(
    ("shape", "axis", "kernels"),
    [
        ((4096, 1000, 3), 1, 1),
        ((1000, 65536), 0, 1),
        ((100_000, 64), 0, 3),
        ((512, 8), 0, 1),
        ((8192, 8), 0, 3),  # a team for each column would keep only eight multiprocessors busy
        ((10_000_001,), 0, 3),
        ((64, 50257), 1, 3),
    ],
)
def test_no_layout_costs_a_copy(shape, axis, kernels):
    report = explained(lambda x: jnp.tanh(lax.cumsum(2 * x, axis)) + x, shape)
    assert len(report.kernels) == kernels and not report.left_to_xla


@pytest.mark.parametrize(
    ("function", "has_team"),
    [
        (lambda x: jnp.cumsum(2 * x.T, 1).max(1), False),
        (lambda x: jnp.tanh(jnp.cumsum(x, 1)).T, False),
        (lambda x: jnp.cumsum(x.T, 0).T, True),
    ],
)
def test_the_way_follows_the_order_in_memory(function, has_team):
    (kernel,) = explained(function, (8192, 8192)).kernels
    assert ("loop" not in kernel.plan) == has_team


def final_prices(x):
    paths = x * jnp.exp(jnp.cumsum(0.1 * x, 0))
    return paths[-1], paths[-1:, ::2], lax.cumlogsumexp(x, 0, reverse=True)[0]


def test_the_last_element_alone_is_a_reduction(backend, launches):
    assert_all_in_kernels(launches, final_prices, normal(30, 20))
    assert all(buffer.size <= 20 for kernel in launches for buffer in kernel.outputs)
    assert not any(plan.team or plan.loops for kernel in launches for plan in kernel.plans)


@pytest.mark.parametrize("part", [slice(None), slow(-1)])
def test_factors_that_cancel_their_neighbours_do_not_overflow(backend, launches, part):
    x = np.tile(np.float32([2, 0.5]), 20_000)
    np.testing.assert_array_equal(jaxfuse.fuse(lambda x: x.cumprod()[part])(x), x.cumprod()[part])
    assert launches


def test_an_upsampling_is_no_tree():
    report = explained(lambda x: lax.pad(jnp.tanh(x), 0.0, [(0, 0, 0), (0, 1, 1)]), (64, 100))
    assert "shared" not in report.kernels[0].plan
