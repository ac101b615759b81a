"""Draws the charts and fills in the tables of the docs from the results in benchmarks/results.

A table goes between the lines `<!-- table: NAME -->` and `<!-- end table -->` of a page in
docs. Where several files hold the same figure, the latest run counts.
"""

import argparse
import json
import re
import statistics
from pathlib import Path

from benchmarks import results

ROOT = Path(__file__).parents[1]
FAMILIES = {
    "programs": "Programs with loops, as users write them",
    "loop": "Loops that were tuned for",
    "tree": "Optimizer updates",
    "stress": "Programs written to find losses",
    "variety": "Short functions",
    "row": "Norms, softmax and losses",
    "chain": "Elementwise chains",
    "fields": "Programs where XLA is strong",
    "model": "Transformer and ResNet",
}
_MARKED = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end table -->)", re.DOTALL)


def load(folder):
    """kind -> the latest run's facts, with the rows of all runs of that kind."""
    files = [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]
    runs = [run for run in files if isinstance(run, dict) and "kind" in run]
    merged = {}
    for run in sorted(runs, key=lambda run: run["date"]):
        earlier = merged.get(run["kind"], run | {"rows": {}})
        if (earlier["device"], earlier["small"]) != (run["device"], run["small"]):
            raise SystemExit(f"{folder} mixes {run['kind']} of different devices or sizes")
        merged[run["kind"]] = run | {"rows": earlier["rows"] | run["rows"]}
    return merged


def tables(runs):
    """name -> Markdown."""
    found = {}
    if run := runs.get("workloads"):
        rows = run["rows"]
        found = {"setup": _setup(run), "summary": _summary(rows)}
        small = {name: row for name, row in rows.items() if row.get("fits_a_thread")}
        found["libraries"] = _workloads(small)
        for family in FAMILIES:
            members = {n: r for n, r in rows.items() if r["family"] == family and n not in small}
            found[family] = _workloads(members)
    if run := runs.get("rivals"):
        found["rivals"] = _rivals({n: r for n, r in run["rows"].items() if results.is_valid(r)})
    if run := runs.get("overheads"):
        lines = [
            (name, _us(row, "jit"), _us(row, "jaxfuse"), f"{1 / results.speedup(row):.2f}")
            for name, row in run["rows"].items()
        ]
        found["overheads"] = _table(("cost", "`jax.jit` µs", "jaxfuse µs", "ratio"), lines)
    return found


def _setup(run):
    versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
    return f"Last measured on {run['date'][:10]} on one {run['device']}, with {versions}.\n"


def _summary(rows):
    lines = []
    for family, title in FAMILIES.items():
        if gains := results.speedups_of(family, rows):
            figures = statistics.geometric_mean(gains), statistics.median(gains), min(gains)
            lines.append((title, len(gains), *(f"{figure:.2f}x" for figure in figures)))
    return _table(("family", "programs", "geometric mean", "median", "worst"), lines)


def _compiles(row):
    seconds = row.get("compile_seconds") or row.get("build_seconds")
    return f"{seconds['jit']:.1f} / {seconds['jaxfuse']:.1f}" if seconds else ""


def _busy(row):
    """The sum of the kernels' times in a profile."""
    kernels = row.get("profile", {}).values()
    return " / ".join(f"{sum(us for *_, us in each):,.0f}" for each in kernels)


def _target(row):
    if "target_us" not in row:
        return ""
    return f"{row['target_us']}{' (missed)' * (row['times']['jaxfuse']['us'] > row['target_us'])}"


_COLUMNS = {
    "`jax.jit` µs": lambda row: _us(row, "jit"),
    "jaxfuse µs": lambda row: _us(row, "jaxfuse"),
    "speed-up": lambda row: f"{results.speedup(row):.2f}x",
    "target µs": _target,
    "floor µs": lambda row: f"{row['floor_us']:,.0f}" if "max_kernels" in row else "",
    "GPU busy µs": lambda row: "" if "target_us" in row else _busy(row),
    "kernels": lambda row: str(row["kernels"]),
    "compile s": _compiles,
    "memory": lambda row: f"{row['peak_bytes']['jaxfuse'] / row['peak_bytes']['jit']:.2f}x",
}


def _workloads(rows):
    """With the columns that any of them has something in."""
    valid = [row for row in rows.values() if results.is_valid(row)]
    columns = {title: cell for title, cell in _COLUMNS.items() if any(map(cell, valid))}
    invalid = ("failed or gave a wrong result", *[""] * (len(columns) - 1))
    lines = [
        (f"`{name}`", *([cell(row) for cell in columns.values()] if row in valid else invalid))
        for name, row in rows.items()
    ]
    return _table(("program", *columns), lines)


def _rivals(rows):
    lines = []
    for name, row in rows.items():
        for best in results.rivals(row)[:1]:
            gain = f"{results.speedup(row, over=best):.2f}x"
            lines.append((f"`{name}`", best, _us(row, best), _us(row, "jaxfuse"), gain))
    return _table(("program", "best other route", "its µs", "jaxfuse µs", "speed-up"), lines)


def _us(row, variant):
    us = row["times"][variant]["us"]
    return f"{us:,.0f}" if us >= 100 else f"{us:.1f}"


def _table(heading, lines):
    rule = ("---", *["---:"] * (len(heading) - 1))
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in (heading, rule, *lines))


def fill(page, found):
    """`page` with each marked table replaced."""

    def replace(match):
        if match[2] not in found:
            raise SystemExit(f"no results for the table {match[2]!r}, only for {', '.join(found)}")
        return f"{match[1]}\n{found[match[2]]}\n{match[3]}"

    return _MARKED.sub(replace, page)


def main(argv=None):
    from benchmarks import charts  # only these need Matplotlib

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=ROOT / "benchmarks" / "results")
    parser.add_argument("--docs", type=Path, default=ROOT / "docs")
    options = parser.parse_args(argv)
    runs = load(options.results)
    if not runs:
        parser.error(f"{options.results} holds no results")
    images = options.docs / "images"
    images.mkdir(parents=True, exist_ok=True)
    if "workloads" in runs:
        charts.speedups(runs["workloads"], FAMILIES, images / "speedups.png")
    if "sweeps" in runs:
        charts.sweeps(runs["sweeps"], ("lanes", "steps", "width"), images / "loop_sweeps.png")
        charts.sweeps(runs["sweeps"], ("length", "rows"), images / "row_sweeps.png")
    if "mappings" in runs:
        charts.mappings(runs["mappings"], images / "team_sweeps.png")
    for page in options.docs.glob("*.md"):
        page.write_text(fill(page.read_text(), tables(runs)))


if __name__ == "__main__":
    main()
