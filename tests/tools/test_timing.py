"""The timing code, on a made-up clock."""

import collections
import dataclasses

import numpy as np
import pytest

import jaxfuse
from jaxfuse import timing
from jaxfuse.timing import Duration, Timing


def test_batches_fit_the_budget_and_take_turns(monkeypatch):
    now, order, spent = [0.0], [], collections.Counter()
    monkeypatch.setattr(timing.time, "perf_counter", lambda: now[0])

    def taking(seconds):
        def batch(calls):
            now[0] += calls * seconds
            spent[seconds] += calls * seconds
            order.append(seconds)

        return batch

    found = timing.time_batches({"fast": taking(1e-4), "mid": taking(1e-2), "slow": taking(1.0)})
    assert [d.median for d in found.values()] == pytest.approx([1e-4, 1e-2, 1.0])
    assert spent[1e-4] == pytest.approx(0.3, rel=0.05)
    assert spent[1.0] == 4
    assert order[-44:] == [1e-4, 1e-2] * 2 + [1e-4] * 40  # the short calls take more turns


def test_timing_reads_well():
    gpu = Timing(Duration(4e-4, 2e-6), Duration(2e-4, 1e-6), 1, 540_000_000, 3e12, "H100", "gpu")
    assert str(gpu).splitlines() == [
        "device     H100",
        "jax.jit    400.0 +- 2.0 us",
        "jaxfuse    200.0 +- 1.0 us in 1 kernel",
        "speed-up   2x",
        "bandwidth  90% of 3000 GB/s",
    ]
    assert "a tie" in str(dataclasses.replace(gpu, fused=Duration(3.99e-4, 1e-6)))
    assert "not for speed" in str(dataclasses.replace(gpu, platform="cpu"))
    assert "Nothing was fused" in str(dataclasses.replace(gpu, kernels=0))


def test_benchmark_runs_both_forms(untimed):
    x = np.ones(100, np.float32)
    found = jaxfuse.benchmark(lambda x, *, scale: x * x * scale + 1, x, scale=2.0)
    assert (found.kernels, found.least_bytes, found.speedup) == (1, 800, 1)
