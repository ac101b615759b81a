"""Times one function over many shapes, to find cliffs: loops by lanes and steps, rows by length."""

import sys
from dataclasses import dataclass

import jax

from benchmarks import results, run
from benchmarks.rivals.loops import ASSOCIATIVE
from benchmarks.trial import Variant, compile_trials, device_works, measure
from benchmarks.workloads import Workload, loops, rows
from benchmarks.workloads.base import bf16
from jaxfuse import timing

LANES = [10**power for power in range(7)]
STEPS = [16, 128, 1024, 8192, 32768]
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
    for lanes in (16, 4096):
        for steps in some(STEPS):
            yield Point("steps", f"{lanes} lanes", steps, recurrence(steps, lanes))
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


def row_function(fn, count, length):
    def make(draw, _):
        x = draw.normal(count, length, dtype=bf16)
        return (x,) if fn is rows.softmax else (x, draw.normal(length))

    return Workload(f"{fn.__name__} {count}x{length}", "row", fn, make)


def rivals_of(workload):
    fn = ASSOCIATIVE.get(workload.fn)
    return {"associative_scan": Variant(fn)} if fn else {}


def main(argv=None):
    parser = results.parser(__doc__)
    parser.add_argument("sweep", nargs="*", help="lanes, steps, length or rows; by default all")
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
        record.add(f"{point.sweep}: {name}", place | row)
        print(run.line(name, row), flush=True)
        if "failure" in row and not device_works():
            break
    return 0 if all(map(results.is_valid, record.rows.values())) else 1


if __name__ == "__main__":
    sys.exit(main())
