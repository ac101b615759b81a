"""What the planner hands on: a program of kernels and XLA's own operations, in order."""

from dataclasses import dataclass

from jaxfuse.ir.plan import Kernel
from jaxfuse.planner.graph.nodes import Graph, Node, Var
from jaxfuse.planner.refusal import Refusal


@dataclass(frozen=True, eq=False)
class KernelStep:
    kernel: Kernel
    operands: tuple[Var, ...]  # in the order of the kernel's inputs
    results: tuple[Var, ...]  # and of its outputs
    nodes: tuple[Node, ...]  # all that it computes


@dataclass(frozen=True, eq=False)
class XlaStep:
    node: Node
    refusal: Refusal

    @property
    def nodes(self) -> tuple[Node, ...]:
        return (self.node,)

    @property
    def operands(self) -> tuple[Var, ...]:
        return self.node.operands

    @property
    def results(self) -> tuple[Var, ...]:
        return self.node.outputs


ProgramStep = KernelStep | XlaStep


@dataclass(frozen=True, eq=False)
class Program:
    graph: Graph
    steps: tuple[ProgramStep, ...]

    @property
    def kernels(self) -> list[Kernel]:
        return [step.kernel for step in self.steps if isinstance(step, KernelStep)]
