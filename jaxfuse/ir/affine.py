"""Integer index expressions with known bounds.

The planner composes views with them, and the code generator reads alignment, redundant guards
and shared work off the same algebra once it has put thread coordinates in place of the axes.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, product
from typing import cast


class Atom:
    """An integer in `[lo, hi]` that an `Affine` cannot take apart."""

    @property
    def lo(self) -> int:
        return 0

    @property
    def hi(self) -> int:
        raise NotImplementedError

    @property
    def axes(self) -> frozenset[Axis]:
        return frozenset()

    @property
    def weight(self) -> int:
        return 1


@dataclass(frozen=True, eq=False)
class Axis(Atom):
    """One dimension of a plan's domain. Two axes of equal extent are still different axes."""

    extent: int

    @property
    def hi(self) -> int:
        return self.extent - 1

    @cached_property
    def axes(self) -> frozenset[Axis]:
        return frozenset([self])


@dataclass(frozen=True, eq=False)
class Step(Axis):
    """The axis of a loop, whose points run in order. What varies over it lives in that loop."""

    parent: Step | None = None

    @cached_property
    def axes(self) -> frozenset[Axis]:
        return frozenset([self, *(self.parent.axes if self.parent else ())])


@dataclass(frozen=True)
class Division(Atom):
    """A part of `operand` divided by `divisor`. The operand is never negative."""

    operand: Affine
    divisor: int

    @cached_property
    def axes(self) -> frozenset[Axis]:
        return self.operand.axes

    @cached_property
    def weight(self) -> int:
        return 1 + self.operand.weight


@dataclass(frozen=True)
class Quotient(Division):
    @property
    def lo(self) -> int:
        return self.operand.lo // self.divisor

    @property
    def hi(self) -> int:
        return self.operand.hi // self.divisor


@dataclass(frozen=True)
class Remainder(Division):
    @property
    def hi(self) -> int:
        return self.divisor - 1

    @cached_property
    def definition(self) -> Affine:
        return self.operand - Affine.of(Quotient(self.operand, self.divisor)) * self.divisor


