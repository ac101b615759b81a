"""Arrays that lanes share and a body indexes: their lookups, and their gradients."""

import functools
import math
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, vmap

import jaxfuse
from jaxfuse import compat
from jaxfuse.planner import limits
from jaxfuse.planner.rewrite import versions
from jaxfuse.planner.rewrite.tables import Way
from loops.loop_checks import (
    assert_all_loops_fuse,
    assert_fuses,
    assert_same,
    integers,
    loop_plans,
    loops_left,
    normal,
)

LANES = 1100  # no thread could hold them
STEPS = 5
H, TABLE = normal(LANES), normal(40)
INDICES = integers(-50, 50, STEPS, LANES)  # some are out of range


@pytest.fixture(params=list(Way), ids=lambda way: way.name.lower())
def way(request):
    """Leaves the ranking only one way to sink a table."""
    with (
        mock.patch.object(versions, "Way", [request.param]),
        mock.patch.object(limits, "ADDED_MEMORY", ()),
    ):
        yield request.param


def gradient_of(*lookups):
    """Of a scan whose step adds each `lookup(table, indices)` to its lanes."""

    def loss(tables, h, indices):
        def step(h, i):
            return jnp.sin(sum((f(t, i) for f, t in zip(lookups, tables, strict=True)), h)), None

        return jnp.sum(lax.scan(step, h, indices)[0] ** 2)

    return jax.grad(loss)


def in_substeps(table, i):
    return lax.scan(lambda x, k: (x / 2 + table[i + k], None), 0.0 * i, jnp.arange(3))[0]


