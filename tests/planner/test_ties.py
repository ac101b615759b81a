"""A value that is compared with its own maximum has the same bits wherever it is computed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxfuse
from jaxfuse.planner.rewrite import marginals

pytestmark = pytest.mark.jax_facing

_numbers = np.random.default_rng(0)
ARGS = [_numbers.normal(size=shape).astype(np.float32) for shape in [(1024, 8), (8, 256), (256,)]]


@pytest.fixture(autouse=True)
def optimized():
    """Ties break where XLA contracts and merges, so here it compiles as it does for users."""
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


def max_pooled(x, w, b):
    return (jnp.dot(x, w, precision="highest") / 3 + b).max(0).sum()


def top_three(x, w, b):
    y = jnp.dot(x, w, precision="highest") * b / 3
    return jnp.where(y >= jnp.sort(y)[:, -3:-2], y, 0).sum()


def assert_close(got, want):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert np.linalg.norm(a - b) <= 1e-4 * np.linalg.norm(b)


def test_within_one_call():
    gradient = jax.grad(max_pooled)
    assert_close(jaxfuse.fuse(gradient)(*ARGS), jax.jit(gradient)(*ARGS))


def test_between_the_forward_and_the_backward_pass(launches):
    def run(loss):
        return jax.jit(jax.value_and_grad(loss, (0, 1, 2)))(*ARGS)

    assert_close(run(jaxfuse.fuse(top_three)), run(top_three))
    assert launches


def test_the_maximum_follows_the_comparison_to_xla():
    report = jaxfuse.explain(jax.grad(max_pooled), *ARGS)
    reasons = {left.primitive: left.reason for left in report.left_to_xla}
    assert "same bits" in reasons["reduce_max"]


def test_a_maximum_that_xla_finds_from_a_marginal_has_the_kernel_s_bits(
    backend, launches, monkeypatch
):
    def count(x, w):
        y = jnp.tanh(x * 0.1)
        return y.max(1), (y == y.max()).sum(), jnp.sort(w)

    monkeypatch.setattr(marginals, "_saves_a_pass", lambda *_: True)
    fused, w = jaxfuse.fuse(count), np.zeros(100, np.float32)
    arrays = np.random.default_rng(3).normal(size=(12, 2, 300)).astype(np.float32)
    left = [each.primitive for each in jaxfuse.explain(count, arrays[0], w).left_to_xla]
    assert left == ["reduce_max", "sort"]
    assert [fused(x, w)[1] for x in arrays] == [1] * len(arrays) and launches


def distances(a, b):
    return ((a[:, None] - b) ** 2).sum(-1)


def scaled_sums(a, b):
    return (a[:, :1] * 1.1 + b[:, 0]) / 3


@pytest.mark.parametrize("pairs", [distances, scaled_sums])
def test_nothing_lies_below_its_own_minimum(backend, pairs):
    def lowest_gaps(a, b):
        d = pairs(a, b)
        return jax.ops.segment_min(d - d.min(0), jnp.arange(len(d)) % 20, 20)

    a, b = ARGS[0][:200, :3], ARGS[0][200:350, :3]
    np.testing.assert_array_equal(jaxfuse.fuse(lowest_gaps)(a, b).min(0), 0)


def test_an_inlined_sum_is_no_epilogue_of_a_product(backend, launches):
    def nearest_counts(a, b):
        d = distances(a, b)
        return (d.min(1) == d.T).astype(a.dtype) @ jnp.ones((len(a), 4))

    assert jaxfuse.fuse(nearest_counts)(ARGS[0][:200, :3], ARGS[0][200:350, :3]).sum() == 800
    assert launches


def windowed(x, identity=0.0, op=lax.add):
    """A running result along the rows, in a form that XLA keeps."""
    width = x.shape[1]
    return lax.reduce_window(x, identity, op, (1, width), (1, 1), [(0, 0), (width - 1, 0)])


def walk(steps):
    """XLA merges the `tanh` with the sum before it, and so rounds it in its own way."""
    return jnp.tanh(windowed(steps) / 50)


def peak(y):
    return y.max(1, keepdims=True)


def twenty_times(term):
    return lax.fori_loop(0, 20, lambda _, total: total + term(), jnp.zeros((8, 256))).sum(1)


def all_in_the_loop(w):
    sums = windowed(w)
    return twenty_times(lambda: (y := jnp.tanh(sums / 50)) == peak(y))


def contracted_in_the_loop(w):
    def term():
        product = w * jnp.roll(w, 1, 0)
        return ((y := product + w) == peak(y)) + 0 * product

    return twenty_times(term)


def compared_in_the_loop(w):
    highest = peak(y := walk(w))
    return twenty_times(lambda: y == highest)


def compared_before_the_loop(w):
    matches = (y := walk(w)) == peak(y)
    return twenty_times(lambda: matches)


def carried_to_the_comparison(w):
    highest = peak(y := walk(w))
    step = lambda _, carry: (carry[0] + (carry[1] == highest), jnp.minimum(carry[1], 2))
    return lax.fori_loop(0, 20, step, (jnp.zeros_like(w), y))[0].sum(1)


def carried_from_a_repeat(w):
    sums = windowed(w)
    first, y = jnp.tanh(sums / 50), jnp.tanh(sums / 50)
    highest = peak(y)
    step = lambda _, carry: (carry[0] + (carry[1] == highest), jnp.minimum(carry[1], 2))
    return lax.fori_loop(0, 20, step, (jnp.zeros_like(w), y))[0].sum(1) + 0 * first.sum()


@pytest.mark.parametrize(
    "count",
    [
        all_in_the_loop,
        contracted_in_the_loop,
        compared_in_the_loop,
        compared_before_the_loop,
        carried_to_the_comparison,
        carried_from_a_repeat,
    ],
)
def test_a_loop_finds_each_maximum_on_every_step(count, backend, launches):
    np.testing.assert_array_equal(jaxfuse.fuse(count)(ARGS[1]), 20)
    assert any(plan.loops for kernel in launches for plan in kernel.plans)


RUNNING_MAXIMA = {
    "cummax": lax.cummax,
    "by a window": lambda y: windowed(y.T, -np.inf, lax.max).T,
    "of a view": lambda y: lax.cummax(y.T, 1).T,
    "of the negative": lambda y: -lax.cummin(-y),
    "by segments": lambda y: jax.ops.segment_max(y, np.arange(40) // 4, 10).repeat(4, 0),
}


@pytest.mark.parametrize("name", RUNNING_MAXIMA)
def test_no_element_exceeds_its_running_maximum(name, backend, launches):
    def drawdown(x):
        y = jnp.tanh(x / 3)
        step = lambda h, pair: (0.9 * h + jnp.sqrt(pair[0] - pair[1]), None)
        return lax.scan(step, x[0], (RUNNING_MAXIMA[name](y), y))[0]

    x = ARGS[0][:40]
    assert_close(jaxfuse.fuse(drawdown)(x), jax.jit(drawdown)(x))
    assert any(plan.loops for kernel in launches for plan in kernel.plans)


def test_a_running_maximum_that_is_a_scan(backend, launches):
    def drawdown(w):
        y = walk(w)
        highest = lax.scan(lambda m, x: (jnp.maximum(m, x),) * 2, jnp.full(8, -1.0), y.T)[1]
        return jnp.sqrt(highest.T - y).sum(1)

    assert np.isfinite(jaxfuse.fuse(drawdown)(ARGS[1])).all()
    assert any(plan.loops for kernel in launches for plan in kernel.plans)


@pytest.mark.parametrize("term", [lambda x: x, jnp.tanh], ids=["contracted", "left to XLA"])
def test_a_maximum_that_leaves_its_scan_is_of_the_scans_own_values(term, backend, launches):
    def matches(xs, w, b):
        def step(h, x):
            product = x * w
            y = term(product + b)
            return 0.9 * h + y + product, (0 * h + y, y.max())

        ys, highest = lax.scan(step, b, windowed(xs) / 50)[1]
        return (ys == highest[:, None]).sum(1)

    xs, w, b = ARGS[0].reshape(32, 256), ARGS[1][0], ARGS[2] / 8
    np.testing.assert_array_equal(jaxfuse.fuse(matches)(xs, w, b), 1)
    assert any(plan.loops for kernel in launches for plan in kernel.plans)
