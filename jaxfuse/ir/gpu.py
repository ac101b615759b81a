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

    # ---- Rates. Every estimate is in microseconds, and derives from these. ----
    launch_us: float = 1.5  # that one more kernel adds, behind others
    xla_step_us: float = 6.0  # of a loop that XLA runs, at the low end of what was measured
    bytes_per_us: float = 3e6  # to or from device memory
    instructions_per_us: float = 3e7  # of all threads together
    instruction_us: float = 1e-3  # of a thread that has its scheduler to itself
    cache_hit_us: float = 1e-2  # that such a thread waits for a value from the L1 cache

    thread_registers: int = 255
    l1_bytes: int = 256 << 10  # of a multiprocessor

    def compute_us(self, instructions: float) -> float:
        """The time of so many instructions, spread over enough threads to fill the GPU."""
        return instructions / self.instructions_per_us

    def memory_us(self, nbytes: float) -> float:
        return nbytes / self.bytes_per_us

    @property
    def largest_cluster(self) -> int:
        return LARGEST_CLUSTER if self.arch >= 90 else 1


H100 = Gpu(90, 132)  # what all numbers were tuned on, and what is assumed of an absent GPU
