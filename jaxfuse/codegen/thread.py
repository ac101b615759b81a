"""Writes the values of a plan for the points that one thread owns.

A value is written once for each point that it differs at. With the thread's coordinates put in for
the axes, what points have in common comes out as equal text, and is written only once.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

from jaxfuse.codegen.accesses import Access, Element, Memory, merged
from jaxfuse.codegen.branches import Arm
from jaxfuse.codegen.literals import literal
from jaxfuse.codegen.points import Point, Share
from jaxfuse.codegen.writer import Writer
from jaxfuse.ir.affine import Affine, Atom, Axis, Step
from jaxfuse.ir.dtypes import C_TYPES
from jaxfuse.ir.plan import (
    Apply,
    Buffer,
    Computed,
    Const,
    Final,
    Index,
    Load,
    NonNegative,
    Reduce,
    Store,
    Value,
    postorder,
)

BATCH = 8  # points computed side by side: enough to fill the pipelines, and few registers
LOADS_AHEAD = 96  # elements asked for before the first is used


class Thread:
    """`finish` writes a value that needs other points first: a reduction or a loop's result."""

    def __init__(
        self,
        writer: Writer,
        pointers: dict[Buffer, str],
        lanes: Share,
        row: Share,
        finish: Callable[[Value, Sequence[Point]], None],
    ) -> None:
        self.writer, self.lanes, self.row, self.finish = writer, lanes, row, finish
        self.memory = Memory(writer, pointers)
        self.arms: dict[Value, Arm] = {}  # the values that are written behind a branch
        self._open_arms: set[Arm | None] = {None}
        self.steps: dict[Step, list[Affine]] = {}  # of each open loop: the steps of this turn

    def points(self, steps: Iterable[int] = (0,)) -> list[Point]:
        return [Point(i, j, t) for t in steps for i in self.lanes.slots for j in self.row.slots]

    def batches(self, points: Sequence[Point]) -> Iterator[list[Point]]:
        """The points in batches that split no group of neighbours."""
        groups: dict[tuple[int, int], list[Point]] = {}
        for point in points:
            group = point.lane // self.lanes.spread.width, point.row // self.row.spread.width
            groups.setdefault(group, []).append(point)
        batch: list[Point] = []
        for members in groups.values():
            batch += members
            if len(batch) >= BATCH:
                yield batch
                batch = []
        if batch:
            yield batch

    def distinct(self, axes: frozenset[Axis], points: Iterable[Point]) -> list[Point]:
        """One point for each value that something varying over `axes` takes."""
        lane, row, step = self._varies(axes)
        return list({Point(p.lane * lane, p.row * row, p.step * step): None for p in points})

    def _varies(self, axes: frozenset[Axis]) -> tuple[bool, bool, bool]:
        by_step = any(len(turn) > 1 and step in axes for step, turn in self.steps.items())
        return not axes.isdisjoint(self.lanes.axes), not axes.isdisjoint(self.row.axes), by_step

    def key(self, value: Value, point: Point) -> Hashable:
        lane, row, step = self._varies(value.axes)
        return value, point.lane * lane, point.row * row, point.step * step

    def name(self, value: Value, point: Point) -> str:
        if isinstance(value, Const):
            return literal(value.scalar)
        return self.writer.names[self.key(value, point)]

    def bind(self, value: Value, point: Point, name: str) -> None:
        self.writer.names[self.key(value, point)] = name

    def missing(self, value: Value, points: Iterable[Point]) -> list[Point]:
        if isinstance(value, Const):
            return []
        written = self.writer.names
        return [p for p in self.distinct(value.axes, points) if (value, *p) not in written]

    # ---- Values ----

    def evaluate(self, roots: Iterable[Value], points: Sequence[Point]) -> None:
        pending = self.pending(roots, points)
        for value in pending:
            if isinstance(value, Reduce | Final) and self.missing(value, points):
                self.finish(value, points)
        for number, value in enumerate(pending):
            todo = self.missing(value, points)
            if not todo:
                continue
            if isinstance(value, Load):
                later = (v for v in pending[number + 1 :] if isinstance(v, Load) and not v.operands)
                self.load([value, *later][: max(1, LOADS_AHEAD // len(points))], points)
            elif isinstance(value, Apply):
                self._apply(value, todo)
            else:
                assert isinstance(value, Index), "a carry is used outside its loop"
                for point in todo:
                    self.bind(value, point, self._index(value, point))

    def pending(self, roots: Iterable[Value], points: Sequence[Point]) -> list[Value]:
        def needs_operands(value: Value) -> bool:
            return not isinstance(value, Reduce | Final) and bool(self.missing(value, points))

        return [value for value in postorder(roots, needs_operands) if self.can_write(value)]

    def can_write(self, value: Value) -> bool:
        return self.arms.get(value) in self._open_arms

    def hoist(
        self, roots: Iterable[Value], inner: frozenset[Axis], points: Sequence[Point]
    ) -> None:
        """Write all that `roots` need and that does not vary over the `inner` axes."""
        found = postorder(roots, lambda v: not (v.axes.isdisjoint(inner) or isinstance(v, Final)))
        self.evaluate([value for value in found if value.axes.isdisjoint(inner)], points)

    def _index(self, value: Index, point: Point) -> str:
        affine = self.resolve(value.affine, point)
        if isinstance(value, NonNegative):
            return self.writer.condition(self.writer.guards([affine]))
        text = self.writer.index(affine)
        narrow = affine.lo >= 0 and affine.hi < 1 << 32 and value.dtype.itemsize == 8
        return self.writer.let(C_TYPES[value.dtype], f"jf::u32({text})" if narrow else text)

    def _apply(self, value: Apply, points: Sequence[Point]) -> None:
        op, writer, c_type = value.op, self.writer, C_TYPES[value.dtype]
        columns = [self._operand(value, side, points) for side in range(len(value.arguments))]
        operands = dict(zip(points, zip(*columns, strict=True), strict=True))
        exact = {p: op.cuda.format(*operands[p], T=c_type) for p in points}
        fresh = {text: p for p, text in exact.items() if (c_type, text) not in writer.names}
        if fresh and op.fast_path and value.arguments[-1].dtype in op.fast_dtypes:
            # One branch for all the points, so that their instructions can overlap.
            ok = writer.variable("bool", "true", "ok")
            for text, point in fresh.items():
                quick = op.fast_path.format(*operands[point], T=c_type, ok=ok)
                writer.names[c_type, text] = writer.variable(c_type, quick, "v")
            with writer.block(f"if (__builtin_expect(!{ok}, 0))"):
                for text in fresh:
                    writer.line(f"{writer.names[c_type, text]} = {text};")
        for point in points:
            self.bind(value, point, writer.let(c_type, exact[point]))

    def _operand(self, value: Apply, side: int, points: Sequence[Point]) -> list[str]:
        """Its name at each point. An arm is computed only if one of the points chooses it."""
        operand, arm, writer = value.arguments[side], Arm(value, side), self.writer
        if self.arms.get(operand) != arm:
            return [self.name(operand, point) for point in points]
        names = [writer.variable(C_TYPES[operand.dtype], "{}", "arm") for _ in points]
        conditions = dict.fromkeys(self.name(value.arguments[0], point) for point in points)
        chosen = " || ".join(name if side == 2 else f"!{name}" for name in conditions)
        self._open_arms.add(arm)
        with writer.block(f"if ({chosen})"):
            self.evaluate([operand], points)
            for name, point in zip(names, points, strict=True):
                writer.line(f"{name} = {self.name(operand, point)};")
        self._open_arms.remove(arm)
        return names

    def resolve(self, affine: Affine, point: Point) -> Affine:
        """An index at a point, in terms of the kernel's variables."""

        def coordinate(atom: Atom) -> Affine:
            if isinstance(atom, Computed):
                return self.writer.symbol(self.name(atom.value, point), atom.limit)
            if isinstance(atom, Step):
                turn = self.steps[atom]
                return turn[point.step if len(turn) > 1 else 0]
            assert isinstance(atom, Axis)
            if atom in self.lanes.axes:
                return self.lanes.coordinates[point.lane][atom]
            return self.row.coordinates[point.row][atom]

        return affine.substitute(coordinate).recombined()

    # ---- Memory ----

    def load(self, loads: Iterable[Load], points: Sequence[Point]) -> None:
        for access, readers in self._accesses(loads, points):
            name = self.writer.let(access.c_type, self.memory.load(access), "m")
            self._unpack(access, readers, name)

    def _accesses(
        self, loads: Iterable[Load], points: Sequence[Point]
    ) -> Iterator[tuple[Access, dict[Element, list[tuple[Load, Point]]]]]:
        readers: dict[Element, list[tuple[Load, Point]]] = {}
        for load in loads:
            for point in self.missing(load, points):
                if element := self._element(load, point):
                    readers.setdefault(element, []).append((load, point))
                else:
                    self.bind(load, point, f"{C_TYPES[load.dtype]}{{}}")
        return ((access, readers) for access in merged(readers, skipping=True))

    def _element(self, load: Load, point: Point) -> Element | None:
        """What a load reads at a point, or None if that is sure to be outside its buffer."""
        checks = [self.resolve(guard, point) for guard in load.guards]
        for share, slot in ((self.lanes, point.lane), (self.row, point.row)):
            checks += share.inside(slot) if share.axes & load.axes else []
        guards = self.writer.guards(checks)
        if guards is None:
            return None
        return Element(load.buffer, self.resolve(load.offset, point), guards)

    def _unpack(
        self, access: Access, readers: dict[Element, list[tuple[Load, Point]]], name: str
    ) -> None:
        for k, member in access.members.items():
            for load, point in readers[member]:
                self.bind(load, point, name if access.width == 1 else f"{name}[{k}]")

    def store(self, stores: Sequence[Store], points: Sequence[Point]) -> None:
        self.write(self.stored(stores, points))

    def stored(self, stores: Sequence[Store], points: Sequence[Point]) -> dict[Element, str]:
        """Computes what the stores write, and gives each element with the name of its value."""
        self.evaluate([value for store in stores for value in store.operands], points)
        values: dict[Element, str] = {}
        for store in stores:
            for point in self.distinct(store.axes, points):
                checks = self.lanes.writes(point.lane, store.axes)
                checks += self.row.writes(point.row, store.axes)
                if (guards := self.writer.guards(checks)) is not None:
                    element = Element(store.buffer, self.resolve(store.offset, point), guards)
                    values[element] = self.name(store.value, point)
        return values

    def write(self, values: dict[Element, str]) -> None:
        for access in merged(values, skipping=False):
            self.memory.store(access, values)

    def warm_cache(
        self,
        loads: Sequence[Load],
        points: Sequence[Point],
        enter: Callable[[Affine], None],
        turns: int,
        turn: str,
    ) -> None:
        """Ask the L2 cache for a later turn's loads. Unlike a load, that takes no registers."""
        with self.writer.block(f"if ({turn} < {turns})"):
            enter(self.writer.symbol(turn, turns - 1))
            wanted = ((load, p) for load in loads for p in self.distinct(load.axes, points))
            elements = filter(None, (self._element(load, point) for load, point in wanted))
            for access in merged(elements, skipping=True):
                self.memory.prefetch(access)

    def load_ahead(
        self,
        loads: Sequence[Load],
        points: Sequence[Point],
        enter: Callable[[Affine], None],
        turns: int,
        first: str,
    ) -> Callable[[str], None]:
        """Fetch the loads of a loop's `first` turn.

        Returns a function for the top of the loop's body, which takes over what has been fetched
        and starts on the turn that it is given.
        """
        writer = self.writer
        if not loads:
            return lambda _: None
        fetch, declarations = writer.fresh("fetch"), len(writer.lines)
        with writer.block(f"const auto {fetch} = [&]({writer.index_type} turn)", "};"):
            # As a branch, this also keeps ptxas from sinking the loads to the end of the turn.
            writer.line(f"if (turn >= {turns}) return;")
            enter(writer.symbol("turn", turns - 1))
            fetched = [(writer.fresh("next"), *found) for found in self._accesses(loads, points)]
            for name, access, _ in fetched:
                writer.line(f"{name} = {self.memory.load(access)};")
        lambda_lines = writer.lines[declarations:]
        del writer.lines[declarations:]
        for name, access, _ in fetched:
            writer.line(f"{access.c_type} {name}{{}};")
        writer.lines += lambda_lines
        writer.line(f"{fetch}({first});")

        def advance(following: str) -> None:
            for name, access, readers in fetched:
                self._unpack(access, readers, writer.variable("const auto", name, "m"))
            writer.line(f"{fetch}({following});")

        return advance
