"""The C++ launcher, called by XLA itself, with a fake driver behind it."""

import dataclasses
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

from jaxfuse import compat, runtime
from jaxfuse.errors import JaxfuseError
from jaxfuse.ir.device_code import DeviceCode
from jaxfuse.runtime import ffi
from runtime.kernels import FIELD, SAVED_GRID, SAVED_PROGRAM, heat

pytestmark = [
    pytest.mark.jax_facing,
    pytest.mark.skipif(sys.platform != "linux", reason="the launcher is built on Linux"),
]

SCALAR = jax.ShapeDtypeStruct((1,), np.float32)
CODE = DeviceCode("probe", "", (), (32, 5, 6), (7, 8, 9))
SCRATCH = jax.ShapeDtypeStruct((1024,), np.uint8)
TEAMS = DeviceCode(
    "probe", "", (), (132, 1, 1), (1024, 1, 1), 150_000, team_blocks=66, barrier_bytes=256
)
ONE = np.ones(1, np.float32)


@pytest.fixture
def graph(driver):
    """The driver, in a program that XLA records as a graph."""
    if not compat.HAS_RECORD_STAGE:
        pytest.skip("this jaxlib has no record stage that the launcher knows")
    driver.record_version = 1
    return driver


def new_binary(buffers=2, arch=90, waits=False):
    """A kernel that the launcher has not seen."""
    ptx = f".entry probe(.param .align 8 .b8 p[{8 * buffers}]) // {uuid.uuid4()}"
    binary = runtime.Binary("probe", arch, b"\x7fELF\0\xff", ptx.encode())
    vars(binary)["waits_for_predecessors"] = waits
    return binary


def jitted(binary, **launch):
    code = dataclasses.replace(CODE, **launch)
    return jax.jit(lambda *operands: runtime.call(code, binary, operands, [SCALAR], {})[0])


def run(binary, **launch):
    return jitted(binary, **launch)(ONE).item()


def failure(function, *arguments):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError)) as raised:
        jax.block_until_ready(function(*arguments))
    assert "jaxfuse kernel probe: " in str(raised.value)
    return str(raised.value)


def test_the_built_launcher_is_accepted_by_this_jaxlib(driver):
    library = ffi.launcher()
    jax.ffi.register_ffi_target("registrar", jax.ffi.pycapsule(ffi.registrar(library)), "cpu")
    jax.ffi.register_ffi_target("probe", jax.ffi.pycapsule(library.jaxfuse_launch), "cpu")
    call = jax.ffi.ffi_call("probe", SCALAR)
    assert "'version' is missing" in failure(lambda: call(ONE, name="probe"))


def test_launch_reaches_the_driver(driver):
    assert run(new_binary(), shared_bytes=64) == 1
    assert list(driver.launch) == [32, 5, 6, 7, 8, 9, 64]
    assert (driver.loads, driver.loaded_ptx) == (1, 0)


@pytest.mark.parametrize("count", [3, 4094, 5])
def test_pointers_arrive_in_order(driver, count):
    launch = jitted(new_binary(count + 1))
    odd = np.arange(count) % 2
    result = jax.jit(lambda *pair: launch(*(pair[i] for i in odd)))(0 * ONE, ONE)
    assert result.item() == odd @ np.arange(1, count + 1)


def test_one_module_for_each_kernel_and_device(driver):
    binary = new_binary()
    for driver.device in (0, 1, 0, 1):
        assert run(binary) == 1
    assert driver.loads == 2
    assert run(new_binary()) == 1
    assert (driver.loads, driver.late_loads) == (3, 0)


@pytest.mark.parametrize(("gpus", "late_loads"), [(1, 1), (2, 0), (0, 0)])
def test_kernels_load_in_the_prepare_stage_unless_there_is_one_gpu(driver, gpus, late_loads):
    driver.gpus = gpus
    assert (run(new_binary()), driver.loads, driver.late_loads) == (1, 1, late_loads)


