"""Fused programs that outlive their process, and lowering for a platform that is not there."""

import gc
import os
import re
import resource
import warnings
from collections import Counter
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import emulator
import jaxfuse
from common import needs_nvrtc, run_python
from jaxfuse.errors import JaxfuseError
from jaxfuse.frontend import backends
from jaxfuse.ir.device_code import DeviceCode
from jaxfuse.runtime import compiler, devices, requirements
from runtime.kernels import FIELD, heat
from sharding.meshes import make_mesh, place

pytestmark = pytest.mark.jax_facing

ALLOW = [jax.export.DisabledSafetyCheck.custom_call("jaxfuse_launch")]
X = np.linspace(-2, 2, 256, dtype=np.float32).reshape(8, 32)


def f(x):
    return jnp.tanh(x) * x + 1


def export(*platforms, like=X, **options):
    fused = jax.jit(jaxfuse.fuse(f, **options))
    saved = jax.export.export(fused, platforms=platforms, disabled_checks=ALLOW)(like)
    return jax.export.deserialize(saved.serialize())


def on_cpu(saved, x):
    return saved.call(jax.device_put(x, jax.devices("cpu")[0]))


def lowered_for(platform, **options):
    traced = jax.jit(jaxfuse.fuse(lambda x: f(x), **options)).trace(X)
    with jax.default_device(jax.devices("cpu")[0]):  # a host callback needs its own platform
        return traced.lower(lowering_platforms=(platform,)).as_text()


@pytest.fixture
def h100(monkeypatch):
    """Lowering for an H100 needs NVRTC, but neither the card nor the launcher."""
    monkeypatch.setenv("JAXFUSE_CUDA_ARCH", "90")
    monkeypatch.setattr(requirements, "launcher", lambda: None)


@needs_nvrtc
@pytest.mark.usefixtures("h100")
class TestExportForCuda:
    def test_the_program_holds_its_kernel(self):
        text = export("cuda").mlir_module()
        assert text.count("@jaxfuse_launch") == 1 and "stablehlo.tanh" not in text
        assert "ELF" in text and "arch = 90" in text
        assert "version = 1 " in text and "stablehlo.case" not in text

    def test_only_an_exported_program_asks_whether_a_cooperative_kernel_fits(self):
        fused = jax.jit(jaxfuse.fuse(heat))
        saved = jax.export.export(fused, platforms=["cuda"], disabled_checks=ALLOW)(FIELD)
        lowered = fused.trace(FIELD).lower(lowering_platforms=("cuda",))
        for text, probes in ((saved.mlir_module(), ["1", "0"]), (lowered.as_text(), ["0"])):
            assert re.findall(r"probe = (\d)", text) == probes
            assert ("stablehlo.while" in text) == ("1" in probes)

    def test_the_call_must_be_allowed(self):
        with pytest.raises(ValueError, match="jaxfuse_launch"):
            jax.export.export(jax.jit(jaxfuse.fuse(f)), platforms=["cuda"])(X)

    def test_several_platforms(self):
        saved = export("cpu", "cuda", "tpu")
        assert saved.mlir_module().count("@jaxfuse_launch") == 1
        np.testing.assert_allclose(on_cpu(saved, X), f(X), 1e-6)

    def test_symbolic_shapes_stay_with_xla(self):
        like = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 32"), X.dtype)
        saved = export("cpu", "cuda", like=like)
        assert "jaxfuse_launch" not in saved.mlir_module()
        np.testing.assert_allclose(on_cpu(saved, X[:3]), f(X[:3]), 1e-6)

    def test_explicit_axes_keep_the_kernel_of_one_shard(self, launches):
        saved = export("cuda", like=place(make_mesh("Explicit"), X, "x"))
        assert saved.nr_devices == 4 and "@jaxfuse_launch" in saved.mlir_module()
        assert [kernel.inputs[0].shape for kernel in launches] == [(2, 32)]

    def test_auto_axes_stay_with_xla(self):
        saved = export("cuda", like=place(make_mesh("Auto"), X, "x"))
        assert saved.nr_devices == 4 and "stablehlo.tanh" in saved.mlir_module()
        assert "custom_call" not in saved.mlir_module()


class TestExportedCooperativeKernels:
    """Every kernel counts as cooperative here, so that small ones can be emulated."""

    @staticmethod
    def exported(function, x, has_room, monkeypatch):
        """The results, and how many kernels ran."""
        monkeypatch.setattr(DeviceCode, "is_cooperative", True)
        allow = [jax.export.DisabledSafetyCheck.custom_call(emulator.backend.FFI_TARGET)]
        with emulator.emulated() as backend:
            backend.fits = lambda code: jnp.bool_(has_room)
            saved = jax.export.export(jax.jit(function), platforms=["cpu"], disabled_checks=allow)
            return jax.block_until_ready(jax.jit(saved(x).call)(x)), len(backend.received)

    @pytest.mark.parametrize("has_room", [True, False])
    @pytest.mark.parametrize("axes", ["none", "explicit", "manual"])
    def test_xla_stands_in_where_they_do_not_fit(self, monkeypatch, has_room, axes):
        function, x = jaxfuse.fuse(lambda x: (f(x), jnp.ones_like(x))), X
        if axes != "none":
            mesh = make_mesh("Explicit")
            x, spec = place(mesh, X, "x"), jax.sharding.PartitionSpec("x")
        if axes == "manual":
            function = jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=spec)
        results, kernels = self.exported(function, x, has_room, monkeypatch)
        np.testing.assert_allclose(results, [f(X), np.ones_like(X)], 1e-6)
        assert bool(kernels) == has_room

    def test_nothing_stands_in_if_only_kernels_are_allowed(self, monkeypatch):
        assert self.exported(jaxfuse.fuse(f, fallback="error"), X, False, monkeypatch)[1] == 1


