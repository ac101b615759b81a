"""python -m fuzz --start S --count N [--jobs J] [--seconds T] [--family F] [--sanitize]"""

import argparse
import functools
import itertools
import math
import multiprocessing
import os
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor

BATCH = 8  # programs whose kernels g++ compiles together
CLEAR_EVERY = 50  # batches, after which JAX's caches hold much and will not be asked again
PATIENCE = 120  # seconds, after which a batch is named as one that may never end

_batches_run = itertools.count(1)  # by this process


def _run(seeds, deadline, sanitize):
    """For each seed, whether its program launched a kernel, and the report of its failure."""
    if time.time() > deadline:
        return []
    import jax

    from fuzz.check import check

    if next(_batches_run) % CLEAR_EVERY == 0:
        jax.clear_caches()
    watchdog = threading.Timer(PATIENCE, print, [f"Still running: {seeds}"], {"flush": True})
    watchdog.daemon = True
    watchdog.start()
    trials = check(seeds, sanitize)
    watchdog.cancel()
    return [
        (trial.launches > 0, trial.failure and f"FAILED\n{trial.program}\n{trial.failure}\n")
        for trial in trials
    ]


def _results(run, batches, jobs):
    if jobs == 1:
        yield from map(run, batches)
        return
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        yield from pool.map(run, batches)


def _of_family(seeds, family, parser):
    from fuzz.families import FAMILIES, family_of

    if family not in FAMILIES:
        parser.error(f"the families are {', '.join(FAMILIES)}")
    return [seed for seed in seeds if family_of(seed) == family]


def main():
    parser = argparse.ArgumentParser(prog="python -m fuzz", description="The differential fuzzer.")
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=100, help="how many programs to run")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes to use")
    parser.add_argument("--seconds", type=float, default=math.inf, help="when to start no more")
    parser.add_argument("--family", help="of those seeds, run only the ones of this family")
    parser.add_argument("--sanitize", action="store_true", help="emulate under ASan and UBSan")
    options = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the jobs share the GPU
    # With YNNPACK, XLA's long maxima on the CPU drop NaNs, which would make it a wrong referee.
    flags = os.environ.get("XLA_FLAGS", "")
    os.environ["XLA_FLAGS"] = f"{flags} --xla_cpu_experimental_ynn_fusion_type="
    seeds, began = range(options.start, options.start + options.count), time.time()
    seeds = _of_family(seeds, options.family, parser) if options.family else seeds
    batches = [seeds[n : n + BATCH] for n in range(0, len(seeds), BATCH)]
    ran = launched = failed = 0

    def summary():
        seconds = time.time() - began
        return f"{ran} programs, {launched} with a kernel, {failed} failed, in {seconds:.0f} s"

    with tempfile.TemporaryDirectory(prefix="jaxfuse-fuzz-") as cache:
        os.environ["JAXFUSE_CACHE_DIR"] = cache
        run = functools.partial(_run, deadline=began + options.seconds, sanitize=options.sanitize)
        for results in _results(run, batches, options.jobs):
            for has_kernel, failure in results:
                ran, launched, failed = ran + 1, launched + has_kernel, failed + bool(failure)
                if failure or ran % 200 == 0:
                    print(failure or f"so far: {summary()}", flush=True)
    print(summary())
    return 1 if failed else 0
