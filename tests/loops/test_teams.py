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
from jaxfuse.codegen import passes
from jaxfuse.codegen import statements as s
from jaxfuse.codegen.passes.barriers import insert_barriers
from jaxfuse.errors import JaxfuseError
from jaxfuse.frontend import backends
from jaxfuse.ir.gpu import SHARED_KIB
from jaxfuse.ir.hierarchy import Scope, Storage
from jaxfuse.ir.plan import Published, SharedBuffer, TeamForm
from jaxfuse.launch import teams
from jaxfuse.planner import limits, loops
from jaxfuse.planner.mapping import candidates, search, team_sizes
from loops.loop_checks import (
    assert_all_loops_fuse,
    assert_fuses,
    assert_same,
    integers,
    loop_plans,
    loops_left,
    normal,
    uniform,
)

PROBLEMS, TIME = 3, 11


def weights(*shape, seed=0):
    return normal(*shape, seed=seed) / math.sqrt(shape[-2])


def lstm(w_x, w_h, xs):
    def step(state, x):
        h, c = state
        i, f, g, o = jnp.split(x @ w_x + h @ w_h, 4, -1)
        c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return (h, c), h

    return lax.scan(step, (jnp.zeros((xs.shape[1], len(w_h))),) * 2, xs)[1]


def lstm_args(units, problems=PROBLEMS, inputs=6, time=TIME):
    return weights(inputs, 4 * units), weights(units, 4 * units), normal(time, problems, inputs)


def masked_backwards(w, xs, lengths):
    def step(h, tx):
        new = h @ w + tx[1]
        new = jnp.tanh((new - new.mean(1, keepdims=True)) / new.std(1, keepdims=True))
        return (jnp.where((tx[0] < lengths)[:, None], new, h),) * 2

    return lax.scan(step, jnp.zeros_like(xs[0]), (jnp.arange(len(xs)), xs), reverse=True)


@functools.partial(jax.vmap, in_axes=(None, 0))
def viterbi(moves, scores):
    def step(best, score):
        paths = best[:, None] + moves
        return paths.max(0) + score, paths.argmax(0)

    best, choices = lax.scan(step, scores[0], scores[1:])
    return lax.scan(lambda at, row: (row[at], at), best.argmax(), choices, reverse=True)


@jax.vmap
def delta_rule(keys, values):
    def step(memory, kv):
        memory = 0.9 * memory + jnp.outer(kv[0], kv[1] - kv[0] @ memory)
        return memory, (memory @ kv[1], memory.max(0))

    return lax.scan(step, jnp.zeros((keys.shape[1], values.shape[1])), (keys, values))


@jax.vmap
def kalman(move, look, ys):
    def step(state, y):
        mean, spread = state
        factor = jax.scipy.linalg.cho_factor(look @ spread @ look.T + jnp.eye(len(y)), lower=True)
        gain = jax.scipy.linalg.cho_solve(factor, look @ spread).T
        mean, spread = mean + gain @ (y - look @ mean), spread - gain @ look @ spread
        return (move @ mean, move @ spread @ move.T + jnp.eye(len(mean))), mean

    return lax.scan(step, (jnp.zeros(len(move)), jnp.eye(len(move))), ys)[1]


@jax.vmap
def two_stage_diffusion(u):
    def slope(u):
        return (jnp.roll(u, 1) - 2 * u + jnp.pad(u[1:], (0, 1))) / 5

    return lax.scan(lambda u, _: ((u + slope(u + slope(u) / 2)).at[0].set(1), u[7]), u, length=TIME)


@jax.vmap
def bodies(x):
    def step(_, x):
        apart = x[None] - x[:, None]
        return x + 0.01 * (apart * ((apart**2).sum(-1, keepdims=True) + 0.1) ** -1.5).sum(1)

    return lax.fori_loop(0, TIME, step, x)


@functools.partial(jax.vmap, in_axes=(0, None, 0))
def rollout(hidden, readout, state):
    def step(state, _):
        push = jnp.tanh(jnp.tanh(state @ hidden) @ readout)
        return lax.cond(push[0] > 0, lambda: 0.9 * state + push, lambda: jnp.sin(state)), push[0]

    return lax.scan(step, state, length=TIME)


@functools.partial(jax.vmap, in_axes=(None, 0))
def likelihood_ascent(data, w):
    slope = jax.grad(lambda w: -jax.nn.softplus(data @ w).mean())
    return lax.fori_loop(0, TIME, lambda _, w: w + slope(w), w)


