"""What the planner is told of the program around a jaxpr, and of the devices that will run it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from jaxfuse.ir.gpu import H100, Gpu
from jaxfuse.planner.refusal import Refusal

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


@dataclass(frozen=True)
class Target:
    gpu: Gpu = H100
    refusal: Refusal | None = None  # why no kernel can run on these devices
    may_fall_back: bool = False  # XLA may yet compute any kernel's results, as on several devices
    platform: str = "cuda"  # whose lowering rules say what a primitive means
    weighs_profit: bool = True  # or else a kernel is made even where XLA is estimated to be as fast
