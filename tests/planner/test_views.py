"""Views, gathers and random numbers fold into one kernel and give JAX's values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxfuse
from common import array
from planner.helpers import assert_as_in_jax, kernels_of, reasons_of, whole_numbers

pytestmark = pytest.mark.jax_facing

X = whole_numbers(6, 8)
WILD = np.array([-9, -6, -1, 0, 5, 6, 7, 2**31 - 1, -(2**31)], np.int32)

VIEWS = {
    "transpose": lambda x: x.T,
    "reshape of a transpose": lambda x: x.T.reshape(3, 16),
    "reverse and stride": lambda x: x[::-1, 1::3],
    "split": lambda x: jnp.subtract(*jnp.split(x, 2, 1)),
    "uneven split": lambda x: jnp.split(x, [1, 4], 1)[2],
    "unstack": lambda x: jnp.unstack(x)[4],
    "tile": lambda x: jnp.tile(x, (2, 3)),
    "roll": lambda x: jnp.roll(x, 3, 1),
    "rolls of rolls": lambda x: jnp.roll(jnp.roll(x * x, (0, 3), (0, 1)), (-1, 7), (0, 1)),
    "pad of a roll": lambda x: jnp.pad(jnp.roll(x, -2), 2),
    "ends that do not meet": lambda x: jnp.concatenate([x[2:], x[1:3]]),
    "rotate halves": lambda x: jnp.concatenate([-x[:, 4:], x[:, :4]], 1),
    "interleave": lambda x: jnp.stack([x, x * x], -1).reshape(6, 16),
    "empty piece": lambda x: lax.concatenate([x, np.zeros((0, 8), np.float32), x[:1]], 0),
    "pad": lambda x: lax.pad(x * x, np.float32(7), [(2, -1, 0), (-2, 3, 2)]),
    "pad of a reshape": lambda x: jnp.pad(x.reshape(8, 1, 6), 1, constant_values=5),
}


def test_views_fold_into_the_loads(backend, launches):
    assert_as_in_jax(lambda x: {name: view(x) + 1 for name, view in VIEWS.items()}, X)
    (kernel,) = launches
    assert [buffer.shape for buffer in kernel.inputs] == [X.shape]
    assert len(kernel.outputs) == len(VIEWS)


def test_a_reversed_index_is_divided_in_a_shared_launch(backend, launches):
    assert_as_in_jax(lambda x, y: (jnp.repeat(x, 3)[::-1] + 1, y * 2), whole_numbers(129), X)
    assert [len(kernel.plans) for kernel in launches] == [2]


def test_a_thread_computes_both_halves_of_a_rotation():
    (kernel,) = kernels_of(lambda x: VIEWS["rotate halves"](x) * x, array(64, 8))
    assert "select" not in kernel.ops


def test_a_roll_computes_what_it_rolls_once():
    (kernel,) = kernels_of(lambda x: jnp.roll(jnp.exp(x), (1, 0, -1), (0, 1, 2)), array(8, 8, 8))
    assert kernel.plan.count("exp %") == 1 and "select" not in kernel.ops


def stack_at(starts, axis=0, strides=None):
    ends = [(i + 3, j + 4) for i, j in starts]
    return lambda x: jnp.stack([lax.slice(x, *at, strides) for at in zip(starts, ends)], axis)


SQUARE = [(i, j) for i in range(3) for j in range(4)]
WINDOWS = {
    "a square": (stack_at(SQUARE), True),
    "backward, and last": (stack_at(SQUARE[::-1], 2), True),
    "strided": (stack_at(SQUARE, 1, (2, 3)), True),
    "skewed and repeated": (stack_at([(i, i + j) for i in range(2) for j in (0, 3)] * 3), True),
    "with one missing": (stack_at(SQUARE[:5] + SQUARE[6:]), False),
    "with two swapped": (stack_at([*SQUARE[:-2], *SQUARE[:-3:-1]]), False),
}


@pytest.mark.parametrize("name", WINDOWS)
def test_evenly_shifted_slices_are_one_load(backend, launches, name):
    stack, is_even = WINDOWS[name]
    assert_as_in_jax(lambda x: stack(x * x) + 1, np.arange(48.0, dtype=np.float32).reshape(6, 8))
    assert [len(kernel.plans[0].loads) == 1 for kernel in launches] == [is_even]


def pulled_back(view):
    return lambda x: jax.linear_transpose(view, x)(x)[0]


def test_the_gradient_of_a_roll_is_a_roll(backend, launches):
    unroll = pulled_back(lambda x: jnp.roll(x, (2, -3), (0, 1)))
    got = assert_as_in_jax(lambda x: unroll(-x), X)
    assert (got == 0).any() and not np.signbit(got[got == 0]).any()  # JAX adds padded pieces
    assert [len(kernel.plans[0].loads) for kernel in launches] == [1]


def test_other_sums_of_padded_pieces_are_no_rolls(backend, launches):
    def joined(first, second):
        return pulled_back(lambda x: jnp.concatenate([x[first], x[second]]))

    pieces = [np.s_[2:, 1:3], np.s_[1:5, :2], np.s_[:2, 2:], np.s_[::2, 1::2], np.s_[3:, :5:2]]
    assert_as_in_jax(lambda x: [joined(*pair)(x * x) for pair in pieces], X)
    assert launches


def test_a_padded_edge_does_not_have_costly_work_repeated():
    def f(x):
        y = jnp.sin(jnp.exp(x)) * jnp.tanh(x)
        return jnp.pad(y[:1] * 2, [(0, 4095), (0, 0)]) + sum(jnp.roll(y, n, 0) for n in (-1, 0, 1))

    assert sum(kernel.plan.count("= sin") for kernel in kernels_of(f, array(4096, 4096))) == 1


def test_an_empty_slice_is_an_array_like_any_other(backend, launches):
    def step(row, x):
        return jnp.roll(row, 0, 1) + x, None

    assert_as_in_jax(lambda x: ((x * 2)[:0], lax.scan(step, x, x)[0], x[:0].sum(0)), X)
    assert any(plan.loops for kernel in launches for plan in kernel.plans)


def test_nothing_is_computed_for_the_empty_pieces_of_a_pad(backend, launches):
    def f(x):
        return jnp.pad(x * x, [(2, 2), (0, 0)], "edge") + 1

    assert_as_in_jax(f, X)
    assert [len(kernel.outputs) for kernel in launches] == [1] and not reasons_of(f, X)


def test_gathers_follow_jax_s_rules_out_of_range(backend, launches):
    def f(x, ids):
        rows = [x.at[ids].get(mode=mode) for mode in ("clip", "fill")]
        picked = jnp.take_along_axis(x, ids[:6, None], 1)
        counts = x.astype(jnp.int32).at[ids, ids[::-1]].get(mode="fill", fill_value=-7)
        return [y * 2 for y in (*rows, picked, counts)]

    assert_as_in_jax(f, X, WILD)
    assert [len(kernel.outputs) for kernel in launches] == [4]


def test_windows_are_clamped_and_scatters_dropped(backend, launches):
    def f(x, i):
        window = lax.dynamic_slice(x, (i, i), (2, 3))
        written = lax.dynamic_update_slice(jnp.zeros((6, 8)), window, (i, i))
        return window + 1, written + x, jnp.zeros((6, 8)).at[i].add(x[0]) - x

    assert_as_in_jax(jax.vmap(f, (None, 0)), X, WILD)
    assert launches


def test_an_index_narrower_than_its_table(backend, launches):
    ids = np.array([-128, -1, 0, 127], np.int8)
    dims = lax.GatherDimensionNumbers((), (0,), (0,))

    def f(table, ids):
        return lax.gather(table, ids[:, None], dims, (1,), mode="clip") + 1

    got = jaxfuse.fuse(f)(np.arange(300, dtype=np.float32), ids)
    np.testing.assert_array_equal(got, [1, 1, 1, 128])
    assert launches


def test_index_arithmetic_wraps_as_its_dtype_does(backend, launches):
    def f(x):
        counted = lax.iota(jnp.int8, 300)
        return (
            x + (counted * 3 > 0) + lax.div(counted, jnp.int8(7)) + (lax.iota(jnp.uint8, 300) - 5)
        )

    assert_as_in_jax(f, whole_numbers(300))
    assert len(launches) == 1


def test_random_bits_are_jax_s(backend, launches):
    def f(key, seed):
        a, b = jax.random.split(jax.random.fold_in(key, seed))
        bits = [jax.random.bits(a, (3, 5), dtype) for dtype in (jnp.uint8, jnp.uint16, jnp.uint32)]
        raw = jax.random.split(jax.random.PRNGKey(seed), 3)
        draws = jax.random.uniform(b, (7,)), jax.random.bernoulli(raw[2], 0.3, (4, 4))
        return bits, draws, raw

    assert_as_in_jax(f, jax.random.key(3), -5)
    assert "threefry" in {op.name for kernel in launches for op in kernel.ops}


def test_wide_random_bits_and_normals(backend, launches):
    def f(key):
        return jax.random.bits(key, (9,), jnp.uint64) >> 20, jax.random.normal(key, (9,), "float32")

    with jax.enable_x64():
        assert_as_in_jax(f, jax.random.key(2**40 + 1), rtol=1e-6)
    assert len(launches) == 1


def test_a_dropout_mask_never_reaches_memory():
    def dropout(key, x):
        return jnp.where(jax.random.bernoulli(key, 0.9, x.shape), x / 0.9, 0)

    (kernel,) = kernels_of(dropout, jax.random.key(0), array(512, 1024))
    assert kernel.results == ("float32[512,1024]",)


@pytest.mark.parametrize("impl", ["rbg", "unsafe_rbg"])
def test_other_generators_stay_with_xla(impl):
    reasons = reasons_of(lambda key: jax.random.bits(key, (64,)), jax.random.key(0, impl=impl))
    assert "kernels do not handle" in reasons["random_bits"]


def test_a_transposed_scalar_is_a_view(launches):
    def scaled(x):
        total = lax.transpose_p.bind((x * x).sum(), permutation=())
        return lax.dot_general(total, x, (((), ()), ((), ())))

    assert_as_in_jax(scaled, whole_numbers(4, 4))
    assert launches
