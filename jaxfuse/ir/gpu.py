"""What plans, schedules and the compiler need to know about a GPU."""

from dataclasses import dataclass

WARP = 32  # threads
LARGEST_BLOCK = 1024  # threads
LARGEST_CLUSTER = 8  # blocks
LARGEST_GRID = (1 << 31) - 1  # blocks

# The longest innermost extents that one thread takes whole. The planner splits a reduction for the
# schedule that it expects, so both go by these.
SHORT_LANE_RUN = 4
SHORT_ROW_RUN = 16


@dataclass(frozen=True, order=True)
class Gpu:
    arch: int  # compute capability: 90 for 9.0
    multiprocessors: int

    @property
    def largest_cluster(self) -> int:
        return LARGEST_CLUSTER if self.arch >= 90 else 1


H100 = Gpu(90, 132)  # what all numbers were tuned on, and what is assumed of an absent GPU
