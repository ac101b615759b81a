"""How often a plan reads its row."""

from jaxfuse.ir.plan import Load, Plan
from jaxfuse.ir.sweeps import phases, sweeps

__all__ = ["passes_over_memory", "phases"]


def passes_over_memory(plan: Plan) -> int:
    """How many sweeps along the row would load from it, if none kept anything for the next."""
    return sum(any(isinstance(value, Load) for value in sweep) for sweep in sweeps(plan))
