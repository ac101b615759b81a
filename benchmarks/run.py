"""Checks each workload against jax.jit, then times both.

Set JAX_COMPILATION_CACHE_DIR to spare later runs most of the compiling. For the family
`programs`, install the `bench` extra and give `--jobs`. There `--rivals` adds only PyTorch's
LSTM, GRU and CTC loss.
"""

import contextlib
import functools
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import jax

import jaxfuse
from benchmarks import compile_times, results, workloads
from benchmarks.jobs import Jobs
from benchmarks.rivals import loops
from benchmarks.rivals.workers import Workers
from benchmarks.trial import Trial, Variant, compile_trials, device_works, measure
from jaxfuse import timing

HEADING = (
    f"{'workload':24}{'jit us':>10}{'jaxfuse':>10}{'spread':>7}{'target':>7}{'floor':>7}"
    f"{'speed-up':>9}{'kernels':>8}{'memory':>7}  notes"
)


def main(argv=None):
    options, selected = parse(argv)
    if options.rivals or options.compile_times:
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.5")  # leave room for workers
    cold = compile_times.measure(selected, options.small) if options.compile_times else {}
    targets = workloads.TARGETS | workloads.PROGRAM_TARGETS

    with (
        contextlib.closing(Workers(selected if options.rivals else [], options.small)) as workers,
        compiled(selected, options) as rows,
    ):
        workers.wait()
        bandwidth = timing.memory_bandwidth(jax.devices()[0])
        kind = "rivals" if options.rivals else "workloads"
        order = [workload.name for workload in selected]
        record = results.Results(kind, options, order, bandwidth=bandwidth)
        print(f"{record.header['device']}: {bandwidth / 1e9:.0f} GB/s\n{HEADING}", flush=True)
        for name, row in rows(options.seconds, bandwidth, options.profile):
            if "failure" not in row:
                workers.measure(name, options.seconds, row)
            record.add(name, row | targets.get(name, {}) | cold.get(name, {}))
            print(line(name, record.rows[name]), flush=True)
            print_profile(row)
    print_summary(record.rows)
    return 0 if all(map(results.is_valid, record.rows.values())) else 1


def parse(argv):
    parser = results.parser(__doc__)
    add = parser.add_argument
    add("filter", nargs="*", help="names or their parts, families (loop, programs, ...), or all")
    add("--rivals", action="store_true", help="also PyTorch, cupy.fuse, and other JAX forms")
    add("--profile", action="store_true", help="print each kernel's time on the device")
    add("--compile-times", action="store_true", help="also time cold compiles, one at a time")
    add("--skip", nargs="+", default=[], metavar="FILTER", help="leave these out")
    add("--jobs", type=int, metavar="N", help="compile in N processes, and time that too")
    add("--timeout", type=float, default=180, help="with --jobs, the seconds that count as a hang")
    options = parser.parse_intermixed_args(argv)
    if options.jobs is not None and options.jobs < 1:
        parser.error("--jobs must be at least 1")
    try:
        selected = workloads.select(options.filter, options.small)
        skipped = {w.name for w in workloads.select(options.skip)} if options.skip else ()
    except ValueError as error:
        parser.error(str(error))
    if not (selected := [w for w in selected if w.name not in skipped]):
        parser.error("--skip leaves nothing to run")
    return options, selected


@contextlib.contextmanager
def compiled(selected, options):
    """Compiles all. Gives a function that then measures them, and yields each name and row."""
    if options.jobs:
        prepare = functools.partial(compile_alone, options)
        with contextlib.closing(Jobs(selected, prepare, options.jobs, options.timeout)) as jobs:
            jobs.compile()
            yield jobs.rows
    else:
        trials = compile_trials(selected, functools.partial(jax_rivals, options), options.small)
        yield functools.partial(rows_of, {w.name: trials.pop(w.name) for w in selected})


