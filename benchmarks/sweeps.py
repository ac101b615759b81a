"""Times one function over many shapes, to find cliffs.

Loops go by lanes and by steps, a stencil by its width, and rows by their length and number.
"""

import sys
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks import results, run
from benchmarks.rivals.loops import ASSOCIATIVE
from benchmarks.trial import Variant, compile_trials, device_works, measure
from benchmarks.workloads import Workload, loops, rows
from benchmarks.workloads.base import bf16
from jaxfuse import timing

LANES = [10**power for power in range(7)]
STEPS = [16, 128, 1024, 8192, 32768, 1 << 18, 1 << 20, 1 << 22, 1 << 24]
MOST_JIT_STEPS = 32768  # XLA takes 16 us for each. Past this, associative_scan is the referee
MOST_ELEMENTS = 1 << 28  # of each array of a recurrence
WIDTHS = [1 << power for power in range(5, 14)]
STENCIL_STEPS = 200
ROW_LENGTHS = [
    *(1, 2, 3, 7, 16, 33, 64, 127, 256, 768, 1025, 2048, 4099, 8192),
    *(16384, 32768, 50257, 131072, 262144, 1000003),
]
ROW_COUNTS = [1, 4, 16, 64, 256]
ELEMENTS = 1 << 26  # of each array in the sweep over row lengths


@dataclass(frozen=True)
class Point:
    sweep: str  # what varies
    curve: str
    x: int
    workload: Workload


def points(small):
    def some(values):
        return values[:2] if small else values

    for lanes in some(LANES):
        yield Point("lanes", "512 steps", lanes, recurrence(512, lanes))
    for lanes in (1, 16, 4096):
        curve = f"{lanes} lane{'s' * (lanes > 1)}"
        for steps in (n for n in some(STEPS) if n * lanes <= MOST_ELEMENTS):
            yield Point("steps", curve, steps, recurrence(steps, lanes))
    for step in (periodic, bounded):
        for width in some(WIDTHS):
            yield Point(
                "width", step.__name__, width, stencil(step, width, 3 if small else STENCIL_STEPS)
            )
    for fn in (rows.softmax, rows.rms_norm):
        for length in some(ROW_LENGTHS):
            count = (64 if small else ELEMENTS) // length
            yield Point("length", fn.__name__, length, row_function(fn, count, length))
        for length in (100,) if small else (32768, 1000003):
            for count in some(ROW_COUNTS):
                curve = f"{fn.__name__}, length {length}"
                yield Point("rows", curve, count, row_function(fn, count, length))


def recurrence(steps, lanes):
    def make(draw, _):
        return draw.uniform(0.5, 1, steps, lanes), draw.normal(steps, lanes)

    return Workload(f"recurrence {steps}x{lanes}", "loop", loops.linear_recurrence, make)


def periodic(u):
    around = sum(jnp.roll(u, shift, axis) for shift in (1, -1) for axis in (0, 1))
    return u + 0.2 * (around - 4 * u)


def bounded(u):
    around = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]
    return u.at[1:-1, 1:-1].add(0.2 * (around - 4 * u[1:-1, 1:-1]))


def stencil(step, width, steps):
    def heat(u):
        return lax.fori_loop(0, steps, lambda _, u: step(u), u)

    def make(draw, _):
        return (draw.uniform(0, 1, width, width),)

    return Workload(f"{step.__name__} {width}x{width}", "loop", heat, make)


def row_function(fn, count, length):
    def make(draw, _):
        x = draw.normal(count, length, dtype=bf16)
        return (x,) if fn is rows.softmax else (x, draw.normal(length))

    return Workload(f"{fn.__name__} {count}x{length}", "row", fn, make)


def is_too_long_for_jit(workload):
    return workload.fn in ASSOCIATIVE and len(workload.shapes()[0]) > MOST_JIT_STEPS


def rivals_of(workload):
    """A rival named "jit" takes the baseline's place."""
    fn = ASSOCIATIVE.get(workload.fn)
    name = "jit" if is_too_long_for_jit(workload) else "associative_scan"
    return {name: Variant(fn)} if fn else {}


def without_jit(row):
    """Gives associative_scan its own name back, where it has stood in for the baseline."""
    renamed = lambda figures: {"jaxfuse": figures["jaxfuse"], "associative_scan": figures["jit"]}
    row = {key: value for key, value in row.items() if key != "speedup"}
    return row | {key: renamed(row[key]) for key in ("times", "peak_bytes") if key in row}


def main(argv=None):
    parser = results.parser(__doc__)
    parser.add_argument("sweep", nargs="*", help="lanes, steps, width, length or rows")
    parser.set_defaults(seconds=0.1)
    options = parser.parse_intermixed_args(argv)
    chosen = list(points(options.small))
    if unknown := set(options.sweep) - {point.sweep for point in chosen}:
        parser.error(f"no such sweep: {', '.join(sorted(unknown))}")
    chosen = [point for point in chosen if not options.sweep or point.sweep in options.sweep]

    trials = compile_trials([point.workload for point in chosen], rivals_of, options.small)
    bandwidth = timing.memory_bandwidth(jax.devices()[0])
    record = results.Results("sweeps", options, bandwidth=bandwidth)
    print(run.HEADING)
    for point in chosen:
        name = point.workload.name
        row = measure(trials[name], options.seconds, bandwidth)
        place = {"sweep": point.sweep, "curve": point.curve, "x": point.x}
        line = run.line(name, row)
        if is_too_long_for_jit(point.workload):
            row, line = without_jit(row), f"{line} (against associative_scan)"
        record.add(f"{point.sweep}: {name}", place | row)
        print(line, flush=True)
        if "failure" in row and not device_works():
            break
    return 0 if all(map(results.is_valid, record.rows.values())) else 1


if __name__ == "__main__":
    sys.exit(main())
