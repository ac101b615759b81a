"""A team is right on every run, and on every GPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import emulator
import jaxfuse
from jaxfuse.codegen import passes
from jaxfuse.codegen import statements as s
from jaxfuse.codegen.passes.barriers import insert_barriers
from jaxfuse.errors import JaxfuseError
from jaxfuse.frontend import backends
from jaxfuse.ir.device_limits import SHARED_KIB
from jaxfuse.launch import teams
from jaxfuse.planner.mapping import phases
from loops.loop_checks import (
    assert_same,
    assert_teams_ran,
    integers,
    loop_plans,
    loops_left,
    normal,
)
from loops.team_programs import (
    PROBLEMS,
    TEAMS,
    TIME,
    lstm,
    lstm_args,
    shapes_of,
    trained,
    weights,
)


def without_barrier(number, body):
    """Leaves out one of those in the loop."""

    def change(statements):
        barriers = [n for n, each in enumerate(statements) if isinstance(each, s.Barrier)]
        return [each for n, each in enumerate(statements) if n != barriers[number]]

    return [s.with_bodies(x, change) if isinstance(x, s.For) else x for x in body]


@pytest.mark.parametrize("number", [0, 1], ids=["after the reads", "after the writes"])
@pytest.mark.parametrize("team", ["warp", "block", "cluster"])
def test_a_missing_barrier_fails_without_a_gpu(with_team, monkeypatch, team, number):
    def function(u):
        return lax.fori_loop(0, TIME, lambda _, u: u[:, ::-1] + jnp.roll(u, 9, 1) / 2, u)

    with_team(*TEAMS[team])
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


@pytest.mark.parametrize("is_published", [True, False])
def test_an_element_of_a_product_equals_itself(
    backend, launches, with_team, monkeypatch, is_published
):
    def step(w, h, label):
        z = h @ w
        return jnp.tanh(z[:24]), (z == z[label]).sum()

    def function(w, h, labels):
        return lax.scan(functools.partial(step, w), h, labels)[1]

    with_team(32, 1, 1)
    if not is_published:
        monkeypatch.setattr(phases._Walk, "phase_for", lambda *_: None)
    args = weights(24, 500), normal(24), integers(0, 500, 20)
    assert jaxfuse.fuse(function)(*args).tolist() == [1] * 20
    assert loop_plans(launches)[0].team


@pytest.mark.parametrize("team", [(4, 32), (32, 4)])
def test_a_sum_of_negative_zeros_is_positive(backend, launches, with_team, team):
    def function(h):
        step = lambda h, _: (jnp.roll(h, (1, 1), (0, 1)) * 2, 1 / h.sum(0))
        return lax.scan(step, h, length=2)[1]

    with_team(*team, 1)
    assert_teams_ran(launches, function, np.full((12, 128), -0.0, np.float32))


def test_the_same_inputs_give_the_same_bits():
    function, args = jaxfuse.fuse(trained(lstm, 2)), lstm_args(24, problems=40, time=5)
    with emulator.kernels():
        first, second = (jax.tree.leaves(function(*args)) for _ in range(2))
    assert all(np.array_equal(a, b) for a, b in zip(first, second, strict=True))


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
