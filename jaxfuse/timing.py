"""`benchmark`: is a function faster with jaxfuse than under `jax.jit`?"""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jaxfuse.comparison import Comparison

Batch = Callable[[int], None]  # makes that many calls, and returns once all have finished

_ROUNDS = 5
_MOST_ROUNDS, _FEWEST_CALLS = 45, 40  # short calls take more turns, as the host's speed wanders
_FEWEST_ROUNDS = 3
# Well past any GPU's cache. On a CPU the figure only gives a sense of scale.
_PROBE_ELEMENTS = {"gpu": 1 << 27, "cpu": 1 << 22}


@dataclass(frozen=True)
class Duration:
    """The seconds that one call takes."""

    median: float
    spread: float  # half the range of the batches

    def __str__(self) -> str:
        scale, unit = (1e6, "us") if self.median < 0.01 else (1e3, "ms")
        return f"{self.median * scale:.1f} +- {self.spread * scale:.1f} {unit}"


@dataclass(frozen=True)
class Timing:
    """What `benchmark` measured. Print it."""

    jit: Duration
    fused: Duration
    kernels: int
    least_bytes: int  # each argument read once, and each result written once
    bandwidth: float  # the bytes a second that `x + 1` moves on the devices in use
    device: str
    platform: str

    @property
    def speedup(self) -> float:
        """How many times faster than `jax.jit` the fused function is."""
        return self.jit.median / self.fused.median

    @property
    def bandwidth_share(self) -> float:
        """Near 1, memory bounds the fused function. Above 1, its arrays fit in the cache."""
        return self.least_bytes / self.fused.median / self.bandwidth

    def __str__(self) -> str:
        tie = abs(self.jit.median - self.fused.median) <= self.jit.spread + self.fused.spread
        rows = {
            "device": self.device,
            "jax.jit": self.jit,
            "jaxfuse": f"{self.fused} in {self.kernels} kernel{'s' * (self.kernels != 1)}",
            "speed-up": f"{self.speedup:.3g}x{', a tie within the spread' * tie}",
            "bandwidth": f"{self.bandwidth_share:.0%} of {self.bandwidth / 1e9:.0f} GB/s",
        }
        lines = [f"{label:11}{value}" for label, value in rows.items()]
        if not self.kernels:
            lines.append("Nothing was fused: jaxfuse.explain says why.")
        elif self.platform == "cpu":
            lines.append(
                "On a CPU jaxfuse runs NumPy, which is for checking results, not for speed."
            )
        return "\n".join(lines)


def benchmark(fun: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Timing:
    """Times `fun(*args, **kwargs)` with jaxfuse and under plain `jax.jit`, in about a second.

    `fun` may be fused already or not. Both forms are compiled first, and their calls are queued
    back to back, as a training loop queues them. No argument is donated. Results are not
    compared: `jaxfuse.testing.assert_parity` does that.
    """
    comparison = Comparison(fun, args, kwargs)
    arrays, programs = comparison.arrays, {"jit": comparison.plain, "fused": comparison.fused}
    devices = comparison.plain.runtime_executable().local_devices()
    moved = jax.tree.leaves((arrays, comparison.plain.out_info))
    durations = time_batches({name: back_to_back(p, *arrays) for name, p in programs.items()})
    return Timing(
        durations["jit"],
        durations["fused"],
        kernels=comparison.kernels,
        least_bytes=sum(x.size * x.dtype.itemsize for x in moved),
        bandwidth=memory_bandwidth(devices[0]) * len(devices),
        device=devices[0].device_kind,
        platform=devices[0].platform,
    )


def back_to_back(program: Callable[..., Any], *args: Any) -> Batch:
    """Calls of a JAX program, of which only the last is waited for."""

    def batch(calls: int) -> None:
        for _ in range(calls - 1):
            program(*args)
        jax.block_until_ready(program(*args))

    return batch


def time_batches(batches: Mapping[str, Batch], seconds: float = 0.3) -> dict[str, Duration]:
    return {name: duration_of(turns) for name, turns in time_in_turns(batches, seconds).items()}


def duration_of(turns: Sequence[float]) -> Duration:
    return Duration(statistics.median(turns), (max(turns) - min(turns)) / 2)


def time_in_turns(batches: Mapping[str, Batch], seconds: float) -> dict[str, list[float]]:
    """Spends about `seconds` on each. They take turns, so that a drifting clock hits all alike."""
    calls, rounds = {}, {}
    samples: dict[str, list[float]] = {name: [] for name in batches}
    for name, batch in batches.items():
        batch(1)  # loads the kernels
        estimate = _seconds_per_call(batch, 1)
        if estimate < seconds / 100:  # mostly the wait for the result, which a batch pays once
            estimate = _seconds_per_call(batch, 8)
        most = max(_ROUNDS, min(_MOST_ROUNDS, int(seconds / estimate / _FEWEST_CALLS)))
        calls[name] = math.ceil(seconds / most / estimate)
        rounds[name] = max(_FEWEST_ROUNDS, min(most, int(seconds / estimate)))
        if calls[name] == 1:
            samples[name].append(estimate)
    for _ in range(_MOST_ROUNDS):
        for name, batch in batches.items():
            if len(samples[name]) < rounds[name]:
                samples[name].append(_seconds_per_call(batch, calls[name]))
    return samples


def memory_bandwidth(device: Any) -> float:
    """The bytes a second, read and written, that `x + 1` moves on `device`."""
    with jax.default_device(device):
        x = jnp.arange(_PROBE_ELEMENTS.get(device.platform, 1 << 24), dtype=jnp.float32)
        probe = back_to_back(jax.jit(lambda x: x + 1), x)
        return 2 * x.nbytes / time_batches({"probe": probe}, 0.3)["probe"].median


def _seconds_per_call(batch: Batch, calls: int) -> float:
    start = time.perf_counter()
    batch(calls)
    return (time.perf_counter() - start) / calls
