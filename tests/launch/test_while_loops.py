"""The launch of a while loop follows from whether its lanes leave it together."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random

import emulator
import jaxfuse
from jaxfuse.codegen.kernel import generate
from jaxfuse.ir.gpu import H100
from jaxfuse.launch.choose import choose_schedules
from loops.loop_checks import assert_fuses, loops_left, normal


def walk(x, count):
    """All lanes share the key, and so its splitting."""

    def step(state):
        n, key, x = state
        key, sub = random.split(key)
        costly = jnp.arctan2(jnp.tanh(x), jnp.log1p(x * x) + 1)
        return n + 1, key, jnp.where(x > 0, costly, x) + random.uniform(sub, x.shape)

    return lax.while_loop(lambda state: state[0] < count, step, (0, random.key(0), x))[2]


def counting(x, count):
    return lax.while_loop(lambda s: s[0] < count, lambda s: (s[0] + 1, jnp.sin(s[1])), (0, x))[1]


@jax.vmap
def descent(x):
    step = lambda x: x / 2 - jnp.arctan2(jnp.sinh(x / 9), jnp.arcsinh(x) ** 2 + jnp.cosh(x / 9)) / 9
    return lax.while_loop(lambda x: x > 0.1, step, x)


def lanes_of(function, lanes, *others):
    (kernel,) = jaxfuse.explain(
        function, jax.ShapeDtypeStruct((lanes,), np.float32), *others
    ).kernels
    return kernel.launch.schedule.split(";")[0]


@pytest.mark.parametrize(
    ("function", "lanes", "width"), [(walk, 1 << 20, 4), (walk, 4096, 1), (counting, 1 << 20, 1)]
)
def test_a_thread_takes_several_lanes_only_to_share_work(function, lanes, width):
    assert lanes_of(function, lanes, np.int32(3)).endswith(f"1 x {width} points")


@pytest.mark.parametrize("sample", [random.poisson, lambda key, p: random.binomial(key, 10, p)])
def test_the_planner_counts_shared_work_as_the_launch_does(sample):
    even, odd = (jax.ShapeDtypeStruct((count,), np.float32) for count in (5_000_000, 5_000_001))
    assert not loops_left(jaxfuse.explain(sample, random.key(0), even))
    assert loops_left(jaxfuse.explain(sample, random.key(0), odd))


def test_lanes_that_share_a_thread_are_right(launches):
    with emulator.kernels():
        assert_fuses(launches, walk, normal(70_002) - 1, np.int32(3))
    assert choose_schedules(launches[0], H100)[0].lanes.width == 2


@pytest.mark.parametrize(("lanes", "threads"), [(100, 1), (1024, 2), (16384, 32), (1 << 20, 64)])
def test_lanes_that_diverge_get_narrow_warps_or_small_blocks(lanes, threads):
    assert f" x {threads} threads" in lanes_of(descent, lanes)


def test_narrow_warps_are_right_and_take_one_lane_for_each_thread(launches):
    with emulator.kernels():
        assert_fuses(launches, descent, 9 * normal(1001))
    (schedule,) = choose_schedules(launches[0], H100)
    with pytest.raises(jaxfuse.JaxfuseError, match="at different times"):
        generate(launches[0], [replace(schedule, lanes=replace(schedule.lanes, width=2))])
