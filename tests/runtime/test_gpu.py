"""The launcher on a real driver."""

import ctypes
import dataclasses
import gc
import resource
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxfuse
from common import run_python
from jaxfuse import compat, runtime
from jaxfuse.ir.device_code import DeviceCode
from jaxfuse.ir.device_limits import SHARED_KIB, usual_limits
from jaxfuse.runtime import ffi, limits
from runtime.kernels import (
    FIELD,
    RELAY_THREADS,
    SAVED_GRID,
    SAVED_LOOP,
    SAVED_PROGRAM,
    axpy_code,
    heat,
    launch,
    relay,
    relayed,
)

pytestmark = pytest.mark.gpu

X = np.arange(256, dtype=np.float32)
GRAPHS = {
    "xla_gpu_enable_command_buffer": "FUSION,CUSTOM_CALL",
    "xla_gpu_graph_min_graph_size": 1,
}


def axpy(factor, **options):
    return jax.jit(lambda x, y: launch(axpy_code(factor), x, y, **options))


def test_a_whole_gpu_has_the_usual_limits():
    gpu = runtime.target()
    if gpu.arch not in SHARED_KIB or "MIG" in jax.local_devices()[0].device_kind:
        pytest.skip("needs a whole GPU that is listed")
    assert gpu.reported._replace(pointers=0) == usual_limits(gpu.arch)._replace(pointers=0)


def test_a_kernel_runs_on_each_device():
    for device in jax.local_devices():
        x = jax.device_put(X, device)
        np.testing.assert_array_equal(axpy(2)(x, x), 3 * X)
        np.testing.assert_array_equal(axpy(2, aliases={0: 0})(x, x), 3 * X)


def test_a_cold_kernel_loads_while_a_graph_is_captured(tmp_path):
    def chain(x):
        total = x
        for factor in (101, 102, 103):
            total = launch(axpy_code(factor), total, x) + 1
        return total

    options = GRAPHS | {"xla_dump_to": str(tmp_path)}
    compiled = jax.jit(chain).lower(X).compile(options)
    inputs = [jnp.asarray(X + i) for i in range(5)]  # new addresses update the graph
    for i, x in enumerate(inputs):
        np.testing.assert_array_equal(compiled(x), 307 * (X + i) + 3)
    thunks = "".join(path.read_text() for path in tmp_path.glob("*thunk_sequence*"))
    assert "commandbuffer" in thunks.lower().replace("_", "")


@pytest.mark.parametrize("options", [{}, GRAPHS], ids=["stream", "graph"])
def test_a_struct_of_1501_pointers(options):
    source = """
    struct Buffers { const float* in[1500]; float* out; };
    extern "C" __global__ void total(const __grid_constant__ Buffers b) {
      float sum = 0;
      for (int i = 0; i < 1500; ++i) sum += (i + 1) * b.in[i][threadIdx.x];
      b.out[threadIdx.x] = sum;
    }"""
    code, odd = DeviceCode("total", source, (), (1, 1, 1), (256, 1, 1)), np.arange(1500) % 2
    total = jax.jit(lambda *pair: launch(code, *(pair[i] for i in odd)))
    pair = (0 * X, X % 2)
    expected = X % 2 * (odd @ np.arange(1, 1501))
    np.testing.assert_array_equal(total.lower(*pair).compile(options)(*pair), expected)


@pytest.mark.parametrize("commands", ["", "FUSION,CUSTOM_CALL"], ids=["stream", "graph"])
def test_a_chain_of_kernels_follows_its_buffers_and_keeps_its_order(commands):
    """Each kernel reads what other blocks of the one before wrote, and may start early."""
    step = lambda x: (x[::-1] * 3 + jnp.roll(x, 1001)) % 8191

    def chain(step):
        def run(x):
            for i in range(30):
                x = lax.optimization_barrier(step(x) if i % 4 else x[::-1] + 1)
            return x

        return jax.jit(run, compiler_options={"xla_gpu_enable_command_buffer": commands})

    for size in (2048, 1 << 22):
        inputs = [jnp.arange(size, dtype=np.int32) + i for i in range(40)]
        before, fused = ffi.recorded_launches(), chain(jaxfuse.fuse(step))
        results, plain = [fused(x) for x in inputs], chain(step)
        assert all(jnp.array_equal(y, plain(x)) for x, y in zip(inputs, results))
        assert (ffi.recorded_launches() > before) == (compat.HAS_RECORD_STAGE and bool(commands))


@pytest.mark.skipif(not compat.HAS_RECORD_STAGE, reason="only recorded nodes are counted")
def test_two_kernels_make_a_graph():
    """XLA records a graph only on an executable's second run."""
    total, x, before = jaxfuse.fuse(jnp.sum), jnp.ones(1 << 20), ffi.recorded_launches()
    assert [float(total(x)) for _ in range(3)] == [1 << 20] * 3
    assert ffi.recorded_launches() >= before + 2


