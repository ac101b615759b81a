"""Loops that stay with XLA: the reason names the cause, and the results are still right."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxfuse
from common import slow
from loops.loop_checks import LANES, STEPS, assert_fuses, assert_same, loops_left, normal, repeated

pytestmark = pytest.mark.jax_facing


def until_the_norm_is_small(x):
    return lax.while_loop(lambda x: jnp.sum(x * x) > 0.1, lambda x: x / 2, x)


def watched(x):
    jax.debug.callback(lambda _: None, x)
    return x / 2


def sweep(row):
    return lax.scan(lambda left, x: ((left + x) / 2,) * 2, 0.0, row)[1]


def looks_at_its_total(x):
    return lax.fori_loop(0, STEPS, lambda _, s: (s[0] / s[1], s[1] + jnp.sum(s[0] ** 2)), (x, 1.0))


def two_at_once(x, y):
    return repeated(lambda pair: jax.tree.map(jnp.sin, pair))((x, y))


def outer_product_of_a_sweep(rows):
    return lax.map(lambda row: jnp.outer(*[sweep(row)] * 2), rows)


dense = repeated(lambda h, w: jnp.tanh(h @ w))
WIDE = 10**6  # values, which no team can hold
COUPLED = {  # a function, its arguments' shapes at some width, and why a wide one stays with XLA
    "predicate": (until_the_norm_is_small, lambda n: [(n,)], "reduce_sum at .*refusals.py.*vmap"),
    "neighbours": (repeated(lambda u: (u + jnp.roll(u, 1)) / 2), lambda n: [(n,)], f"mixes {WIDE}"),
    "total_in_use": (looks_at_its_total, lambda n: [(n,)], f"reduce_sum at .*mixes {WIDE} values"),
    "unrelated_shapes": (two_at_once, lambda n: [(n,), (n + 1,)], "more than one kernel can hold"),
}
REFUSED = {
    **{name: (f, shapes(WIDE), pattern) for name, (f, shapes, pattern) in COUPLED.items()},
    "large_product": (dense, [(4, 1500), (1500, 1500)], r"dot_general at .*about [\d,]+ us"),
    "long_sort": (repeated(lambda x: jnp.sort(x) / 2), [(4, 129)], "up to size 128, and not 129"),
    "effects": (repeated(watched), [(LANES,)], "debug_callback .*effects"),
    "too_much_state": (repeated(lambda a: a - a.mT / 9), [(2, 900, 900)], "transpose at "),
}
FUSED = {
    **{name: (f, shapes(40)) for name, (f, shapes, _) in COUPLED.items()},
    "a_small_matrix": (repeated(lambda a: a - a.mT / 9), [(5, 12, 12)]),
    "carried_sweep": (repeated(sweep), [(40,)]),
    "sweep_used_twice": (outer_product_of_a_sweep, [(3, 32)]),
}


def arguments(shapes):
    return [normal(*shape) / shape[0] ** (len(shape) > 1) for shape in shapes]


@pytest.mark.usefixtures("no_grids")
@pytest.mark.parametrize("name", REFUSED)
def test_the_reason_and_the_results(name):
    function, shapes, pattern = REFUSED[name]
    args = arguments(shapes)
    assert re.search(pattern, loops_left(jaxfuse.explain(function, *args))[0])
    assert_same(jaxfuse.fuse(function), function, *args)


@pytest.mark.parametrize("name", FUSED)
def test_a_small_problem_of_the_same_kind_fuses(backend, launches, name):
    function, shapes = FUSED[name]
    assert_fuses(launches, function, *arguments(shapes))


@pytest.mark.parametrize(("lanes", "fuses"), [(LANES, True), (1 << 20, False)])
def test_a_product_without_tensor_cores_only_pays_with_few_lanes(lanes, fuses):
    args = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(lanes, 200), (200, 200)]]
    reasons = loops_left(jaxfuse.explain(dense, *args))
    assert not reasons if fuses else "us against" in reasons[0]


def test_one_thread_does_not_copy_a_huge_array_to_change_a_few_elements():
    def function(y):
        return lax.fori_loop(0, STEPS, lambda i, y: y.at[i].set(i), y)

    (reason,) = loops_left(jaxfuse.explain(function, jax.ShapeDtypeStruct((1 << 24,), "int32")))
    assert "few threads would do" in reason


@pytest.mark.parametrize(("op", "count"), [slow(lax.neg, 10_100), (lax.sin, 1300)])
def test_one_long_chain_counts_against_the_size_of_a_step(op, count):
    def step(x):
        for _ in range(count):
            x = op(x)
        return x

    (reason,) = loops_left(jaxfuse.explain(repeated(step), normal(LANES)))
    assert "too long to compile" in reason


@pytest.mark.usefixtures("no_grids")
@pytest.mark.parametrize(("bodies", "kernels"), [(1000, 0), (10_000, 1)])
def test_a_short_step_is_not_made_to_copy_its_carry(bodies, kernels):
    attract = repeated(lambda x: x + jnp.tanh(x - x[:, None]).mean(1))
    assert len(jaxfuse.explain(attract, normal(bodies)).kernels) == kernels


@pytest.mark.usefixtures("no_grids")
def test_chains_in_the_body_are_still_fused(backend, launches):
    function = repeated(lambda h, w: jax.nn.softmax(h @ w) + jnp.sin(h))
    assert_same(jaxfuse.fuse(function), function, normal(4, 1500), normal(1500, 1500) / 1500)
    assert launches
    assert not any(plan.loops for kernel in launches for plan in kernel.plans)
