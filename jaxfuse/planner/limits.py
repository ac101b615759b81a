"""The sizes past which work is split or left to XLA. docs/architecture.md lists the main ones.

They bound planning and compiling. What depends on the speed of a GPU is in its description.
"""

CONE_COST = 600  # instructions inlined into one array's computation before it is materialized
CONE_LEAVES = 32  # arrays read by it
CONE_SPLITS = 64  # pieces that the reshapes inlined into it cut one index into
INLINED_TERMS = 32  # of a reduction that can be inlined like any other arithmetic
POOLED_TERMS = 4  # of each of two reductions in a row, for the first to be inlined into the second
INDEX_WEIGHT = 1024  # atoms in one coordinate, where inlining is a choice
PLACED_WEIGHT = 32  # atoms in a coordinate that other work starts from
PLAN_VALUES = 1500  # scalar operations in a plan, past which it takes no further array
PLAN_BUFFERS = 128  # likewise, arrays read and written
EPILOGUE_VALUES = 500  # scalar operations on a loop's results that can join its kernel
KERNEL_BUFFERS = 1500  # pointers of all the plans in a launch
PIECES = 64  # operands of a concatenation
SCATTERED = 16  # places written by a scatter, in each lane

LOOP_VISITS = 30_000  # of a body's nodes, to cut it into phases
PROVED_VALUES = 30_000  # of a step, to show that it leaves a lane that is done as it is
FOLDED_VALUES = 20_000  # that the predicate of a branch may take to be computed at once
COUNTED_STEPS = 16  # of an inner while loop that becomes a scan, so that it can be unrolled
DECOMPOSED_NODES = 30_000  # that small factorizations and sorts add to one loop nest
COMMON_CARRY_BYTES = 1024  # of one that lanes share, past which it may get a loop of its own
LOOP_DEPTH = 8  # loops and branches inside each other
SPARE_SCRATCH = 32 << 20  # bytes of a kernel's scratch, beyond what XLA holds of the same arrays
ADDED_MEMORY = (0.1, 1)  # for a table to leave a loop, over what that keeps: preferred, and at most
SPARE_BYTES = 64 << 20  # that it may take failing both
SPARE_STREAMS = 1 << 20  # bytes that a version may add to a loop's xs and ys in any case
LEAN_MEMORY = 0.2  # and the share of those that it may add, unless it halves the time
MOST_MEMORY = 4  # times those that it may add even then, or else the spare bytes
FEW_VALUES = 16  # that a thread keeps in registers without a second thought
SHORT_DOMAIN = 8  # points that are unrolled even where larger domains are inner loops
TEAM_DOMAIN = 16  # likewise for a thread of a team
SHARED_PHASE = 48 << 10  # bytes of an array, past which a team recomputes rather than shares it
UNROLLED_STORES = 128  # that fill a local array, which so can still become registers
LONG_SUM = 64  # terms, past which a sum of xs or of constants had better leave its loop
SMALL_MATRIX = 16  # rows of a matrix that a kernel factors
TALL_MATRIX = 512  # its longer side in a QR or an SVD
BANDED_MATRIX = 128  # rows of a tridiagonal one
REGION_VALUES = 64  # of an array in each lane, for a node to join a factorization's kernel
REGION_GROWTH = 4  # or else times those of the factorization's largest
REGION_STEPS = 32  # of a scan, likewise
REGION_EFFORT = 24_000  # visits and code, of all factorizations: about 5 s to plan and compile
SORTED_TERMS = 128  # of a sort in a loop's body
SHORT_SEQUENCE = 16  # terms of a sort or a running result, up to which it is unrolled
CONVOLUTION_TAPS = 49  # of one in a loop's body

AFFINE_STATE = 6  # values in a lane, up to which a scan may be split over time
SPARE_CHUNK_BYTES = 1 << 18  # that its chunks may take in any case

LONG_DIMENSION = 8  # elements, from which a team may pay
FIELD_SIDE = 16  # the shortest. The 9 velocities of a lattice Boltzmann cell are no side

ROW_VALUES = (
    16_384  # of a running result outside a loop, or of a level of a tree, that one team holds
)
COLUMN_TERMS = 16_384  # that a thread combines one by one, each with a rounding
CHUNK_VALUES = 2048  # of a piece of a longer one

TEAM_SIZES = 5  # powers of two that are tried for a loop
TEAM_VISITS = 2800  # over all the teams that are tried: a body of 400 nodes gets 7
SEARCH_VISITS = 12_000  # over all versions, past which a good mapping ends the search
TRIAL_TEAMS = 3  # that each version of a loop gets, before it can be found far behind
FAR_BEHIND = 2.5  # times the best estimate so far
