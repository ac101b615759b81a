"""Picks the way to run the sequences along one axis of an array, from where they lie in memory."""

import math
from dataclasses import dataclass
from enum import Enum, auto

from jaxfuse.ir.gpu import VECTOR_WORDS, WORD, Gpu
from jaxfuse.ir.powers import power_above, power_below
from jaxfuse.planner import limits

_STEP_US = 0.02  # of a thread that walks down a column, with its loads far ahead
_CHUNK_LAUNCHES = 2  # that chunks add: for their totals, and for the running result of those


class Way(Enum):
    ROWS = auto()  # a team holds each sequence
    COLUMNS = auto()  # a thread walks along each, beside its neighbours in memory
    CHUNKS = auto()  # pieces go one of those ways, each from the total of those before it


@dataclass(frozen=True)
class Sequences:
    shape: tuple[int, ...]
    axis: int

    @property
    def length(self) -> int:
        return self.shape[self.axis]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def stride(self) -> int:
        return math.prod(self.shape[self.axis + 1 :])

    @property
    def are_dense(self) -> bool:
        """Whether a team takes all that are interleaved, as the 3 coordinates of a path are."""
        return self.stride <= VECTOR_WORDS

    @property
    def lanes(self) -> list[int]:
        """The dimensions along which each row is a problem by itself."""
        dims = range(self.axis if self.are_dense else len(self.shape))
        return [d for d in dims if d != self.axis]

    @property
    def row(self) -> int:
        """The values of one such problem."""
        return self.length * (self.stride if self.are_dense else 1)

    def fit_rows(self, gpu: Gpu, longest: int) -> bool:
        """A team that reads down a column wastes most of each sector, so it must be small."""
        wasted_us = gpu.memory_us(2 * self.size * gpu.sector_bytes)
        is_cheap = self.are_dense or wasted_us <= _CHUNK_LAUNCHES * gpu.launch_us
        return self.length <= limits.SHORT_SEQUENCE or (is_cheap and self.row <= longest)

    def way(self, gpu: Gpu) -> Way:
        if self.fit_rows(gpu, limits.ROW_VALUES):
            return Way.ROWS
        if self.are_dense or self.length > limits.COLUMN_TERMS:
            return Way.CHUNKS
        chunks_us = gpu.memory_us(3 * self.size * WORD) + _CHUNK_LAUNCHES * gpu.launch_us
        is_quick = (self.length - self.chunk(gpu)) * _STEP_US <= chunks_us
        return Way.COLUMNS if is_quick else Way.CHUNKS

    def chunk(self, gpu: Gpu) -> int:
        """The length of a piece: a row for a block, or columns enough to fill the GPU."""
        if self.are_dense:
            return min(limits.CHUNK_VALUES, limits.ROW_VALUES) // power_above(self.stride)
        filling = self.size / (gpu.multiprocessors * gpu.busy_threads)
        longest = min(filling, limits.CHUNK_VALUES, self.length / 2)
        return max(power_below(longest), limits.SHORT_SEQUENCE)
