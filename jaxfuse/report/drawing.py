"""A report as a Graphviz graph."""

import shutil
import subprocess
import textwrap
from collections.abc import Iterable, Iterator, Sequence

from jaxfuse.report.records import Entry, KernelReport, LeftToXla
from jaxfuse.report.text import places, size, some, tally

MOST_ENTRIES = 400  # that a notebook draws; more are slow to lay out, and too small to read
_SECONDS = 10
_LABEL_WIDTH = 48

_KERNEL = 'shape=box, style=filled, fillcolor="#d6e8ff", color="#1f5fb0", penwidth=1.5'
_XLA = 'shape=box, style="rounded,filled", fillcolor=gray93, color=gray93, fontcolor=gray30'


def to_dot(title: str, entries: Sequence[Entry]) -> str:
    shown_as = _merge_runs(entries)
    members: dict[int, list[KernelReport | LeftToXla]] = {}
    children: dict[int | None, list[int]] = {}
    for number, entry in enumerate(entries):
        members.setdefault(shown_as[number], []).append(entry.record)
        if shown_as[number] == number:
            children.setdefault(entry.parent, []).append(number)

    def nodes(parent: int | None) -> Iterator[str]:
        for number in children.get(parent, ()):
            node = f"n{number} [{_attributes(members[number])}];"
            if number in children:
                yield f'subgraph cluster_{number} {{ label=""; style=dashed; color=gray60;'
                yield from (f"  {line}" for line in (node, *nodes(number)))
                yield "}"
            else:
                yield node

    edges = dict.fromkeys(
        (shown_as[needed], shown_as[number])
        for number, entry in enumerate(entries)
        for needed in entry.needs
    )
    lines = [
        f"graph [label={_label([title], 100)}, labelloc=t, fontname=Helvetica, fontsize=12];",
        "node [fontname=Helvetica, fontsize=10];",
        "edge [color=gray50, arrowsize=0.7];",
        *nodes(None),
        *(f"n{tail} -> n{head};" for tail, head in edges if tail != head),
    ]
    return "\n  ".join(["digraph jaxfuse {", *lines]) + "\n}\n"


def to_svg(dot: str) -> str | None:
    """None where Graphviz is missing, fails or takes too long."""
    if (program := shutil.which("dot")) is None:
        return None
    try:
        done = subprocess.run(
            [program, "-Tsvg"],
            input=dot.encode(),
            capture_output=True,
            timeout=_SECONDS,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.decode()


def _merge_runs(entries: Sequence[Entry]) -> list[int]:
    """The node of each entry. XLA's operations share one if they follow on for the same reason."""
    parents = {entry.parent for entry in entries}
    shown_as: list[int] = []
    for number, entry in enumerate(entries):
        before = entries[number - 1]
        joins = (
            any(shown_as[needed] == shown_as[-1] for needed in entry.needs)
            and isinstance(entry.record, LeftToXla)
            and isinstance(before.record, LeftToXla)
            and (entry.record.reason, entry.parent) == (before.record.reason, before.parent)
            and number not in parents
        )
        shown_as.append(shown_as[-1] if joins else number)
    return shown_as


def _attributes(records: Sequence[KernelReport | LeftToXla]) -> str:
    first = records[0]
    if isinstance(first, KernelReport):
        traffic = f"writes {tally(first.results, 3)}", f"{size(first.bytes_moved)} moved"
        label = _label([first.name, some(first.ops, 6), *traffic, places(first.lines, 1)])
        return f"{_KERNEL}, label={label}"
    left = [record for record in records if isinstance(record, LeftToXla)]
    names, lines = tally((op.primitive for op in left), 4), places((op.line for op in left), 1)
    return f"{_XLA}, label={_label([names, first.reason, lines])}"


def _label(paragraphs: Iterable[str], width: int = _LABEL_WIDTH) -> str:
    """A quoted string. Graphviz reads both backslashes and HTML entities in one."""
    lines = [
        "".join(c if c.isprintable() else "?" for c in line)
        for words in paragraphs
        for line in textwrap.wrap(words, width, break_long_words=False)
    ]
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    return '"' + "\\n".join(line.translate(escapes) for line in lines) + '"'
