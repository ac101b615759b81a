"""Why something stays with XLA, as a record. `report.reasons` puts it into words."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

from jaxfuse import compat
from jaxfuse.ir.hierarchy import Scope


class Cause(Enum):
    # No kernel can compute the operation.
    EFFECTS = auto()
    NO_KERNEL_FORM = auto()
    NO_FORM_FOR_DTYPE = auto()
    UNKNOWN_PARAMETER = auto()
    CHANGES_DTYPE = auto()
    UNSUPPORTED_TYPE = auto()
    SYMBOLIC_SHAPE = auto()
    EMPTY_ARRAY = auto()
    OFFLOADED = auto()
    MOVES_BETWEEN_DEVICES = auto()
    LEGACY_RANDOM = auto()
    TOO_MANY_PIECES = auto()
    TOO_MANY_PLACES = auto()
    ROW_TOO_LONG = auto()
    DEVICES = auto()
    RECHECKS_TOTAL = auto()
    TRAPPED = auto()
    LAST_LANES = auto()

    # Only the kernel of a loop around it can.
    LIBRARY_CALL = auto()
    UPDATED_IN_PLACE = auto()
    BRANCH = auto()
    CHECKPOINT = auto()

    # A kernel for its group would lose.
    FREE_VIEW = auto()
    CONSTANT = auto()
    ONLY_MOVES = auto()
    FEW_SCALARS = auto()
    SLICED_BY_LOOP = auto()
    COPIES_CARRY = auto()
    NEAR_CONVOLUTION = auto()
    MERGES_WITH_PRODUCER = auto()
    MERGES_WITH_CONSUMER = auto()
    EPILOGUE = auto()
    BARRIER = auto()
    NO_GAIN = auto()
    SHARES_A_TIE = auto()
    LIBRARY_IS_FASTER = auto()
    TOO_MANY_TO_COMPILE = auto()
    MAY_CROSS_DEVICES = auto()

    # What stands in the way of a loop.
    TRIP_COUNT = auto()
    NESTED_TOO_DEEP = auto()
    TOO_MANY_ARRAYS = auto()
    DEPENDS_ON_PLATFORM = auto()
    CHECK_IN_PREDICATE = auto()
    STEP_TOO_LARGE = auto()
    TOO_LONG_TO_DECOMPOSE = auto()
    PRODUCT_OF_INPUTS = auto()
    PREDICATE_OVER_LANES = auto()
    SUMMARY_TOO_LARGE = auto()
    COUPLED_LANES = auto()
    NO_FASTER = auto()
    INNER_SCANS_FASTER = auto()


class Bound(Enum):
    """What holds a mapping back. First the limits, from the nearest miss to the farthest."""

    LOCAL_MEMORY = auto()
    SHARED_MEMORY = auto()
    CODE_SIZE = auto()
    RESIDENCY = auto()  # the blocks of all teams would not be on the GPU at once
    CROSSES_LANES = auto()
    LATENCY = auto()  # of one thread that does what XLA spreads over many
    THROUGHPUT = auto()  # of all threads, which repeat work or do that of tensor cores
    SPILLS = auto()


@dataclass(frozen=True)
class Miss:
    """The mapping that came nearest to running a loop."""

    team: Scope
    bound: Bound
    estimate_us: float  # infinite past a limit
    xla_us: float


@dataclass(frozen=True)
class Refusal:
    cause: Cause
    facts: Mapping[str, object] = field(default_factory=dict)  # that the words for `cause` name
    eqn: Any = None  # to blame, where that is not the refused operation itself
    nearest: Miss | None = None

    @property
    def line(self) -> str:
        return "" if self.eqn is None else compat.user_line(self.eqn)

    def blaming(self, eqn: Any) -> "Refusal":
        return self if self.eqn is not None else replace(self, eqn=eqn)


def refusal(cause: Cause, **facts: object) -> Refusal:
    return Refusal(cause, facts)
