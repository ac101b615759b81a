"""The levels at which a GPU's threads work together, and those of its memory."""

from enum import Enum, auto


class Scope(Enum):
    """Threads that can share a problem and wait for each other, from the fewest to the most."""

    THREAD = auto()
    WARP = auto()  # or an aligned part of one
    BLOCK = auto()
    CLUSTER = auto()


class Storage(Enum):
    """Where an array lives between two phases or steps of a loop."""

    REGISTERS = auto()  # a scalar for each element, so all code that touches it is unrolled
    LOCAL = auto()  # a thread's own memory, which it can index
    GLOBAL = auto()  # an operand or a result of the kernel
