"""Every mapping that the planner lists gives the same results, not only the one that it picks."""

import math

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxfuse
from jaxfuse.ir.hierarchy import Scope, Storage
from jaxfuse.planner import loops
from loops.loop_checks import STEPS, assert_fuses, normal

WIDTH = 12


def scanned(step):
    return jax.vmap(
        lambda h, xs, w: lax.scan(lambda h, x: (step(h, x, w),) * 2, h, xs), (0, 0, None)
    )


def sweep(row):
    return lax.scan(lambda left, x: ((left + x) / 2,) * 2, 0.0, row)[1]


STEP_OF = {
    "product": lambda h, x, w: jnp.tanh(jnp.tanh(h @ w) @ w.T + x),
    "neighbours": lambda h, x, w: (jnp.roll(h, 1) + h[::-1]) / 2 + x,
    "softmax": lambda h, x, w: jax.nn.logsumexp(h[:, None] + w, 0) - h.max() + x,
    "best_so_far": lambda h, x, w: h[jnp.argmax(h[:, None] + w, 0)] / 2 + x,
    "inner_scan": lambda h, x, w: sweep(jnp.tile(h, 2))[::-2] + x,
    "inner_while": lambda h, x, w: (
        x + lax.while_loop(lambda h: h @ h > 1, lambda h: jnp.roll(h, 1) / 2, h)
    ),
}
ARGS = normal(5, WIDTH), normal(5, STEPS, WIDTH), normal(WIDTH, WIDTH) / WIDTH


@pytest.fixture
def force(monkeypatch):
    """Picks the first possible mapping that passes a test, and lists what it has picked."""

    def install(is_wanted):
        def choose(options, _):
            possible = (o for o in options if o.estimate.us < math.inf)
            picked.append(next(o for o in possible if is_wanted(o.phased.mapping)))
            return picked[-1]

        monkeypatch.setattr(loops, "choose", choose)
        return picked

    picked = []
    return install


def storage_classes(mapping):
    return {place.storage for place in (*mapping.state.values(), *mapping.phases.values())}


@pytest.mark.parametrize("name", STEP_OF)
def test_a_thread_whose_phases_are_inner_loops(backend, launches, force, name):
    picked = force(lambda mapping: mapping.longest_unrolled < WIDTH)
    assert_fuses(launches, scanned(STEP_OF[name]), *ARGS)
    assert Storage.LOCAL in storage_classes(picked[0].phased.mapping)
    assert any(loop.is_phase for loop in launches[0].plans[0].loops)


@pytest.mark.parametrize("name", STEP_OF)
def test_a_thread_whose_phases_are_unrolled(backend, launches, force, name):
    force(lambda mapping: mapping.longest_unrolled == math.inf)
    assert_fuses(launches, scanned(STEP_OF[name]), *ARGS)
    assert not any(loop.is_phase for loop in launches[0].plans[0].loops)


@pytest.mark.parametrize("scope", [Scope.THREAD, Scope.WARP])
def test_a_reduction_by_one_thread_and_by_several(backend, launches, force, scope):
    force(lambda mapping: mapping.team.scope is scope)
    assert_fuses(launches, scanned(lambda h, x, w: (h + x) / (1 + h @ h)), *ARGS)
    assert bool(launches[0].plans[0].row) == (scope is Scope.WARP)


@pytest.mark.parametrize(("problems", "lanes"), [(8, 8 * 40), (1 << 20, 1 << 20)])
@pytest.mark.usefixtures("no_teams")
def test_threads_repeat_a_state_to_share_out_its_results_only_if_they_are_idle(problems, lanes):
    def function(h, w, readout):
        step = lambda h, _: (jnp.roll(h, 1, 1) * w, jnp.tanh(h[:, :1] * readout))
        return lax.scan(step, h, length=STEPS)

    h = jax.ShapeDtypeStruct((problems, 100), jnp.float32)
    (kernel,) = jaxfuse.explain(function, h, normal(100), normal(40)).kernels
    assert kernel.launch.grid * kernel.launch.block == lanes


def test_the_code_of_inner_loops_does_not_grow_with_the_shapes(force):
    force(lambda mapping: mapping.longest_unrolled < WIDTH)

    def lines(width):
        args = normal(5, width), normal(5, STEPS, width), normal(width, width)
        (kernel,) = jaxfuse.explain(scanned(STEP_OF["product"]), *args).kernels
        return kernel.source.count("\n")

    assert lines(229) <= lines(101)


@pytest.mark.parametrize("width", [36, 38, 40])
def test_few_problems_stay_unrolled_though_their_weights_outgrow_the_registers(width):
    def step(h, x, w):
        weighted = jnp.exp(h + x)
        return (weighted / weighted.sum()) @ w

    def final_state(h, xs, w):
        return lax.scan(lambda h, x: (step(h, x, w), None), h, xs)[0]

    args = normal(100, width), normal(100, 50, width), normal(width, width)
    (kernel,) = jaxfuse.explain(jax.vmap(final_state, (0, 0, None)), *args).kernels
    assert "  loop t0" in kernel.plan and "phase" not in kernel.plan
