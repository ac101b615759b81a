"""Each edge case on both back ends, and the conditions that some need to show their fault."""

import faulthandler
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import emulator
import jaxfuse
from benchmarks.rivals.loops import CUDA_GRAPHS
from edge_cases import CASES


def fused(case, **options):
    # A new function each time, so that no cache keeps `launches` from seeing it lowered.
    return jax.jit(case.wrap(jaxfuse.fuse(lambda *args: case.fn(*args))), **options)


def referee(case, *args):
    host_args = jax.tree.map(lambda x: np.array(x) if isinstance(x, jax.Array) else x, args)
    if case.kind == "subnormal":
        return case.fn(*host_args)
    if case.compare != "policy":
        return jax.jit(case.wrap(case.fn))(*host_args)
    with jax.default_device(jax.devices("cpu")[0]), jax.disable_jit():
        return case.wrap(case.fn)(*jax.tree.map(jnp.asarray, host_args))


def assert_same(actual, expected, compare="exact"):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for got, want in zip(*map(jax.tree.leaves, jax.device_get((actual, expected)))):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        if not jnp.issubdtype(want.dtype, jnp.floating):
            np.testing.assert_array_equal(got, want)
            continue
        got, want = got.astype(np.float64), want.astype(np.float64)
        if compare == "close":
            np.testing.assert_allclose(got, want, rtol=1e-5)
        else:
            np.testing.assert_array_equal(got, want)
            np.testing.assert_array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]))


@pytest.mark.parametrize("name", CASES)
def test_case_matches_jax(name, backend, launches):
    case = CASES[name]
    args = case.args()
    assert_same(fused(case)(*args), referee(case, *args), case.compare)
    assert launches


def test_donated_inputs_are_reused_safely_across_blocks(backend, launches):
    case = CASES["inputs_reused_after_write"]
    a, b = np.random.default_rng(0).normal(size=(2, 20_003)).astype(np.float32)
    results = fused(case, donate_argnums=(0, 1))(jnp.array(a), jnp.array(b))
    assert_same(results, referee(case, a, b))
    assert launches


def test_sharded_rows_are_not_gathered():
    case = CASES["sharded_rows_need_no_gather"]
    rows = NamedSharding(Mesh(jax.devices("cpu")[:4], ("rows",)), PartitionSpec("rows"))
    (x,) = jax.device_get(case.args())
    with emulator.emulated() as backend:
        sharded = jax.device_put(x, rows)
        program = fused(case).lower(sharded).compile()
        assert_same(program(sharded), referee(case, x))
    assert "all-gather" not in program.as_text()
    assert [np.prod(shapes[0]) for _, shapes in backend.received] == [x.size // 4] * 4


def test_many_queued_calls_do_not_hang_on_the_cpu(launches):
    case = CASES["many_async_calls_on_cpu"]
    faulthandler.dump_traceback_later(120, exit=True, file=sys.__stderr__)
    try:
        with jax.default_device(jax.devices("cpu")[0]):
            program, args = fused(case), case.args()
            results = jax.block_until_ready([program(*args) for _ in range(200)])
            assert_same(results[-1], referee(case, *args))
    finally:
        faulthandler.cancel_dump_traceback_later()
    assert launches


def test_retracing_gives_the_same_kernel_and_target():
    case = CASES["retrace_reuses_kernel"]
    args = jax.device_get(case.args())
    with emulator.emulated():
        programs = {fused(case).lower(*args).as_text() for _ in range(100)}
    (text,) = programs
    assert text.count("custom_call @jaxfuse") == 1


@pytest.mark.gpu
def test_output_past_int32_range(launches):
    case = CASES["output_past_int32_range"]
    col, row = case.big_args()
    result = fused(case)(col, row)
    assert result.size > 2**31
    assert_same(result[-1], referee(case, col[-1:], row)[0])
    assert jax.jit(lambda got, *args: jnp.all(got == case.fn(*args)))(result, col, row)
    assert launches


@pytest.mark.gpu
def test_first_launch_may_be_captured_in_a_cuda_graph(launches):
    case = CASES["first_launch_inside_captured_loop"]
    # A constant that no other test uses keeps the kernel out of every cache.
    fn = lambda x: case.fn(x) + 0.8125
    program = jax.jit(case.wrap(jaxfuse.fuse(fn)), compiler_options=CUDA_GRAPHS)
    inputs = [case.args()[0] + shift for shift in range(4)]
    assert_same([program(x) for x in inputs], [jax.jit(case.wrap(fn))(x) for x in inputs])
    assert launches
