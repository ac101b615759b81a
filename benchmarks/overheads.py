"""What jaxfuse costs beside jax.jit: in a small call, and in compiling one chain."""

import functools
import statistics
import tempfile
import time

import jax
import jax.numpy as jnp

import jaxfuse
from benchmarks import compile_times, results
from benchmarks.workloads.chains import bias_gelu
from jaxfuse import timing
from jaxfuse.runtime import ffi

ROUNDS = 5


def call_costs(seconds):
    args = jax.random.normal(jax.random.key(0), (8, 128)), jnp.linspace(-1, 1, 128)

    def hundred(fn):
        def repeat(x, bias):
            for _ in range(100):
                x = jax.lax.optimization_barrier(fn(x, bias))
            return x

        return jax.jit(repeat)

    plain, fused = jax.jit(bias_gelu), jaxfuse.fuse(bias_gelu)
    pairs = {
        "small call, fused function called directly": (plain, fused),
        "small call, under jax.jit": (plain, jax.jit(fused)),
        "100 small kernels in one program": (hundred(bias_gelu), hundred(fused)),
    }
    for name, (jit, jaxfused) in pairs.items():
        programs = {"jit": jit, "jaxfuse": jaxfused}
        batches = {key: timing.back_to_back(fn, *args) for key, fn in programs.items()}
        yield name, {key: t.median for key, t in timing.time_batches(batches, seconds).items()}


def compile_costs(small):
    """The second process finds the first one's kernels on disk."""
    with tempfile.TemporaryDirectory() as cache:
        for name in ("compile of one chain, cold", "compile of one chain, kernel on disk"):
            with compile_times.process(cache) as process:
                yield name, process.submit(_compile_chains, small).result()


def _compile_chains(small):
    compile_times.warm_up()
    seconds = {"jit": [], "jaxfuse": []}
    for i in range(ROUNDS):
        width = 128 * (i + 1) if small else 4096 + 128 * i  # a new shape, so a new kernel
        shapes = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in ((width, width), (width,))]
        for name, wrap in (("jit", functools.partial), ("jaxfuse", jaxfuse.fuse)):
            start = time.perf_counter()
            jax.jit(wrap(functools.partial(bias_gelu))).lower(*shapes).compile()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(values) for name, values in seconds.items()}


def main(argv=None):
    options = results.parser(__doc__).parse_args(argv)
    costs = [*compile_costs(options.small), *call_costs(options.seconds)]
    record = results.Results("overheads", options)
    print(f"{'':44}{'jit us':>10}{'jaxfuse':>10}{'added':>10}{'ratio':>7}")
    for name, seconds in costs:
        jit, fused = seconds["jit"] * 1e6, seconds["jaxfuse"] * 1e6
        record.add(name, {"times": {"jit": {"us": jit}, "jaxfuse": {"us": fused}}})
        print(f"{name:44}{jit:10.1f}{fused:10.1f}{fused - jit:+10.1f}{fused / jit:7.2f}")
    print(f"{ffi.recorded_launches()} launches became plain nodes of a CUDA graph")


if __name__ == "__main__":
    main()
