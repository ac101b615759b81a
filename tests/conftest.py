"""Devices, caches and fixtures that all tests share."""

import logging
import math
import os
import tempfile

import jax
import pytest
from hypothesis import HealthCheck, settings

import emulator
from jaxfuse import timing
from jaxfuse.ir.gpu import Gpu
from jaxfuse.planner.graph import verifier
from jaxfuse.planner.mapping import candidates
from jaxfuse.planner.partition import profit
from jaxfuse.planner.partition.balance import Scales

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # xdist workers share the GPU
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_disable_most_optimizations", True)  # most of a test's time is compiling
verifier.is_on = True

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


def pytest_configure(config):
    cache = tempfile.TemporaryDirectory(prefix="jaxfuse-tests-")
    config.add_cleanup(cache.cleanup)
    os.environ["JAXFUSE_CACHE_DIR"] = cache.name


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not emulator.has_gpu():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(params=[pytest.param("numpy", marks=pytest.mark.numpy_path), "kernels"])
def backend(request):
    """Runs a test on the NumPy path, and on generated kernels: on the GPU, or else emulated."""
    if request.param == "numpy":
        context = jax.default_device(jax.devices("cpu")[0])
    else:
        context = emulator.kernels()
    with context:
        yield request.param


@pytest.fixture
def no_teams(monkeypatch):
    """Each problem gets one thread, as it would with far more lanes than a quick test has."""
    monkeypatch.setattr(candidates, "teams_for", lambda *_: [])


@pytest.fixture
def no_grids(monkeypatch):
    """What outgrows a cluster then stays with XLA, as would what outgrows the whole chip."""
    monkeypatch.setattr(Gpu, "has_grids", False)


@pytest.fixture
def brief(monkeypatch):
    """Any call counts as brief, and keeps all its kernels that only tie with XLA."""
    monkeypatch.setattr(Scales, "program_us", lambda _: 0)
    monkeypatch.setattr(profit, "NOISE", math.inf)


@pytest.fixture
def untimed(monkeypatch):
    """Whatever is benchmarked runs once for each batch, and takes a second."""

    def run_once(batch, calls):
        batch(1)
        return 1.0

    monkeypatch.setattr(timing, "_seconds_per_call", run_once)


@pytest.fixture
def launches():
    """A list that receives each kernel as it is lowered."""
    kernels = []

    class Collector(logging.Handler):
        def emit(self, record):
            if hasattr(record, "kernel"):
                kernels.append(record.kernel)

    logger, collector = logging.getLogger("jaxfuse.lowering"), Collector()
    level = logger.level
    logger.setLevel(logging.DEBUG)
    logger.addHandler(collector)
    yield kernels
    logger.removeHandler(collector)
    logger.setLevel(level)
