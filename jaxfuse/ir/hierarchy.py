"""The levels at which a GPU's threads work together, and those of its memory."""

from enum import Enum, IntEnum, auto


class Scope(IntEnum):
    """Threads that can share a problem and wait for each other, from the fewest to the most."""

    THREAD = auto()
    WARP = auto()  # or an aligned part of one
    BLOCK = auto()
    CLUSTER = auto()
    GRID = auto()  # blocks that are all on the GPU at once, and meet in global memory


class Storage(Enum):
    """Where an array lives between two phases or steps of a loop."""

    REGISTERS = auto()  # a scalar for each element, so all code that touches it is unrolled
    LOCAL = auto()  # a thread's own memory, which it can index
    SHARED = auto()  # for the team to read. If its phase is unrolled, threads keep their parts too
    GLOBAL = auto()  # an operand or a result of the kernel