LOOKUPS = {
    "plain": [
        (lambda t, i: t.at[i].get(mode="fill", fill_value=1), TABLE),
        (lambda t, i: jnp.sin(t.T[1::2][i % 4]).sum(1), normal(3, 8)),
        (lambda t, i: t[i[0]] * t[-1], TABLE),
        (lambda t, i: jnp.concatenate([t[-1:], jnp.pad(t, 2)])[i], TABLE),
    ],
    "in_branches": [
        (lambda t, i: lax.cond(i[0] > 0, lambda: t[i], lambda: -t[i // 2]), TABLE),
        (lambda t, i: vmap(lambda i: lax.cond(i > 0, lambda: t[i], lambda: t[0]))(i), TABLE),
    ],
    "of_one_element": [(lambda t, i: t[i], normal(1))],
    "in_inner_loops": [(in_substeps, TABLE), (jax.checkpoint(in_substeps), TABLE)],
}
GRADIENTS = {name: gradient_of(*(f for f, _ in cases)) for name, cases in LOOKUPS.items()}
TABLES = {name: [table for _, table in cases] for name, cases in LOOKUPS.items()}


@pytest.mark.parametrize("name", GRADIENTS)
def test_the_gradients_of_lookups(name, way, backend, launches):
    assert_fuses(launches, GRADIENTS[name], TABLES[name], H, INDICES, loops=2, others=4)


FUNCTIONS = {
    "softmax": (gradient_of(lambda t, i: jax.nn.softmax(t)[i]), [TABLE]),
    # At the zero its gradient is NaN, although no lane looks it up.
    "log": (gradient_of(lambda t, i: jnp.log(t)[i % 3]), [np.float32([1, 2, 3, 0])]),
}


@pytest.mark.skipif(not compat.SCAN_HOISTS_RESIDUALS, reason="each step has its own factors")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_of_the_table_is_differentiated_once(name, backend, launches):
    function, tables = FUNCTIONS[name]
    assert_fuses(launches, function, tables, H, INDICES, loops=2, others=4)


def test_a_real_table_that_is_looked_up_as_a_complex_one(backend, launches):
    function = gradient_of(lambda t, i: jnp.abs(t.astype(jnp.complex64)[i] * (1 + 2j) + 1j))
    assert_same(jaxfuse.fuse(function), function, [TABLE], H, INDICES)
    assert loop_plans(launches)


def histogram(h, steps):
    def step(_, state):
        h, counts = state
        return (5 * h + 3) % 101, counts.at[h].add(2, mode="drop").at[h // 2].subtract(1)

    return lax.fori_loop(0, steps, step, (h, jnp.ones(90, int)))


def test_a_histogram_in_a_while_loop(backend, launches):
    assert_fuses(launches, histogram, integers(0, 99, LANES), np.int32(7), others=2)


def test_a_total_that_only_a_branch_adds_to(backend, launches):
    def function(xs):
        def step(state, x):
            h, total = state[0] / 2 + x, state[1]
            return (h, lax.cond(x[0] > 0, lambda: total + h.sum(), lambda: total)), None

        return lax.scan(step, (xs[0], 1.0), xs)[0][1]

    assert_fuses(launches, function, normal(9, LANES), others=2)


def added_up(add, start, terms):
    return lax.scan(lambda table, x: (add(table, x), None), start, terms)[0]


def test_real_terms_that_pass_through_a_complex_array(backend, launches):
    def add(table, i):
        counts = jnp.zeros(40, jnp.complex64).at[i].add(jnp.float32(i)) * (2 + 1j)
        return table + counts.real

    function = functools.partial(added_up, add)
    assert_same(jaxfuse.fuse(function), function, TABLE, INDICES)
    assert not loops_left(jaxfuse.explain(function, TABLE, INDICES))


def test_terms_that_cancel_cost_the_rest_no_digits(way, backend, launches):
    def add(table, x):
        places = (x > 0).astype(int) + jnp.zeros(LANES, int)
        return table + (jnp.zeros(3).at[places].add(x + 1) - jnp.zeros(3).at[places].add(x))

    terms = np.full((50, LANES), 4096, np.float32)
    assert_fuses(
        launches,
        functools.partial(added_up, add),
        normal(3),
        terms,
        loops=way is Way.SHARE,
        others=3,
    )


@pytest.mark.parametrize(
    "add",
    [
        lambda t, i: t.at[i].add(t[0]),
        lambda t, i: t.at[i].add(1) + t,
        lambda t, i: jnp.where(i[0] > 0, t.at[i].add(1), 0),
        lambda t, i: t.at[i].max(i),
    ],
)
def test_a_table_that_is_not_only_added_to_stays_in_its_loop(backend, launches, add):
    function = functools.partial(added_up, add)
    assert_fuses(launches, function, TABLE, INDICES[:, :100], others=1)
    report = jaxfuse.explain(function, normal(50_000), INDICES)
    assert "scatters to more than" in loops_left(report)[0]


@pytest.mark.parametrize(
    ("steps", "size", "shares"), [(2000, 40, True), (20, 40, False), (2000, 10**5, False)]
)
def test_a_table_adds_little_to_the_memory_of_its_gradient(steps, size, shares, launches):
    lanes = 1 << 16
    table, h = (jax.ShapeDtypeStruct((n,), "float32") for n in (size, lanes))
    indices = jax.ShapeDtypeStruct((steps, lanes), "int32")
    jax.jit(jaxfuse.fuse(gradient_of(lambda t, i: t[i]))).lower([table], h, indices)
    _, reverse = (kernel for kernel in launches if any(plan.loops for plan in kernel.plans))
    new = [out for out in reverse.outputs if out not in reverse.in_place.values()]
    assert sum(math.prod(out.shape) for out in new) == (size * lanes if shares else 0)


KNOTS = np.linspace(-2, 2, 40, dtype=np.float32)
SORTED = np.sort(TABLE)
MODES = ("constant", "nearest", "wrap", "mirror", "reflect")


def searches(x, table):
    methods = ("scan", "scan_unrolled", "compare_all")
    found = [jnp.searchsorted(table, x, method=method) / 40 for method in methods]
    if jax.__version_info__ < (0, 12):  # from then on, vmap makes one long sort of all lanes
        found.append(jnp.searchsorted(table[::8], x, "right", method="sort") / 5)
    return sum(found)


def interpolated(x, table):
    return jnp.interp(x, KNOTS, table)


def pixels(order, mode, x, table):
    return jax.scipy.ndimage.map_coordinates(table.reshape(8, 5), [7 * x, 3 - 5 * x], order, mode)


def alone_and_in_a_loop(*functions):
    def looked_up(x, table):
        return sum(function(x, table) for function in functions)

    def simulation(x, table):
        return lax.scan(lambda x, _: (x + looked_up(x, table) / 16, None), x, length=3)[0]

    def program(x, table):
        paths, pullback = jax.vjp(functools.partial(vmap(simulation, (0, None)), x), table)
        return looked_up(x, table), paths, pullback(jnp.cos(paths))

    return program


@pytest.mark.parametrize("mode", MODES)
def test_no_mode_of_sampling_an_image_leaves_a_loop_to_xla(mode):
    program = alone_and_in_a_loop(*(functools.partial(pixels, order, mode) for order in (0, 1)))
    assert not loops_left(jaxfuse.explain(program, H, TABLE))


of_jax = alone_and_in_a_loop(searches, interpolated, functools.partial(pixels, 0, "mirror"))


def test_the_lookups_of_jax_and_their_gradients(backend, launches):
    assert_all_loops_fuse(launches, of_jax, H, SORTED)


def scheduled_gains(state, knots, gains, times):
    """A step looks its gain up in a schedule."""

    def step(state, time):
        return state * gains[jnp.searchsorted(knots, time)] + 1, None

    return lax.scan(step, state, times)[0]


def test_a_schedule_of_gains(backend, launches):
    schedule = np.arange(11, dtype=np.float32), normal(11), np.linspace(-1, 9, 70, dtype=np.float32)
    assert_fuses(launches, scheduled_gains, normal(4096), *schedule)


def flow_field_paths(field, starts, steps):
    """Points hop through a bilinearly interpolated field."""

    def hop(point, _):
        sample = lambda plane: jax.scipy.ndimage.map_coordinates(plane, point, order=1)
        point = jnp.stack([sample(field[0]), sample(field[1])])
        return point, point

    return jax.vmap(lambda start: lax.scan(hop, start, length=steps)[1])(starts)


def flow_field_gradient(field, starts):
    return jax.grad(lambda field: flow_field_paths(field, starts, 20).mean())(field)


FLOW = 9 + 0.3 * normal(2, 21, 20), 9 + normal(1000, 2)


def test_the_gradient_of_a_flow_field(backend, launches):
    assert_fuses(launches, flow_field_gradient, *FLOW, loops=2, others=1)
