"""Runs the PyTorch and CuPy ports in worker processes: all compile at once, then time in turn.

A port is checked against jax.jit at the small size. Its full-size inputs are drawn from the values
of the small ones, so that JAX can stay off the GPU in a worker.
"""

import importlib
import importlib.util
import multiprocessing
import os
from concurrent import futures

import jax

from benchmarks import checks, workloads
from benchmarks.trial import PATIENCE, describe, microseconds
from jaxfuse import timing
from jaxfuse.comparison import AS_WRITTEN

MOST_WORKERS = 10


class Workers:
    """Starts to compile the ports of `selected`, for each library that is installed."""

    def __init__(self, selected, small):
        portable = [w.name for w in selected if w.family in ("chain", "tree", "row")]
        libraries = [name for name in ("torch", "cupy") if importlib.util.find_spec(name)]
        if portable and jax.default_backend() != "gpu":
            libraries = [name for name in libraries if name != "cupy"]
        jobs = [(library, name) for library in libraries for name in portable]
        spawn = multiprocessing.get_context("spawn")
        count = min(len(portable), os.cpu_count(), MOST_WORKERS)
        self.pools = [futures.ProcessPoolExecutor(1, spawn, _start) for _ in range(count)]
        self.jobs = {}
        for i, job in enumerate(jobs):
            pool = self.pools[i % count]
            self.jobs[job] = pool, pool.submit(_prepare, *job, small)

    def wait(self):
        if self.jobs:
            print("waiting for PyTorch and CuPy to compile", flush=True)
            futures.wait(prepared for _, prepared in self.jobs.values())

    def measure(self, name, seconds, row):
        """Adds the workload's ports to its `row`."""
        for (library, ported), (pool, prepared) in self.jobs.items():
            if ported != name:
                continue
            if failure := prepared.exception():
                row["failed_rivals"][library] = describe(failure)
            elif prepared.result():
                label, check = prepared.result()
                try:
                    row["times"][label] = pool.submit(_time, library, name, seconds).result()
                    row["checks"][label] = check
                except RuntimeError as failure:  # the libraries' errors, and a worker's death
                    row["failed_rivals"][label] = describe(failure)

    def close(self):
        for pool in self.pools:
            pool.shutdown(wait=False, cancel_futures=True)


_prepared = {}  # in a worker: (library, workload name) -> all that `_time` needs


def _start():
    jax.config.update("jax_platforms", "cpu")
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # the workers already fill the cores


def _prepare(library, name, small):
    """Checks and compiles a port. Returns its label and its check, or None if there is no port."""
    ports = importlib.import_module(f"benchmarks.rivals.{library}_ports")
    (workload,) = workloads.select([name])
    if name not in ports.PORTS:
        return None
    samples = workload.args(small=True)
    results = ports.reference(name)(*jax.tree.map(ports.from_jax, samples))
    results = [ports.to_jax(result) for result in jax.tree.leaves(results)]
    expected = jax.jit(workload.outer(workload.fn), compiler_options=AS_WRITTEN)(*samples)
    check = checks.compare(workload, results, expected)
    shapes = jax.eval_shape(lambda: workload.args(small))
    label, program = ports.compiled(name)

    def draw_arg(sample, full):
        values = jax.tree.leaves(sample)[0]  # a tree has more leaves at full size
        return jax.tree.map(lambda leaf: ports.resample(values, leaf.shape), full)

    def draw_args():
        return tuple(map(draw_arg, samples, shapes))

    program(*draw_args())
    ports.release_memory()
    _prepared[library, name] = ports, workload, program, draw_args
    return label, check


def _time(library, name, seconds):
    ports, workload, program, draw_args = _prepared.pop((library, name))
    args = draw_args()

    def batch(calls):
        for _ in range(calls):
            program(*args)
        ports.synchronize()

    (times,) = timing.time_batches(
        {name: batch}, seconds * PATIENCE.get(workload.family, 1)
    ).values()
    args = ()
    ports.release_memory()
    return microseconds(times, workload.steps)
