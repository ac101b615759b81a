"""Matrix products that leave a loop: those of its `xs`, and the gradients of its weights."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxfuse
from common import slow
from jaxfuse.planner import loops
from loops.loop_checks import (
    assert_all_loops_fuse,
    assert_fuses,
    assert_same,
    assert_teams_ran,
    integers,
    loop_plans,
    loops_left,
    normal,
    uniform,
)
from loops.team_programs import (
    TIME,
    lstm,
    lstm_args,
    shapes_of,
    trained,
    weights,
)


def test_the_gradient_of_shared_weights_is_one_product_after_the_loop(backend, launches):
    function, args = trained(lstm, 2), lstm_args(24, problems=40, time=5)
    assert_teams_ran(launches, function, *args)
    left = jaxfuse.explain(function, *args).left_to_xla
    assert sum(entry.primitive == "dot_general" for entry in left) == 2


def test_a_large_product_of_the_xs_moves_before_the_loop(backend, launches):
    args = lstm_args(8, inputs=3000)
    assert_fuses(launches, lstm, *args)
    assert "dot_general" in [entry.primitive for entry in jaxfuse.explain(lstm, *args).left_to_xla]


@pytest.mark.parametrize("increment", [lambda h: h.T @ h - h.T @ h, lambda h: h.T @ h + -h.T @ h])
def test_a_total_that_takes_a_difference_of_products_is_not_split(backend, launches, increment):
    def function(h, w):
        def step(state, _):
            h, total = state
            return (jnp.tanh(h @ w), total + increment(h)), None

        return lax.scan(step, (h, jnp.full(w.shape, 1e-9)), length=TIME)[0]

    assert_all_loops_fuse(launches, function, normal(40, 12), weights(12, 12))
    left = jaxfuse.explain(function, normal(40, 12), weights(12, 12)).left_to_xla
    assert "dot_general" not in [entry.primitive for entry in left]


def test_even_two_sequences_get_a_team_each_in_the_gradient():
    report = jaxfuse.explain(trained(lstm, 2), *shapes_of(64, 2))
    teams = [kernel.team for kernel in report.kernels if kernel.team]
    assert ["each of 2 problems" in team for team in teams] == [True, True]


def trained_cell(cell):
    def unrolled(w, xs):
        return lax.scan(lambda h, x: (jnp.tanh(cell(w, h) + x),) * 2, xs[0], xs)[1]

    return trained(unrolled, 1)


def gated(h):
    return jax.nn.sigmoid(h[:, :24]) * h[:, 24:]


def in_substeps(w, h):
    return lax.fori_loop(0, 3, lambda _, h: jnp.sin(h @ w[0]), h)


MASK = uniform(0, 1, 24, 24) < 0.5
CELLS = {
    "joined": lambda w, h: gated(h @ jnp.concatenate(w, 1)),
    "gates": lambda w, h: jax.nn.sigmoid(h @ w[0]) * (h @ w[1]),
    "gates in substeps": lambda w, h: lax.fori_loop(0, 2, lambda _, h: CELLS["gates"](w, h), h),
    "stacked": lambda w, h: (h @ jnp.stack(w)).prod(0),
    "scaled": lambda w, h: h @ (w[0] * w[1]),
    "masked": lambda w, h: h @ jnp.where(MASK, w[0], 0),
    "factored": lambda w, h: h @ (w[0] @ w[1]),
    "antisymmetric": lambda w, h: h @ (w[0] - w[0].T),
    "normalized": lambda w, h: h @ jax.nn.softmax(w[0]),
    "substeps": in_substeps,
    "checkpointed": jax.checkpoint(in_substeps),
}
WEIGHTS = [weights(24, 24, seed=seed) for seed in (1, 2)]


@pytest.mark.parametrize(
    ("name", "problems"),
    [
        (name, problems) if (number + problems) % 2 == 0 else slow(name, problems)
        for number, name in enumerate(CELLS)
        for problems in (20, 1)
    ],
)
def test_whatever_a_step_does_to_its_weights_their_gradient_leaves(
    backend, launches, with_team, name, problems
):
    def has_no_matrix(option):
        carries = (carry for loop in option.version.loop.nest() for carry in loop.carries)
        return all(carry.current.shape == (problems, 24) for carry in carries)

    with_team(32, 1, 1, has_no_matrix)
    assert_teams_ran(launches, trained_cell(CELLS[name]), WEIGHTS, normal(4, problems, 24))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("problems", [1, 64])
def test_each_sequence_of_an_lstm_with_joined_gates_gets_a_team(dtype, problems):
    def joined(w_x, *others):
        *gates, xs = others
        step = lambda h, x: (lstm_of(h, x, jnp.concatenate(gates, 1)),) * 2
        return lax.scan(step, jnp.zeros((problems, 100)), xs @ w_x)[1]

    def lstm_of(h, x, w):
        i, f, g, o = jnp.split(h.astype(dtype) @ w.astype(dtype) + x, 4, 1)
        return jax.nn.sigmoid(o) * jnp.tanh(jax.nn.sigmoid(f) * h + jax.nn.sigmoid(i) * g)

    args = weights(8, 400), *[weights(100, 100)] * 4, normal(50, problems, 8)
    teams = [k.team for k in jaxfuse.explain(trained(joined, 5), *args).kernels if k.team]
    expected = "the one problem" if problems == 1 else f"each of {problems} problems"
    assert [expected in team for team in teams] == [True, True]


def test_gates_with_weights_of_their_own_share_one_product():
    left = jaxfuse.explain(trained_cell(CELLS["gates"]), WEIGHTS, normal(400, 20, 24)).left_to_xla
    assert sum(entry.primitive == "dot_general" for entry in left) == 1


def scaled_total(h, w, factor):
    def step(state, _):
        h, total = state
        return (h @ w, total + factor * (h.T @ h)), None

    return lax.scan(step, (h, jnp.zeros_like(w)), length=8)[0][1]


def test_a_sum_that_overflows_before_its_factor_is_rechecked(backend, launches, with_team):
    with_team(32, 1, 1, lambda option: option.version.loop.ys)
    args = np.full((2, 24), 1e19, np.float32), np.eye(24, dtype=np.float32), np.float32(1e-3)
    assert_same(jaxfuse.fuse(scaled_total), scaled_total, *args)
    assert np.isfinite(jaxfuse.fuse(scaled_total)(*args)).all() and loop_plans(launches)


def test_a_factor_is_not_deferred_where_no_recheck_could_follow(backend, launches, monkeypatch):
    def function(h, w, factor):
        return lax.scan(lambda h, _: (-h, scaled_total(h, w, factor)), h, length=3)

    monkeypatch.setattr(loops, "choose", lambda options, _: options[-1])
    args = np.full((2, 24), 1e19, np.float32), np.eye(24, dtype=np.float32), np.float32(1e-3)
    assert_fuses(launches, function, *args)


def test_the_gradient_of_an_inner_product_whose_factor_no_outer_step_changes(backend, launches):
    def function(w, h, xs):
        inner = lambda h, x: (jnp.tanh(h + x @ w), None)
        return lax.scan(lambda h, _: (lax.scan(inner, h, xs)[0], None), h, length=3)[0]

    args = WEIGHTS[0], normal(10, 24), normal(4, 10, 24)
    assert_all_loops_fuse(launches, trained(function, 1), *args)


def test_a_sum_of_integers_wraps_before_a_product_widens_it(backend, launches):
    def function(h, w):
        def step(state, _):
            h, total = state
            added = jnp.dot(h.sum(0, h.dtype), w, preferred_element_type=jnp.int32)
            return (h * 3 + 1, total + added), None

        return lax.scan(step, (h, jnp.zeros(2, jnp.int32)), length=5)[0]

    args = (integers(-100, 100, *shape).astype(np.int8) for shape in [(3000, 3), (3, 2)])
    assert_fuses(launches, function, *args, others=1)


def test_the_shares_of_very_many_lanes_are_no_reason_to_refuse():
    def moments(h):
        def step(state, _):
            h = jnp.sin(state[0])
            return (h, [total + jnp.mean(h**k) for k, total in enumerate(state[1], 1)]), None

        return lax.scan(step, (h, [0.0] * 4), length=1000)[0][1]

    assert not loops_left(jaxfuse.explain(moments, jax.ShapeDtypeStruct((1 << 22,), "float32")))


def test_a_product_of_a_sum_over_lanes_is_taken_of_each_lanes_share(backend, launches):
    def function(h, w):
        step = lambda state, _: ((jnp.sin(state[0]), state[1] + state[0].sum(0) @ w), None)
        return lax.scan(step, (h, jnp.zeros(2)), length=TIME)[0]

    assert_same(jaxfuse.fuse(function), function, normal(30_000, 3), normal(3, 2))
    assert [plan.size for plan in loop_plans(launches)] == [30_000]


def test_factors_are_not_stacked_if_that_takes_far_more_memory_than_the_loop():
    def covariance(steps, h, w):
        def step(state, _):
            h, total = state
            return (jnp.tanh(h @ w), total + h.T @ h), None

        return lax.scan(step, (h, jnp.zeros_like(w)), length=steps)[0]

    for steps, is_stacked in (100, True), (100_000, False):
        report = jaxfuse.explain(functools.partial(covariance, steps), *[normal(128, 128)] * 2)
        assert (f"[{steps},128,128]" in str(report)) == is_stacked


def test_a_product_stays_in_its_loop_if_a_factor_would_be_huge_for_all_steps():
    def function(table, w, words):
        step = lambda h, word: (jnp.tanh(h @ w + jax.nn.one_hot(word, len(table)) @ table), None)
        return lax.scan(step, jnp.zeros((words.shape[1], len(w))), words)[0]

    for steps, is_moved in (100, True), (1000, False):
        args = normal(8000, 16), normal(16, 16), np.zeros((steps, 16), np.int32)
        teams = [kernel.team for kernel in jaxfuse.explain(function, *args).kernels if kernel.team]
        assert any(team.startswith("a warp") for team in teams) == is_moved
