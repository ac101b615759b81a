"""Reductions: their edge values, and what stays out of memory around them."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxfuse
from common import array
from jaxfuse.planner.partition import materialize
from jaxfuse.planner.rewrite import marginals
from jaxfuse.reference.interpreter import run_kernel
from planner.helpers import assert_as_in_jax, kernels_of, reasons_of, whole_numbers

pytestmark = pytest.mark.jax_facing

inf, nan = np.inf, np.nan
EDGES = np.array(
    [
        [1, 3, 3, -2, -2],
        [-inf] * 5,
        [inf] * 5,
        [0, nan, inf, nan, -inf],
        [-0.0, 0.0, -0.0, 0.0, -0.0],
        [inf, 1, -inf, 1, 1],
    ],
    np.float32,
)


@pytest.fixture(params=[1, 3], ids=["whole", "in parts"])
def parts(request, monkeypatch):
    monkeypatch.setattr(
        materialize, "partials_for", lambda r, *_: request.param if r.has_one_pass else 1
    )


def every_reduction(x):
    return [f(x, -1) for f in (jnp.sum, jnp.prod, jnp.max, jnp.min, jnp.argmax, jnp.argmin)]


@pytest.mark.filterwarnings("error")  # JAX warns where it would narrow the parts of an argmax
def test_nan_infinities_and_ties(backend, launches, parts):
    arrays = EDGES, EDGES.astype(jnp.bfloat16), EDGES.T.copy()
    assert_as_in_jax(lambda xs: [every_reduction(x) for x in xs], arrays)
    assert launches


def test_ties_among_wide_values_and_integers(backend, launches):
    extremes = np.array([[-(2**31), 2**31 - 1, 2**31 - 1, -(2**31)]], np.int32)
    arrays = EDGES.astype(np.float64), extremes, extremes.view(np.uint32), extremes > 0
    with jax.enable_x64():
        assert_as_in_jax(lambda xs: [(x.argmax(-1), x.argmin(-1), x.max(-1)) for x in xs], arrays)
    assert launches


def test_softmax_of_masked_rows(backend, launches):
    assert_as_in_jax(lambda x: (jax.nn.softmax(x), jax.nn.logsumexp(x, -1)), EDGES, rtol=1e-6)
    assert len(launches) == 1


def test_a_sum_of_negative_zeros_is_positive(backend, launches, parts):
    total = jaxfuse.fuse(lambda x: (-x).sum(-1))(np.zeros((2, 4), np.float32))
    assert launches and not np.signbit(total).any()


def test_a_sum_that_is_unrolled_has_no_negative_zero_either(backend, launches):
    def pairs(x):
        return (x[:, None] * -x).sum(-1)

    def in_a_loop(x):
        return lax.fori_loop(0, 3, lambda _, row: x[:, 0] * (-row[:, None] * x).sum(-1), x[:, 0])

    for function in (pairs, in_a_loop):
        assert not np.signbit(jaxfuse.fuse(function)(np.zeros((16, 3), np.float32))).any()
    assert len(launches) == 2 and not any(k.plans[0].reductions for k in launches)


def test_distances_between_all_pairs_never_reach_memory(backend, launches):
    def nearest(points, centres):
        return jnp.abs(points[:, None] - centres).sum(-1).argmin(-1)

    assert_as_in_jax(nearest, whole_numbers(40, 5), whole_numbers(33, 5))
    assert [[buffer.shape for buffer in kernel.outputs] for kernel in launches] == [[(40,)]]


def pooled_columns(x):
    return x.reshape(6, 5, 2, 8).max(2)


def pooled_rows(x):
    return x.reshape(3, 2, 5, 8).sum(1)


def test_pooling_one_axis_after_the_other_is_one_kernel(backend, launches):
    assert_as_in_jax(lambda x: pooled_rows(pooled_columns(x) / 2), whole_numbers(6, 10, 8))
    assert [[buffer.shape for buffer in kernel.outputs] for kernel in launches] == [[(3, 5, 8)]]


def test_a_short_reduction_with_another_use_is_computed_once():
    def both(x):
        half = pooled_columns(x)
        return pooled_rows(half), jnp.tanh(half)

    kernels = kernels_of(both, array(6, 10, 8))
    assert sum("reduce_max" in kernel.ops for kernel in kernels) == 1
    assert not any("= max" in kernel.plan for kernel in kernels)


def test_a_short_reduction_stays_with_others_that_read_its_array():
    kernels = kernels_of(lambda x: (x.sum(-1).max(-1), x.max(-1)), array(512, 4, 4))
    assert sum("float32[512,4,4]" in kernel.operands for kernel in kernels) == 1


def test_pooling_over_and_over_keeps_the_patch_of_a_thread_small(launches):
    def halved(x):
        for _ in range(9):
            x = x.reshape(-1, 2).sum(-1)
        return x

    assert_as_in_jax(halved, whole_numbers(1024))
    assert [len(kernel.plans[0].loads) for kernel in launches] == [4, 32]


def smoothed(xs):
    return lax.scan(lambda state, x: (jnp.tanh(state + x),) * 2, xs[0], xs)[1]


def aggregated(features, neighbours):
    near = features[neighbours]
    return jnp.concatenate([near.sum(1), (near - near.max(1, keepdims=True)).min(1)], -1)


def test_short_reductions_with_many_results_join_their_user(backend, launches):
    neighbours = np.random.default_rng(0).integers(0, 50, (4300, 5), np.int32)
    assert_as_in_jax(aggregated, whole_numbers(50, 64), neighbours)
    assert [[buffer.shape for buffer in kernel.outputs] for kernel in launches] == [[(4300, 128)]]


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        pytest.param(lambda x: jnp.tile(x.sum(0), 2), (12, 1000), id="few results"),
        pytest.param(lambda x: jnp.pad(x.sum(1), 1), (1 << 20, 32), id="terms side by side"),
        pytest.param(lambda x: x.sum(0).max(), (12, 1 << 20), id="a split user"),
        pytest.param(lambda x: smoothed(jnp.exp(x).sum(0)), (32, 4096, 128), id="a loop"),
        pytest.param(lambda x: x.sum(0).max(1), (12, 128, 4096), id="a user with few rows"),
    ],
)
def test_other_short_reductions_keep_their_own_threads(function, shape):
    assert "reduce_add" in kernels_of(function, array(*shape))[0].ops


def test_reductions_over_the_same_pairs_share_one_sweep(backend, launches):
    def nearest(a, b):
        gaps = jnp.abs(a[:, None] - b)
        return gaps.argmin(1), gaps.min(1)

    assert_as_in_jax(nearest, whole_numbers(40), whole_numbers(70))
    assert [len(kernel.plans) for kernel in launches] == [1]


def test_cheap_indices_are_not_stored():
    def bag(table, cell):
        return table[(cell[:, None] * 31 + jnp.arange(8) * 1009) % len(table)].sum(1)

    assert len(kernels_of(bag, array(100_003, 4), array(1 << 21, dtype=np.int32))) == 1


def test_a_gather_from_a_scalar(backend, launches):
    gradient = jax.grad(lambda y, x: x.at[...].add(y) * y)
    assert_as_in_jax(lambda v: gradient(v[0], v[1]) * v, whole_numbers(40))
    assert launches


def test_arithmetic_that_is_used_twice_counts_once_before_a_loop():
    def squared_and_smoothed(x):
        for _ in range(8):
            x = x * x + x
        return smoothed(x)

    assert len(kernels_of(squared_and_smoothed, array(64, 4096))) == 1


def test_costly_work_is_stored_before_it_is_widened():
    kernels = kernels_of(
        lambda z, h: z / (jnp.abs(h) ** 2 + 0.1),
        array(1 << 18, 73, dtype=np.complex64),
        array(73, dtype=np.complex64),
    )
    assert kernels[0].results == ("float32[73]",)


def test_a_large_array_of_pairs_that_is_read_often_is_stored():
    def concordance(x):
        signs = jnp.sign(x[:, :, None] - x[:, None]).astype(jnp.int8)
        return (signs[:, None] * signs).sum((2, 3))

    assert kernels_of(concordance, array(12, 2003))[0].results == ("int8[12,2003,2003]",)
    assert len(kernels_of(concordance, array(12, 40))) == 1


def test_empty_rows_give_the_identity():
    def f(x, y):
        return x.sum(-1) + y, x.prod(-1) * y, jnp.max(x, -1, initial=-inf), (x > 0).all(-1)

    assert_as_in_jax(f, np.zeros((3, 0), np.float32), whole_numbers(3))
    assert "empty" in reasons_of(f, array(3, 0), array(3))["reduce_sum"]


def test_narrow_floats_accumulate_in_float32(backend, launches, parts):
    total = jaxfuse.fuse(lambda x: lax.reduce_sum(x, (0,)))(np.ones(2048, jnp.bfloat16))
    assert launches and total == 2048


def test_reductions_in_different_numbers_of_parts(backend, launches, monkeypatch):
    monkeypatch.setattr(
        materialize, "partials_for", lambda r, *_: 2 if r.node.kind == "reduce_sum" else 3
    )
    assert_as_in_jax(lambda x: (x.sum(0), x.max(0)), whole_numbers(40, 6))
    assert [plan.partials for plan in launches[0].plans] == [2, 3]


def test_a_long_sum_over_many_arrays_gets_more_blocks():
    def blocks(arrays):
        first, _ = kernels_of(lambda *xs: sum(map(jnp.sin, xs)).sum(), *[array(1 << 17)] * arrays)
        return first.launch.grid

    assert blocks(1) == blocks(3) < blocks(12)


def test_a_mean_that_a_variance_finds_again_is_found_once():
    first, *_ = kernels_of(lambda x: (x - x.mean(0)) / x.std(0), array(16384, 4096))
    assert len(first.results) == 1


@pytest.mark.parametrize(("columns", "kernels"), [(48, 1), (49, 2)])
def test_long_odd_columns_are_written_by_a_kernel_of_their_own(columns, kernels):
    x = array(2048, 512, columns)
    assert len(kernels_of(lambda x: x - x.max(1, keepdims=True), x)) == kernels


def test_dependent_reductions_are_one_kernel():
    def normalized_softmax(x):
        centred = x - x.mean(-1, keepdims=True)
        return jax.nn.softmax(centred * lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True)))

    (kernel,) = kernels_of(normalized_softmax, array(4096, 1024))
    assert kernel.operands == kernel.results == ("float32[4096,1024]",)


def _by_one_hot(logits, labels):
    return -(jax.nn.log_softmax(logits) * jax.nn.one_hot(labels, logits.shape[-1])).sum(-1)


def _by_gather(logits, labels):
    return jax.nn.logsumexp(logits, -1) - jnp.take_along_axis(logits, labels[:, None], -1)[:, 0]


def _by_gather_of_log_softmax(logits, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], -1)[:, 0]


@pytest.mark.parametrize("loss", [_by_one_hot, _by_gather, _by_gather_of_log_softmax])
def test_labels_never_reach_memory_as_a_matrix(loss, launches):
    def with_gradient(logits, labels):
        return jax.value_and_grad(lambda x: loss(x, labels).sum())(logits)

    args, matrix = (array(4096, 1000), array(4096, dtype=np.int32)), "[4096,1000]"
    for function, written in ((loss, 0), (with_gradient, 1)):
        kernels = kernels_of(function, *args)
        assert sum(matrix in result for kernel in kernels for result in kernel.results) == written
    assert len(kernels_of(loss, *args)) == 1
    assert_as_in_jax(with_gradient, whole_numbers(5, 7), np.arange(5), rtol=1e-5)
    assert launches


def test_a_causal_mask_never_reaches_memory():
    def attention_weights(scores):
        return jax.nn.softmax(jnp.where(jnp.tril(jnp.ones(scores.shape[-2:], bool)), scores, -inf))

    (kernel,) = kernels_of(attention_weights, array(8, 512, 512))
    assert kernel.operands == kernel.results == ("float32[8,512,512]",)


def test_a_norm_s_backward_pass_reads_its_data_once():
    def rms_norm(x, weight):
        return x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1) * weight

    def backward(x, weight, cotangent):
        return jax.vjp(rms_norm, x, weight)[1](cotangent)

    x = array(8192, 1024)
    sweep, finish = kernels_of(backward, x, array(1024), x)
    assert "float32[8192,1024]" in sweep.results
    assert "float32[8192,1024]" not in finish.operands


def test_a_global_norm_takes_a_few_launches_for_any_number_of_leaves(backend, launches):
    def clipped(gradients):
        return optax.clip_by_global_norm(1.0).update(gradients, optax.EmptyState())[0]

    counts = [len(kernels_of(clipped, [array(256, 256 + n) for n in range(k)])) for k in (3, 20)]
    assert counts[0] == counts[1] <= 4
    assert_as_in_jax(clipped, [whole_numbers(3, 4), whole_numbers(50), whole_numbers()], rtol=1e-6)
    assert launches


@pytest.mark.parametrize("finish", [lambda y: y, lambda y: y.sum(-1), lambda y: y.sum()])
def test_the_numpy_path_needs_little_memory_beyond_its_results(launches, finish):
    def f(x):
        for _ in range(20):
            x = abs(x) - 1
        return finish(x)

    x = np.ones((2048, 2048), np.float32)
    with jax.default_device(jax.devices("cpu")[0]):
        jax.jit(jaxfuse.fuse(f)).lower(x)
    tracemalloc.start()
    results = run_kernel(launches[0], [x])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak - sum(result.nbytes for result in results) < 2 * x.nbytes  # not 40 times


@pytest.mark.parametrize("name", ["sum", "max", "any"])
def test_a_total_is_found_from_the_smallest_marginal(backend, launches, monkeypatch, name):
    def totals(x):
        return [getattr(x, name)(axes) for axes in (None, 1, (0, 1), (1, 2))]

    reads = [
        kernel.operands for kernel in kernels_of(lambda x: totals(x)[::3], array(64, 512, 1024))
    ]
    assert sum("float32[64,512,1024]" in operands for operands in reads) == 1
    monkeypatch.setattr(marginals, "_saves_a_pass", lambda *_: True)
    assert_as_in_jax(totals, whole_numbers(3, 50, 7))
    assert launches


def test_a_total_is_not_found_from_a_rounded_marginal(backend, launches, monkeypatch):
    monkeypatch.setattr(marginals, "_saves_a_pass", lambda *_: True)
    x = jnp.array([[256, 1], [-256, 0]], jnp.bfloat16)
    _, total = jaxfuse.fuse(lambda x: (lax.reduce_sum(x, (1,)), lax.reduce_sum(x, (0, 1))))(x)
    assert total == 1 and launches
