"""Costly work that a lane does not need is behind a branch, and the results stay JAX's."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxfuse
from loops.loop_checks import LANES, STEPS, assert_fuses, normal


def costly(x):
    return jnp.arctan2(jnp.tanh(x), jnp.log1p(x * x) + 1)


def halvings(x):
    """Never ends for a zero, which is what a thread has of a value that it has skipped."""
    return lax.while_loop(lambda c: c[0] < 1, lambda c: (c[0] * 2, c[1] + 1), (x, 0.0))[1]


def shared_work(h, x):
    def taken(a, b):
        both = costly(a + b)
        return both + a, both - b

    return lax.cond(x > 0, taken, lambda a, b: (b, a / 2), *h)


def three_ways(h, x):
    sides = [jnp.sinh, lambda a: costly(a) * 2, lambda a: jnp.arcsinh(a) + jnp.arctan(a)]
    return lax.switch((x * 2).astype(int), sides, jnp.clip(h[0], -1, 1) + x), h[0]


def nested(h, x):
    outer = costly(h[0] + x)
    inner = jnp.where((x > 0) & (outer > 0), jnp.arcsinh(outer), h[1])
    return jnp.where(~(x > 0), h[0] / 2, outer), inner


def inner_while(h, x):
    return jnp.where(x > 0, halvings(jnp.abs(costly(h[0])) + 0.01), h[1]) + x, h[0]


def late_condition(h, x):
    count = halvings(jnp.abs(x) + 0.01)
    return jnp.where(count > 2, costly(h[0]), h[1]) + x, h[0]


def scanned(step):
    return jax.vmap(lambda h, xs: lax.scan(lambda h, x: (step(h, x),) * 2, (h, -h), xs), (0, 1))


def guarded(source, call):
    """How many branches are around each line with a call, but for the rare ones of fast paths."""
    depths, around = [], []
    for line in source.splitlines():
        if line.strip().startswith("}") and around:
            around.pop()
        if call in line:
            depths.append(sum(bool(re.match(r" *if \((?!__builtin)", head)) for head in around))
        if line.endswith("{"):
            around.append(line)
    return set(depths)


def source_of(function, *args):
    (kernel,) = jaxfuse.explain(function, *args).kernels
    return kernel.source


def in_a_while(step):
    def run(h, x):
        body = lambda c: (c[0] + 1, step(c[1], jnp.cos(c[0] * x)))
        return lax.while_loop(lambda c: c[0] < 9 + x, body, (0.0, (h, -h)))[1]

    return jax.vmap(run)


LANE_ARGS = normal(LANES), normal(LANES, seed=1)
SCAN_ARGS = normal(LANES), normal(STEPS, LANES)


@pytest.mark.parametrize("step", [shared_work, three_ways, nested, inner_while, late_condition])
def test_a_step_with_branches_is_right(step, backend, launches):
    assert_fuses(launches, in_a_while(step), *LANE_ARGS)


def test_the_selects_of_one_cond_share_one_branch():
    source = source_of(in_a_while(shared_work), *LANE_ARGS)
    assert guarded(source, "jf::atan2") == {1}
    assert len(re.findall(r"if \(v\d+\) \{", source)) == 1


def test_branches_nest():
    source = source_of(in_a_while(nested), *LANE_ARGS)
    assert (guarded(source, "jf::atan2"), guarded(source, "jf::asinh")) == ({1}, {2})


def test_a_branch_holds_a_whole_loop():
    assert guarded(source_of(scanned(inner_while), *SCAN_ARGS), "while (true)") == {1}


def test_work_moves_below_its_condition():
    assert guarded(source_of(scanned(late_condition), *SCAN_ARGS), "jf::atan2") == {1}


def test_a_cheap_side_stays_a_select():
    step = lambda h, x: (jnp.where(x > 0, jnp.tanh(h[0]), h[1]), costly(h[0]))
    assert guarded(source_of(in_a_while(step), *LANE_ARGS), "jf::tanh") == {0}


def test_a_mask_over_a_whole_step_leaves_no_selects():
    def step(h, x):
        return jnp.where(x < 2, costly(h[0]), h[0]), jnp.where(x < 2, costly(h[1]), h[1])

    assert "jf::select" not in source_of(in_a_while(step), *LANE_ARGS)


def with_arrays(h, xs, w):
    def step(h, x):
        mixed = jnp.tanh(jnp.tanh(h @ w) @ w.T)
        return jnp.where(x > 0, mixed, jnp.roll(h, 1)), h.sum()

    return lax.scan(step, h, xs)


@pytest.mark.parametrize("lanes", [3, 1 << 16], ids=["team", "thread"])
def test_no_branch_holds_a_shuffle(lanes):
    shapes = (lanes, 12), (lanes, STEPS), (12, 12)
    args = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    source = source_of(jax.vmap(with_arrays, (0, 0, None)), *args)
    assert guarded(source, "jf::across_threads") <= {0}
    assert guarded(source, "jf::tanh") == {1} or "jf::across_threads" in source


def test_a_branch_holds_the_phases_that_fill_its_arrays(backend, launches):
    args = normal(1 << 12, 72), normal(1 << 12, 2), normal(72, 3) / 8
    assert_fuses(launches, jax.vmap(with_arrays, (0, 0, None)), *args)
