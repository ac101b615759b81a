"""Heavy work on a loop's constants moves in front of it, so that the loop is still one kernel."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxfuse
from loops.loop_checks import LANES, STEPS, assert_fuses, normal

pytestmark = pytest.mark.jax_facing

W, XS = normal(LANES), normal(STEPS, 3, LANES)
TABLE = normal(LANES, seed=1)

PREPARATIONS = {
    "softmax": lambda w: jax.nn.softmax(w),
    "norm": lambda w: w / jnp.linalg.norm(w),
    "product": lambda w: jnp.outer(w, TABLE) @ w / LANES,
    "closed over": lambda w: w * jnp.sum(TABLE * w) / LANES,
    "sort and cumsum": lambda w: jnp.cumsum(jnp.sort(w)) / LANES,
    "solve": lambda w: jnp.linalg.solve(jnp.outer(w[:20], w[:20]) + 9 * jnp.eye(20), w[:20])[0],
}


def recurrence(prepare):
    def run(w, xs):
        return lax.scan(lambda h, x: (jnp.tanh(prepare(w) * h + x),) * 2, xs[0], xs)[1]

    return run


@pytest.mark.parametrize("name", PREPARATIONS)
def test_the_loop_is_one_kernel(name, backend, launches):
    assert_fuses(launches, recurrence(PREPARATIONS[name]), W, XS, others=4)


def test_from_a_branch_and_from_an_inner_loop(backend, launches):
    def run(w, xs):
        def step(h, x):
            h = lax.fori_loop(0, STEPS, lambda _, h: h * jax.nn.softmax(w) + x, h)
            return lax.cond(x[0, 0] > 0, lambda: h / jnp.abs(w).sum(), lambda: h), None

        return lax.scan(step, xs[0], xs)[0]

    assert_fuses(launches, run, W, XS, others=3)


def test_a_gradient_is_two_loop_kernels(backend, launches):
    def gradient(f):
        return jax.grad(lambda *args: f(*args).sum(), (0, 1))

    run = recurrence(PREPARATIONS["norm"])
    fused = gradient(jaxfuse.fuse(run))
    assert_fuses(launches, gradient(run), W, XS, loops=2, others=9, fused=fused)


def test_a_mask_that_has_moved_with_its_sum_takes_no_registers(backend, launches):
    def run(h):
        def step(_, h):
            mask = jnp.tri(32)
            return jnp.tanh(h @ mask / mask.sum()) + h

        return lax.fori_loop(0, 100, step, h)

    assert_fuses(launches, run, normal(256, 32), others=2)


def test_an_earlier_loop_stores_only_what_the_moved_work_reads():
    def run(w, xs):
        ys = lax.scan(lambda c, _: (jnp.sin(c),) * 2, w, length=STEPS)[1]
        return recurrence(lambda ys: jnp.sort(jnp.tanh(ys))[3])(ys, xs)

    assert len(jaxfuse.explain(run, W, XS).kernels[0].results) == 1


def test_the_start_of_a_carry_is_no_constant(backend, launches):
    def run(w):
        return lax.fori_loop(0, STEPS, lambda _, h: h / jnp.sum(h * w), w)

    assert_fuses(launches, run, W)


def test_a_callback_stays_in_the_branch_that_guards_it():
    def run(w, xs):
        def step(h, x):
            return lax.cond(x[0, 0] > 9, lambda: h * jax.pure_callback(abs, w, w), lambda: h), None

        return lax.scan(step, xs[0], xs)[0]

    entries = jaxfuse.explain(run, W, XS).left_to_xla
    assert "pure_callback" not in [entry.primitive for entry in entries]
    assert any("a branch with a callback" in entry.reason for entry in entries)
