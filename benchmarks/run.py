"""Checks each workload against jax.jit, then times both.

Set JAX_COMPILATION_CACHE_DIR to spare later runs most of the compiling.
"""

import contextlib
import functools
import os
import sys

import jax

import jaxfuse
from benchmarks import compile_times, results, workloads
from benchmarks.rivals import loops
from benchmarks.rivals.workers import Workers
from benchmarks.trial import Variant, attempt, compile_trials, describe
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

    def rivals_of(workload):
        return jax_rivals(workload, options.small) if options.rivals else {}

    with contextlib.closing(Workers(selected if options.rivals else [], options.small)) as workers:
        trials = compile_trials(selected, rivals_of, options.small)
        workers.wait()
        bandwidth = timing.memory_bandwidth(jax.devices()[0])
        record = results.Results("workloads", options, bandwidth=bandwidth)
        print(f"{record.header['device']}: {bandwidth / 1e9:.0f} GB/s\n{HEADING}", flush=True)
        for workload in selected:
            name = workload.name
            row = measure(trials.pop(name), options.seconds, bandwidth, options.profile)
            if "failure" not in row:
                workers.measure(name, options.seconds, row)
            record.add(name, row | workloads.TARGETS.get(name, {}) | cold.get(name, {}))
            print(line(name, record.rows[name]), flush=True)
            print_profile(row)
            if "failure" in row and not device_works():
                print("That fault took the device with it. Not run:", *trials)
                break
    print_summary(record.rows)
    return 0 if all(map(results.is_valid, record.rows.values())) else 1


def parse(argv):
    parser = results.parser(__doc__)
    add = parser.add_argument
    add("filter", nargs="*", help="names or their parts, families (chain, variety, ...), or all")
    add("--rivals", action="store_true", help="also torch.compile, cupy.fuse, and other JAX forms")
    add("--profile", action="store_true", help="print each kernel's time on the device")
    add("--compile-times", action="store_true", help="also time cold compiles, one at a time")
    options = parser.parse_intermixed_args(argv)
    try:
        return options, workloads.select(options.filter, options.small)
    except ValueError as error:
        parser.error(str(error))


def jax_rivals(workload, small):
    if workload.family == "model":
        from benchmarks.workloads.models import models

        (twin,) = (w for w in models(small, jaxfuse.fuse) if w.name == workload.name)
        return {"jaxfuse on the activation": Variant(twin.fn)}
    return loops.variants(workload) if workload.family == "loop" else {}


def measure(trial, seconds, bandwidth, profile=False):
    row, failure = attempt(functools.partial(trial.measure, seconds, bandwidth, profile))
    return {"family": trial.workload.family} | (row or {"failure": describe(failure)})


def device_works():
    return attempt(lambda: float(jax.numpy.ones(2).sum()))[0] == 2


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
    if "error_with_excess_precision" in check:
        yield f"{check['error_with_excess_precision']:.1e} from jit with excess precision"
    if results.speedup(row) < 1 / 1.03:
        yield "SLOWER"
    if (excess := times["jaxfuse"]["us"] / row.get("target_us", float("inf")) - 1) > 0:
        yield f"{excess:.0%} over target"
    if row["kernels"] > row.get("max_kernels", row["kernels"]):
        yield "too many kernels"
    if row["xla_loops"]:
        yield "XLA runs a loop"
    if row["xla_kernels"] and row["family"] != "model":
        yield f"XLA runs {sum(row['xla_kernels'].values())}: {next(iter(row['xla_kernels']))}"
    shown = [*results.rivals(row)[:1], *(name for name in times if name.startswith("jaxfuse "))]
    yield from (f"{name} {times[name]['us']:.0f}" for name in shown)
    wrong = [
        name for name, other in row["checks"].items() if other is not check and not other["ok"]
    ]
    yield from (f"{name} differs" for name in wrong)
    yield from (f"{name} failed" for name in row["failed_rivals"])
    if cold := row.get("compile_seconds"):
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
