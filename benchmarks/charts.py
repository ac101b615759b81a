"""The pictures in the README and the docs."""

import statistics

from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from benchmarks import results

COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00")
TIE = 0.97
AXIS_LABELS = {
    "lanes": "lanes",
    "steps": "steps",
    "width": "width of a square field",
    "length": "row length",
    "rows": "rows",
}


def speedups(run, families, path):
    """A line for each family, with a dot for each program and a bar at their geometric mean."""
    figure = Figure(figsize=(11, 4.6), layout="constrained")
    axes = figure.subplots()
    gains = {title: results.speedups_of(family, run["rows"]) for family, title in families.items()}
    gains = {title: sorted(each) for title, each in gains.items() if each}
    for line, each in enumerate(gains.values()):
        # Neighbours go to different heights, so that ties do not hide each other.
        heights = [line + 0.55 * ((n * 0.618 + 0.5) % 1 - 0.5) for n in range(len(each))]
        colors = [COLORS[1] if x < TIE else "grey" if x <= 1 / TIE else COLORS[0] for x in each]
        axes.scatter(each, heights, s=18, c=colors, alpha=0.8, linewidths=0)
        mean = statistics.geometric_mean(each)
        axes.vlines(mean, line - 0.36, line + 0.36, color="black", linewidth=1.5)
        place = axes.get_yaxis_transform()
        axes.text(1.01, line, f"{mean:.3g}x, worst {each[0]:.2f}x", transform=place, va="center")
    axes.axvline(1, color="black", linewidth=0.6, zorder=0)
    axes.set_yticks(range(len(gains)), [f"{title} ({len(each)})" for title, each in gains.items()])
    axes.set(xscale="log", ylim=(len(gains) - 0.5, -0.5))
    axes.set_xlabel("speed-up over jax.jit. Grey: within 3%. Orange: slower. Bar: geometric mean")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 3), numticks=20))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}x"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.grid(axis="x", alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    count = sum(map(len, gains.values()))
    axes.set_title(f"All {count} benchmark programs, in one run on an {run['device']}", loc="left")
    figure.savefig(path, dpi=130)


def sweeps(run, names, path):
    """A panel for each of the sweeps `names`, with associative_scan dashed where it was timed."""
    figure = Figure(figsize=(11, 3.8), layout="constrained")
    valid = [row for row in run["rows"].values() if results.is_valid(row)]
    for axes, sweep in zip(figure.subplots(1, len(names)), names, strict=True):
        rows = sorted((row for row in valid if row["sweep"] == sweep), key=lambda row: row["x"])
        has_jit = all("jit" in row["times"] for row in rows)
        for color, curve in zip(COLORS, dict.fromkeys(r["curve"] for r in rows), strict=False):
            _curve(axes, [row for row in rows if row["curve"] == curve], color, has_jit)
        axes.set(xscale="log", xlabel=AXIS_LABELS[sweep])
        (_speedup_axis if has_jit else _time_axis)(axes)
        if rows:
            axes.legend(frameon=False, fontsize=8)
    figure.suptitle(run["device"], x=0.01, ha="left")
    figure.savefig(path, dpi=130)


def _curve(axes, rows, color, has_jit):
    """Of speed-ups, or if jax.jit was too slow to time at some points, of times and their floor."""
    y = results.speedup if has_jit else lambda row, variant: row["times"][variant]["us"]
    for variant, style in (("jaxfuse", "o-"), ("associative_scan", "s--")):
        right = (row for row in rows if row["checks"].get(variant, {}).get("ok", True))
        if timed := [row for row in right if variant in row["times"]]:
            xy = [row["x"] for row in timed], [y(row, variant) for row in timed]
            axes.plot(*xy, style, color=color, markersize=4, label=f"{variant}, {rows[0]['curve']}")
    if not has_jit:
        axes.plot([r["x"] for r in rows], [r["floor_us"] for r in rows], ":", color=color)


def mappings(run, path):
    """For each loop, the speed-up over its width, and how the chosen mapping did against others."""
    figure = Figure(figsize=(11, 3.8), layout="constrained")
    valid = [row for row in run["rows"].values() if results.is_valid(row)]
    loops = list(dict.fromkeys(row["loop"] for row in valid))
    *panels, regrets = figure.subplots(1, len(loops) + 1)
    for axes, loop, color in zip(panels, loops, COLORS, strict=False):
        rows = [row for row in valid if row["loop"] == loop]
        counts = sorted({row["problems"] for row in rows})
        for number, problems in enumerate(counts):
            curve = sorted(
                (r["width"], results.speedup(r)) for r in rows if r["problems"] == problems
            )
            shade = colormaps["viridis"](0.9 * number / max(len(counts) - 1, 1))
            axes.plot(*zip(*curve), "o-", color=shade, markersize=4, label=f"{problems:,}")
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axes.set(xlabel="width", title=loop.upper())
        _speedup_axis(axes)
        regrets.plot(
            sorted(map(results.regret, rows)), "o", color=color, markersize=3, label=loop.upper()
        )
    panels[0].legend(title="problems", frameon=False, fontsize=8, ncols=2)
    regrets.set(xlabel="points, in order", ylabel="chosen mapping over the fastest")
    regrets.spines[["top", "right"]].set_visible(False)
    regrets.legend(frameon=False, fontsize=8)
    figure.suptitle(run["device"], x=0.01, ha="left")
    figure.savefig(path, dpi=130)


def _time_axis(axes):
    axes.set(yscale="log", ylabel="microseconds; dotted: the memory floor")
    axes.set_ylim(10, 4 * axes.get_ylim()[1])  # room for the legend
    axes.grid(axis="y", alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def _speedup_axis(axes):
    axes.set(yscale="log", ylabel="speed-up over jax.jit")
    axes.axhline(1, color="black", linewidth=0.8)
    low, high = axes.get_ylim()
    steps = (1, 2, 5) if high > 5 * low else (1, 1.2, 1.5, 2, 3, 4, 5, 6, 8, 9)
    axes.yaxis.set_major_locator(LogLocator(subs=steps, numticks=20))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}x"))
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.grid(axis="y", alpha=0.25)
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)
