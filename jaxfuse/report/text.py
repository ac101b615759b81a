"""A report as text. Its length is bounded, however large the program is."""

import textwrap
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

from jaxfuse.report.records import KernelReport, LeftToXla

T = TypeVar("T")

WIDTH = 100
DETAILED = 6  # distinct kernels; more than these make a table
ROWS = 24  # of that table
REASONS = 12


def summary(title: str, kernels: Sequence[KernelReport], left: Sequence[LeftToXla]) -> str:
    groups = _grouped(kernels, lambda kernel: (kernel.source, kernel.inside))
    distinct = f" ({len(groups)} distinct)" if len(groups) < len(kernels) else ""
    rest = f"{counted(len(left), 'operation')} left to XLA" if left else "nothing left to XLA"
    sections = [[title, f"{counted(len(kernels), 'kernel')}{distinct}, {rest}"]]
    if len(groups) > DETAILED:
        sections.append(list(_table(groups)))
    else:
        sections += [list(_details(group)) for group in groups]
    if left:
        sections.append(list(_reasons(left)))
    return "\n\n".join("\n".join(section) for section in sections)


def size(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if nbytes < 999.5:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1000
    return f"{nbytes:.3g} TB"


def some(items: Iterable[str], most: int) -> str:
    """The first few, and how many more there are."""
    listed = list(items)
    return ", ".join(listed[:most]) + f" and {len(listed) - most} more" * (len(listed) > most)


def tally(items: Iterable[str], most: int) -> str:
    """Like `some`, with equal items counted."""
    return some((f"{n} x {item}" if n > 1 else item for item, n in Counter(items).items()), most)


def places(lines: Iterable[str], most: int) -> str:
    """Like `some`, with the lines of one function together: "file.py:3,4 (function)"."""
    numbers: dict[tuple[str, str], set[int]] = {}
    for line in filter(None, lines):
        position, _, function = line.removesuffix(")").rpartition(" (")
        file, _, number = position.rpartition(":")
        numbers.setdefault((file, function), set()).add(int(number))
    return some((f"{file}:{_span(at)} ({name})" for (file, name), at in numbers.items()), most)


def _span(numbers: set[int]) -> str:
    ordered = list(map(str, sorted(numbers)))
    return f"{ordered[0]}-{ordered[-1]}" if len(ordered) > 3 else ",".join(ordered)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def _wrapped(first: str, words: str, indent: int) -> list[str]:
    return textwrap.wrap(
        words, WIDTH, initial_indent=first.ljust(indent), subsequent_indent=" " * indent,
        break_long_words=False, break_on_hyphens=False,
    )  # fmt: skip


def _details(group: Sequence[KernelReport]) -> Iterator[str]:
    kernel, launch = group[0], group[0].launch
    schedules = launch.schedule.splitlines()
    fields = {
        "from": places((line for each in group for line in each.lines), 4),
        "inside": kernel.inside,
        "ops": some(kernel.ops, 16) or "a copy",
        "reads": tally(kernel.operands, 6),
        "writes": tally(kernel.results, 6),
        "in place": some((f"operand {i} as result {j}" for i, j in kernel.in_place), 3),
        "memory": f"{size(kernel.bytes_moved)} moved, {size(kernel.bytes_saved)} saved",
        "launch": f"{counted(launch.grid, 'block')} of {counted(launch.block, 'thread')}, "
        f"vector width {launch.vector_width}",
        "team": kernel.team,
        "storage": kernel.storage,
        "schedule": schedules[0] + f"; and {len(schedules) - 1} more" * (len(schedules) > 1),
    }
    yield kernel.name + f", {len(group)} times" * (len(group) > 1)
    for label, words in fields.items():
        yield from _wrapped(f"  {label}", words, 12)


def _table(groups: Sequence[Sequence[KernelReport]]) -> Iterator[str]:
    def moved(group: Sequence[KernelReport]) -> int:
        return sum(kernel.bytes_moved for kernel in group)

    ranked = sorted(groups, key=moved, reverse=True)
    yield "times    moved    saved  kernel, heaviest first (.kernels has the details)"
    for group in ranked[:ROWS]:
        kernel, saved = group[0], sum(kernel.bytes_saved for kernel in group)
        yield f"{len(group):5}{size(moved(group)):>9}{size(saved):>9}  {kernel.name}"
        what = f"{tally(kernel.results, 1)}; {places(kernel.lines, 1)}"
        inside = f", inside {kernel.inside}" if kernel.inside else ""
        yield " " * 27 + textwrap.shorten(what + inside, WIDTH - 27, placeholder=" ...")
    if rest := [kernel for group in ranked[ROWS:] for kernel in group]:
        saved = sum(kernel.bytes_saved for kernel in rest)
        others = counted(len(ranked) - ROWS, "other")
        yield f"{len(rest):5}{size(moved(rest)):>9}{size(saved):>9}  {others}"


def _reasons(left: Sequence[LeftToXla]) -> Iterator[str]:
    # A loop that stays with XLA costs more than anything else here, so it is never cut off.
    groups = _grouped(left, lambda operation: operation.reason)
    groups.sort(key=lambda group: not any(op.primitive in ("scan", "while") for op in group))
    yield "left to XLA"
    for group in groups[:REASONS]:
        yield from _wrapped("", tally((operation.primitive for operation in group), 6), 2)
        yield from _wrapped("    why", group[0].reason, 12)
        yield from _wrapped("    from", places((operation.line for operation in group), 3), 12)
    if len(groups) > REASONS:
        yield f"  and {counted(len(groups) - REASONS, 'more reason')}, which .left_to_xla has"