def test_threads_that_meet_a_cold_kernel_load_it_once(driver):
    cpu = jax.devices("cpu")[0]
    launch = jitted(new_binary()).lower(jax.device_put(ONE, cpu)).compile()
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(lambda i: launch(jax.device_put(i * ONE, cpu)).item(), range(200))
    assert list(results) == list(range(200))
    assert driver.loads == 1


def test_call_inside_shard_map(driver):
    mesh, spec = Mesh(jax.devices("cpu"), ("x",)), PartitionSpec("x")
    x = np.arange(mesh.size, dtype=np.float32)
    launch = jax.shard_map(jitted(new_binary()), mesh=mesh, in_specs=spec, out_specs=spec)
    np.testing.assert_array_equal(jax.jit(launch)(x), x)


def test_context_comes_from_the_stream_when_none_is_current(driver):
    driver.has_context = 0
    assert run(new_binary()) == 1


def test_shared_memory_limit_only_grows(driver):
    binary = new_binary()
    assert [run(binary, shared_bytes=size) for size in (16, 200_000, 0, 100_000)] == [1] * 4
    assert driver.loads == 1


@pytest.mark.parametrize(("cluster", "opts_in"), [(8, 0), (16, 1)])
def test_large_clusters_opt_in(driver, cluster, opts_in):
    assert run(new_binary(), cluster=cluster) == 1
    assert driver.large_clusters == opts_in


@pytest.mark.parametrize(("built", "present", "from_ptx"), [(80, 86, 0), (80, 90, 1), (90, 120, 1)])
def test_later_gpus_run_the_cubin_or_the_ptx(driver, built, present, from_ptx):
    driver.arch = present
    assert run(new_binary(arch=built)) == 1
    assert driver.loaded_ptx == from_ptx


@pytest.mark.parametrize(("present", "load_result"), [(80, 0), (100, 222)])
def test_wrong_gpu_names_both_architectures(driver, present, load_result):
    driver.arch, driver.load_result = present, load_result
    message = failure(jitted(new_binary()), ONE)
    assert f"built for sm_90, and this GPU is sm_{present}" in message


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("load_result", "cannot load it: CUDA_ERROR_INVALID_VALUE"),
        ("lacks_function", "cannot find it in its module"),
        ("launch_result", "grid 32x5x6 and block 7x8x9: CUDA_ERROR_INVALID_VALUE"),
    ],
)
def test_driver_errors_name_the_kernel_and_do_not_stick(driver, fault, message):
    binary = new_binary()
    setattr(driver, fault, 1)
    assert message in failure(jitted(binary), ONE)
    setattr(driver, fault, 0)
    assert run(binary) == 1
    assert driver.loads - driver.unloads == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": np.int64(3)}, "uses call format 3, and this jaxfuse reads formats 1 to 2"),
        ({"grid": np.array([1, 0, 1], np.int64)}, "'grid' must be from 1 to"),
        ({"block": np.array([1, 1], np.int64)}, "'block' must hold three"),
        ({"arch": "90"}, "'arch' has the wrong type"),
        ({"arch": np.int32(90)}, "'arch' must be an int64"),
        ({"cubin": b""}, "'cubin' is empty"),
        ({"hash": "abc"}, "'hash' is no SHA-256"),
        ({"cluster": np.int64(3)}, "no whole number of clusters"),
        ({"buffers": np.int64(3)}, "takes 3 buffers, but the call has 2"),
        ({"shared_bytes": np.int64(-1)}, "'shared_bytes' must be from 0"),
        ({"shared_bytes": np.int64(1 << 20)}, "cannot reserve 1048576 bytes of shared memory"),
    ],
)
def test_wrong_attributes_launch_nothing(driver, change, message):
    attributes = ffi.attributes(CODE, new_binary(), 2) | change
    call = jax.ffi.ffi_call(ffi.TARGET_NAME, SCALAR)
    assert message in failure(lambda: call(ONE, **attributes))
    assert not any(driver.launch)


def cooperative(binary, **launch):
    code = dataclasses.replace(TEAMS, **launch)
    return jax.jit(lambda x: runtime.call(code, binary, [x], [SCALAR, SCRATCH], {})[0])


