"""Environment variables, the choice of GPU, and the doctor."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from common import needs_nvrtc
from jaxfuse import compat, runtime, settings
from jaxfuse.__main__ import main
from jaxfuse.ir.gpu import Gpu
from jaxfuse.runtime import devices, driver, ffi, nvrtc

READERS = {
    "JAXFUSE_DISABLE": settings.disabled,
    "JAXFUSE_FALLBACK": settings.default_fallback,
    "JAXFUSE_CUDA_ARCH": settings.cuda_arch,
    "JAXFUSE_CACHE_DIR": settings.cache_dir,
    "JAXFUSE_DUMP_DIR": settings.dump_dir,
}


@pytest.mark.parametrize(
    ("variable", "text", "value"),
    [
        ("JAXFUSE_DISABLE", "1", True),
        ("JAXFUSE_DISABLE", "0", False),
        ("JAXFUSE_DISABLE", "", False),
        ("JAXFUSE_FALLBACK", "XLA", "xla"),
        ("JAXFUSE_FALLBACK", "", None),
        ("JAXFUSE_CUDA_ARCH", "90", 90),
        ("JAXFUSE_CUDA_ARCH", "8.6", 86),
        ("JAXFUSE_CUDA_ARCH", "sm_120", 120),
        ("JAXFUSE_DUMP_DIR", "", None),
    ],
)
def test_values(variable, text, value, monkeypatch):
    monkeypatch.setenv(variable, text)
    assert READERS[variable]() == value


@pytest.mark.parametrize("variable", READERS)
def test_a_wrong_value_names_its_variable(variable, monkeypatch, capsys):
    monkeypatch.setenv(variable, __file__)
    with pytest.raises(ValueError, match=variable):
        READERS[variable]()
    assert main(["doctor"]) == 1
    assert variable in capsys.readouterr().out


@pytest.mark.parametrize(
    ("present", "asked", "expected"),
    [
        ([], "", None),
        ([], "80", Gpu(80, 132)),
        ([("10.0", 148), ("8.0", 108), ("9.0", 114)], "", Gpu(80, 108)),
        ([("8.0", 108), ("9.0", 114)], "90", Gpu(90, 114)),
    ],
)
def test_target(present, asked, expected, monkeypatch):
    gpus = [SimpleNamespace(compute_capability=arch, core_count=count) for arch, count in present]
    monkeypatch.setattr(devices, "cuda_devices", lambda: gpus)
    monkeypatch.setattr(driver, "library", lambda: None)
    monkeypatch.setenv("JAXFUSE_CUDA_ARCH", asked)
    found = runtime.target()
    assert (found and replace(found, host_launch_us=0.25)) == expected


@pytest.mark.parametrize(
    ("stage", "gpus", "us"), [(True, 1, 0.25), (True, 2, 0.8), (False, 1, 0.8)]
)
def test_a_launch_that_is_not_recorded_costs_the_host(stage, gpus, us, monkeypatch):
    gpu = SimpleNamespace(compute_capability="9.0", core_count=132)
    monkeypatch.setattr(devices, "cuda_devices", lambda: [gpu] * gpus)
    monkeypatch.setattr(driver, "library", lambda: None)
    monkeypatch.setattr(compat, "HAS_RECORD_STAGE", stage)
    assert runtime.target().host_launch_us == us


@needs_nvrtc
def test_missing_parts_come_with_their_cure(monkeypatch, capsys):
    monkeypatch.setattr(nvrtc, "library", lambda: None)
    monkeypatch.setattr(ffi, "launcher", lambda: None)
    assert main(["doctor"]) == 1
    for report in (capsys.readouterr().out, runtime.missing()):
        assert "NVRTC was not found. Install jaxfuse with its `cuda13` extra" in report
        assert "launcher was not built. Install a C++17 compiler" in report


@pytest.mark.gpu
def test_doctor_runs_a_kernel(capsys):
    assert main(["doctor"]) == 0
    assert "ran correctly" in capsys.readouterr().out
