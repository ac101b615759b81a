"""Loops whose problems each get a team: every family, with each kind of team and of storage."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import emulator
import jaxfuse
from common import slow
from jaxfuse.ir.hierarchy import Scope, Storage
from jaxfuse.ir.plan import TeamForm
from jaxfuse.ir.values import Published, SharedBuffer
from jaxfuse.planner import limits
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
    FAMILIES,
    PROBLEMS,
    TEAMS,
    TIME,
    lstm,
    lstm_args,
    rows_from,
    shapes_of,
    stochastic,
    trained,
    weights,
)


@pytest.mark.parametrize(
    ("name", "team"),
    [
        (name, team) if (row + column) % len(TEAMS) == 0 else slow(name, team)
        for row, name in enumerate(FAMILIES)
        for column, team in enumerate(TEAMS)
    ],
)
def test_each_family_with_each_team(backend, launches, with_team, name, team):
    with_team(*TEAMS[team])
    assert_teams_ran(launches, FAMILIES[name][0], *FAMILIES[name][1])


@pytest.mark.parametrize("name", ["lstm", "while"])
def test_a_cluster(backend, launches, with_team, name):
    with_team(*TEAMS["cluster"])
    assert_teams_ran(launches, FAMILIES[name][0], *FAMILIES[name][1])
    assert loop_plans(launches)[0].team.blocks == 2


@pytest.mark.parametrize("name", ["lstm", "long_sum", slow("pairs"), slow("while")])
def test_a_team_whose_phases_are_inner_loops(backend, launches, with_team, monkeypatch, name):
    monkeypatch.setattr(limits, "TEAM_DOMAIN", 1)
    with_team(4, 1, 1, lambda option: option.phased.mapping.longest_unrolled < math.inf)
    assert_teams_ran(launches, FAMILIES[name][0], *FAMILIES[name][1])
    assert any(loop.is_phase or loop.reduces for loop in loop_plans(launches)[0].loops)


def test_slots_past_the_end_stay_inside_their_local_arrays(launches, with_team):
    with_team(8, 1, 1, lambda option: option.phased.work.local_bytes)
    last_row = jax.vmap(
        lambda w, h: lax.scan(lambda h, _: (rows_from(w, h)[-1], h), h, length=2)[0]
    )
    with emulator.emulated(sanitize=True):
        assert_teams_ran(launches, last_row, *FAMILIES["history"][1])


def test_an_array_that_an_inner_loop_fills_for_the_whole_team(backend, launches, with_team):
    def function(h, up, down):
        return lax.fori_loop(0, TIME, lambda _, h: jnp.tanh(h @ up) @ down, h)

    def is_rolled(option):
        mapping = option.phased.mapping
        shared = (x for x in mapping.phases.values() if x.storage is Storage.SHARED)
        return not all(mapping.is_unrolled(placement.extents) for placement in shared)

    with_team(4, 1, 1, is_rolled)
    assert_teams_ran(launches, function, normal(PROBLEMS, 40), weights(40, 70), weights(70, 40))
    assert any(isinstance(store.buffer, SharedBuffer) for store in launches[0].plans[0].stores)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("lstm", 3),
        slow("matrix", 2),
        ("stencil", 1),
        slow("masked", 2),
        slow("rollout", 3),
        slow("pairs", 1),
        slow("kalman", 2),
        slow("long_sum", 2),
    ],
)
def test_gradients(backend, launches, name, parameters):
    function, args = FAMILIES[name]
    assert_all_loops_fuse(launches, trained(function, parameters), *args)
    assert any(plan.team for plan in loop_plans(launches))


def test_a_result_with_slots_past_its_end_is_reshaped_after_the_loop(backend, launches, with_team):
    with_team(32, 1, 1)
    function = lambda *args: jnp.sin(lstm(*args).reshape(TIME, -1))
    assert_fuses(launches, function, *lstm_args(13), others=1)


def test_threads_past_the_end_load_real_values(launches, with_team):
    """Zeros would send their warp down the slow path of the division on every step."""
    with_team(8, 1, 1)
    function = lambda xs: lax.scan(lambda h, x: (h / x + h.max(1)[:, None], h), xs[0], xs)[0]
    assert_teams_ran(launches, function, xs := uniform(1, 2, TIME, PROBLEMS, 13))
    assert "float{}" not in jaxfuse.explain(function, xs).kernels[0].source.split("for (")[1]


def test_weights_that_outgrow_the_registers_are_stashed(launches, with_team):
    with_team(16, 1, 1)
    with emulator.kernels():
        assert_teams_ran(launches, lstm, *lstm_args(32, time=3))
    (kernel,) = jaxfuse.explain(lstm, *lstm_args(32, time=3)).kernels
    assert "stashed" in kernel.launch.schedule and "shared memory" in kernel.storage


def test_a_team_takes_several_problems_with_one_copy_of_the_weights(backend, launches, with_team):
    with_team(32, 1, 1, lambda option: option.phased.mapping.team.form.problems == 2)
    assert_teams_ran(launches, lstm, *lstm_args(8, problems=1031, time=2))
    assert loop_plans(launches)[0].team == TeamForm(problems=2)


def test_a_stencil_publishes_only_the_ends_of_a_threads_stretch(backend, launches, with_team):
    with_team(32, 1, 1)
    step = lambda _, u: (jnp.roll(u, 1, 1) + u + jnp.roll(u, -1, 1)) / 3
    assert_teams_ran(launches, lambda u: lax.fori_loop(0, TIME, step, u), normal(PROBLEMS, 256))
    published = [value for value in launches[0].plans[0].values if isinstance(value, Published)]
    assert [len(each.stores) for each in published] == [1, 1]


def test_a_result_takes_the_buffer_of_an_operand_that_a_later_one_reads(backend, launches):
    def function(a, b, h, w):
        step = lambda state, _: ((jnp.tanh(state[0] @ w), state[1] + state[0].sum(1)), None)
        h, total = lax.scan(step, (h, jnp.zeros(len(h))), length=TIME)[0]
        return total, h * (a @ b)[:, None]

    assert_teams_ran(launches, function, normal(5, 7), normal(7), normal(5, 32), weights(32, 32))
    assert launches[-1].in_place


def test_the_spare_teams_beside_a_lone_problem_leave_its_while_loop(backend, launches, with_team):
    def function(w, first):
        def step(state):
            i, rows = state
            return i + 1, rows.at[i + 1].set(rows[i] @ w / 2)

        goes_on = lambda state: (state[0] < 39) & (abs(state[1][state[0]]).max() > 0.01)
        return lax.while_loop(goes_on, step, (0, jnp.zeros((40, len(w))).at[0].set(first)))

    with_team(8, 1, 1)
    assert_teams_ran(launches, function, weights(16, 16), normal(16))


def test_all_threads_get_the_same_bits_of_a_complex_product(launches, with_team):
    def function(z):
        step = lambda _, state: (state[0], jnp.zeros_like(z) + state[0].prod())
        return lax.fori_loop(0, 2, lambda i, s: step(i, (s[0] * jnp.roll(s[0], 1), s[1])), (z, z))[
            1
        ]

    with_team(32, 1, 1)
    with emulator.kernels():
        assert len(set(np.asarray(jaxfuse.fuse(function)(np.exp(1j * normal(32)))))) == 1
    assert launches[0].plans[0].team


@pytest.mark.parametrize(
    ("units", "problems", "scope"),
    [
        (16, 10**4, Scope.WARP),
        (64, 100, Scope.BLOCK),
        (200, 16, Scope.CLUSTER),
        (512, 4, Scope.GRID),
    ],
)
def test_explain_says_which_team_and_storage_a_loop_got_and_why(units, problems, scope):
    report = jaxfuse.explain(lstm, *shapes_of(units, problems))
    (kernel,) = report.kernels
    assert scope.name.lower() in kernel.team.split(";")[0] and "XLA" in kernel.team
    assert "in registers" in kernel.storage and "in shared memory" in kernel.storage
    assert "  team " in str(report) and "  storage " in str(report)


def test_a_state_of_several_dimensions_is_flattened_in_the_step(backend, launches, with_team):
    def function(w, h):
        step = lambda h, _: (jnp.tanh(h.reshape(PROBLEMS, -1) @ w).reshape(h.shape), h)
        return lax.scan(step, h, length=TIME)

    with_team(8, 4, 1)
    assert_teams_ran(launches, function, weights(50, 50), normal(PROBLEMS, 10, 5))


@pytest.mark.parametrize("finish", [lambda y, _: y, lambda y, w: jnp.tanh(y) @ w])
def test_heads_are_problems_even_if_a_step_merges_them(backend, launches, finish):
    def attention(w, keys):
        def step(memory, key):
            key = key.reshape(2, 5, 24)
            memory = 0.9 * memory + key[..., None] * jnp.sin(key)[..., None, :]
            read = jnp.einsum("bhi,bhij->bhj", key, memory / memory.max((2, 3), keepdims=True))
            return memory, finish(read.reshape(2, -1), w)

        return lax.scan(step, jnp.ones((2, 5, 24, 24)), keys)[1]

    assert_teams_ran(launches, attention, weights(120, 120), normal(40, 2, 120))
    assert math.prod(lane.extent for lane in loop_plans(launches)[0].lanes) % 10 == 0


def test_a_carry_that_no_step_reads_gives_no_lanes():
    def sinkhorn(cost):
        def step(_, potentials):
            f = -jax.nn.logsumexp(potentials[1] - cost, 1)
            return f, -jax.nn.logsumexp(f[:, None] - cost, 0)

        return lax.fori_loop(0, 100, step, (jnp.zeros(len(cost)),) * 2)

    (kernel,) = jaxfuse.explain(sinkhorn, normal(200, 200)).kernels
    assert kernel.team.startswith("a cluster") and "for the one problem;" in kernel.team


def test_a_step_that_only_hands_its_carries_on(backend, launches):
    function = lambda h: lax.scan(lambda s, _: ((s[1], s[1]), None), (2 * h, h), length=5)[0][0]
    assert_fuses(launches, function, normal(10, 24))


def test_a_scan_over_layers_stays_with_xla_and_launches_the_one_over_time(backend, launches):
    def layer(xs, w):
        return lax.scan(lambda h, x: (jnp.tanh(h @ w + x),) * 2, xs[0], xs)[1], None

    function = lambda ws, xs: lax.scan(layer, xs, ws)[0]
    args = weights(2, 64, 64) / 2, normal(200, 2, 64)
    assert_same(jaxfuse.fuse(function), function, *args)
    assert [len(plan.loops) for plan in loop_plans(launches)] == [1]
    assert "kernels of their own" in loops_left(jaxfuse.explain(function, *args))[0]


# ---- Cases that users have reported ----


def test_the_gradient_of_one_hmm_in_log_space(backend, launches):
    @functools.partial(jax.value_and_grad, argnums=(0, 1))
    def likelihood(log_moves, log_emits, words):
        def step(belief, word):
            return jax.nn.logsumexp(belief[:, None] + log_moves, axis=0) + log_emits[:, word], None

        return jax.nn.logsumexp(lax.scan(step, log_emits[:, words[0]], words[1:])[0])

    assert_all_loops_fuse(
        launches, likelihood, normal(12, 12), normal(12, 10), integers(0, 10, 200)
    )


def test_one_value_iteration_until_nothing_changes(backend, launches):
    def fixed_point(moves, payoff):
        def improve(state):
            value = jnp.maximum(0.9 * moves @ state[0], payoff)
            return value, jnp.max(jnp.abs(value - state[0]))

        start = jnp.zeros_like(payoff), jnp.float32(1)
        return lax.while_loop(lambda state: state[1] > 1e-6, improve, start)[0]

    assert_teams_ran(launches, fixed_point, stochastic(40), normal(40))


def test_a_loop_and_the_one_that_counts_its_steps_round_alike(backend, launches):
    def decay(moves, starts):
        is_active = lambda x: jnp.sum(x * x, 1, keepdims=True) > 1e-3

        def step(state):
            steps, x = state
            return steps + 1, jnp.where(is_active(x), 0.9 * x @ moves, x)

        steps, x = lax.while_loop(lambda state: is_active(state[1]).any(), step, (0, starts))
        return steps, x, is_active(x)

    args = stochastic(8), uniform(0.1, 9, 30, 8)
    with jax.default_matmul_precision("highest"):
        got, want = jaxfuse.fuse(decay)(*args), jax.jit(decay)(*args)
    assert got[0] == want[0]
    np.testing.assert_allclose(got[1], want[1], rtol=1e-4)
    assert not got[2].any()
    assert [bool(plan.team) for plan in loop_plans(launches)] == [False, False]


def test_a_counted_loop_with_long_sums_has_teams_if_xla_tests_it_afterwards(backend, launches):
    def decay(moves, starts):
        goes_on = lambda x: jnp.any(jnp.sum(x * x, 1) > 1e-3)
        return lax.while_loop(goes_on, lambda x: 0.9 * x @ moves, starts)

    args = stochastic(40), uniform(0.1, 9, 30, 40)
    with jax.default_matmul_precision("highest"):
        np.testing.assert_allclose(jaxfuse.fuse(decay)(*args), jax.jit(decay)(*args), rtol=1e-4)
    assert [bool(plan.team) for plan in loop_plans(launches)] == [True, True]