def test_a_program_exported_for_the_cpu_is_plain_xla():
    saved = export("cpu")
    assert "custom_call" not in saved.mlir_module()
    np.testing.assert_allclose(on_cpu(saved, X), f(X), 1e-6)


def test_fallback_modes():
    assert "callback" in lowered_for("cpu")
    assert "custom_call" not in lowered_for("cpu", fallback="xla")
    assert "custom_call" not in lowered_for("tpu")
    for platform in ("cpu", "tpu"):
        with pytest.raises(JaxfuseError, match="allows only CUDA kernels"):
            lowered_for(platform, fallback="error")


@pytest.mark.parametrize("cure", ["cuda13", "JAXFUSE_CUDA_ARCH"])
def test_without_cupy_or_a_gpu_one_warning_names_the_cure(monkeypatch, cure):
    if cure == "cuda13":
        find_spec = requirements.importlib.util.find_spec
        hide_cupy = lambda name, *rest: None if name == "cupy" else find_spec(name, *rest)
        monkeypatch.setattr(requirements.importlib.util, "find_spec", hide_cupy)
        monkeypatch.setenv("JAXFUSE_CUDA_ARCH", "90")
    else:
        monkeypatch.setattr(devices, "cuda_devices", list)
        monkeypatch.delenv("JAXFUSE_CUDA_ARCH", raising=False)
    backends._warn_once.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        texts = [lowered_for("cuda"), lowered_for("cuda", fallback="xla")]
    assert [cure in str(w.message) for w in caught if w.category is RuntimeWarning] == [True]
    assert not any("custom_call" in text for text in texts)
    with pytest.raises(JaxfuseError, match=cure):
        lowered_for("cuda", fallback="error")


def test_with_auto_axes_the_program_tells_one_kernel_from_another(monkeypatch):
    """Or a cache that ignores the partitioner's pointer would serve an older jaxfuse's code."""
    x = place(make_mesh("Auto"), X, "x")

    def text():
        module = jax.jit(jaxfuse.fuse(f)).lower(x).as_text()
        return re.sub(r'backend_config = "\d+"', "", module)

    with emulator.emulated() as backend:
        first, code = text(), backend.code
        assert "CustomSPMDPartitioning" in first and text() == first
        monkeypatch.setattr(backend, "code", lambda kernel: replace(code(kernel), source=""))
        assert text() != first


@needs_nvrtc
@pytest.mark.usefixtures("h100")
@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_retraces_leave_caches_and_memory_level(platform):
    """Set RETRACES=1000 for the long run."""

    def usage(retraces):
        for _ in range(retraces):
            lowered_for(platform)
        gc.collect()
        modules = (getattr(type(o), "__module__", None) for o in gc.get_objects())
        ours = Counter(m for m in modules if isinstance(m, str) and m.startswith("jaxfuse"))
        caches = backends._generate.cache_info().currsize, len(compiler._memory._binaries)
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        return ours, caches, pages * resource.getpagesize()

    ours, caches, memory = usage(5)
    ours_after, caches_after, memory_after = usage(int(os.environ.get("RETRACES", 40)))
    assert (ours_after - ours).total() < 20  # one object left by each retrace would exceed it
    assert caches_after == caches
    assert memory_after <= memory + (16 << 20)


NEW_PROCESS = """
import pathlib, sys, jax, jaxfuse, numpy as np
x = np.linspace(-2, 2, 256, dtype=np.float32).reshape(8, 32)
right = lambda y: np.allclose(y, np.tanh(x) * x + 1, atol=1e-5)
"""


@pytest.mark.gpu
def test_an_exported_program_runs_after_a_bare_import(tmp_path):
    saved = export("cuda")
    assert "@jaxfuse_launch" in saved.mlir_module()
    (tmp_path / "saved").write_bytes(saved.serialize())
    script = """
saved = jax.export.deserialize(bytearray(pathlib.Path(sys.argv[1]).read_bytes()))
print(right(saved.call(x)), "cupy" in sys.modules)
"""
    assert run_python(NEW_PROCESS + script, tmp_path / "saved") == "True False"


@pytest.mark.gpu
def test_the_persistent_cache_serves_a_new_process(tmp_path):
    script = """
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
y = jaxfuse.fuse(lambda x: jax.numpy.tanh(x) * x + 1, fallback="error")(x)
print(right(y), "/jax/compilation_cache/cache_hits" in events)
"""
    environment = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    runs = [run_python(NEW_PROCESS + script, **environment) for _ in range(2)]
    assert runs == ["True False", "True True"]
