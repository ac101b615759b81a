"""Cold compile times: tracing, lowering and compiling, one program at a time.

jax.jit and jaxfuse each get a fresh process with empty caches, so that neither gains from what
XLA tuned for the other.
"""

import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import jax

import jaxfuse
from benchmarks import workloads
from benchmarks.trial import attempt, main_variants


def measure(selected, small):
    """workload name -> {"compile_seconds": {"jit": ..., "jaxfuse": ...}}"""
    found = {}
    with tempfile.TemporaryDirectory() as cache, process(cache) as plain, process(cache) as fused:
        processes = {"jit": plain, "jaxfuse": fused}
        for started in [pool.submit(warm_up) for pool in processes.values()]:
            started.result()
        for workload in selected:
            seconds = {
                variant: attempt(pool.submit(_time, workload.name, variant, small).result)[0]
                for variant, pool in processes.items()
            }
            if None not in seconds.values():
                found[workload.name] = {"compile_seconds": seconds}
                times = (f"{variant} {s:.2f} s" for variant, s in seconds.items())
                print(f"cold compile of {workload.name}:", ", ".join(times), flush=True)
    return found


def process(cache):
    """One fresh process that keeps jaxfuse's kernels in the folder `cache`."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _isolate, (cache,))


def warm_up():
    """Pays what a process pays only once: imports, the device and the compilers."""
    jax.block_until_ready(jax.jit(jaxfuse.fuse(lambda x: x * x - x))(jax.numpy.ones(8)))


def _isolate(cache):
    os.environ |= {"JAXFUSE_CACHE_DIR": cache, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    os.environ["CUDA_CACHE_DISABLE"] = "1"
    jax.config.update("jax_enable_compilation_cache", False)


def _time(name, variant, small):
    (workload,) = workloads.select([name], small)
    shapes = workload.shapes(small)
    start = time.perf_counter()
    main_variants(workload)[variant].compile(workload, shapes)
    return time.perf_counter() - start
