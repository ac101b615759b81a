"""One workload's programs: compiled ahead of time in a pool, then checked and timed."""

import functools
import os
import statistics
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import jax

import jaxfuse
from benchmarks import checks, programs
from jaxfuse import timing
from jaxfuse.comparison import AS_WRITTEN

# Calls of tens of milliseconds need longer batches, to hide the time that the first takes to start.
PATIENCE = {"tree": 6, "model": 3}
# NumPyro keeps its handlers on one stack for all threads. Tracing holds the GIL in any case.
_TRACING = threading.Lock()


@dataclass(frozen=True)
class Variant:
    """A function that stands in for a workload's own."""

    fn: Callable
    compiler_options: dict = field(default_factory=dict)

    def compile(self, workload, shapes):
        with _TRACING:
            traced = workload.jit(self.fn).trace(*shapes)
        return traced.lower().compile(self.compiler_options)


def main_variants(workload):
    fused = jaxfuse.fuse(workload.fn, donate_argnums=workload.donate)
    return {"jit": Variant(workload.fn), "jaxfuse": Variant(fused)}


class Trial:
    """Starts to compile a workload's inputs, variants and checks as soon as it is made.

    If the pool compiles one thing at a time, `alone` times each variant from empty JAX caches.
    """

    def __init__(self, workload, rivals, small, pool, alone=False):
        self.workload, self.alone = workload, alone
        self.compiled, self.build_seconds = {}, {}
        self.shapes, self.failure = attempt(functools.partial(self.workload.shapes, small))
        if self.failure:
            return
        self.make_args = pool.submit(self._compile_args, small)
        for name, variant in (main_variants(workload) | rivals).items():
            # XLA picks convolution algorithms by timing them, and they round differently. A model
            # that is compiled after the baseline gets the same ones.
            after = self.compiled.get("jit") if workload.family == "model" else None
            self.compiled[name] = pool.submit(self._compile, name, variant, after)
        self.jitted = pool.submit(self._jitted_with_callbacks)

    def measure(self, seconds, bandwidth, profile=False):
        """Checks and times each variant. A rival that fails is only noted."""
        if self.failure:
            raise self.failure
        workload, args = self.workload, self.make_args.result()()
        row = {"checks": {}, "failed_rivals": {}}
        expected = self._call("jit", args)
        for name in list(self.compiled)[1:]:
            result, failure = attempt(functools.partial(self._check, name, args, expected))
            if not failure:
                row["checks"][name] = result
            elif name == "jaxfuse":
                raise failure
            else:
                row["failed_rivals"][name] = describe(failure)
        floor_bytes = workload.floor_bytes(args, expected)
        del expected

        batches = {name: self._batch(name, args) for name in ("jit", *row["checks"])}
        turns = timing.time_in_turns(batches, seconds * PATIENCE.get(workload.family, 1))
        times = {name: timing.duration_of(each) for name, each in turns.items()}
        row["speedup"] = speedup_in_turns(turns["jit"], turns["jaxfuse"])
        row["times"] = {name: microseconds(t, workload.steps) for name, t in times.items()}
        row["floor_us"] = floor_bytes / workload.steps / bandwidth * 1e6

        main = {name: self.compiled[name].result() for name in ("jit", "jaxfuse")}
        text = main["jaxfuse"].as_text()
        row["kernels"] = programs.count_kernels(text)
        row["xla_kernels"] = programs.large_xla_kernels(text)
        row["xla_loops"] = max(0, programs.count_loops(text) - (workload.steps > 1))
        row["peak_bytes"] = {name: programs.peak_bytes(program) for name, program in main.items()}
        if self.build_seconds:
            row["build_seconds"] = {name: self.build_seconds[name] for name in main}
        if profile:
            row["profile"] = {}
            for name in main:
                calls = 1 if times[name].median > 5e-3 else 5
                kernels, _ = attempt(functools.partial(programs.profile, batches[name], calls))
                row["profile"][name] = kernels or []
        return row

    def _compile_args(self, small):
        if self.workload.family != "model" and len(jax.tree.leaves(self.shapes)) > 16:
            # Many arrays of a few shapes: one jit for them all would take minutes.
            args = self.workload.args(small)
            return lambda: args
        make = jax.jit(functools.partial(self.workload.args, small)).lower(0).compile()
        return lambda: make(0)

    def _compile(self, name, variant, after):
        if after:
            after.result()
        if self.alone:
            jax.clear_caches()  # else a variant gains from what the one before it has traced
        start = time.perf_counter()
        compiled = variant.compile(self.workload, self.shapes)
        if self.alone:
            self.build_seconds[name] = time.perf_counter() - start
        if variant.fn is self.workload.fn:
            for result in jax.tree.leaves(compiled.out_info):
                checks.comparator(result.shape, result.dtype, self.workload.flips)
        return compiled

    def _jitted_with_callbacks(self):
        """JAX calls such a program through Python if it was compiled ahead, which users do not."""
        if not programs.has_callbacks(self.compiled["jit"].result().as_text()):
            return {}
        variants = main_variants(self.workload)
        jitted = {name: self.workload.jit(variant.fn) for name, variant in variants.items()}
        with _TRACING:
            for function in jitted.values():
                jax.block_until_ready(function(*self._own(self.make_args.result()())))
        return jitted

    def _check(self, name, args, expected):
        results = self._call(name, args)
        check = checks.compare(self.workload, results, expected)
        narrow = any(leaf.dtype == "bfloat16" for leaf in jax.tree.leaves(self.shapes))
        if not check["ok"] and name == "jaxfuse" and (narrow or self.workload.family == "model"):
            # On a GPU, jax.jit skips some roundings to bfloat16 that the program asks for and that
            # jaxfuse performs. The referee is then jax.jit with that liberty turned off.
            strict = Variant(self.workload.fn, AS_WRITTEN)
            expected = strict.compile(self.workload, self.shapes)(*self._own(args))
            first_error = {"error_with_excess_precision": check["error"]}
            check = checks.compare(self.workload, results, expected) | first_error
        return check

    def _call(self, name, args):
        return self.compiled[name].result()(*self._own(args))

    def _own(self, args):
        """`args`, with copies of those that a call consumes."""
        donated = self.workload.donate
        return [
            jax.device_put(arg, may_alias=False) if i in donated else arg
            for i, arg in enumerate(args)
        ]

    def _batch(self, name, args):
        program = self.jitted.result().get(name) or self.compiled[name].result()
        args, donated = self._own(args), self.workload.donate
        if not donated:
            return timing.back_to_back(program, *args)

        def update():
            results = program(*args)
            for i, result in zip(donated, results, strict=True):
                args[i] = result
            return results

        return timing.back_to_back(update)