class Affine:
    """`offset + sum(coefficient * atom)`. Immutable, and equal when the terms are."""

    __slots__ = ("_hash", "hi", "lo", "offset", "terms")

    def __init__(self, offset: int = 0, terms: Mapping[Atom, int] | None = None) -> None:
        self.offset = lo = hi = int(offset)
        self.terms: Mapping[Atom, int] = {a: c for a, c in terms.items() if c} if terms else {}
        for atom, coefficient in self.terms.items():
            low, high = (atom.lo, atom.hi) if coefficient > 0 else (atom.hi, atom.lo)
            lo, hi = lo + coefficient * low, hi + coefficient * high
        self.lo, self.hi = lo, hi
        self._hash: int | None = None

    def _shifted(self, distance: int) -> Affine:
        """Most expressions are made so, and have no need to find their bounds again."""
        new = Affine.__new__(Affine)
        new.offset, new.lo, new.hi = self.offset + distance, self.lo + distance, self.hi + distance
        new.terms, new._hash = self.terms, None
        return new

    @staticmethod
    def of(atom: Atom) -> Affine:
        return Affine(atom.lo) if atom.lo == atom.hi else Affine(0, {atom: 1})

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash((self.offset, frozenset(self.terms.items())))
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Affine):
            return NotImplemented
        return self.offset == other.offset and self.terms == other.terms

    def __repr__(self) -> str:
        return self.format(repr)

    def __add__(self, other: Affine | int) -> Affine:
        if not isinstance(other, Affine):
            return self._shifted(int(other)) if other else self
        if not other.terms or not self.terms:
            return self + other.offset if self.terms else other + self.offset
        terms = dict(self.terms)
        for atom, coefficient in other.terms.items():
            terms[atom] = terms.get(atom, 0) + coefficient
        return Affine(self.offset + other.offset, terms)

    def __mul__(self, factor: int) -> Affine:
        factor = int(factor)
        if factor == 1:
            return self
        return Affine(self.offset * factor, {a: c * factor for a, c in self.terms.items()})

    def __neg__(self) -> Affine:
        return self * -1

    def __sub__(self, other: Affine | int) -> Affine:
        return self + -other

    def __rsub__(self, other: int) -> Affine:
        return -self + other

    def __divmod__(self, divisor: int) -> tuple[Affine, Affine]:
        """Floor division. What the bounds and the coefficients decide is left out of the atoms."""
        if divisor == 1:
            return self, ZERO
        whole, rest = self._split(divisor)
        shift = rest.lo // divisor
        if shift < 0 or shift == rest.hi // divisor:
            whole, rest = whole + shift, rest - shift * divisor
        if rest.hi < divisor:
            return whole, rest
        # (8q + k) / 4096 is q / 512 for any k below 8, so neighbouring points share one division.
        for factor in sorted({math.gcd(c, divisor) for c in rest.terms.values()}, reverse=True):
            high, low = rest._split(factor)
            if factor > 1 and low.lo >= 0 and low.hi < factor:
                quotient, remainder = divmod(high, divisor // factor)
                return whole + quotient, remainder * factor + low
        return whole + Affine.of(Quotient(rest, divisor)), Affine.of(Remainder(rest, divisor))

    def _split(self, factor: int) -> tuple[Affine, Affine]:
        """`(high, low)` with `self == high * factor + low`, `high` taking all that it can."""
        high = {a: c // factor for a, c in self.terms.items() if c % factor == 0}
        low = {a: c for a, c in self.terms.items() if c % factor}
        return Affine(self.offset // factor, high), Affine(self.offset % factor, low)

    @property
    def is_constant(self) -> bool:
        return not self.terms

    @property
    def axes(self) -> frozenset[Axis]:
        return frozenset().union(*(atom.axes for atom in self.terms))

    @property
    def weight(self) -> int:
        """How many atoms it has, those inside divisions too. Each reshape can double them."""
        return sum(atom.weight for atom in self.terms)

    @property
    def alignment(self) -> int:
        """What divides the part that varies; 0 for a constant, which anything divides."""
        return math.gcd(*self.terms.values())

    @property
    def atom(self) -> Atom | None:
        """The atom that this expression is, if it is nothing more."""
        if self.offset == 0 and list(self.terms.values()) == [1]:
            return next(iter(self.terms))
        return None

    def parts(self) -> Iterator[Affine]:
        """This expression, and the operand of every division inside it."""
        yield self
        for atom in self.terms:
            if isinstance(atom, Division):
                yield from atom.operand.parts()

    def substitute(self, replace: Callable[[Atom], Affine]) -> Affine:
        """Replace every atom but the divisions, which are simplified afresh."""
        offset, terms = self.offset, dict[Atom, int]()
        for atom, coefficient in self.terms.items():
            if isinstance(atom, Division):
                quotient, remainder = divmod(atom.operand.substitute(replace), atom.divisor)
                new = remainder if isinstance(atom, Remainder) else quotient
            else:
                new = replace(atom)
            offset += new.offset * coefficient
            for part, factor in new.terms.items():
                terms[part] = terms.get(part, 0) + factor * coefficient
        return Affine(offset, terms)

    def recombined(self) -> Affine:
        """With `x % n` as `x - n * (x / n)`, where that cancels a quotient or widens alignment."""
        for atom, coefficient in self.terms.items():
            if isinstance(atom, Remainder):
                other = self + (atom.definition - Affine.of(atom)) * coefficient
                cancels = Quotient(atom.operand, atom.divisor) not in other.terms
                if cancels or other.alignment > self.alignment:
                    return other.recombined()
        return self

    def format(self, name: Callable[[Atom], str]) -> str:
        return format_sum(((c, name(atom)) for atom, c in self.terms.items()), self.offset)


ZERO = Affine()

Position = tuple[Affine, ...]
"""An element of an array: one expression for each of its dimensions."""


def along(axis: Axis) -> Affine:
    return Affine.of(axis)


def atoms_in(affines: Iterable[Affine]) -> Iterator[Atom]:
    """Also those inside divisions."""
    return (atom for affine in affines for part in affine.parts() for atom in part.terms)


def format_sum(terms: Iterable[tuple[int, str]], offset: int) -> str:
    """Coefficients with their names, as in `4 * i - j + 1`."""
    signed = [(c < 0, name if abs(c) == 1 else f"{abs(c)} * {name}") for c, name in terms]
    if offset or not signed:
        signed.append((offset < 0, str(abs(offset))))
    text = "".join(f" {'-' if is_negative else '+'} {term}" for is_negative, term in signed)
    return f"-{text[3:]}" if signed[0][0] else text[3:]


def all_positions(shape: Sequence[int]) -> list[Position]:
    return list(product(*(map(Affine, range(n)) for n in shape)))


def flatten(position: Sequence[Affine], shape: Sequence[int]) -> Affine:
    """The row-major offset of a position."""
    offset = ZERO
    for coordinate, extent in zip(position, shape, strict=True):
        offset = offset * extent + coordinate
    return offset.recombined()


def unflatten(offset: Affine, shape: Sequence[int]) -> Position:
    """The inverse of `flatten`. The outermost real dimension takes whatever is out of range."""
    position = [ZERO] * len(shape)
    real = [d for d, extent in enumerate(shape) if extent != 1]
    for d in reversed(real[1:]):
        offset, position[d] = divmod(offset, shape[d])
    if real:
        position[real[0]] = offset
    return tuple(position)


def reshaped(position: Position, shape: Sequence[int], new_shape: Sequence[int]) -> Position:
    """The position of the same element once its array has `new_shape`.

    Each group of dimensions that merge or split is reshaped alone. From `[8, 4, 16]` to `[8, 64]`,
    an index past the 16 so stays in its own one of the 8.
    """
    result: list[Affine] = []
    start, size = 0, 1
    for end, extent in enumerate(shape, start=1):
        size *= extent
        sizes = list(accumulate(new_shape[len(result) :], operator.mul))
        if size > 1 and size in sizes:
            group = new_shape[len(result) :][: sizes.index(size) + 1]
            real = [d for d in range(start, end) if shape[d] != 1]
            indices, extents = [position[d] for d in real], [shape[d] for d in real]
            # A lone index is passed on as it is, where `flatten` would rewrite it.
            result += unflatten(flatten(indices, extents) if real[1:] else indices[0], group)
            start, size = end, 1
    return (*result, *[ZERO] * (len(new_shape) - len(result)))


def distance_around(start: Affine, end: Affine, period: int) -> int | None:
    """The shorter way round a ring, with its sign, if that is the same at all points."""

    def unwound(affine: Affine) -> Affine:
        total = Affine(affine.offset)
        for atom, c in affine.terms.items():
            wraps = isinstance(atom, Remainder) and atom.divisor * c % period == 0
            total += (unwound(cast(Remainder, atom).operand) if wraps else Affine.of(atom)) * c
        return total

    gap = unwound(end - start)
    return (gap.offset + period // 2) % period - period // 2 if gap.is_constant else None


def bounds_checks(position: Sequence[Affine], shape: Sequence[int]) -> tuple[Affine, ...]:
    """Expressions that are all at least zero inside the shape, less those that always are."""
    checks: list[Affine] = []
    for coordinate, extent in zip(position, shape, strict=True):
        if coordinate.lo < 0:
            checks.append(coordinate)
        if coordinate.hi >= extent:
            checks.append(extent - 1 - coordinate)
    return tuple(checks)
