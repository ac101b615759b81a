"""Combines the totals of a team's warps: through shared memory, and in a grid then through global.

All reductions of a round take each level together, so that they wait at the same barriers.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from jaxfuse.codegen import statements as s
from jaxfuse.codegen.lowering.builder import Builder, holds
from jaxfuse.codegen.lowering.points import Point
from jaxfuse.codegen.lowering.shared_memory import SharedMemory
from jaxfuse.ir.affine import ZERO, Affine
from jaxfuse.ir.gpu import WARP
from jaxfuse.ir.hierarchy import Scope
from jaxfuse.ir.plan import Plan
from jaxfuse.ir.powers import power_above
from jaxfuse.ir.values import Monoid, Prefix, Reduce, stride_in


@dataclass
class Total:
    """One reduction at one point, as far as it has come."""

    reduction: Reduce
    point: Point
    so_far: s.Operand
    before: s.Operand | None = None  # for a prefix: what the threads before this one have of that

    @property
    def result(self) -> s.Operand:
        return self.before or self.so_far


class AcrossWarps:
    def __init__(self, plan: Plan, memory: SharedMemory) -> None:
        self.plan, self.memory, self.builder, self.row = plan, memory, memory.builder, memory.row

    def combine(self, totals: Sequence[Total]) -> None:
        row, is_grid = self.row, self.plan.scope is Scope.GRID
        for total in totals:
            self._within_warp(total)
        (warp, _), warps = divmod(row.thread, WARP), row.spread.threads // WARP
        if is_grid:
            self._level(totals, Scope.BLOCK, warp, warps, [])
            self._level(totals, Scope.GRID, row.block, row.spread.blocks, [-warp])
        else:
            self._level(
                totals, self.plan.scope, row.block * warps + warp, warps * row.spread.blocks, []
            )

    def _within_warp(self, total: Total) -> None:
        reduction = total.reduction
        if self.plan.tiles:  # ghosts, and threads that have the same term, must not count
            total.so_far = self._if(self.row.writes(0, reduction.over), total.so_far, reduction)
        stride = 1 if self.plan.tiles else stride_in(self.plan.row, reduction.over)
        shape = (
            reduction.monoid.op,
            reduction.dtype,
            WARP // stride,
            stride,
            self.row.spread.threads,
        )
        if isinstance(reduction, Prefix):
            operands = total.so_far, _identity(reduction)
            exchange = s.PrefixExchange(operands, *shape, reverse=reduction.reverse)
            total.before = self.builder.let(reduction.dtype, exchange)
        total.so_far = self.builder.let(reduction.dtype, s.Exchange((total.so_far,), *shape))

    def _level(
        self, totals: Sequence[Total], scope: Scope, own: Affine, count: int, writes: list[Affine]
    ) -> None:
        """Each of `count` parts has a total. The threads of a warp read some each."""
        if count == 1:
            return
        builder, (_, lane) = self.builder, divmod(self.row.thread, WARP)
        arrays = []
        for total in totals:
            kept = self.plan.totals_in_warp(total.reduction)
            array, start = self.memory.for_totals(total.reduction, total.point, count * kept, scope)
            peer, column = divmod(lane, kept)
            access = s.Access(
                array, start + own * kept + column, (builder.guards([-peer, *writes]),)
            )
            builder.add(s.Store(access, (total.so_far,)))
            arrays.append((array, start + column, kept, peer))
        loaded = []
        for total, (array, start, kept, peer) in zip(totals, arrays, strict=True):
            peers = min(WARP // kept, power_above(count))
            parts = [divmod(peer, peers)[1] + first for first in range(0, count, peers)]
            registers = {part: s.Register(total.reduction.dtype, "m") for part in parts}
            for part, register in registers.items():
                guards = builder.guards([count - 1 - part])
                builder.add(s.Load(register, s.Access(array, start + part * kept, (guards,))))
            loaded.append((registers, peers, kept))
        for total, (registers, peers, kept) in zip(totals, loaded, strict=True):
            reduction, last = total.reduction, ZERO + count - 1
            if isinstance(reduction, Prefix) and total.before:
                ends = (own + 1, last) if reduction.reverse else (ZERO, own - 1)
                earlier = self._of_parts(reduction, registers, *ends, peers, kept)
                total.before = in_pairs(builder, reduction.monoid, [earlier, total.before])
            total.so_far = self._of_parts(reduction, registers, ZERO, last, peers, kept)

    def _of_parts(
        self,
        reduction: Reduce,
        loaded: dict[Affine, s.Register],
        first: Affine,
        last: Affine,
        peers: int,
        stride: int,
    ) -> s.Operand:
        terms = [self._if([n - first, last - n], x, reduction) for n, x in loaded.items()]
        own = in_pairs(self.builder, reduction.monoid, terms)
        shape = reduction.monoid.op, reduction.dtype, peers, stride, self.row.spread.threads
        return self.builder.let(reduction.dtype, s.Exchange((own,), *shape))

    def _if(self, checks: list[Affine], term: s.Operand, reduction: Reduce) -> s.Operand:
        test = holds(self.builder.guards(checks))
        choice = s.Choice((test, term, _identity(reduction)))
        return term if test == s.TRUE else self.builder.let(reduction.dtype, choice)


def in_pairs(builder: Builder, monoid: Monoid, terms: list[s.Operand]) -> s.Operand:
    """Combines terms as a tree, whose branches overlap and which rounds less than a chain."""
    dtype = monoid.identity.dtype
    while len(terms) > 1:
        pairs = zip(terms[::2], terms[1::2], strict=False)
        combined = [builder.let(dtype, s.Call(pair, monoid.op, dtype)) for pair in pairs]
        terms = [*combined, *terms[2 * len(combined) :]]
    return terms[0]


def _identity(reduction: Reduce) -> s.Literal:
    return s.Literal.of(reduction.monoid.identity.scalar)