def compile_trials(workloads, rivals_of, small):
    """A Trial for each workload, all compiled, so that no compiler disturbs the timing."""
    start = time.perf_counter()
    print(f"compiling {len(workloads)} workloads", flush=True)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        trials = {w.name: Trial(w, rivals_of(w), small, pool) for w in slowest_first(workloads)}
    print(f"compiled in {time.perf_counter() - start:.0f} s", flush=True)
    return trials


def slowest_first(workloads):
    return sorted(workloads, key=lambda w: w.family not in PATIENCE)


def measure(trial, seconds, bandwidth, profile=False):
    """The trial's row, which says so if it failed."""
    row, failure = attempt(functools.partial(trial.measure, seconds, bandwidth, profile))
    return failed(trial.workload, failure) if failure else {"family": trial.workload.family} | row


def failed(workload, failure):
    return {"family": workload.family, "failure": describe(failure)}


def device_works():
    return attempt(lambda: float(jax.numpy.ones(2).sum()))[0] == 2


def speedup_in_turns(jit, fused):
    """The host jumps between two speeds, so two medians can fall on different ones.

    Batches of one turn nearly always share theirs. A far slower side has too few for pairs.
    """
    if 2 * min(len(jit), len(fused)) <= max(len(jit), len(fused)):
        return statistics.median(jit) / statistics.median(fused)
    return statistics.median(a / b for a, b in zip(jit, fused, strict=False))


def microseconds(times, steps=1):
    return {"us": times.median * 1e6 / steps, "spread_us": times.spread * 1e6 / steps}


def attempt(action):
    """(result, None), or (None, the exception) after printing it: a long run must go on."""
    try:
        return action(), None
    except Exception as failure:  # noqa: BLE001
        traceback.print_exception(failure, limit=-4, chain=False)
        return None, failure


def describe(failure):
    return f"{type(failure).__name__}: {failure}"[:500]
