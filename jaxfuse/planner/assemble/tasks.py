"""A task computes some arrays from others in memory. All between them is recomputed inside it."""

from dataclasses import dataclass
from enum import Enum, auto

from jaxfuse.planner.graph.nodes import Node, Var
from jaxfuse.planner.mapping.mapping import MappedLoop


class Kind(Enum):
    MAP = auto()  # an array, element by element
    REDUCE = auto()
    PARTIAL = auto()  # the first half of a split reduction, which many blocks share
    FINISH = auto()  # and the second, over the partial results
    LOOP = auto()


@dataclass(frozen=True, eq=False)
class Task:
    kind: Kind
    node: Node
    results: tuple[Var, ...]
    leaves: frozenset[Var]
    optional: bool = False  # it may be inlined after all, if that turns out to be cheaper
    only_reads: bool = False  # its kernel is a poor place to write an array of its size
    transposes: bool = False  # it needs a kernel that goes through tiles

    @property
    def swept(self) -> Var:
        """The array that the task visits every element of. A loop has none."""
        if self.kind is Kind.FINISH:
            return next(iter(self.leaves))
        return self.results[0] if self.kind is Kind.MAP else self.node.inputs[0]

    @property
    def size(self) -> int:
        return self.node.mapping.size if isinstance(self.node, MappedLoop) else self.swept.size
