"""The choices that no fact of the hardware settles. They were found by measuring, on an H100.

A point is one element of a plan's domain, and a group the neighbouring points of one vector access.
Occupancy counts the threads of one multiprocessor, and a wave is all that the GPU runs at once.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Footprint:
    """What a thread's registers have room for: so many points of each of so many arrays."""

    points: int
    loads: int

    def holds(self, points: int, loads: int) -> bool:
        return points <= self.points and loads <= self.loads


@dataclass(frozen=True)
class Tuning:
    # ---- Any kernel ----
    block: int = 256  # threads: the usual number, and exactly that of a plan that shares a launch
    wanted_blocks: int = 4  # for each multiprocessor, before a block is given more lanes
    batch: Footprint = Footprint(32, 3)  # of a thread that leaves room for other blocks
    unroll: int = 8  # the usual factor, for the rows of a column or the steps of a loop
    cheap_instructions: int = 32  # for a point or a step, up to which only its accesses matter
    code_budget: int = 12000  # for a kernel, as code_size.py counts. NVRTC takes up to about 10 s
    # The longest innermost extents that one thread takes whole, such as a pixel's 3 channels or a
    # pooling window. The planner splits a reduction for the schedule that it expects from these.
    short_run: int = 4
    short_reduced_run: int = 16

    # ---- Elementwise kernels and transposes ----
    odd_row_blocks: int = 4  # that a row of odd length must fill to get blocks of its own
    narrow_tile: int = 16  # elements across, up to which a flat walk hits the L1 cache
    narrow_tile_warps: int = 4  # across a row of odd length, up to which a thread takes two groups
    small_cell: int = 8  # elements that a transpose moves as one, as in [h, w, 3] -> [w, h, 3]
    record_instructions: int = 8  # that a record's elements share, for a thread to take them all
    piece_instructions: int = 12  # of a concatenation's piece, from which it is behind a branch
    side_instructions: int = 96  # likewise a select's side, which few whole warps can skip

    # ---- Reductions along rows ----
    row_registers: int = 128  # of a thread that holds its share of a long row
    row_working_registers: int = 24  # of those, for all but the row
    held_groups: int = 16  # the most that a thread holds, however narrow they are
    streamed_points: int = 16  # that a thread takes at a time of a row that it does not hold
    fewest_loaded: int = 6  # elements that a thread should have in flight
    short_row_waves: int = 4  # of threads, from which each takes several rows to load that many
    cached_row_bytes: int = 110 << 10  # that stay in the L1 cache, beside another block's row
    prefetch_instructions: int = 15  # for a point, past which a block prefetches the next one's row

    # ---- Reductions over pairs ----
    paired_reuse: int = 4  # terms for each element read, from which loads and not memory bind one
    patch_lanes: int = 32  # the most that a thread takes
    patch_points: int = 64  # likewise, with its terms of the row
    point_registers: int = 2  # that each of those needs
    patch_blocks: int = 2  # for each multiprocessor, that patches must leave
    patch_gain: float = 0.03  # of a term's instructions, that a longer side must save

    # ---- Reductions down columns ----
    most_padding: float = 1.2  # threads for each column, where the idle ones cost time
    tail_waves: int = 3  # below which the last wave, partly idle, is worth shortening
    light_sums: Footprint = Footprint(8, 3)  # of a thread that fits half of `row_registers`
    pipelined_sums: Footprint = Footprint(16, 2)  # of one that has room for its next row too
    short_column: int = 256  # rows, below which a reduction is never split
    block_column: int = 4096  # rows, up to which it is not split if there are many columns
    wide_partials: int = 8  # the partial results of each of many columns that are longer
    # The fewest rows behind a partial result, if the array stays in the L2 cache and if not.
    rows_per_partial: tuple[int, int] = (4, 16)

    # ---- Loops ----
    loop_code_budget: int = 10000  # the part of `code_budget` that the steps may take
    code_per_node: int = 40  # by which a nest's own size raises that, up to threefold
    state_registers: int = 224  # of a thread, for values that live from one step to the next
    spills_per_load: int = 8  # that a load of `xs` costs a thread whose registers are full
    smallest_block: int = 8  # threads, which spread few lanes over many multiprocessors
    low_occupancy: int = 256  # up to which threads cannot hide each other's waits for memory
    vector_occupancy: int = 96  # at a thread for each lane, from which one loads two lanes at once
    paired_instructions: int = 256  # of a step, up to which those of two lanes overlap in a thread
    few_lanes: int = 4  # whose cache lines stay in the cache however they are walked
    state_points: int = 16  # the most that several lanes give a thread
    loop_working_registers: int = 48  # of a thread, for all but its loads
    load_registers: tuple[int, int] = (32, 128)  # the fewest and the most that it gives to loads
    while_instructions: int = 128  # of an unrolled iteration of a while loop
    short_scan: int = 16  # steps, up to which an inner scan may be unrolled wholly
    unrolled_code: int = 8000  # the part of `code_budget` that a plan may grow to by that
    branch_instructions: int = 40  # from which a step's work for one condition is behind a branch
    prefetch_iterations: int = 3  # unrolled ones, by which the L2 cache is asked ahead

    # ---- Scans that are split over time ----
    chunk_occupancy: int = 1024  # that the chunks and their lanes are to reach
    shortest_chunk: int = 32  # steps
    pass_us: float = 2.5  # that a short kernel takes to start and to get its first loads
    hidden_us: float = 35.0  # of a kernel, that the host's time for a call hides
    split_lanes: int = 1024  # from which a scan stays whole, unless a split saves `split_gain_us`
    split_gain_us: float = 150.0

    # ---- Loops with teams ----
    team_registers: int = 32  # of a thread, for all but its state, weights and loads
    problem_registers: int = 16  # likewise, on top for each of its problems
    team_load_registers: int = 192  # the most that it gives to loads
    team_block: int = 128  # threads, where several teams share a block
    stashing_block: int = 256  # and where they also share a stash
    team_unroll: int = 16  # the most steps in an unrolled iteration
    team_instructions: int = 1024  # and the most instructions
    team_problems: tuple[int, ...] = (2, 4)  # that a team may take side by side, if not one
    grid_problems: int = 16  # the most that a team of a grid takes, so that all teams fit at once

    # ---- While loops that all lanes leave together ----
    shared_fraction: float = 0.25  # of a thread's own work, to which more lanes dilute shared work
    sharing_lanes: int = 8  # the most that a thread takes for that
    sharing_occupancy: int = 256  # the least that it leaves

    # ---- While loops that lanes leave at different times ----
    divergent_instructions: int = 128  # of a plan, past which the next two hold
    divergent_warps: int = 4  # for each multiprocessor, before a warp is given more lanes
    divergent_block: int = 64  # threads, where the lanes keep the GPU busy

    @property
    def held_points(self) -> int:
        """The most of a long row that a thread holds."""
        return self.row_registers - self.row_working_registers
