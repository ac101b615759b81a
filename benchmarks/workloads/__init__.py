"""The workloads that jaxfuse's speed goals are stated on, in plain JAX.

Each is timed as `w.jit(w.fn)` (the baseline) and `w.jit(fuse(w.fn, donate_argnums=w.donate))`.
`w.args(small=True)` gives a size for parity runs on a CPU.
"""

import csv
from pathlib import Path

from benchmarks.workloads import chains, loops, rows, trees
from benchmarks.workloads.base import Workload
from benchmarks.workloads.fields import FIELDS
from benchmarks.workloads.programs import PROGRAMS
from benchmarks.workloads.stress import STRESS
from benchmarks.workloads.variety import VARIETY

__all__ = [
    "FIELDS",
    "PROGRAMS",
    "PROGRAM_TARGETS",
    "STRESS",
    "TARGETS",
    "WORKLOADS",
    "Workload",
    "select",
]

WORKLOADS = [*chains.WORKLOADS, *trees.WORKLOADS, *loops.WORKLOADS, *rows.WORKLOADS]
MODEL_NAMES = ("transformer", "resnet")


def _read(table):
    return csv.DictReader((Path(__file__).parents[1] / table).read_text().splitlines())


# The most launches, and the microseconds to reach on an H100, for a call or a tree's step.
TARGETS = {
    row["workload"]: {"max_kernels": int(row["max_kernels"]), "target_us": int(row["target_us"])}
    for row in _read("targets.csv")
}
# The family that a program is most like, the microseconds a call to reach on an H100, and whether
# its problems are independent and small.
PROGRAM_TARGETS = {
    row["workload"]: {
        "kind": row["kind"],
        "target_us": int(row["target_us"]),
        "fits_a_thread": row["fits_a_thread"] == "yes",
    }
    for row in _read("program_targets.csv")
}


def select(filters: list[str], small: bool = False) -> list[Workload]:
    """The workloads that any filter picks; with no filter, the chains, trees, loops and rows.

    A filter is "all", a family, a whole name, or else a part of a name.
    """
    candidates = [*WORKLOADS, *VARIETY, *PROGRAMS, *FIELDS, *STRESS]
    families = {w.name: w.family for w in candidates} | dict.fromkeys(MODEL_NAMES, "model")
    names = set() if filters else {w.name for w in WORKLOADS}
    for word in filters:
        whole = {name for name, family in families.items() if word in ("all", family, name)}
        picked = whole or {name for name in families if word in name}
        if not picked:
            raise ValueError(f"no workload matches {word!r}; the names are {', '.join(families)}")
        names |= picked
    if names.intersection(MODEL_NAMES):
        from benchmarks.workloads.models import models  # only these need Flax and Optax

        candidates += models(small)
    return [w for w in candidates if w.name in names]
