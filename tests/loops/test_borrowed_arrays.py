"""Inner loops update a lane's array in place, as long as nothing needs what they overwrite."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxfuse
from loops.loop_checks import LANES, assert_same, integers, loop_plans

LENGTH = 60
TABLES, TRIPS = integers(-9, 9, LANES, LENGTH), integers(0, 4, LANES)


def sweep(table, first):
    step = lambda j, table: table.at[first + j].add(table[first + j - 1])
    return lax.fori_loop(1, 20, step, table)


def twice_then_read(i, table, x):
    table = sweep(sweep(table, i), 2 * i)
    return table.at[i].set(x), x + table[i + 5]


def nested(i, table, x):
    return lax.fori_loop(0, 3, lambda k, table: sweep(table, i + k), table), x + 1


def read_before(i, table, x):
    return sweep(table, i), x + table[i + 5]


def read_between(i, table, x):
    between = sweep(table, i)
    return sweep(between, i), x + between[i + 5]


def stepping(step):
    return lambda table, x: lax.fori_loop(0, 4, lambda i, state: step(i, *state), (table, x))


def copies(plan):
    return sum(buffer.shape[-1] == LENGTH for buffer in plan.local_buffers)


@pytest.mark.parametrize("step", [twice_then_read, nested])
def test_the_array_is_not_copied(backend, launches, step):
    function = jax.vmap(stepping(step))
    assert_same(jaxfuse.fuse(function), function, TABLES, TRIPS)
    assert [*map(copies, loop_plans(launches))] == [0]


@pytest.mark.parametrize("step", [read_before, read_between])
def test_what_is_still_read_is_not_overwritten(backend, launches, step):
    function = jax.vmap(stepping(step))
    assert_same(jaxfuse.fuse(function), function, TABLES, TRIPS)
    (plan,) = loop_plans(launches)
    assert copies(plan) > 0


def ragged(table, trips):
    step = lambda s: (sweep(s[0], 3), s[1] - 1)
    return lax.while_loop(lambda s: s[1] > 0, step, (table, trips))[0]


def test_lanes_that_stop_apart(backend, launches):
    assert_same(jaxfuse.fuse(jax.vmap(ragged)), jax.vmap(ragged), TABLES, TRIPS)
    assert [*map(copies, loop_plans(launches))] == [0]


def test_a_thread_with_several_lanes_spares_those_that_are_done(backend, launches):
    def sliced(table, trips):
        def step(j, table):
            return lax.dynamic_update_slice(table, lax.dynamic_slice(table, [j], [1]) + 1, [j])

        body = lambda s: (lax.fori_loop(0, 20, step, s[0]), s[1] - 1)
        return lax.while_loop(lambda s: s[1] > 0, body, (table, trips))[0]

    def function(tables, trips):
        return lax.fori_loop(0, 2, lambda _, t: jax.vmap(sliced)(t, trips)[::-1], tables)

    assert_same(jaxfuse.fuse(function), function, TABLES[:2], jnp.array([1, 3]))
    assert len(loop_plans(launches)) == 1
