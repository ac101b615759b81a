"""What the planner is told of the program around a jaxpr."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from jaxfuse.ir.plan import Plan

Veto = Callable[[Plan], str | None]
"""Gives a reason where the caller cannot run a plan, which is then left to XLA."""

Reuse = tuple[int, int | None]
"""An input whose buffer is free, and the output to take it. None: the first of its type."""


@dataclass(frozen=True)
class Setting:
    """It names the jaxpr's inputs and outputs by their numbers."""

    is_body: bool = False  # of control flow that XLA runs
    reusable: tuple[Reuse, ...] = ()
    sliced: tuple[int, ...] = ()  # inputs that are a step of a scan's xs
    stacked: tuple[int, ...] = ()  # outputs that are a step of its ys

    def donating(self, inputs: Iterable[int]) -> "Setting":
        return replace(self, reusable=self.reusable or tuple((number, None) for number in inputs))
