"""Draws the charts and fills in the tables of the docs from the results in benchmarks/results.

A table goes between the lines `<!-- table: NAME -->` and `<!-- end table -->` of a page in
docs. Where several files hold the same figure, the latest run counts.
"""

import argparse
import json
import re
from pathlib import Path

from benchmarks import results

ROOT = Path(__file__).parents[1]
FAMILIES = {"loop": "Loops", "row": "Rows", "tree": "Trees", "chain": "Chains", "model": "Models"}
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
        rows = {
            name: _update(earlier["rows"].get(name, {}), row) for name, row in run["rows"].items()
        }
        merged[run["kind"]] = run | {"rows": earlier["rows"] | rows}
    return merged


def _update(old, new):
    """A later row keeps an earlier one's rivals and compile times, unless it has its own."""
    if "failure" in old or "failure" in new:
        return new
    return old | new | {key: old[key] | new[key] for key in ("times", "checks") if key in old}


def tables(runs):
    """name -> Markdown."""
    found = {}
    if run := runs.get("workloads"):
        rows = run["rows"]
        found = {"setup": _setup(run), "summary": _summary(rows), "compile": _compile(rows)}
        for family in FAMILIES:
            members = {name: row for name, row in rows.items() if row["family"] == family}
            found[family] = (_models if family == "model" else _workloads)(members)
        found["variety"] = _variety({n: r for n, r in rows.items() if r["family"] == "variety"})
        programs = {name: row for name, row in rows.items() if row["family"] == "programs"}
        small = {name: row for name, row in programs.items() if row.get("fits_a_thread")}
        found["libraries"] = _programs(small)
        found["programs"] = _programs({n: r for n, r in programs.items() if n not in small})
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
    means = results.family_means(rows)
    lines = [
        (title, means[family][0], *(f"{mean:.2f}x" for mean in means[family][1:]))
        for family, title in FAMILIES.items()
        if family in means
    ]
    if "programs" in means:  # another route is timed for only a few of these
        count, over_jit, _ = means["programs"]
        lines.append(("Programs as users write them", count, f"{over_jit:.2f}x", ""))
    return _table(("geometric mean", "workloads", "over `jax.jit`", "over the best other"), lines)


def _workloads(rows):
    def cells(row):
        best = [f"{_us(row, name)} ({name})" for name in results.rivals(row)]
        return (
            *(_us(row, "jit"), _us(row, "jaxfuse"), f"{results.speedup(row):.2f}x"),
            *(_target(row), f"{row['floor_us']:,.0f}", row["kernels"]),
            best[0] if best else "",
        )

    heading = "`jax.jit` µs", "jaxfuse µs", "speed-up", "target µs", "floor µs", "kernels"
    return _by_workload((*heading, "best other route, µs"), rows, cells)


def _programs(rows):
    has_rivals = any(results.is_valid(row) and results.rivals(row) for row in rows.values())

    def cells(row):
        seconds, memory = row.get("build_seconds"), row["peak_bytes"]
        best = next((f"{_us(row, name)} ({name})" for name in results.rivals(row)), "")
        return (
            *(_us(row, "jit"), _us(row, "jaxfuse"), f"{results.speedup(row):.2f}x"),
            *(_target(row), row["kernels"], row["xla_loops"]),
            f"{seconds['jit']:.1f} / {seconds['jaxfuse']:.1f}" if seconds else "",
            f"{memory['jaxfuse'] / memory['jit']:.2f}x",
            *[best] * has_rivals,
        )

    heading = "`jax.jit` µs", "jaxfuse µs", "speed-up", "target µs", "kernels", "loops left to XLA"
    heading += "compile s, `jax.jit` / jaxfuse", "peak memory"
    return _by_workload((*heading, *["best other route, µs"] * has_rivals), rows, cells)


def _models(rows):
    def cells(row):
        inner, memory = "jaxfuse on the activation", row["peak_bytes"]
        timed = row["checks"].get(inner, {}).get("ok")
        return (
            *(_us(row, "jit"), _us(row, "jaxfuse"), f"{results.speedup(row):.2f}x"),
            f"{results.speedup(row, of=inner):.2f}x" if timed else "",
            f"{memory['jit'] / 1e9:.2f} / {memory['jaxfuse'] / 1e9:.2f}",
        )

    heading = "`jax.jit` µs", "jaxfuse µs", "`fuse` on the loss", "`fuse` on the activation"
    return _by_workload((*heading, "peak GB, `jax.jit` / jaxfuse"), rows, cells)


def _variety(rows):
    def cells(row):
        busy = [sum(us for *_, us in row.get("profile", {}).get(v, ())) for v in ("jit", "jaxfuse")]
        on_gpu = [f"{us:,.1f}" for us in busy] + [f"{busy[0] / busy[1]:.2f}x" if all(busy) else ""]
        return _us(row, "jit"), _us(row, "jaxfuse"), f"{results.speedup(row):.2f}x", *on_gpu

    heading = "`jax.jit` µs", "jaxfuse µs", "speed-up"
    return _by_workload((*heading, *(f"GPU busy: {title}" for title in heading)), rows, cells)


def _compile(rows):
    lines = [
        (f"`{name}`", f"{cold['jit']:.2f}", f"{cold['jaxfuse']:.2f}")
        for name, row in rows.items()
        if (cold := row.get("compile_seconds"))
    ]
    return _table(("cold compile", "`jax.jit` s", "jaxfuse s"), lines)


def _by_workload(heading, rows, cells):
    invalid = ("failed or gave a wrong result", *[""] * (len(heading) - 1))
    lines = [
        (f"`{name}`", *(cells(row) if results.is_valid(row) else invalid))
        for name, row in rows.items()
    ]
    return _table(("workload", *heading), lines)


def _target(row):
    missed = " (missed)" if row["times"]["jaxfuse"]["us"] > row["target_us"] else ""
    return f"{row['target_us']}{missed}"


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
