"""What each element of each kind of operation is made of. Importing a module adds its rules."""

from jaxfuse.planner.rules import (
    arithmetic,
    indexing,
    random,
    reductions,
    running,
    total_order,
    views,
)
from jaxfuse.planner.rules.table import MOVES, RULES, Family, family_of

__all__ = [
    "MOVES",
    "RULES",
    "Family",
    "arithmetic",
    "family_of",
    "indexing",
    "random",
    "reductions",
    "running",
    "total_order",
    "views",
]