@pytest.mark.parametrize("unrolls", [False, True])
def test_nodes_in_a_loop_of_the_graph_follow_their_buffers(unrolls):
    def loop(x, y):
        return lax.fori_loop(0, 5, lambda _, x: launch(axpy_code(), x, y) + 1, x)

    options = GRAPHS | {
        "xla_gpu_enable_command_buffer": "FUSION,CUSTOM_CALL,WHILE",
        "xla_gpu_command_buffer_unroll_loops": unrolls,
    }
    compiled = jax.jit(loop).lower(X, X).compile(options)
    inputs = [jnp.asarray(X + i) for i in range(5)]
    results = [compiled(x, x) for x in inputs]
    np.testing.assert_array_equal(results, 11 * np.array(inputs) + 5)


@pytest.mark.parametrize("options", [{}, GRAPHS], ids=["stream", "graph"])
def test_more_than_48_kb_of_shared_memory(options):
    source = """
    extern "C" __global__ void flip(const float* x, float* y) {
      extern __shared__ float tile[];
      tile[threadIdx.x * 60] = x[threadIdx.x];
      __syncthreads();
      y[threadIdx.x] = tile[(255 - threadIdx.x) * 60];
    }"""
    code = DeviceCode("flip", source, (), (1, 1, 1), (256, 1, 1), shared_bytes=256 * 60 * 4)
    flip = jax.jit(lambda x: launch(code, x)).lower(X).compile(options)
    np.testing.assert_array_equal(flip(X), X[::-1])


@pytest.mark.parametrize("options", [{}, GRAPHS], ids=["stream", "graph"])
def test_clusters(options):
    if runtime.target().arch < 90:
        pytest.skip("needs compute capability 9.0")
    source = """
    extern "C" __global__ void __cluster_dims__(4, 1, 1) ranks(const float* x, float* y) {
      y[blockIdx.x] = __clusterRelativeBlockRank();
    }"""
    code = DeviceCode("ranks", source, (), (256, 1, 1), (1, 1, 1), cluster=4)
    ranks = jax.jit(lambda x: launch(code, x)).lower(X).compile(options)
    results = [ranks(X) for _ in range(3)]  # new addresses update the graph
    np.testing.assert_array_equal(results, [X % 4] * 3)


def test_threads():
    compiled = axpy(104).lower(X, X).compile()
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda i: np.asarray(compiled(X + i, X)), range(200)))
    np.testing.assert_array_equal(results, 105 * X + np.arange(200)[:, None])


def test_a_refused_launch_names_the_kernel(monkeypatch):
    monkeypatch.setattr(limits, "check_call", lambda *_: None)  # which would refuse it first
    source = axpy_code().source.replace("void", "void __launch_bounds__(32)")
    code = dataclasses.replace(axpy_code(), source=source)
    with pytest.raises(jax.errors.JaxRuntimeError, match="jaxfuse kernel axpy: cannot launch"):
        jax.jit(lambda x: launch(code, x, x))(X).block_until_ready()
    np.testing.assert_array_equal(axpy(2)(X, X), 3 * X)


def ramp(blocks_each=1):
    """With so many blocks of `relay` on each multiprocessor."""
    blocks = blocks_each * runtime.target().multiprocessors
    return np.arange(blocks * RELAY_THREADS, dtype=np.float32)


@pytest.fixture(params=["relay", "stencil"])
def cooperative(request):
    """A function with a cooperative kernel, its argument, and the result of calling it n times."""
    if request.param == "relay":
        function, x, expected = relay, ramp(), relayed
    else:
        function, x = jaxfuse.fuse(heat), FIELD
        expected = jax.jit(lambda u, n: lax.fori_loop(0, n, lambda _, u: heat(u), u))
    assert "barrier_bytes" in jax.jit(function).lower(x).as_text()
    return function, x, expected


@pytest.mark.parametrize("options", [{}, GRAPHS], ids=["stream", "graph"])
def test_a_cooperative_kernel_can_be_called_again_and_again(cooperative, options):
    function, x, expected = cooperative
    twice = jax.jit(lambda x: function(function(x) + 1) - 1).lower(x).compile(options)
    results = [twice(x + i) for i in range(20)]  # all are queued before any is read
    for i, result in enumerate(results):
        np.testing.assert_allclose(result, expected(x + i, 2), rtol=1e-4)


@pytest.mark.parametrize(
    "commands", ["", "FUSION,CUSTOM_CALL", "FUSION,CUSTOM_CALL,CONDITIONAL,WHILE"]
)
def test_a_cooperative_kernel_in_a_loop_of_xla(cooperative, commands):
    function, x, expected = cooperative
    loop = jax.jit(lambda x, n: lax.fori_loop(0, n, lambda _, x: function(x), x))
    compiled = loop.lower(x, 1).compile(GRAPHS | {"xla_gpu_enable_command_buffer": commands})
    for times in (3, 0, 7):
        np.testing.assert_allclose(compiled(x, times), expected(x, times), rtol=1e-4)


