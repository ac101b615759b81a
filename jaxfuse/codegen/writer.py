"""Writes C++ statements, and gives an expression that it has already named the same name again."""

from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from jaxfuse.ir.affine import Affine, Atom, Division, Quotient

INDEX_TYPES = {32: "int", 64: "jf::i64"}

Guards = frozenset[Affine] | None
"""Expressions that must all be at least zero. None: that can never be."""


@dataclass(frozen=True)
class Symbol(Atom):
    """An integer variable of the kernel, in `[0, limit]`."""

    name: str
    limit: int

    @property
    def hi(self) -> int:
        return self.limit


class Writer:
    def __init__(self, index_bits: int) -> None:
        self.index_type = INDEX_TYPES[index_bits]
        self.lines: list[str] = []
        self.names: dict[Hashable, str] = {}  # of all that is in scope, by any key
        self._assumed: dict[Affine, int] = {}  # `varying + offset >= 0` is known to hold here
        self._depth, self._count = 1, 0

    def line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text)

    def line_if(self, condition: str, statement: str) -> None:
        self.line(statement if condition == "true" else f"if ({condition}) {statement}")

    @contextmanager
    def block(self, header: str, end: str = "}") -> Iterator[None]:
        self.line(f"{header} {{".lstrip())
        outer = self.names, self._assumed
        self.names, self._assumed = dict(self.names), dict(self._assumed)
        self._depth += 1
        yield
        self._depth -= 1
        self.names, self._assumed = outer
        self.line(end)

    def fresh(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def let(self, c_type: str, expression: str, prefix: str = "v") -> str:
        if (c_type, expression) not in self.names:
            self.names[c_type, expression] = self.variable(f"const {c_type}", expression, prefix)
        return self.names[c_type, expression]

    def variable(self, c_type: str, expression: str, prefix: str) -> str:
        name = self.fresh(prefix)
        self.line(f"{c_type} {name} = {expression};")
        return name

    def symbol(self, expression: str, limit: int) -> Affine:
        if limit == 0:
            return Affine()
        return Affine.of(Symbol(self.let(self.index_type, expression, "i"), limit))

    def varying(self, affine: Affine) -> str:
        """A name for an index less its constant, which a thread's points then have in common."""
        if not affine.terms:
            return "0"
        part = Affine(0, affine.terms)
        text = part.format(self._atom)
        return text if part.atom else self.let(self.index_type, text, "i")

    def index(self, affine: Affine) -> str:
        return (
            offset_from(self.varying(affine), affine.offset) if affine.terms else str(affine.offset)
        )

    def guards(self, checks: Iterable[Affine]) -> Guards:
        """The checks that are not sure to hold, in a form that equivalent ones share."""
        strictest: dict[Affine, int] = {}
        for check in checks:
            if check.hi < 0:
                return None
            if check.lo < 0:
                reduced, _ = divmod(check, check.alignment)
                varying = reduced - reduced.offset
                strictest[varying] = min(reduced.offset, strictest.get(varying, reduced.offset))
        return frozenset(
            varying + offset
            for varying, offset in strictest.items()
            if offset < self._assumed.get(varying, offset + 1)
        )

    def assume(self, guards: Iterable[Affine]) -> None:
        """These guards, and all that follow from them, hold for the rest of the block."""
        self._assumed |= {guard - guard.offset: guard.offset for guard in guards}

    def condition(self, guards: Guards) -> str:
        if not guards:
            return "false" if guards is None else "true"
        tests = []
        for guard in sorted(guards, key=repr):
            if next(iter(guard.terms.values())) < 0:
                tests.append(f"{self.varying(-guard)} <= {guard.offset}")
            else:
                tests.append(f"{self.varying(guard)} >= {-guard.offset}")
        return self.let("bool", " && ".join(tests), "in")

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Symbol):
            return atom.name
        assert isinstance(atom, Division)
        unsigned = "jf::u32" if max(atom.operand.hi, atom.divisor) < 1 << 32 else "jf::u64"
        sign = "/" if isinstance(atom, Quotient) else "%"
        quotient = f"{unsigned}({self.index(atom.operand)}) {sign} {atom.divisor}"
        return self.let(self.index_type, quotient, "i")


def offset_from(base: str, offset: int) -> str:
    return f"{base} {'-' if offset < 0 else '+'} {abs(offset)}" if offset else base
