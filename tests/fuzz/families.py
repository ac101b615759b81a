"""Forms that ordinary moves seldom or never reach. A third of all programs is built around one."""

from collections.abc import Callable
from dataclasses import dataclass
from random import Random

from fuzz import (
    borrowing,
    constants,
    coupled,
    expansions,
    fields,
    indexing,
    inner_scans,
    matrices,
    memory,
    polls,
    products,
    recurrences,
    regions,
    running,
    tables,
    teams,
    totals,
    traps,
    votes,
)

SHARE = 1 / 3  # of all seeds


@dataclass(frozen=True)
class Family:
    """`write` adds lines to a scope and returns their results. All inputs are finite.

    A float result with an infinite bound may hold anything, so the program only returns it.
    """

    write: Callable
    weight: float
    layers: tuple[str, ...] = ("vjp", "jvp", "vmap", "checkpoint")  # that plain JAX can referee
    settings: tuple[str, ...] = ()  # ambient ones that it always runs under


FAMILIES = {
    "memory": Family(memory.write, 5),
    # Derivatives are compared with a tolerance, which means nothing beside 2**100.
    "totals": Family(totals.write, 6, layers=("vmap", "checkpoint")),
    "tables": Family(tables.write, 3, layers=("vmap", "checkpoint")),
    "gather": Family(indexing.write_gather, 2.5),
    "scatter": Family(indexing.write_scatter, 2),
    "product": Family(products.write, 3),
    # JAX's own transformations bind a region's equations again under the caller's setting.
    "region": Family(regions.write, 2.5, layers=()),
    "constants": Family(constants.write, 0.7, settings=("legacy printing",)),
    "coupled": Family(coupled.write, 3),
    "inner_scans": Family(inner_scans.write, 2),
    "matrices": Family(matrices.write, 2, layers=("vmap", "checkpoint")),
    "polls": Family(polls.write, 3, layers=("checkpoint",)),
    "votes": Family(votes.write, 2, layers=("vmap",)),
    "traps": Family(traps.write, 2, layers=()),
    "borrowing": Family(borrowing.write, 3, layers=("vmap", "checkpoint")),
    "expansions": Family(expansions.write, 1.5, layers=()),
    "recurrences": Family(recurrences.write, 4),
    "teams": Family(teams.write, 5),
    "fields": Family(fields.write, 4),
    "running": Family(running.write, 4),
}


def family_of(seed):
    """A name, or None. It has its own generator, so a new family changes no ordinary program."""
    rng = Random(f"family {seed}")
    (name,) = rng.choices(list(FAMILIES), [family.weight for family in FAMILIES.values()])
    return name if rng.random() < SHARE else None