def fits(binary, **launch):
    return jax.jit(lambda: runtime.fits(dataclasses.replace(TEAMS, **launch), binary))().item()


def test_only_a_cooperative_call_has_format_2():
    plain, new = (ffi.attributes(code, new_binary(), 2) for code in (CODE, TEAMS))
    assert (plain["version"], new["version"]) == (1, 2)
    assert new.keys() - plain.keys() == {"barrier_bytes", "probe"}


def test_each_cooperative_launch_zeroes_its_counters_and_the_gpu_is_asked_once(driver):
    binary = new_binary(3)
    assert fits(binary) and not any(driver.launch)
    launch = cooperative(binary)
    for driver.device in (0, 0, 1, 1):
        driver.zeroed_bytes = 0
        assert (launch(ONE).item(), driver.zeroed_bytes) == (1, 256)
    assert list(driver.launch) == [132, 1, 1, 1024, 1, 1, 150_000]
    assert (driver.loads, driver.late_loads, driver.occupancy_queries) == (2, 0, 2)


@pytest.mark.parametrize(
    ("limit", "value", "cause"),
    [
        ("multiprocessors", 131, "this GPU has 131 multiprocessors, which hold 1 each"),
        ("multiprocessors", 16, "this GPU has 16 multiprocessors"),  # a slice under MIG
        ("shared_kib", 99, "this GPU cannot reserve 150000 bytes of shared memory"),
        ("is_cooperative", 0, "this GPU or its driver has no cooperative launch"),
        ("arch", 80, "it was built for sm_90, and this GPU is sm_80"),
    ],
)
def test_a_grid_that_does_not_fit_is_never_launched(driver, limit, value, cause):
    setattr(driver, limit, value)
    binary = new_binary(3)
    message = failure(cooperative(binary), ONE)
    assert f"its 132 blocks wait for each other and must all run at once, but {cause}" in message
    assert "build the program again for this GPU" in message
    assert not fits(binary) and not any(driver.launch)


def test_each_shape_of_a_launch_is_judged_by_itself(driver):
    driver.multiprocessors, binary = 66, new_binary(3)
    assert not fits(binary)
    assert fits(binary, shared_bytes=100_000) and fits(binary, grid=(66, 1, 1))


def test_the_driver_has_the_last_word_on_what_fits(driver):
    binary = new_binary(3)
    assert fits(binary)
    driver.multiprocessors = 60
    assert "may use only part of the GPU" in failure(cooperative(binary), ONE)


def test_a_probe_does_not_hide_a_fault(driver):
    driver.load_result = 1
    assert "cannot load it" in failure(fits, new_binary(3))


@pytest.mark.parametrize("launch", [{"barrier_bytes": 0}, {"team_blocks": 5}])
def test_teams_that_would_hang_are_refused(launch):
    with pytest.raises(JaxfuseError, match="would hang"):
        cooperative(new_binary(3), **launch).trace(ONE)


@pytest.mark.parametrize(
    ("change", "last", "message"),
    [
        ({"barrier_bytes": 1028}, SCRATCH, "at least 1028 uint8 values"),
        ({"barrier_bytes": 4}, SCALAR, "at least 4 uint8 values"),
        ({"barrier_bytes": 6}, SCRATCH, "no multiple of 4"),
        ({"barrier_bytes": 0}, SCRATCH, "'barrier_bytes' must be from 4"),
        ({"cluster": 2}, SCRATCH, "cannot have clusters"),
        ({"probe": 1}, SCRATCH, "a probe must have no operand"),
    ],
)
def test_wrong_cooperative_attributes_launch_nothing(driver, change, last, message):
    attributes = ffi.attributes(TEAMS, new_binary(), 2)
    attributes |= {name: np.int64(value) for name, value in change.items()}
    call = jax.ffi.ffi_call(ffi.TARGET_NAME, last)
    assert message in failure(lambda: call(ONE, **attributes))
    assert not any(driver.launch)