def compile_alone(options, name):
    (workload,) = workloads.select([name], options.small)
    with ThreadPoolExecutor(1) as pool:
        return Trial(workload, jax_rivals(options, workload), options.small, pool, alone=True)


def rows_of(trials, *how):
    for name in list(trials):
        row = measure(trials.pop(name), *how)
        yield name, row
        if "failure" in row and not device_works():
            print("That fault took the device with it. Not run:", *trials)
            return


def jax_rivals(options, workload):
    if not options.rivals:
        return {}
    if workload.family == "model":
        from benchmarks.workloads.models import models

        (twin,) = (w for w in models(options.small, jaxfuse.fuse) if w.name == workload.name)
        return {"jaxfuse on the activation": Variant(twin.fn)}
    return loops.variants(workload) if workload.family == "loop" else {}


def line(name, row):
    if "failure" in row:
        return f"{name:24}FAILED {row['failure'].splitlines()[0][:160]}"
    jit, fused, memory = row["times"]["jit"], row["times"]["jaxfuse"], row["peak_bytes"]
    kernels = f"{row['kernels']}/{row.get('max_kernels', '-')}"
    return (
        f"{name:24}{jit['us']:10.1f}{fused['us']:10.1f} {fused['spread_us'] / fused['us']:6.1%}"
        f"{row.get('target_us', '-'):>7}{row['floor_us']:7.0f}{results.speedup(row):8.2f}x"
        f"{kernels:>8}{memory['jaxfuse'] / memory['jit']:6.2f}x  {'; '.join(notes(row))}"
    )


def notes(row):
    times, check = row["times"], row["checks"]["jaxfuse"]
    if not check["ok"]:
        yield f"WRONG: error {check['error']:.1e} > {check['tolerance']:.0e}"
    elif (worst := check.get("worst_output_error", 0)) > check["tolerance"]:
        yield f"one output is off by {worst:.1e}"
    if "error_with_excess_precision" in check:
        yield f"{check['error_with_excess_precision']:.1e} from jit with excess precision"
    if results.speedup(row) < 1 / 1.03:
        yield "SLOWER"
    if (excess := times["jaxfuse"]["us"] / row.get("target_us", float("inf")) - 1) > 0:
        yield f"{excess:.0%} over target"
    if row["kernels"] > row.get("max_kernels", row["kernels"]):
        yield "too many kernels"
    if row["xla_loops"]:
        yield f"XLA runs {row['xla_loops']} loop{'s' * (row['xla_loops'] > 1)}"
    if row["xla_kernels"] and row["family"] != "model":
        yield f"XLA runs {sum(row['xla_kernels'].values())}: {next(iter(row['xla_kernels']))}"
    shown = [*results.rivals(row)[:1], *(name for name in times if name.startswith("jaxfuse "))]
    yield from (f"{name} {times[name]['us']:.0f}" for name in shown)
    wrong = [
        name for name, other in row["checks"].items() if other is not check and not other["ok"]
    ]
    yield from (f"{name} differs" for name in wrong)
    yield from (f"{name} failed" for name in row["failed_rivals"])
    if cold := row.get("compile_seconds") or row.get("build_seconds"):
        yield f"compiles in {cold['jaxfuse']:.2f} s, jit {cold['jit']:.2f}"


def print_profile(row):
    for variant, kernels in row.get("profile", {}).items():
        total = f"{sum(us for *_, us in kernels):.1f} us" if kernels else "no profile to be had"
        print(f"  {variant}: {total}")
        for kernel, launches, us in kernels:
            print(f"  {us:12.1f} us {launches:6g} x  {kernel[:90]}")


def print_summary(rows):
    print(f"\n{HEADING}", *(line(name, row) for name, row in rows.items()), sep="\n")
    for family, (count, over_jit, over_best) in results.family_means(rows).items():
        best = f", {over_best:.2f}x the best other route" if over_best != over_jit else ""
        print(f"{family}: {over_jit:.2f}x jax.jit{best} (geometric mean of {count})")


if __name__ == "__main__":
    sys.exit(main())