@functools.partial(jax.vmap, in_axes=(None, 0))
def value_iteration(moves, payoff):
    def improve(state):
        value = jnp.maximum(0.5 * moves @ state[0] + payoff, 0)
        return value, jnp.abs(value - state[0]).max(), state[2] + 1

    start = jnp.zeros_like(payoff), jnp.float32(1), 0
    return lax.while_loop(lambda state: state[1] > 0.01, improve, start)[::2]


def rows_from(w, first):
    """A large carry that is written a row at a time, and read back."""

    def step(i, rows):
        return rows.at[i].set(jnp.tanh(rows[i - 1] @ w + rows[i // 2]))

    return lax.fori_loop(1, 40, step, jnp.zeros((40, len(first))).at[0].set(first))


def stochastic(n):
    return np.asarray(jax.nn.softmax(normal(n, n)))


# No extent is a power of two, so that every team has slots past the end.
FAMILIES = {
    "lstm": (lstm, lstm_args(13)),
    "masked": (
        masked_backwards,
        (weights(21, 21), normal(TIME, PROBLEMS, 21), integers(0, TIME, PROBLEMS)),
    ),
    "viterbi": (viterbi, (normal(19, 19), normal(PROBLEMS, TIME, 19) - 9)),
    "matrix": (delta_rule, (normal(PROBLEMS, TIME, 10) / 4, normal(PROBLEMS, TIME, 14))),
    "kalman": (
        kalman,
        (weights(PROBLEMS, 9, 9) / 2, normal(PROBLEMS, 3, 9) / 3, normal(PROBLEMS, TIME, 3)),
    ),
    "stencil": (two_stage_diffusion, (normal(PROBLEMS, 75),)),
    "pairs": (bodies, (normal(PROBLEMS, 11, 3),)),
    "rollout": (rollout, (weights(PROBLEMS, 3, 22), weights(22, 3), normal(PROBLEMS, 3))),
    "long_sum": (likelihood_ascent, (normal(150, 6), normal(PROBLEMS, 6))),
    "while": (value_iteration, (stochastic(25), normal(5, 25) * uniform(0.1, 9, 5, 1))),
    "history": (jax.vmap(rows_from), (weights(PROBLEMS, 18, 18), normal(PROBLEMS, 18))),
}
GRIDS = {
    "part of a warp": (4, 2, 1),
    "warp": (32, 1, 1),
    "block": (24, 4, 1),
    "cluster": (32, 4, 2),
}


@pytest.fixture
def with_team(monkeypatch):
    """Gives each loop a team of this grid, in the first mapping that passes a test."""

    def install(major, minor, blocks, is_wanted=lambda option: True):
        def teams_for(loop, facts, lanes, extents, gpu):
            problem = team_sizes._problem(loop, facts, lanes, extents)
            return [team_sizes._team(problem, major, minor, blocks)]

        def choose(options, _):
            possible = (o for o in options if o.estimate.us < math.inf)
            return next(o for o in possible if o.phased.mapping.team.sides and is_wanted(o))

        monkeypatch.setattr(candidates, "teams_for", teams_for)
        monkeypatch.setattr(search, "may_gain_by_inner_loops", lambda *_: True)
        monkeypatch.setattr(loops, "choose", choose)

    return install


def assert_teams_ran(launches, function, *args):
    assert_all_loops_fuse(launches, function, *args)
    assert all(plan.team for plan in loop_plans(launches))


@pytest.mark.parametrize(
    ("name", "grid"),
    [
        (name, grid) if (row + column) % len(GRIDS) == 0 else slow(name, grid)
        for row, name in enumerate(FAMILIES)
        for column, grid in enumerate(GRIDS)
    ],
)
def test_each_family_with_each_team(backend, launches, with_team, name, grid):
    with_team(*GRIDS[grid])
    assert_teams_ran(launches, FAMILIES[name][0], *FAMILIES[name][1])


@pytest.mark.parametrize("name", ["lstm", "while"])
def test_a_cluster(backend, launches, with_team, name):
    with_team(*GRIDS["cluster"])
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


def trained(function, parameters):
    def loss(parameters, rest):
        return sum(jnp.mean(y**2) for y in jax.tree.leaves(function(*parameters, *rest)))

    return lambda *args: jax.value_and_grad(loss)(args[:parameters], args[parameters:])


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


# ---- Right on every run ----


def without_barrier(number, body):
    """Leaves out one of those in the loop."""

    def change(statements):
        barriers = [n for n, each in enumerate(statements) if isinstance(each, s.Barrier)]
        return [each for n, each in enumerate(statements) if n != barriers[number]]

    return [s.with_bodies(x, change) if isinstance(x, s.For) else x for x in body]


@pytest.mark.parametrize("number", [0, 1], ids=["after the reads", "after the writes"])
@pytest.mark.parametrize("grid", ["warp", "block", "cluster"])
def test_a_missing_barrier_fails_without_a_gpu(with_team, monkeypatch, grid, number):
    def function(u):
        return lax.fori_loop(0, TIME, lambda _, u: u[:, ::-1] + jnp.roll(u, 9, 1) / 2, u)

    with_team(*GRIDS[grid])
    monkeypatch.setattr(teams, "_unrolled_steps", lambda *_: 1)
    broken = lambda *args: without_barrier(number, insert_barriers(*args))
    monkeypatch.setattr(passes, "insert_barriers", broken)
    u = normal(PROBLEMS, 24)
    with pytest.raises(JaxfuseError, match="No barrier separates"):
        jaxfuse.explain(function, u)
    monkeypatch.setattr(passes, "check_barriers", lambda _: None)
    failures = jax.errors.JaxRuntimeError, AssertionError
    with emulator.emulated(), pytest.raises(failures, match=r"order|ended|Not equal"):
        assert_same(jaxfuse.fuse(function), function, u)
    backends._generate.cache_clear()


def test_the_same_inputs_give_the_same_bits():
    function, args = jaxfuse.fuse(trained(lstm, 2)), lstm_args(24, problems=40, time=5)
    with emulator.kernels():
        first, second = (jax.tree.leaves(function(*args)) for _ in range(2))
    assert all(np.array_equal(a, b) for a, b in zip(first, second, strict=True))


def shapes_of(units, problems):
    shapes = (16, 4 * units), (units, 4 * units), (100, problems, 16)
    return [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]


@pytest.mark.parametrize(
    ("units", "problems", "scope"),
    [
        (16, 10**4, Scope.WARP),
        (64, 100, Scope.BLOCK),
        (256, 4, Scope.CLUSTER),
    ],
)
def test_explain_says_which_team_and_storage_a_loop_got_and_why(units, problems, scope):
    report = jaxfuse.explain(lstm, *shapes_of(units, problems))
    (kernel,) = report.kernels
    assert scope.name.lower() in kernel.team.split(";")[0] and "XLA" in kernel.team
    assert "in registers" in kernel.storage and "in shared memory" in kernel.storage
    assert "  team " in str(report) and "  storage " in str(report)


def test_even_two_sequences_get_a_team_each_in_the_gradient():
    report = jaxfuse.explain(trained(lstm, 2), *shapes_of(64, 2))
    teams = [kernel.team for kernel in report.kernels if kernel.team]
    assert ["each of 2 problems" in team for team in teams] == [True, True]


def near_and_far(u):
    """Its state is published both slot by slot and whole."""
    step = lambda _, u: (jnp.roll(u, 1, 1) + jnp.roll(u, 1, 2) + u.mT + u[:, ::-1]) / 4
    return lax.fori_loop(0, 100, step, u)


LARGE = {
    "stashed": (lstm, *shapes_of(128, 4)),
    "cluster": (lstm, *shapes_of(256, 4)),
    "published": (near_and_far, jax.ShapeDtypeStruct((130, 108, 108), jnp.float32)),
}


@pytest.mark.parametrize("arch", [75, 80, 89])
@pytest.mark.parametrize("name", LARGE)
def test_a_smaller_gpu_gets_another_mapping_or_xlas_loop(monkeypatch, arch, name):
    codes = []
    generate = jaxfuse.report.kernels.generate
    monkeypatch.setattr(
        jaxfuse.report.kernels, "generate", lambda *a: codes.append(generate(*a)) or codes[-1]
    )
    monkeypatch.setenv("JAXFUSE_CUDA_ARCH", str(arch))
    report = jaxfuse.explain(*LARGE[name])
    assert loops_left(report) or any("loop" in code.name for code in codes)
    assert all(code.cluster == 1 and code.shared_bytes <= SHARED_KIB[arch] << 10 for code in codes)
