"""Times every mapping that the planner lists for some loops, beside its estimate and XLA's.

    python -m benchmarks.mappings [--jobs N] [--out FILE] [filter ...]

This is how the cost model is checked: it need not be exact, but it should rank as the GPU does.
"""

import argparse
import dataclasses
import json
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxfuse
from jaxfuse import timing
from jaxfuse.planner import loops
from jaxfuse.planner.mapping import rank

STEPS = 128
HOPELESS = 12  # times XLA's estimate, past which a mapping is not worth compiling


def rnn(h, x, w):
    return jnp.tanh(h @ w + x)


def hmm(h, x, w):
    return jax.nn.logsumexp(h[:, :, None] + w, 1) + x


def filtered(h, x, w):
    weighted = jnp.exp(h + x)
    return (weighted / weighted.sum(1, keepdims=True)) @ w


def diffusion(h, x, w):
    return h + 0.1 * (jnp.roll(h, 1, 1) - 2 * h + jnp.roll(h, -1, 1))


def attraction(h, x, w):
    return h + 0.01 * jnp.tanh(h[:, :, None] - h[:, None]).mean(1)


def normalized(h, x, w):
    return (h + x) * lax.rsqrt(jnp.mean(h * h, 1, keepdims=True) + 1)


# Each step with the widths of its state, and the numbers of problems.
LOOPS = {
    rnn: ((12, 16, 24, 32, 64), (32, 2048, 65536)),
    hmm: ((12, 16, 32), (64, 16384)),
    filtered: ((16, 24, 32, 40), (256, 4096, 65536)),
    diffusion: ((64, 256, 400), (8, 32768)),
    attraction: ((16, 48), (64, 16384)),
    normalized: ((32, 96, 160, 192, 320), (64, 2048, 16384)),
}
CASES = {
    f"{step.__name__}_{width}x{problems}": (step, width, problems)
    for step, (widths, counts) in LOOPS.items()
    for width in widths
    for problems in counts
}


def program(step):
    return lambda h, xs, w: lax.scan(lambda h, x: (step(h, x, w), None), h, xs)[0]


def compile_case(name):
    """The arguments' shapes, and a row and an executable for XLA and for each mapping."""
    step, width, problems = CASES[name]
    shapes = (problems, width), (STEPS, problems, width), (width, width)
    args = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    with mock.patch.object(loops, "choose", wraps=rank.choose) as choose:
        jaxfuse.explain(program(step), *args)
    listed, xla_us = choose.call_args.args
    chosen = rank.choose(listed, xla_us)
    row = {"case": name, "mapping": "XLA", "estimate_us": xla_us}
    is_refused = not isinstance(chosen, rank.Option)
    compiled = [(row | {"chosen": is_refused}, jax.jit(program(step)).lower(*args).compile())]
    for number, option in enumerate(listed):
        if option.estimate.us <= HOPELESS * xla_us:
            with mock.patch.object(loops, "choose", lambda listed, _, n=number: listed[n]):
                executable = jax.jit(jaxfuse.fuse(program(step))).lower(*args).compile()
            compiled.append((row | describe(option) | {"chosen": option is chosen}, executable))
    return shapes, compiled


def describe(option):
    mapping, work = option.phased.mapping, dataclasses.replace(option.phased.work, operands={})
    form = "unrolled" if mapping.longest_unrolled == np.inf else "inner loops"
    return {
        "mapping": f"team of {mapping.team.threads}, {form}",
        "estimate_us": option.estimate.us,
        "bound": option.estimate.bound.name,
        "threads": mapping.team.threads,
        "work": dataclasses.asdict(work),
    }


def measure(shapes, compiled):
    rng = np.random.default_rng(0)
    h, xs, w = (rng.standard_normal(s, np.float32) for s in (shapes[0], (STEPS, 1, 1), shapes[2]))
    args = jnp.asarray(h), jnp.sin(jnp.asarray(xs) * h), jnp.asarray(w / len(w))
    expected = compiled[0][1](*args)
    for row, executable in compiled:
        (took,) = timing.time_batches({"": timing.back_to_back(executable, *args)}, 0.02).values()
        difference = np.asarray(executable(*args)) - np.asarray(expected)
        error = float(np.linalg.norm(difference) / np.linalg.norm(expected))
        print(
            f"{row['case']:22} {row['mapping']:24} {'*' * row['chosen']:1}",
            f"{row['estimate_us']:9.0f} us estimated {took.median * 1e6:9.0f} measured",
            f"error {error:.0e}",
            flush=True,
        )
        yield row | {"us": took.median * 1e6, "error": error}


def work_on(names, all_compiled, device):
    try:
        cases = [compile_case(name) for name in names]
    finally:
        all_compiled.wait()
    with device:
        return [row for case in cases for row in measure(*case)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("filters", nargs="*", default=[""], help="parts of the cases' names")
    parser.add_argument("--jobs", type=int, default=1, help="processes that compile")
    parser.add_argument("--out", type=Path, help="a JSON file for all that was counted and timed")
    options = parser.parse_args()
    names = [name for name in CASES if any(part in name for part in options.filters)]
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the processes share one GPU
    context = multiprocessing.get_context("spawn")
    # Only its end frees the device memory that a process has used.
    pool = ProcessPoolExecutor(options.jobs, context, max_tasks_per_child=1)
    with context.Manager() as manager, pool:
        shared = manager.Barrier(options.jobs), manager.Lock()
        shares = [names[job :: options.jobs] for job in range(options.jobs)]
        futures = [pool.submit(work_on, share, *shared) for share in shares]
        rows = [row for future in futures for row in future.result()]
    if options.out:
        options.out.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
