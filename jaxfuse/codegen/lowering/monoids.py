"""The statements that all reductions are made of."""

from collections.abc import Sequence

from jaxfuse.codegen import statements as s
from jaxfuse.codegen.lowering.builder import Builder
from jaxfuse.ir.values import Monoid


def identity_of(monoid: Monoid) -> s.Literal:
    return s.Literal.of(monoid.identity.scalar)


def combined(monoid: Monoid, a: s.Operand, b: s.Operand) -> s.Call:
    return s.Call((a, b), monoid.op, monoid.identity.dtype)


def in_pairs(builder: Builder, monoid: Monoid, terms: Sequence[s.Operand]) -> s.Operand:
    """Combines neighbours, level by level. That overlaps, and rounds less than a chain."""
    while len(terms) > 1:
        pairs = zip(terms[::2], terms[1::2], strict=False)
        level = [builder.let(monoid.identity.dtype, combined(monoid, *pair)) for pair in pairs]
        terms = [*level, *terms[2 * len(level) :]]
    return terms[0]
