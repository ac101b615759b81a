"""What `explain` says of one kernel, and of one operation that XLA runs."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Launch:
    """How a kernel meets the GPU. Where plans share a launch, widths are the largest of any."""

    grid: int  # blocks
    block: int  # threads in each
    vector_width: int  # consecutive elements that a thread takes together
    index_bits: int
    schedule: str  # in words, with a line for each distinct plan


@dataclass(frozen=True)
class KernelReport:
    """One place in the program where a kernel is launched."""

    name: str  # as a profiler shows it
    ops: tuple[str, ...]  # each only once
    operands: tuple[str, ...]  # types, such as "float32[8,128]"
    results: tuple[str, ...]
    in_place: tuple[tuple[int, int], ...]  # an operand, and the result that takes its buffer
    bytes_moved: int  # in one launch, with each element read or written once
    bytes_saved: int  # against each operation running alone, which is not what `jax.jit` does
    launch: Launch
    lines: tuple[str, ...]  # the user's, as "file.py:12 (function)"
    inside: str  # the nearest loop, branch or call around it that XLA runs, or ""
    plan: str = field(repr=False)
    source: str = field(repr=False)
    team: str = ""  # of a loop: the threads of each problem, and the estimates that chose them
    storage: str = ""  # likewise, where its arrays live


@dataclass(frozen=True)
class LeftToXla:
    """One operation that no kernel computes."""

    primitive: str
    reason: str
    line: str
    inside: str


@dataclass(frozen=True)
class Entry:
    """A record's place in the program. It names other entries by their positions."""

    record: KernelReport | LeftToXla
    needs: tuple[int, ...]
    parent: int | None  # the operation whose body it is in
