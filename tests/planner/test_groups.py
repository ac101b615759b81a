"""What shares a kernel, what shares a launch, and what is left to XLA and why."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback
from jax.scipy.ndimage import map_coordinates

import jaxfuse
from benchmarks import planning
from common import array
from jaxfuse.planner import limits, program
from jaxfuse.planner.setting import Setting, Target
from planner.helpers import assert_as_in_jax, kernels_of, reasons_of, whole_numbers

pytestmark = pytest.mark.jax_facing

X = array(512, 1024)


def test_a_chain_with_several_results_is_one_kernel():
    def f(x, bias):
        y = jnp.tanh(x + bias)
        return y * 2, (y > 0).astype(jnp.int8), jnp.exp(bias)

    report = jaxfuse.explain(f, X, array(1024))
    assert [len(kernel.results) for kernel in report.kernels] == [3]
    assert not report.left_to_xla


def test_a_path_through_xla_keeps_two_groups_apart(backend, launches):
    def f(x):
        y = x * x - 3
        return y * jnp.sort(y) + x

    assert_as_in_jax(f, whole_numbers(4, 9))
    assert len(launches) == 2


@pytest.mark.usefixtures("brief")
def test_groups_that_are_each_legal_make_no_cycle_together(backend, launches):
    def f(x, y):
        a, b = x * x + 1, y * y - 1
        return a * jnp.sort(b) + x, b * jnp.sort(a) + y

    assert_as_in_jax(f, whole_numbers(4, 9), whole_numbers(4, 9, seed=1))
    assert len(launches) == 3  # one result joins its factor, and then the other cannot


def test_effects_keep_their_order_when_data_would_allow_another(launches):
    seen = []

    def note(label, x):
        io_callback(lambda _: seen.append(label), None, x, ordered=True)

    def f(x):
        note("deep", jnp.sin(jnp.sort(jnp.cos(x) * 2)) + 1)
        note("shallow", x)
        note("between", jnp.exp(x) + 1)

    jaxfuse.fuse(f)(whole_numbers(16))
    jax.effects_barrier()
    assert seen == ["deep", "shallow", "between"]
    assert launches


def test_independent_chains_share_a_launch(backend, launches):
    arrays = [whole_numbers(*shape) for shape in [(3,), (40, 9), (), (7, 1, 2), (300,)]]
    assert_as_in_jax(lambda xs: [x * x - 2 for x in xs], arrays)
    assert [len(kernel.plans) for kernel in launches] == [5]


def test_leaves_with_the_same_arithmetic_share_their_code():
    def functions(count):
        leaves = [array(64 + n, 128) for n in range(count)]
        (kernel,) = kernels_of(lambda xs: [jnp.sqrt(x) + 1 for x in xs], leaves)
        return kernel.source.count("jf::fast_sqrt")

    assert 0 < functions(4) == functions(40)


def test_a_launch_takes_only_so_many_pointers():
    count = limits.KERNEL_BUFFERS // 2 + 10
    kernels = kernels_of(lambda xs: [lax.neg(x) for x in xs], [array(8)] * count)
    pointers = [len(kernel.operands) + len(kernel.results) for kernel in kernels]
    assert pointers == [limits.KERNEL_BUFFERS, 20]


def test_a_sum_of_very_many_operands_is_split(launches):
    assert_as_in_jax(sum, [whole_numbers(5, seed=n) for n in range(2 * limits.PLAN_BUFFERS)])
    reads = [len(plan.inputs) for kernel in launches for plan in kernel.plans]
    assert len(reads) > 1 and max(reads) <= limits.PLAN_BUFFERS


def test_a_very_long_chain_is_split_without_recursion(launches):
    def f(x):
        for n in range(1500):
            x = lax.add(lax.bitwise_xor(x, np.int32(n)), np.int32(3))
        return x

    x = expected = whole_numbers(5, dtype=np.int32)
    for n in range(1500):
        expected = (expected ^ n) + 3
    np.testing.assert_array_equal(jaxfuse.fuse(f)(x), expected)
    sizes = [len(plan.values) for kernel in launches for plan in kernel.plans]
    assert len(sizes) > 1 and max(sizes) <= 2 * limits.PLAN_VALUES


@pytest.mark.parametrize("shape_of_program", planning.PROGRAMS)
def test_no_plan_grows_with_the_program(shape_of_program):
    jaxpr = planning.traced(shape_of_program, 400)
    kernels = program.plan_program(jaxpr, "f", Setting(), Target(weighs_profit=False)).kernels
    plans = [plan for kernel in kernels for plan in kernel.plans]
    assert 0 < max(len(plan.values) for plan in plans) <= 2 * limits.PLAN_VALUES
    assert max(len(plan.inputs) for plan in plans) <= limits.PLAN_BUFFERS


def _shuffled(x):
    for _ in range(40):
        x = x.reshape(6, -1).T.reshape(-1)
    return x


def _hashed_index(x):
    index = jnp.arange(x.size)
    for _ in range(40):
        index = lax.rem(index * 5 + 3, 7) * 11 + lax.div(index, 3)
    return x + index


@pytest.mark.parametrize("function", [_shuffled, _hashed_index])
def test_indices_do_not_double_with_every_division(launches, function):
    x = whole_numbers(960)
    with jax.disable_jit():  # XLA takes minutes to compile these
        expected = function(jnp.asarray(x))
    np.testing.assert_array_equal(jaxfuse.fuse(function)(x), expected)
    plans = [plan for kernel in launches for plan in kernel.plans]
    weights = [affine.weight for plan in plans for affine in plan.affines]
    assert 0 < max(weights) <= 4 * limits.INDEX_WEIGHT


def test_nor_do_they_in_a_loop():
    def f(x):
        return lax.fori_loop(0, 2, lambda _, y: _shuffled(y) + 1, x)

    kernels = kernels_of(jax.vmap(f), array(100, 60)) + kernels_of(f, array(960))
    assert 0 < max(len(kernel.plan) for kernel in kernels) < 200_000


def test_a_cheap_value_is_recomputed_rather_than_stored():
    def f(x):
        y = x.astype(jnp.float32) + 1
        return jnp.sin(y) * jnp.sort(jnp.cos(y))

    before, after = kernels_of(f, array(512, 1024, dtype=jnp.int8))
    assert len(before.results) == 1
    assert "int8[512,1024]" in after.operands


def test_a_costly_value_under_a_broadcast_is_computed_once():
    def f(x, angles):
        return x * jnp.exp(jnp.sin(angles) * jnp.tan(angles))

    first, second = kernels_of(f, array(1 << 14, 4096), array(4096))
    assert "sin" in first.ops and "sin" not in second.ops


def _pooled(x):
    return lax.reduce_window(x * 2 + 1, -np.inf, lax.max, (1, 3), (1, 1), "SAME")


def _convolved(x):
    return lax.conv(jnp.tanh(x), jnp.ones((8, 8, 3, 3)), (1, 1), "SAME")


def _scattered(x):
    return x.at[jnp.argsort(x[0])].add(1.0)


@pytest.mark.parametrize(
    ("function", "argument", "primitive", "reason"),
    [
        (lambda x: jnp.tanh(x @ x.T), X, "dot_general", "XLA's libraries"),
        (lambda x: jnp.sort(x) * 2, X, "sort", "sort has no kernel form"),
        (lambda x: jnp.maximum(x @ x.T, 0), X, "max", "into the matrix product"),
        (lambda x: jnp.sort(x.T), X, "transpose", "only moves"),
        (lambda x: jnp.sort(x[0, :2] * 3 + 1), array(1, 2), "mul", "a few scalars"),
        (_pooled, X, "mul", "into the reduce_window_max after it"),
        (_convolved, array(4, 8, 32, 32), "tanh", "around a convolution"),
        (_scattered, X, "scatter-add", f"more than {limits.SCATTERED} places"),
        (lambda x: x.at[3].set(1.0), X, "scatter", "in place"),
        (lambda x: x[:0] + 1, X, "add", "empty"),
        (lambda x: x.astype(jnp.int4), X, "convert_element_type", "int4"),
        (lambda x: lax.bitcast_convert_type(x, jnp.uint8), X, "bitcast_convert_type", "to uint8"),
        (lambda x: jnp.stack([x] * (limits.PIECES + 1)), array(4), "stack", "joins more than"),
        (lambda x: jax.debug.print("{}", x), X, "debug_print", "effects"),
    ],
)
def test_what_is_left_to_xla_has_a_reason(function, argument, primitive, reason):
    assert reason in reasons_of(function, argument)[primitive]


def test_what_feeds_only_scatters_and_what_they_merge_is_left_to_xla_too():
    loss = lambda image, at: jnp.sum(map_coordinates(image, list(at), order=1) ** 2)
    report = jaxfuse.explain(jax.grad(loss), array(64, 64), array(2, 5000))
    assert {result for kernel in report.kernels for result in kernel.results} == {"float32[64,64]"}


def test_a_function_that_is_only_a_chain_is_always_a_kernel():
    assert len(kernels_of(lambda x: x + 1, array())) == 1
    assert len(kernels_of(lambda x: x.T, X)) == 1


def test_a_view_that_xla_has_made_is_not_made_again(backend, launches):
    """If the sort waited for the kernel's copy of it, each would wait for the other."""

    def f(x):
        spread = jnp.broadcast_to(x, (2, 5))
        return spread, jnp.sort(spread) * spread + 1

    assert_as_in_jax(f, whole_numbers(5))
    assert [len(kernel.outputs) for kernel in launches] == [1]
