"""GPUs and drivers other than the H100's: what the fake driver reports, and what comes of it."""

import dataclasses
import warnings
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxfuse
from common import array, needs_nvrtc
from jaxfuse import runtime
from jaxfuse.__main__ import main
from jaxfuse.frontend import backends
from jaxfuse.ir.device_limits import usual_limits
from jaxfuse.runtime import devices, nvrtc
from jaxfuse.runtime import driver as queries


@pytest.fixture
def present(driver, monkeypatch):
    """Makes JAX see GPUs of the given compute capabilities, behind the fake driver."""

    def show(*capabilities):
        gpus = [
            SimpleNamespace(
                compute_capability=capability,
                core_count=driver.multiprocessors,
                local_hardware_id=number,
                device_kind="fake",
            )
            for number, capability in enumerate(capabilities)
        ]
        monkeypatch.setattr(devices, "cuda_devices", lambda: gpus)

    monkeypatch.delenv("JAXFUSE_CUDA_ARCH", raising=False)
    monkeypatch.setattr(queries, "library", lambda: driver.library)
    monkeypatch.setattr(queries, "limits_of", queries.limits_of.__wrapped__)
    return show


@pytest.mark.parametrize(
    ("setting", "value", "changed"),
    [
        ("arch", 90, {}),
        ("largest_cluster", 7, {"largest_cluster": 4}),
        ("largest_cluster", 0, {"largest_cluster": 1}),
        ("load_result", 1, {"largest_cluster": 1}),
        ("shared_kib", 99, {"shared_bytes": 99 << 10}),
        ("is_cooperative", 0, {"cooperative_launch": False}),
        ("cuda_version", 12000, {"pointers": 512}),
    ],
)
def test_the_limits_are_the_drivers(driver, present, setting, value, changed):
    setattr(driver, setting, value)
    present("9.0")
    assert runtime.target().limits == usual_limits(90)._replace(**changed)
    assert (driver.loads - driver.unloads, driver.held_contexts) == (0, 0)


def test_a_named_gpu_has_no_more_than_the_one_that_runs_it(driver, present, monkeypatch):
    driver.shared_kib = 99
    present("9.0")
    monkeypatch.setenv("JAXFUSE_CUDA_ARCH", "80")
    assert runtime.target().limits == usual_limits(80)._replace(shared_bytes=99 << 10)


def launches_of(function, *arguments):
    return [kernel.launch for kernel in jaxfuse.explain(function, *arguments).kernels]


@pytest.mark.parametrize("largest", [2, 8])
def test_a_slice_under_mig_gets_smaller_clusters(driver, present, largest):
    driver.multiprocessors, driver.largest_cluster = 16, largest
    present("9.0")
    (launch,) = launches_of(jax.nn.softmax, array(512, 1 << 20))
    assert launch.grid == 512 * largest


def test_an_old_driver_gets_at_most_4_kb_of_parameters(driver, present):
    driver.cuda_version = 12000
    present("9.0")
    report = jaxfuse.explain(lambda xs: [lax.neg(x) for x in xs], [array(8)] * 260)
    assert [len(k.operands) + len(k.results) for k in report.kernels] == [512, 8]

    def loop(xs):
        return lax.fori_loop(0, 100, lambda _, xs: [lax.sin(x) for x in xs], xs)

    (left,) = jaxfuse.explain(loop, [array(4096)] * 200).left_to_xla
    assert "a loop can have only 384 arrays" in left.reason


@pytest.mark.parametrize(
    ("rows", "length", "kernels", "held"),
    [(4096, 50257, 1, True), (4096, 1 << 17, 1, False), (120, 1 << 20, 5, False)],
)
def test_long_rows_without_clusters_are_held_or_fill_the_gpu(
    driver, present, rows, length, kernels, held
):
    driver.multiprocessors, driver.largest_cluster = 108, 0
    present("8.0")
    launches = launches_of(jax.nn.softmax, array(rows, length))
    assert (len(launches), "at a time" not in launches[0].schedule) == (kernels, held)
    assert launches[0].grid >= 8 * 108


@needs_nvrtc
@pytest.mark.parametrize(
    ("gpus", "cuda", "compiler", "cure"),
    [
        (["6.1"], 13000, (13, 0), "The GPU is sm_61, and kernels need sm_70"),
        (["7.0"], 13000, (13, 0), "The GPU is sm_70, for which NVRTC 13.0 cannot.*`cuda12` extra"),
        (["99.0"], 13000, (13, 0), "The GPU is sm_990.*Upgrade NVRTC"),
        (["9.0"], 12080, (13, 0), "CUDA 12.8, and NVRTC is 13.0.*`cuda12` extra"),
        (["8.0"], 11080, (12, 9), "CUDA 11.8, and NVRTC is 12.9.*Update the driver.(?!.*cuda12)"),
        (["8.0", "9.0"], 13000, (13, 1), "whose PTX it cannot compile.*CUDA_VISIBLE_DEVICES"),
    ],
)
def test_what_nvrtc_does_not_suit_gets_one_warning_and_xla(
    driver, present, monkeypatch, capsys, gpus, cuda, compiler, cure
):
    library, driver.cuda_version = dataclasses.replace(nvrtc.library(), version=compiler), cuda
    monkeypatch.setattr(nvrtc, "library", lambda: library)
    present(*gpus)
    backends._warn_once.cache_clear()

    def lowered(**options):
        fused = jaxfuse.fuse(lambda x: jnp.tanh(x) * x + 1, **options)
        return jax.jit(fused).trace(array(256)).lower(lowering_platforms=("cuda",)).as_text()

    with pytest.warns(RuntimeWarning, match=cure):
        assert "stablehlo.tanh" in lowered()
    with warnings.catch_warnings(action="error"):
        assert "custom_call" not in lowered()
    with pytest.raises(jaxfuse.JaxfuseError, match=cure):
        lowered(fallback="error")
    assert "runs in XLA" in " ".join(str(jaxfuse.explain(jnp.tanh, array(256))).split())
    assert main(["doctor"]) == 1
    assert f"NVRTC     {runtime.missing()}" in capsys.readouterr().out


@needs_nvrtc
def test_a_later_nvrtc_of_the_same_cuda_suits_one_generation(driver, present):
    driver.cuda_version = 1000 * nvrtc.library().version[0]
    present("8.0", "8.9")
    assert runtime.missing() is None
