"""Merges accesses to neighbouring elements into wide ones.

It looks only at addresses. Whether neighbours come from neighbouring points, from the steps of a
loop or from different nodes makes no difference.
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from jaxfuse.codegen import statements as s
from jaxfuse.codegen.passes.dependence import Touched
from jaxfuse.ir.gpu import WIDEST_ACCESS

Members = dict[int, s.Access]
"""The accesses of single elements that a wide one stands for, by their places in it."""


def gather_stores(body: s.Body) -> s.Body:
    """Moves the stores of an unrolled iteration's steps down to each other, so they can merge."""
    result: list[s.Statement] = []
    for statement in body:
        statement = s.with_bodies(statement, gather_stores)
        if isinstance(statement, s.For) and statement.store_batch > 1:
            gathered = _gathered(statement.body, statement.store_batch)
            statement = replace(statement, body=list(gathered))
        result.append(statement)
    return result


def _gathered(body: s.Body, batch: int) -> Iterator[s.Statement]:
    runs = [(is_store, list(run)) for is_store, run in groupby(body, _is_plain_store)]
    remaining = sum(is_store for is_store, _ in runs)
    waiting: list[Any] = []
    written, gathered = Touched(), 0
    for is_store, run in runs:
        if is_store:
            waiting += run
            for store in waiting[-len(run) :]:
                written.add(store.access)
            gathered, remaining = gathered + 1, remaining - 1
        is_due = is_store and (gathered % batch == 0 or not remaining)
        if is_due or (not is_store and any(_must_follow(other, written) for other in run)):
            yield from waiting
            waiting, written = [], Touched()
        if not is_store:
            yield from run


def _must_follow(statement: s.Statement, written: Touched) -> bool:
    if isinstance(statement, s.Load):
        return written.may_reach(statement.access)
    return not isinstance(statement, s.Let | s.Declare | s.Assign)


def vectorize(body: s.Body) -> s.Body:
    """Merges within each run of loads, of stores and of prefetches."""
    result: list[s.Statement] = []
    for kind, group in groupby(body, _kind_of_run):
        run: list[Any] = list(group)
        if kind is s.Load:
            result += _merged_loads(run)
        elif kind is s.Store:
            result += (store for part in _independent(run) for store in _merged_stores(part))
        elif kind is s.Prefetch:
            accesses = (prefetch.access for prefetch in run)
            result += (s.Prefetch(wide) for wide, _ in _merged(accesses, may_skip=True))
        else:
            result += (s.with_bodies(statement, vectorize) for statement in run)
    return result


def _is_plain_store(statement: s.Statement) -> bool:
    return isinstance(statement, s.Store) and not statement.staged


def _kind_of_run(statement: s.Statement) -> type | None:
    merges = isinstance(statement, s.Load | s.Prefetch) or _is_plain_store(statement)
    return type(statement) if merges else None


def _merged_loads(loads: Sequence[s.Load]) -> list[s.Statement]:
    targets = {load.access: load.target for load in loads}
    merged: list[s.Statement] = []
    unpacked: list[s.Statement] = []
    for wide, members in _merged(targets, may_skip=True):
        if wide.width == 1:
            merged.append(s.Load(targets[members[0]], wide))
            continue
        pack = s.Register(wide.type, "m")
        merged.append(s.Load(pack, wide))
        unpacked += (s.Let(targets[one], s.Member((pack,), k)) for k, one in members.items())
    # CSE has left two alike only of a stash.
    again = (s.Let(x.target, targets[x.access]) for x in loads if x.target is not targets[x.access])
    return [*merged, *unpacked, *again]


def _independent(stores: Sequence[s.Store]) -> Iterator[list[s.Store]]:
    """The stores in order, cut into parts within which the order does not matter."""
    part: list[s.Store] = []
    written = Touched()
    for store in stores:
        if written.may_overlap(store.access):
            yield part
            part, written = [], Touched()
        part.append(store)
        written.add(store.access)
    yield part


def _merged_stores(stores: Sequence[s.Store]) -> Iterator[s.Store]:
    values = {store.access: store.values[0] for store in stores}
    for wide, members in _merged(values, may_skip=False):
        yield s.Store(wide, tuple(values[one] for one in members.values()))


def _merged(singles: Iterable[s.Access], may_skip: bool) -> Iterator[tuple[s.Access, Members]]:
    """The widest aligned accesses that cover the elements, each once."""
    lines: dict[Hashable, dict[int, s.Access]] = {}
    for single in dict.fromkeys(singles):
        offset = single.start.offset
        base, layer = single.start - offset, 0  # one address can come under several guards
        while offset in lines.setdefault((single.array, base, layer), {}):
            layer += 1
        lines[single.array, base, layer][offset] = single
    for line in lines.values():
        sample = next(iter(line.values()))
        array, base = sample.array, sample.start - sample.start.offset
        # The compiler can keep a local array in registers only if it sees single elements.
        width = 1 if array.is_private else WIDEST_ACCESS // array.dtype.itemsize
        while line:
            # An aligned window lies wholly in an array of whole windows if any of it does.
            needed = max(2, width // 2) if may_skip and array.size % width == 0 else width
            for start in dict.fromkeys(offset - offset % width for offset in line):
                members = {k: line[start + k] for k in range(width) if start + k in line}
                if width == 1 or (base.alignment % width == 0 and len(members) >= needed):
                    guards = (members[k].guards[0] if k in members else None for k in range(width))
                    yield s.Access(array, base + start, tuple(guards)), members
                    for k in members:
                        del line[start + k]
            width //= 2
