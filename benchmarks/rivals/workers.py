"""Runs the PyTorch and CuPy ports in worker processes: all compile at once, then time in turn.

A port is checked against jax.jit at the small size. JAX stays off the GPU in a worker, so full-size
inputs are drawn from the values of the small ones. A program's are few enough to make on the CPU.
"""

import functools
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
COMPILED_FAMILIES = "chain", "tree", "row"


class Workers:
    """Starts to compile the ports of `selected`, for each library that is installed."""

    def __init__(self, selected, small):
        jobs, count = plan(selected)
        spawn = multiprocessing.get_context("spawn")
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


def plan(selected):
    """Each library and workload that may have a port, and the number of workers for them."""
    compiled = [w.name for w in selected if w.family in COMPILED_FAMILIES]
    names = {"torch": compiled + [w.name for w in selected if w.family == "programs"]}
    if compiled and jax.default_backend() == "gpu":
        names["cupy"] = compiled
    libraries = [library for library in names if importlib.util.find_spec(library)]
    jobs = [(library, name) for library in libraries for name in names[library]]
    # The programs' ports compile nothing, so one worker is enough for them all.
    return jobs, min(len(compiled) or 1, os.cpu_count(), MOST_WORKERS)


_prepared = {}  # in a worker: (library, workload name) -> all that `_time` needs


def _start():
    jax.config.update("jax_platforms", "cpu")
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # the workers already fill the cores


def _prepare(library, name, small):
    """Checks and compiles a port. Returns its label and its check, or None if there is no port."""
    (workload,) = workloads.select([name])
    is_program = workload.family == "programs"
    module = f"{library}_programs" if is_program else f"{library}_ports"
    ports = importlib.import_module(f"benchmarks.rivals.{module}")
    if name not in ports.PORTS:
        return None
    set_up = _set_up_program if is_program else _set_up_compiled
    workload.shapes(small=True)  # imports its libraries, which must not happen inside a trace
    samples = workload.args(small=True)
    label, results, make_call = set_up(ports, workload, samples, small)
    results = [ports.to_jax(result) for result in jax.tree.leaves(results)]
    expected = jax.jit(workload.outer(workload.fn), compiler_options=AS_WRITTEN)(*samples)
    check = checks.compare(workload, results, expected)
    make_call()()
    ports.release_memory()
    _prepared[library, name] = ports, workload, make_call
    return label, check


def _set_up_program(ports, workload, samples, small):
    """The label, the results for `samples`, and a function that makes the call to be timed."""
    label, port = ports.PORTS[workload.name]
    args = workload.args(small)  # values drawn at random would not be valid paddings
    return label, ports.checked_results(port, samples), lambda: port(*args)[0]


def _set_up_compiled(ports, workload, samples, small):
    """As `_set_up_program`, for a chain, a tree or a row."""
    results = ports.reference(workload.name)(*jax.tree.map(ports.from_jax, samples))
    shapes = workload.shapes(small)
    label, program = ports.compiled(workload.name)

    def draw_arg(sample, full):
        values = jax.tree.leaves(sample)[0]  # a tree has more leaves at full size
        return jax.tree.map(lambda leaf: ports.resample(values, leaf.shape), full)

    return label, results, lambda: functools.partial(program, *map(draw_arg, samples, shapes))


def _time(library, name, seconds):
    ports, workload, make_call = _prepared.pop((library, name))
    call = make_call()

    def batch(calls):
        for _ in range(calls):
            call()
        ports.synchronize()

    (times,) = timing.time_batches(
        {name: batch}, seconds * PATIENCE.get(workload.family, 1)
    ).values()
    call = None  # frees its arguments
    ports.release_memory()
    return microseconds(times, workload.steps)
