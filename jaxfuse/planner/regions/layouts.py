"""Where the sequences along one axis of an array lie in memory, and what suits them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from jaxfuse.ir.affine import ZERO, Axis, along, flatten
from jaxfuse.ir.gpu import VECTOR_WORDS, WORD, Gpu
from jaxfuse.ir.powers import power_above, power_below
from jaxfuse.planner import limits
from jaxfuse.planner.graph.nodes import Node, Var
from jaxfuse.planner.regions.lanes import asked_for
from jaxfuse.planner.rules import Family, family_of

_STEP_US = 0.016  # of a thread that walks down a column, with its loads far ahead
_CHUNK_LAUNCHES = 2  # that chunks add: for their totals, and for the running result of those
_INLINED = (Family.ARITHMETIC, Family.RESHAPE, Family.VIEW)


@dataclass(frozen=True)
class Sequences:
    shape: tuple[int, ...]
    axis: int
    stride: int  # in the arrays that a kernel would read and write, whichever is greater

    @property
    def length(self) -> int:
        return self.shape[self.axis]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def lanes(self) -> list[int]:
        """The dimensions along which each row is a problem by itself.

        A few sequences that are interleaved, such as the 3 coordinates of a path, make one row.
        """
        are_few = _stride(self.shape, self.axis) <= VECTOR_WORDS
        return [d for d in range(self.axis if are_few else len(self.shape)) if d != self.axis]

    @property
    def row(self) -> int:
        """The values of one such problem."""
        return self.size // math.prod(self.shape[d] for d in self.lanes)

    @property
    def are_dense(self) -> bool:
        return self.stride <= VECTOR_WORDS

    def suit_teams(self, gpu: Gpu, longest: int) -> bool:
        is_cheap = self.are_dense or self._scattered_us(gpu) <= _CHUNK_LAUNCHES * gpu.launch_us
        return self.length <= limits.SHORT_SEQUENCE or (is_cheap and self.row <= longest)

    def _scattered_us(self, gpu: Gpu) -> float:
        """For teams to load and store their columns, where each element has a sector to itself.

        It has a cache line to itself too, and a team's multiprocessor serves those one by one.
        """
        in_turn = self.length * gpu.cache_line_cycles * gpu.cycle_us
        return 2 * max(gpu.memory_us(self.size * gpu.sector_bytes), in_turn)

    def suit_threads(self, gpu: Gpu, instructions: int) -> bool:
        """Whether a thread for each sequence beats chunks. `instructions` are for one element."""
        if self.are_dense or self.length > limits.COLUMN_TERMS:
            return False
        step_us = max(_STEP_US, instructions * gpu.instruction_us)
        busy_us = max(gpu.memory_us(3 * WORD), gpu.compute_us(2 * instructions)) * self.size
        longer_us = (self.length - self.chunk(gpu)) * step_us
        return longer_us <= busy_us + _CHUNK_LAUNCHES * gpu.launch_us

    def chunk(self, gpu: Gpu) -> int:
        """The length of a piece: a row for a block, or columns enough to fill the GPU."""
        if self.are_dense:
            values = min(limits.CHUNK_VALUES, limits.ROW_VALUES)
            return values // power_above(self.row / self.length)
        filling = self.size / (gpu.multiprocessors * gpu.busy_threads)
        longest = min(filling, limits.CHUNK_VALUES, self.length / 2)
        return max(power_below(longest), limits.SHORT_SEQUENCE)


def sequences_in(var: Var, axis: int) -> Sequences:
    """Of an array that is taken to be in memory as it is."""
    return Sequences(var.shape, axis, _stride(var.shape, axis))


def sequences_of(running: Node, nodes: Sequence[Node]) -> Sequences:
    """Transposes around it join its kernel. The `ys` of a scan under `vmap` come through one."""
    axis = running.params["axis"]
    strides = _stride_before(running.inputs[0], axis), _stride_after(running.output, axis, nodes)
    return Sequences(running.output.shape, axis, max(strides))


def _stride(shape: Sequence[int], axis: int) -> int:
    return math.prod(shape[axis + 1 :])


def _stride_before(var: Var, axis: int) -> int:
    """In the largest of the arrays that it is computed from. 0 if there is none."""
    term = Axis(var.shape[axis])
    position = tuple(along(term) if d == axis else ZERO for d in range(len(var.shape)))
    while var.node and family_of(var.node) in _INLINED:
        asked = asked_for(var.node, var, position)
        varying = [(source, at) for source, at in asked if any(c.axes for c in at)]
        if not varying:
            return 0
        var, position = max(varying, key=lambda element: element[0].size)
    return max(map(abs, flatten(position, var.shape).terms.values()), default=0)


def _stride_after(result: Var, axis: int, nodes: Sequence[Node]) -> int:
    """In the last transpose of the elementwise work on it, or else in itself."""
    axes, stride = {result: axis}, _stride(result.shape, axis)
    for node in nodes:
        known = next((axes[var] for var in node.inputs if var in axes), None)
        if known is not None and node.kind == "transpose":
            axes[node.output] = list(node.params["permutation"]).index(known)
            stride = _stride(node.output.shape, axes[node.output])
        elif known is not None and family_of(node) is Family.ARITHMETIC:
            axes[node.output] = known
    return stride
