"""Advice is given only where following it fuses the loop, and a refusal names whose loop it is."""

import re

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental import io_callback
from jax.experimental.ode import odeint

import jaxfuse
from loops.loop_checks import loops_left

pytestmark = [pytest.mark.jax_facing, pytest.mark.usefixtures("no_grids")]

WIDE = 10**6  # values, which no cluster can hold


def reasons(function, *shapes):
    arrays = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes)
    return loops_left(jaxfuse.explain(function, *arrays))


def scan(step, start, xs=None):
    return lax.scan(lambda h, x: (step(h, x), None), start, xs, 20)[0]


def printed(x):
    jax.debug.print("{}", x)
    return x / 2


def checked(x):
    return eqx.error_if(x, x < 0, "a negative number") / 2


def until_small(step):
    return lambda x: lax.while_loop(lambda x: x.sum() > 1, step, x)


def summarised(step):
    return lambda x: lax.scan(lambda h, _: (step(h), h.sum()), x, length=20)


PRODUCT = [(4, 8), (20, 4, WIDE), (WIDE, 8)]
HELPS = {  # a loop, the words of its advice, the loop that follows it, and the shapes for both
    "product": (
        lambda h, xs, w: lax.fori_loop(0, 20, lambda i, h: jnp.tanh(h + xs[i] @ w), h),
        "multiply before the loop",
        lambda h, xs, w: lax.fori_loop(0, 20, lambda i, h, ys=xs @ w: jnp.tanh(h + ys[i]), h),
        PRODUCT,
    ),
    "effects": (
        lambda x: scan(lambda h, _: printed(h), x),
        "return the values",
        lambda x: printed(lax.scan(lambda h, _: (h / 2, h), x, length=20)[1]),
        [(WIDE,)],
    ),
    "predicate": (
        until_small(lambda x: x / 2),
        "vmap a loop over one lane",
        jax.vmap(until_small(lambda x: x / 2)),
        [(WIDE,)],
    ),
    "summary": (
        summarised(jnp.sin),
        "return the summands",
        lambda x: lax.scan(lambda h, _: (jnp.sin(h), h), x, length=20)[1].sum(1),
        [(WIDE,)],
    ),
    "summary_beside_a_check": (
        summarised(checked),
        "return the summands",
        lambda x: lax.scan(lambda h, _: (checked(h), h), x, length=20)[1].sum(1),
        [(WIDE,)],
    ),
}


@pytest.mark.parametrize("name", HELPS)
def test_following_the_advice_fuses_the_loop(name):
    function, words, followed, shapes = HELPS[name]
    assert f"to fuse it, {words}" in reasons(function, *shapes)[0]
    assert not reasons(followed, *shapes)


def keyed(key, w):
    def step(state, _):
        key, h = state
        key, draw = jax.random.split(key)
        return key, jnp.tanh(h + jax.random.normal(draw, (4, WIDE)) @ w)

    return scan(step, (jax.random.key(key.astype(int)), w[:4]))


def after_an_inner_loop(h, xs, w):
    swept = lambda h, x: lax.scan(lambda a, b: (a, a[0, 0] * b), h, x)[1]
    return scan(lambda h, x: jnp.tanh(swept(h, x) @ w), h, xs)


OF_THE_CARRY = {
    "a_scalar": (
        lambda h, xs, w: scan(lambda h, x: jnp.tanh((h * x) @ w).sum(), h, xs),
        [(), *PRODUCT[1:]],
    ),
    "a_key": (keyed, [(), (WIDE, 8)]),
    "an_inner_loop": (after_an_inner_loop, PRODUCT),
}


@pytest.mark.parametrize("name", OF_THE_CARRY)
def test_a_factor_that_depends_on_the_carry_is_no_input(name):
    function, shapes = OF_THE_CARRY[name]
    reason = reasons(function, *shapes)[0]
    assert "neither of whose factors" not in reason and "to fuse it" not in reason


IN_VAIN = {
    "a_second_product": (
        lambda h, xs, w, u: scan(lambda h, x: jnp.tanh(h @ u + x @ w), h, xs),
        [(4, 1500), (20, 4, 2000), (2000, 1500), (1500, 1500)],
    ),
    "effects_in_a_while_loop": (lambda x: lax.while_loop(lambda x: x > 1, printed, x), [()]),
    "effects_and_a_long_sort": (lambda x: scan(lambda h, _: jnp.sort(printed(h)), x), [(WIDE,)]),
    "a_callback_with_a_result": (
        lambda x: scan(lambda h, _: io_callback(lambda h: h, h, h), x),
        [(WIDE,)],
    ),
    "a_predicate_and_a_long_sum": (until_small(lambda x: x / x.sum()), [(WIDE,)]),
    "a_loop_of_jax": (
        lambda times, y: odeint(lambda y, t: printed(y), y, times),
        [(9,), ()],
    ),
}


@pytest.mark.parametrize("name", IN_VAIN)
def test_no_advice_that_would_leave_the_loop_with_xla(name):
    function, shapes = IN_VAIN[name]
    assert "to fuse it" not in reasons(function, *shapes)[0]


LIBRARY = """\
import jax

@jax.jit
def relax(x):
    return jax.lax.while_loop(lambda x: x.sum() > 1, lambda x: x / 2, x)
"""


def test_a_librarys_loop_has_both_lines_and_no_advice(tmp_path):
    library = {}
    exec(compile(LIBRARY, tmp_path / "site-packages" / "solvers" / "relax.py", "exec"), library)

    def mine(x):
        return library["relax"](x)

    own = f"test_advice.py:{mine.__code__.co_firstlineno + 1} "
    (reason,) = reasons(mine, (WIDE,))
    assert re.search(rf"reduce_sum at solvers.relax.py:5 \S+, called from {own}", reason)
    assert re.search(rf"a library's, at solvers.relax.py:5 \(relax\), called from {own}", reason)
    assert "to fuse it" not in reason
