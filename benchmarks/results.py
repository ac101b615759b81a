"""The JSON files that hold measurements, and the figures derived from their rows."""

import argparse
import datetime
import json
import re
import statistics
import sys
from importlib import metadata
from pathlib import Path

import jax

_PACKAGES = re.compile(r"jax|jaxlib|jaxfuse|torch|cupy.*|nvidia.cuda.nvrtc.*")


def parser(description):
    """The options that all measuring commands share."""
    options = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    options.add_argument("--out", type=Path, metavar="FILE.json", help="where to write the results")
    options.add_argument("--small", action="store_true", help="tiny sizes, to try it on a CPU")
    options.add_argument("--seconds", type=float, default=0.3, help="time spent on each variant")
    return options


class Results:
    """Rows by name. The file is rewritten after each, so a run that is cut short loses none."""

    def __init__(self, kind, options, order=(), **facts):
        self.path = options.out
        self.order = order  # of the names, where rows arrive in another
        self.rows = {}
        names = {package.name: package.version for package in metadata.distributions()}
        self.header = {
            "kind": kind,
            "date": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            "device": jax.devices()[0].device_kind,
            "small": options.small,
            "python": sys.version.split()[0],
            "versions": {n: v for n, v in sorted(names.items()) if _PACKAGES.fullmatch(n)},
            **facts,
        }

    def add(self, name, row):
        self.rows[name] = row
        self.rows = {n: self.rows[n] for n in self.order if n in self.rows} | self.rows
        if self.path:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            content = _rounded(self.header | {"rows": self.rows})
            self.path.write_text(json.dumps(content, indent=1) + "\n")


def is_valid(row):
    """Whether jaxfuse ran and matched `jax.jit`. No other row counts in any figure."""
    return "failure" not in row and row["checks"]["jaxfuse"]["ok"]


def speedup(row, over="jit"):
    """Of jaxfuse. A trial keeps its own figure against jax.jit, from batches of the same turn."""
    if over == "jit" and "speedup" in row:
        return row["speedup"]
    return row["times"][over]["us"] / row["times"]["jaxfuse"]["us"]


def regret(row):
    """How many times as long jaxfuse took as the fastest variant of all."""
    return row["times"]["jaxfuse"]["us"] / min(each["us"] for each in row["times"].values())


def rivals(row):
    """The other routes that gave the right result, the fastest first."""
    names = [name for name, check in row["checks"].items() if check["ok"]]
    others = [name for name in names if not name.startswith("jaxfuse")]
    return sorted(others, key=lambda name: row["times"][name]["us"])


def speedups_of(family, rows):
    return [speedup(row) for row in rows.values() if row["family"] == family and is_valid(row)]


def family_means(rows):
    """family -> (workloads, speed-up over jax.jit, and over the best of it and the rivals)."""
    valid = [row for row in rows.values() if is_valid(row)]
    means = {}
    for family in dict.fromkeys(row["family"] for row in valid):
        members = [row for row in valid if row["family"] == family]
        over_best = [min(speedup(row, over=n) for n in ("jit", *rivals(row))) for row in members]
        mean = statistics.geometric_mean
        means[family] = len(members), mean(map(speedup, members)), mean(over_best)
    return means


def _rounded(value):
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_rounded(item) for item in value]
    return float(f"{value:.5g}") if isinstance(value, float) else value
