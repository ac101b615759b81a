"""Which kernels pay between XLA's operations, and which would cut its fusions apart."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import lax, nn

import jaxfuse
from benchmarks import workloads
from common import array
from planner.helpers import assert_as_in_jax, kernels_of, reasons_of, whole_numbers

bf16 = jnp.bfloat16


def gated(x, gate, up):
    return nn.sigmoid(x @ gate) * jnp.tanh(x @ up)


def example_norms(a, b):
    return jnp.sum(jnp.einsum("bi,bj->bij", a, b) ** 2, (1, 2))


def cluster_sums(scores, x):
    return jnp.exp(-scores).T @ x


def attention(q, k, v):
    return nn.softmax(q @ k.mT) @ v


@pytest.mark.parametrize(
    ("function", "shapes", "primitive"),
    [
        (gated, [(65536, 64), (64, 64), (64, 64)], "logistic"),  # merged, and then sliced apart
        (example_norms, [(512, 300), (512, 256)], "reduce_sum"),  # a broadcast multiplication
        (cluster_sums, [(100_000, 100), (100_000, 64)], "exp"),  # padded, to be split
        (lambda v, w, h: v / (w @ h), [(6000, 3000), (6000, 40), (40, 3000)], "div"),  # thin
        (attention, [(64, 1024, 64)] * 3, "exp"),
    ],
)
def test_what_xla_fuses_with_a_product_stays_with_it(function, shapes, primitive):
    args = [array(*shape) for shape in shapes]
    assert not kernels_of(function, *args)
    assert "fuses it with the dot_general" in reasons_of(function, *args)[primitive]


def test_one_cheap_pass_in_a_loop_of_xlas_gains_nothing():
    def settle(x, w):
        return lax.fori_loop(0, 20, lambda _, z: 0.5 * z + jnp.tanh(z @ w + x), x)

    assert "as few passes" in reasons_of(settle, array(2048, 1024), array(1024, 1024))["tanh"]


def test_costly_arithmetic_between_large_products_is_a_kernel():
    shapes = (8192, 1024), (1024, 4096), (4096, 1024)
    mlp = lambda x, up, down: nn.gelu(x @ up) @ down
    assert len(kernels_of(mlp, *(array(*shape, dtype=bf16) for shape in shapes))) == 1


def test_passes_that_are_saved_outweigh_a_barrier():
    gradient = jax.grad(lambda *qkv: attention(*qkv).sum(), (0, 1, 2))
    reasons = reasons_of(gradient, *[array(64, 1024, 64)] * 3)
    assert not {"exp", "reduce_max", "div"} & reasons.keys()


def test_updates_after_products_pay_by_sharing_a_launch():
    def step(xs, ws, moments):
        return [jnp.sqrt(m * m + (x @ w) ** 2) for x, w, m in zip(xs, ws, moments)]

    (kernel,) = kernels_of(step, *[[array(8, 8)] * 40] * 3)
    assert len(kernel.results) == 40


def test_a_call_that_waits_for_the_host_keeps_its_kernels():
    assert kernels_of(gated, array(64, 8), array(8, 8), array(8, 8))


@pytest.mark.parametrize(("layers", "kernels"), [(1, 1), (2, 2), (6, 2)])
def test_such_a_call_keeps_only_so_many_that_the_host_does_not_notice(layers, kernels):
    def mlp(x, ws):
        return functools.reduce(lambda x, w: nn.gelu(x @ w), ws, x)

    assert len(kernels_of(mlp, array(64, 8), [array(8, 8)] * layers)) == kernels


def test_the_layout_of_a_convolution_reaches_all_readers_of_a_product():
    def residual(x, filters, w):
        h = jnp.einsum("bct,cd->bdt", lax.conv(x, filters, (1,), "SAME"), w)
        return lax.conv(x + h, filters, (1,), "SAME"), nn.log_softmax(h, 1)

    reasons = reasons_of(residual, array(8, 96, 4001), array(96, 96, 3), array(96, 96))
    assert "around a convolution" in reasons["exp"]


@pytest.mark.parametrize(
    ("shape", "kernels"), [((512, 1024), 1), ((2048, 1024), 2), ((512, 1001), 2), ((1024, 256), 2)]
)
def test_short_columns_are_not_worth_a_second_launch(shape, kernels):
    assert len(kernels_of(lambda x: jnp.tanh(x).sum(0), array(*shape))) == kernels


@pytest.mark.parametrize(
    ("shape", "is_split"),
    [((256, 500_000), False), ((256, 1 << 20), True), ((2000, 1 << 20), True)],
)
def test_rows_that_outgrow_the_cache_are_split_however_many(shape, is_split):
    assert (len(kernels_of(nn.softmax, array(*shape))) > 1) == is_split


def test_groups_that_repeat_the_same_work_go_the_same_way():
    (forces,) = workloads.select(["neighbour_list_forces"])
    in_kernels = any("erfc" in kernel.ops for kernel in kernels_of(forces.fn, *forces.shapes()))
    assert in_kernels != ("erfc" in reasons_of(forces.fn, *forces.shapes()))


def test_a_norm_that_transposes_leaves_that_to_a_kernel_with_tiles():
    norm = lambda x: nn.standardize(x.transpose(0, 2, 1))
    assert len(kernels_of(norm, array(64, 96, 3136))) == 2
    assert len(kernels_of(lambda x: nn.standardize(x, 1), array(64, 96, 3136))) == 1


def test_levels_of_a_tree_are_stored_where_recomputing_would_read_more():
    (scan,) = workloads.select(["associative_recurrence"])
    assert len(kernels_of(scan.fn, *scan.shapes())) <= 10


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x: x.reshape(64, 56, 2, 56, 2, 64).max((2, 4)), [(64, 112, 112, 64)]),
        (lambda table, at: table[at.astype(int)].sum(1), [(100_000, 64), (32768, 20)]),
    ],
)
def test_channels_that_lie_side_by_side_are_loaded_together(function, shapes):
    assert kernels_of(function, *(array(*shape) for shape in shapes))[-1].launch.vector_width == 4


def test_a_loop_stores_its_results_as_the_product_after_it_reads_them():
    between = lambda x, w: jnp.cumsum(x @ w, 1) @ w
    (kernel,) = kernels_of(between, array(16, 2048, 256), array(256, 256))
    assert kernel.results == ("float32[16,2048,256]",)


@pytest.mark.jax_facing
def test_a_product_of_symbolic_size_is_not_weighed():
    (rows,) = jax.export.symbolic_shape("rows")
    layer = lambda x, w, b: (x @ w, jnp.tanh(b) * b)
    assert len(kernels_of(layer, array(rows, 64), array(64, 64), array(64))) == 1


@pytest.mark.jax_facing
def test_repeated_work_is_done_once(backend, launches):
    def twice(x, w):
        return jnp.abs(x * x - x) @ w, jnp.abs(x * x - x) @ w

    args = whole_numbers(6, 8), whole_numbers(8, 8)
    left = jaxfuse.explain(twice, *args).left_to_xla
    assert [each.primitive for each in left].count("dot_general") == 1
    assert_as_in_jax(lambda x, w: [y / (2 + x * x) ** 0 for y in twice(x, w)], *args)
    assert launches


@pytest.mark.jax_facing
def test_work_under_other_settings_is_not_merged(launches):
    def keys(x):
        key = jax.random.key(0, impl="rbg")
        with jax.threefry_partitionable(False):
            legacy = jax.random.split(key)
        return *map(jax.random.key_data, (legacy, jax.random.split(key))), x * x + x

    assert_as_in_jax(keys, whole_numbers(4, 4))
    assert launches


def test_work_that_only_looks_alike_is_not_merged(backend, launches):
    def signs(x):
        halves = x[:2] + 1, x[2:] + 1
        return jnp.signbit(x * 0.0), jnp.signbit(x * -0.0), *halves, x.sum(0), x.sum(1)

    assert_as_in_jax(signs, whole_numbers(4, 4))
    assert launches


@pytest.mark.parametrize(("dtype", "stays"), [(jnp.uint8, True), (jnp.float32, False)])
def test_a_count_of_bytes_stays_with_the_scatter_that_it_indexes(dtype, stays):
    def compacted(x):
        places = jnp.where(x > 0, jnp.cumsum(x > 0) - 1, len(x))
        return jnp.zeros_like(x).at[places].set(x, mode="drop")

    reasons = reasons_of(jax.vmap(compacted), jax.ShapeDtypeStruct((4096, 2003), dtype))
    assert ("into the scatter" in reasons.get("cumsum", "")) == stays
