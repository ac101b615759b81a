"""The sizes past which work is split or left to XLA. docs/architecture.md lists the main ones.

They bound planning and compiling. What depends on the speed of a GPU is in its description.
"""

CONE_COST = 600  # instructions inlined into one array's computation before it is materialized
CONE_LEAVES = 32  # arrays read by it
CONE_SPLITS = 64  # pieces that the reshapes inlined into it cut one index into
INLINED_TERMS = 32  # of a reduction that is inlined like any other arithmetic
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
DECOMPOSED_NODES = 30_000  # that small factorizations and sorts add to one loop nest
LOOP_DEPTH = 8  # loops and branches inside each other
LOCAL_BYTES = 4096  # of a thread. The driver sets that much aside for all that the GPU can hold
SHORT_DOMAIN = 8  # points that are unrolled even where larger domains are inner loops
LONG_SUM = 64  # terms, past which a sum of xs or of constants had better leave its loop
SMALL_MATRIX = 8  # rows of a matrix that a loop's body factors, and elements that it sorts
RUNNING_TERMS = 16  # of a cumulative sum in a loop's body
