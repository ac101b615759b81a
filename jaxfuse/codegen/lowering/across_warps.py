"""Combines the totals of a team's warps: through shared memory, and in a grid then through global.

All reductions of a round take each level together, so that they wait at the same barriers.
Only grids and prefixes come here. For other totals the plan itself publishes one for each warp
(`planner.assemble.sharing.team_total`).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jaxfuse.codegen import statements as s
from jaxfuse.codegen.lowering.builder import holds
from jaxfuse.codegen.lowering.monoids import identity_of, in_pairs
from jaxfuse.codegen.lowering.points import Point
from jaxfuse.codegen.lowering.shared_memory import Place, SharedMemory
from jaxfuse.ir.affine import ZERO, Affine
from jaxfuse.ir.gpu import WARP
from jaxfuse.ir.hierarchy import Scope
from jaxfuse.ir.plan import Plan
from jaxfuse.ir.powers import power_above
from jaxfuse.ir.values import Prefix, Reduce, stride_in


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


class _Parts(NamedTuple):
    """The parts' totals that a thread has loaded, by their numbers. Its peers have the others."""

    loaded: dict[Affine, s.Register]
    peers: s.Peers


class AcrossWarps:
    def __init__(self, plan: Plan, memory: SharedMemory) -> None:
        self.plan, self.memory, self.builder, self.row = plan, memory, memory.builder, memory.row
        self.warp, self.in_warp = divmod(self.row.thread, WARP)

    def combine(self, totals: Sequence[Total]) -> None:
        for total in totals:
            self._within_warp(total)
        block, blocks = self.row.block, self.row.spread.blocks
        warps = self.row.spread.threads // WARP
        if self.plan.scope is Scope.GRID:
            self._level(totals, Scope.BLOCK, self.warp, warps)
            self._level(totals, Scope.GRID, block, blocks)
        else:
            self._level(totals, self.plan.scope, block * warps + self.warp, warps * blocks)

    def _within_warp(self, total: Total) -> None:
        reduction, op, dtype = total.reduction, total.reduction.monoid.op, total.reduction.dtype
        if self.plan.tiles:  # ghosts, and threads that have the same term, must not count
            total.so_far = self._if(self.row.writes(0, reduction.over), total.so_far, reduction)
        stride = 1 if self.plan.tiles else stride_in(self.plan.row, reduction.over)
        peers = s.Peers(WARP // stride, stride, self.row.spread.threads)
        if isinstance(reduction, Prefix):
            operands = total.so_far, identity_of(reduction.monoid)
            exchange = s.PrefixExchange(operands, op, dtype, peers, reduction.reverse)
            total.before = self.builder.let(dtype, exchange)
        total.so_far = self.builder.let(dtype, s.Exchange((total.so_far,), op, dtype, peers))

    def _level(self, totals: Sequence[Total], scope: Scope, own: Affine, count: int) -> None:
        """A scope has `count` parts, warps or blocks, and this thread is in part `own`."""
        if count == 1:
            return
        places = [self._store(total, scope, own, count) for total in totals]
        loaded = [self._load(x.reduction, at, count) for x, at in zip(totals, places, strict=True)]
        for total, parts in zip(totals, loaded, strict=True):
            reduction, last = total.reduction, Affine(count - 1)
            if isinstance(reduction, Prefix) and total.before:
                ends = (own + 1, last) if reduction.reverse else (ZERO, own - 1)
                earlier = self._of_parts(reduction, parts, *ends)
                total.before = in_pairs(self.builder, reduction.monoid, [earlier, total.before])
            total.so_far = self._of_parts(reduction, parts, ZERO, last)

    def _store(self, total: Total, scope: Scope, own: Affine, count: int) -> Place:
        """One thread of each part stores its total. Gives the place of the first part's."""
        kept = self.plan.totals_in_warp(total.reduction)
        array, start = self.memory.for_totals(total.reduction, total.point, count * kept, scope)
        peer, column = divmod(self.in_warp, kept)
        is_first = [-peer, -self.warp] if scope is Scope.GRID else [-peer]
        access = s.Access(array, start + own * kept + column, (self.builder.guards(is_first),))
        self.builder.add(s.Store(access, (total.so_far,)))
        return array, start + column

    def _load(self, reduction: Reduce, place: Place, count: int) -> _Parts:
        """The threads of each warp load some totals each."""
        (array, start), kept = place, self.plan.totals_in_warp(reduction)
        threads, (peer, _) = min(WARP // kept, power_above(count)), divmod(self.in_warp, kept)
        parts = (divmod(peer, threads)[1] + first for first in range(0, count, threads))
        loaded = {part: s.Register(reduction.dtype, "m") for part in parts}
        for part, register in loaded.items():
            guards = self.builder.guards([count - 1 - part])
            self.builder.add(s.Load(register, s.Access(array, start + part * kept, (guards,))))
        return _Parts(loaded, s.Peers(threads, kept, self.row.spread.threads))

    def _of_parts(self, reduction: Reduce, parts: _Parts, first: Affine, last: Affine) -> s.Operand:
        monoid, dtype = reduction.monoid, reduction.dtype
        terms = [self._if([n - first, last - n], x, reduction) for n, x in parts.loaded.items()]
        own = in_pairs(self.builder, monoid, terms)
        return self.builder.let(dtype, s.Exchange((own,), monoid.op, dtype, parts.peers))

    def _if(self, checks: list[Affine], term: s.Operand, reduction: Reduce) -> s.Operand:
        """The term if the checks hold, and else the identity."""
        test = holds(self.builder.guards(checks))
        choice = s.Choice((test, term, identity_of(reduction.monoid)))
        return term if test == s.TRUE else self.builder.let(reduction.dtype, choice)
