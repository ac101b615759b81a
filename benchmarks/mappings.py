"""Times the mappings that the planner lists for some loops, beside their estimates and XLA's.

    python -m benchmarks.mappings [--jobs N] [filter ...]

This is how the cost model is checked: it need not be exact, but it should rank as the GPU does.
With no filter it sweeps an LSTM and an HMM over widths and numbers of problems.
"""

import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import jax
import jax.numpy as jnp
from jax import lax

import jaxfuse
from benchmarks import results
from jaxfuse import timing
from jaxfuse.planner import loops
from jaxfuse.planner.mapping import rank

STEPS = range(32, 513)  # as many as keep a call short, and enough to outlast its launch
LANE_STEPS = 3_200_000
INPUTS = 16  # of an LSTM, on each step
MOST_TIMED = 6  # mappings of one loop, by their estimates
HOPELESS = 4  # times the best estimate, past which a mapping is not worth compiling
TOLERANCE = 2e-3  # of the relative error, as XLA's products are TF32


def lstm(w, xs):
    def step(state, x):
        h, c = state
        i, f, g, o = jnp.split(x @ w[:INPUTS] + h @ w[INPUTS:], 4, 1)
        c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return (h, c), h

    return lax.scan(step, (jnp.zeros((xs.shape[1], w.shape[1] // 4)),) * 2, xs)[1]


def hmm(w, xs):
    moves = jax.nn.softmax(w)

    def step(belief, x):
        joint = (belief @ moves) * jnp.exp(x)
        evidence = joint.sum(1, keepdims=True)
        return joint / evidence, jnp.log(evidence)

    return lax.scan(step, jnp.ones_like(xs[0]) / len(w), xs)[1]


def of_step(step):
    return lambda w, xs: lax.scan(lambda h, x: (step(h, x, w), None), xs[0], xs)[0]


# Each loop with the widths of its state, and the numbers of problems.
SWEEP = (4, 8, 16, 32, 64, 128, 256), (1, 10, 100, 1000, 10_000, 100_000)
OTHERS = (12, 48, 300), (64, 16384)
LOOPS = {
    "lstm": (lstm, *SWEEP),
    "hmm": (hmm, *SWEEP),
    "logsumexp": (of_step(lambda h, x, w: jax.nn.logsumexp(h[..., None] + w, 1) + x), *OTHERS),
    "diffusion": (of_step(lambda h, *_: (jnp.roll(h, 1, 1) + jnp.roll(h, -1, 1)) / 2), *OTHERS),
    "attraction": (of_step(lambda h, *_: h + jnp.tanh(h[..., None] - h[:, None]).mean(1)), *OTHERS),
    "normalized": (of_step(lambda h, x, _: (h + x) * lax.rsqrt(h.var(1)[:, None] + 1)), *OTHERS),
}
CASES = {
    f"{loop} {width}x{problems}": (loop, width, problems)
    for loop, (_, widths, counts) in LOOPS.items()
    for problems in counts
    for width in widths
}


def shapes_of(name):
    loop, width, problems = CASES[name]
    steps = min(max(LANE_STEPS // problems, STEPS[0]), STEPS[-1])
    if loop == "lstm":
        return (INPUTS + width, 4 * width), (steps, problems, INPUTS)
    return (width, width), (steps, problems, width)


def compile_case(name):
    """By their labels: an estimate and an executable, for XLA, the planner's choice and others."""
    function = LOOPS[CASES[name][0]][0]
    args = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes_of(name)]

    def compiled(choose):
        with mock.patch.object(loops, "choose", choose):
            return jax.jit(jaxfuse.fuse(lambda *xs: function(*xs))).lower(*args).compile()

    watched = mock.Mock(wraps=rank.choose)
    executable = compiled(watched)
    listed, xla_us = watched.call_args.args
    chosen = rank.choose(listed, xla_us)
    own = (
        (label(chosen), chosen.estimate.us) if isinstance(chosen, rank.Option) else ("XLA", xla_us)
    )
    found = {"jit": ("XLA", xla_us, jax.jit(function).lower(*args).compile())}
    found["jaxfuse"] = *own, executable
    ranked = sorted(listed, key=lambda option: option.price)[:MOST_TIMED]
    hopeless = HOPELESS * min(xla_us, *(option.estimate.us for option in ranked))
    for option in ranked:
        if option is not chosen and option.estimate.us <= hopeless:
            number = next(n for n, each in enumerate(listed) if each is option)
            forced = compiled(lambda listed, _, number=number: listed[number])
            found[f"mapping {number}"] = label(option), option.estimate.us, forced
    return found


def label(option):
    team = option.phased.mapping.team
    words = [" x ".join(str(side.threads) for side in team.sides) or "1"]
    words += [f"{team.form.blocks} blocks"] * (team.form.blocks > 1)
    words += [f"{team.form.problems} problems"] * (team.form.problems > 1)
    words += ["inner loops"] * (option.phased.mapping.longest_unrolled < jnp.inf)
    return ", ".join(words + ["products ahead"] * (option.moved_us > 0))


def measure(name, compiled, seconds):
    w, xs = (jax.random.normal(jax.random.key(0), shape) for shape in shapes_of(name))
    args = w / len(w) ** 0.5, xs
    expected, times, checks = compiled["jit"][-1](*args), {}, {}
    for variant, (mapping, estimate_us, executable) in compiled.items():
        error = float(relative_error(executable(*args), expected))
        (took,) = timing.time_batches(
            {"": timing.back_to_back(executable, *args)}, seconds
        ).values()
        times[variant] = {"us": took.median * 1e6, "estimate_us": estimate_us, "mapping": mapping}
        checks[variant] = {"ok": error <= TOLERANCE, "error": error}
    return dict(zip(("loop", "width", "problems"), CASES[name]), times=times, checks=checks)


@jax.jit
def relative_error(result, expected):
    return jnp.linalg.norm((result - expected).ravel()) / jnp.linalg.norm(expected.ravel())


def work_on(names, seconds, all_compiled, device):
    try:
        cases = {name: compile_case(name) for name in names}
    finally:
        all_compiled.wait()
    with device:
        return {name: measure(name, compiled, seconds) for name, compiled in cases.items()}


def main(argv=None):
    parser = results.parser(__doc__)
    parser.add_argument("filter", nargs="*", default=["lstm", "hmm"], help="parts of cases' names")
    parser.add_argument("--jobs", type=int, default=1, help="processes that compile")
    parser.set_defaults(seconds=0.02)
    options = parser.parse_intermixed_args(argv)
    names = [name for name in CASES if any(part in name for part in options.filter)]
    if not (names := names[: 2 if options.small else None]):
        parser.error(f"no case matches; their names are like {next(iter(CASES))!r}")
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the processes share one GPU
    context = multiprocessing.get_context("spawn")
    # Only its end frees the device memory that a process has used.
    pool = ProcessPoolExecutor(options.jobs, context, max_tasks_per_child=1)
    with context.Manager() as manager, pool:
        shared = options.seconds, manager.Barrier(options.jobs), manager.Lock()
        shares = [names[job :: options.jobs] for job in range(options.jobs)]
        futures = [pool.submit(work_on, share, *shared) for share in shares]
        rows = {name: row for future in futures for name, row in future.result().items()}
    record = results.Results("mappings", options, names)
    for name in names:
        record.add(name, rows[name])
        cells = (
            f"{x['mapping']}: {x['us']:.0f} ({x['estimate_us']:.0f})"
            for x in rows[name]["times"].values()
        )
        print(f"{name:18}{results.speedup(rows[name]):6.2f}x", *cells, sep=" | ")
    return 0 if all(check["ok"] for row in rows.values() for check in row["checks"].values()) else 1


if __name__ == "__main__":
    sys.exit(main())