@pytest.mark.parametrize("options", [{}, GRAPHS], ids=["stream", "graph"])
def test_cooperative_kernels_from_several_threads(cooperative, options):
    function, x, expected = cooperative
    compiled = jax.jit(function).lower(x).compile(options)
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda i: np.asarray(compiled(x + i)), range(64)))
    for i, result in enumerate(results):
        np.testing.assert_allclose(result, expected(x + i, 1), rtol=1e-4)


def test_cooperative_kernels_side_by_side_in_a_graph():
    """XLA may run them at once, and the GPU has no room for all."""
    x = ramp()
    several = jax.jit(lambda x: [relay(x + i) for i in range(6)]).lower(x).compile(GRAPHS)
    for _ in range(10):
        np.testing.assert_array_equal(several(x), [relayed(x + i) for i in range(6)])


def test_a_grid_that_is_too_large_is_an_error_and_no_hang():
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"must all run at once, but this GPU has"):
        jax.jit(relay)(ramp(3)).block_until_ready()
    np.testing.assert_array_equal(jax.jit(relay)(ramp()), relayed(ramp()))


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def allocated_bytes():
    """What malloc has handed out. Resident pages would also count what has been freed."""

    class Counts(ctypes.Structure):
        _fields_ = (("values", ctypes.c_size_t * 10),)

    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Counts
    gc.collect()
    _, _, _, _, mapped, _, _, in_arenas, _, _ = mallinfo().values
    return mapped + in_arenas


def test_calls_and_retraces_leave_memory_and_modules_level():
    def traced_anew():
        return jaxfuse.fuse(lambda x: jnp.tanh(x) * x + 0.4375)

    def usage_after(times, function):
        for _ in range(times):
            function()(x).block_until_ready()
        return allocated_bytes(), x.device.memory_stats()["bytes_in_use"], resident_bytes()

    step, x, modules = traced_anew(), jnp.asarray(X), ffi.loaded_modules()
    usage_after(100, traced_anew)
    host, device, resident = usage_after(1000, lambda: step)
    assert usage_after(10_000, lambda: step)[2] <= resident + (16 << 20)
    host_after, device_after, _ = usage_after(1000, traced_anew)
    assert ffi.loaded_modules() == modules + 1
    assert device_after <= device + (64 << 10)
    assert host_after <= host + (4 << 20)


def test_saved_programs_run_after_a_bare_import(tmp_path):
    allow = [jax.export.DisabledSafetyCheck.custom_call("jaxfuse_launch")]
    fresh = tmp_path / "fresh"
    fresh.write_bytes(jax.export.export(axpy(2), disabled_checks=allow)(X, X).serialize())
    script = """
import pathlib, sys, jax, jaxfuse, numpy
x = numpy.arange(256, dtype="float32")
for path in sys.argv[1:]:
    saved = jax.export.deserialize(bytearray(pathlib.Path(path).read_bytes()))
    print((saved.call(x, x) == 3 * x).all())
print("cupy" in sys.modules)
"""
    assert run_python(script, fresh, SAVED_PROGRAM).split() == ["True", "True", "False"]


def test_a_loop_that_the_first_release_saved():
    if runtime.target().arch < 90:
        pytest.skip("it was exported for sm_90")
    ys, sums = jax.export.deserialize(bytearray(SAVED_LOOP.read_bytes())).call(jnp.ones((50, 300)))
    expected = 2 - 0.5 ** np.arange(50)
    np.testing.assert_allclose(ys, np.tile(expected[:, None], 300), rtol=1e-6)
    np.testing.assert_allclose(sums, 300 * expected**2, rtol=1e-5)


@pytest.mark.parametrize("options", [{}, GRAPHS], ids=["stream", "graph"])
def test_a_saved_program_of_format_2(options):
    saved = jax.export.deserialize(bytearray(SAVED_GRID.read_bytes()))
    compiled = jax.jit(saved.call).lower(FIELD).compile(options)
    for i in range(3):
        np.testing.assert_allclose(compiled(FIELD + i), heat(FIELD + i), rtol=1e-5)


@pytest.mark.parametrize("options", [{}, GRAPHS], ids=["stream", "graph"])
@pytest.mark.parametrize(("blocks", "expected"), [(1, True), (64, False)])
def test_a_probe_tells_what_fits(options, blocks, expected):
    grid = (blocks * runtime.target().multiprocessors, 1, 1)
    code = dataclasses.replace(axpy_code(), grid=grid, barrier_bytes=128)
    (binary,) = runtime.compile_all([code], runtime.target().arch)
    assert jax.jit(lambda: runtime.fits(code, binary)).lower().compile(options)() == expected


def test_the_persistent_cache_serves_a_new_process(tmp_path):
    script = """
import jax, numpy
from runtime.kernels import axpy_code, launch
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
x = numpy.arange(256, dtype="float32")
y = numpy.asarray(jax.jit(lambda x: launch(axpy_code(), x, x))(x))
print((y == 3 * x).all(), "/jax/compilation_cache/cache_hits" in events)
"""
    environment = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    assert [run_python(script, **environment) for _ in range(2)] == ["True False", "True True"]
