"""The one description of a GPU: its hardware, what follows from that, and what was tuned on it."""

import math
from dataclasses import dataclass, field
from functools import cached_property

from jaxfuse.ir.device_limits import DeviceLimits, usual_limits
from jaxfuse.ir.powers import power_above, power_below
from jaxfuse.ir.tuning import Tuning

# What CUDA fixes for every GPU.
WARP = 32  # threads
LARGEST_BLOCK = 1024  # threads
LARGEST_GRID = (1 << 31) - 1  # blocks
WORD = 4  # bytes of a register
WIDEST_ACCESS = 16  # bytes that a thread loads or stores in one instruction
VECTOR_WORDS = WIDEST_ACCESS // WORD  # as in a float4

MOST_REGISTERS = 255  # of a thread
LOCAL_BYTES = 4096  # of a thread's local arrays. The driver sets that aside for all a GPU can hold
_L1_BESIDE_SHARED = 29 << 10  # bytes of the L1 cache that no block can have as shared memory


@dataclass(frozen=True)
class Gpu:
    """The defaults are an H100's."""

    arch: int  # compute capability: 90 for 9.0
    multiprocessors: int
    reported: DeviceLimits | None = None  # by the driver, where the GPU is present

    # ---- Rates. Every estimate is in microseconds, and derives from these. ----
    launch_us: float = 1.5  # that one more kernel adds, behind others
    host_launch_us: float = 0.25  # that one of ours costs the host, beyond one of XLA's own
    xla_step_us: float = 6.0  # of a loop that XLA runs, at the low end of what was measured
    readback_us: float = 10.0  # that XLA waits to read a predicate, likewise
    call_us: float = 30.0  # that the host takes for a jitted call, at the low end
    tensor_bytes_per_us: float = 7e8  # multiply-adds of the tensor cores, times a factor's bytes
    bytes_per_us: float = 3e6  # to or from device memory
    instructions_per_us: float = 3e7  # of all threads together
    load_instructions: int = 4  # that a thread could issue while the L1 cache serves it a word
    instruction_us: float = 1.3e-3  # of a thread that has its scheduler to itself
    fetch_us: float = 4e-4  # that each adds, in a step that outgrows the instruction cache
    spill_us: tuple[float, float] = (4e-3, 3e-2)  # to reload a register from the L1 and L2 caches
    cache_miss_us: float = 0.5  # for a value from device memory
    lookup_us: float = 0.25  # likewise, where some are in the L2 cache and nothing else waits
    streamed_word_us: float = 0.012  # that a lone thread takes for each word that it loads ahead
    atomic_us: float = 1e-3  # for an atomic addition, behind others to the same cache line
    atomic_lines: int = 64  # that the L2 cache adds to at once

    # ---- Rates of a team's step, fitted to the times of some hundreds of mappings ----
    cycle_us: float = 5e-4  # in which a scheduler issues one instruction
    dependent_us: float = 1.6e-3  # of an instruction that needs the result of the one before
    shuffle_us: float = 1e-2  # that a thread waits for another's register
    warp_barrier_us: float = 2e-2  # and for what another has published, within a warp
    block_barrier_us: float = 3e-2
    cluster_barrier_us: float = 0.85
    grid_exchange_us: float = 1.8  # a barrier across a grid, and then a load from the L2 cache
    l2_bytes_per_us: float = 3e6  # that blocks write for each other, or read
    inner_access_us: float = (
        2e-2  # that an inner loop waits for a load, which it cannot issue ahead
    )
    stream_us: float = 0.45  # that an unrolled iteration waits for its `xs`
    team_fetch_us: float = (
        1e-3  # for each instruction of a step that outgrows the instruction cache
    )
    shared_word_cycles: float = 0.4  # for a word that a warp reads, mostly as a broadcast
    cache_line_cycles: float = 1.5  # for each line that a warp's access touches
    double_cycles: float = 3  # that float64 adds to an instruction, with the conversions around it
    overlap: float = 0.75  # of the lesser of two bounds, the part that still adds to the greater

    # ---- One multiprocessor ----
    registers: int = 64 << 10
    warp_schedulers: int = 4
    pipeline_depth: int = 4  # cycles until an instruction can use the result of the one before
    cached_instructions: int = 2048  # 32 KiB of machine code

    # ---- Memory ----
    l2_bytes: int = 50 << 20
    line_bytes: int = 128
    sector_bytes: int = 32  # the least that moves between the caches

    tuning: Tuning = field(default_factory=Tuning)

    @cached_property
    def limits(self) -> DeviceLimits:
        return self.reported or usual_limits(self.arch)

    def compute_us(self, instructions: float) -> float:
        """The time of so many instructions, spread over enough threads to fill the GPU."""
        return instructions / self.instructions_per_us

    def memory_us(self, nbytes: float) -> float:
        return nbytes / self.bytes_per_us

    def sharing_lanes(self, lanes: int, state: int, shared: float, own: float) -> int:
        """How many a thread of a while loop takes, to compute once what varies over none of them.

        `shared` and `own` are a step's instructions, such as those that split a key and that draw.
        """
        tuning = self.tuning
        if shared < tuning.cheap_instructions:
            return 1
        wanted = power_above(shared / (tuning.shared_fraction * max(own, 1)))
        spare = lanes / (self.multiprocessors * tuning.sharing_occupancy)
        room = min(tuning.sharing_lanes, tuning.state_points / max(state, 1))
        return math.gcd(power_below(min(wanted, spare, room)), lanes)

    def can_load_ahead(self, streamed: float, state: float) -> bool:
        """Whether a thread has registers for two steps' loads, beside its state."""
        return 2 * streamed <= max(
            self.tuning.state_registers - state, self.tuning.load_registers[0]
        )

    @property
    def instructions_per_byte(self) -> float:
        """The roofline's ridge: with more, arithmetic binds a kernel, and with fewer, memory."""
        return self.instructions_per_us / self.bytes_per_us

    @property
    def bytes_in_flight(self) -> int:
        """Bandwidth times latency, rounded up to half a MiB: the latency is known no better."""
        half_mib = 1 << 19
        return math.ceil(self.bytes_per_us * self.cache_miss_us / half_mib) * half_mib

    @property
    def cached_words(self) -> int:
        """The largest power of two that fits half of the L2 cache, which is split in two."""
        return power_below(self.l2_bytes // 2 // WORD)

    @property
    def shared_bytes(self) -> int:
        return self.limits.shared_bytes

    @property
    def l1_bytes(self) -> int:
        return self.shared_bytes + _L1_BESIDE_SHARED

    @property
    def resident_threads(self) -> int:
        return self.limits.resident_threads

    @property
    def resident_blocks(self) -> int:
        return self.limits.resident_blocks

    @property
    def mirrored_bytes(self) -> int:
        """Of the arrays that a grid publishes, those that each block copies to shared memory."""
        return power_below(self.shared_bytes / 3)

    @property
    def cached_local_bytes(self) -> int:
        """Local memory shares the L1 cache with all that is streamed through it."""
        return self.l1_bytes // 2

    @property
    def line_threads(self) -> int:
        """Threads side by side whose widest accesses fill a cache line."""
        return self.line_bytes // WIDEST_ACCESS

    @property
    def largest_cluster(self) -> int:
        return self.limits.largest_cluster

    @property
    def has_grids(self) -> bool:
        return self.limits.cooperative_launch

    @property
    def small_block(self) -> int:
        """The fewest threads that give every scheduler of a multiprocessor a warp."""
        return self.warp_schedulers * WARP

    @property
    def busy_threads(self) -> int:
        """The occupancy at which every scheduler can issue on every cycle, if nothing is loaded."""
        return self.small_block * self.pipeline_depth

    @property
    def row_block(self) -> int:
        """The most threads that hold a row in registers. They have all of a multiprocessor's."""
        return self.registers // self.tuning.row_registers

    @property
    def wave_threads(self) -> int:
        """That the whole GPU runs at once."""
        return self.multiprocessors * self.resident_threads

    @property
    def wave_blocks(self) -> int:
        """Blocks of the usual size that the whole GPU runs at once."""
        return self.multiprocessors * (self.resident_threads // self.tuning.block)

    @property
    def filling_blocks(self) -> int:
        """About one for each multiprocessor. Shapes are powers of two, and 128 nearly fill 132."""
        return power_below(self.multiprocessors)


H100 = Gpu(90, 132)  # what all numbers were tuned on, and what is assumed of an absent GPU