def test_a_recorded_call_is_one_node_that_follows_its_buffers(graph):
    launch = jitted(new_binary(4), shared_bytes=100_000, cluster=8)
    assert launch(ONE, 10 * ONE, 100 * ONE).item() == 321
    assert list(graph.launch) == [32, 5, 6, 7, 8, 9, 100_000]
    assert (graph.nodes, graph.late_loads) == (1, 0)


@pytest.mark.parametrize("built", [90, 80], ids=["cubin", "ptx"])
def test_all_nodes_of_a_kernel_share_one_image(graph, built):
    binary = new_binary(arch=built)
    images = {(run(binary, grid=(n, 1, 1)), graph.node_image) for n in (1, 2, 3)}
    assert (len(images), graph.nodes) == (1, 3)


@pytest.mark.parametrize("where", ["driver", "graph"])
@pytest.mark.parametrize(("waits", "present", "early"), [(1, 90, 1), (0, 90, 0), (1, 100, 0)])
def test_only_a_cubin_that_first_waits_starts_early(request, where, waits, present, early):
    driver = request.getfixturevalue(where)
    driver.arch = present
    assert run(new_binary(waits=waits), shared_bytes=64) == 1
    assert (list(driver.launch), driver.starts_early) == ([32, 5, 6, 7, 8, 9, 64], early)


def test_a_captured_launch_does_not_start_early(driver):
    driver.is_captured = 1
    assert (run(new_binary(waits=True)), driver.starts_early) == (1, 0)


def test_what_no_node_can_express_is_captured(graph):
    assert run(new_binary(), cluster=16) == 1
    binary = new_binary(3)
    assert fits(binary) and cooperative(binary)(ONE).item() == 1
    assert (graph.nodes, graph.large_clusters, graph.zeroed_bytes) == (0, 1, 256)


def test_only_the_first_iteration_of_an_unrolled_loop_is_a_node(graph):
    graph.iterations = 3
    assert (run(new_binary()), graph.nodes) == (1, 1)


def test_a_kernel_on_several_devices_is_captured(graph):
    binary = new_binary()
    for graph.device in (1, 0, 1):
        assert run(binary) == 1
    assert graph.nodes == 1


def test_another_version_of_the_record_stage_launches_nothing(graph):
    graph.record_version = 2
    assert "install the plugin of the same release" in failure(jitted(new_binary()), ONE)
    assert not any(graph.launch)


def test_saved_program_of_format_1_still_launches(driver):
    saved = jax.export.deserialize(bytearray(SAVED_PROGRAM.read_bytes()))
    x = np.full(256, 3, np.float32)
    assert saved.call(x, 2 * x)[0] == 15
    assert list(driver.launch) == [2, 1, 1, 128, 1, 1, 0]
    assert driver.loaded_ptx


def test_saved_program_of_format_1_is_recorded_and_does_not_start_early(graph):
    saved = jax.export.deserialize(bytearray(SAVED_PROGRAM.read_bytes()))
    graph.starts_early, x = 1, np.full(256, 3, np.float32)
    assert (saved.call(x, 2 * x)[0], graph.nodes, graph.starts_early) == (15, 1, 0)


@pytest.fixture(scope="module")
def saved_grid(installed):
    return jax.jit(jax.export.deserialize(bytearray(SAVED_GRID.read_bytes())).call)


def test_saved_program_of_format_2_still_launches(driver, saved_grid):
    assert np.asarray(saved_grid(FIELD))[0, 0] == FIELD[0, 0]
    assert (list(driver.launch), driver.zeroed_bytes) == ([128, 1, 1, 384, 1, 1, 49152], 128)


@pytest.mark.parametrize(
    ("device", "limit", "value"),
    [(1, "multiprocessors", 16), (2, "shared_kib", 32), (3, "is_cooperative", 0)],
)
def test_saved_program_of_format_2_runs_in_xla_on_a_small_gpu(
    driver, saved_grid, device, limit, value
):
    driver.device = device  # the launcher remembers what fits on each
    setattr(driver, limit, value)
    np.testing.assert_allclose(saved_grid(FIELD), heat(FIELD), rtol=1e-5)
    assert not any(driver.launch)
