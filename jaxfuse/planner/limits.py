"""The sizes past which work is split or left to XLA. docs/architecture.md lists the main ones."""

CONE_COST = 600  # instructions inlined into one array's computation before it is cut
CONE_LEAVES = 32  # arrays read by it
CONE_SPLITS = 64  # pieces that the reshapes inlined into it cut one index into
INLINED_TERMS = 32  # of a reduction that is inlined like any other arithmetic
POOLED_TERMS = 4  # of each of two reductions in a row, for the first to be inlined into the second
INDEX_WEIGHT = 1024  # atoms in one coordinate, where inlining is a choice
PLACED_WEIGHT = 32  # atoms in a coordinate that other work starts from
PLAN_VALUES = 1500  # scalar operations in a plan, past which it takes no further array
PLAN_BUFFERS = 128  # likewise, arrays read and written
KERNEL_BUFFERS = 1500  # pointers of all the plans in a launch
PIECES = 64  # operands of a concatenation
SCATTERED = 16  # places written by a scatter, in each lane

LOOP_STATE = 96  # values that a lane keeps in registers
LOOP_VALUES = 6000  # scalar operations in a loop's body
LOOP_INSTRUCTIONS = 24000  # that they take, past which NVRTC needs tens of seconds
LOOP_DEPTH = 8  # loops and branches inside each other
SMALL_MATRIX = 8  # rows of a matrix that a loop's body factors, and elements that it sorts
UNROLLED_TERMS = 64  # terms of a sum or a matrix product inside a loop
SPREAD_TERMS = 128  # terms of a sum inside a loop that neighbouring threads share
UNROLLED_STEPS = 16  # steps of an inner scan whose stacked results the outer body goes on to use
