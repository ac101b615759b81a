"""The levels at which a GPU's threads work together, and those of its memory."""

from enum import Enum, IntEnum, auto

from jaxfuse.ir.gpu import WARP


class Scope(IntEnum):
    """Threads that can share a problem and wait for each other, from the fewest to the most."""

    THREAD = auto()
    WARP = auto()  # or an aligned part of one
    BLOCK = auto()
    CLUSTER = auto()

    @staticmethod
    def of(threads: int, blocks: int = 1) -> "Scope":
        if blocks > 1:
            return Scope.CLUSTER
        return Scope.THREAD if threads == 1 else Scope.WARP if threads <= WARP else Scope.BLOCK


class Storage(Enum):
    """Where an array lives between two phases or steps of a loop."""

    REGISTERS = auto()  # a scalar for each element, so all code that touches it is unrolled
    LOCAL = auto()  # a thread's own memory, which it can index
    SHARED = auto()  # for the team to read. If its phase is unrolled, threads keep their parts too
    GLOBAL = auto()  # an operand or a result of the kernel
