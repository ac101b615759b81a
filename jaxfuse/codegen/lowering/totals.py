"""A thread's totals: it adds its own terms to them, and combines them with other threads'."""

from jaxfuse.codegen import statements as s
from jaxfuse.codegen.guards import Guards
from jaxfuse.codegen.lowering.builder import holds
from jaxfuse.codegen.lowering.monoids import combined, identity_of, in_pairs
from jaxfuse.codegen.lowering.points import Point, Share
from jaxfuse.codegen.lowering.thread import Thread
from jaxfuse.ir.hierarchy import Scope
from jaxfuse.ir.values import Monoid, Prefix, Reduce, Value, extent_of, stride_in
from jaxfuse.launch.schedule import Schedule, converged_threads


class Totals:
    def __init__(self, thread: Thread, schedule: Schedule) -> None:
        self.thread, self.builder, self.schedule = thread, thread.builder, schedule
        self._sites = 0  # how many exchanges across a cluster have been emitted

    def declare(self, monoid: Monoid) -> s.Variable:
        return self.builder.variable(monoid.identity.dtype, identity_of(monoid), "total")

    def accumulate(
        self, total: s.Variable, monoid: Monoid, term: Value, point: Point, share: Share
    ) -> None:
        """Adds a term at each of the thread's points in `share`, but for those past the end."""
        thread, builder = self.thread, self.builder
        by_guards: dict[Guards, list[s.Operand]] = {}
        for slot in share.slots:
            at = point._replace(lane=slot) if share is thread.lanes else point._replace(row=slot)
            if (guards := builder.guards(share.inside(slot))) is not None:
                by_guards.setdefault(guards, []).append(thread.operand(term, at))
        for guards, terms in by_guards.items():
            added = s.Assign(total, combined(monoid, total, in_pairs(builder, monoid, terms)))
            builder.add(s.If(holds(guards), [added]) if guards else added)

    def in_team(self, total: s.Variable, reduction: Reduce) -> s.Operand:
        """Combines the totals of threads in one warp. `AcrossWarps` has the wider reductions."""
        plan, schedule, monoid = self.thread.plan, self.schedule, reduction.monoid
        peers = s.Peers(
            extent_of(reduction.over),
            stride=stride_in(plan.row, reduction.over) * (2 if schedule.paired else 1),
            block=schedule.threads,
            converged=converged_threads(plan, schedule),
        )
        exchange = s.Exchange((total,), monoid.op, reduction.dtype, peers)
        if isinstance(reduction, Prefix):
            operands = total, identity_of(monoid)
            exchange = s.PrefixExchange(
                operands, monoid.op, reduction.dtype, peers, reduction.reverse
            )
        return self.builder.let(reduction.dtype, exchange)

    def across(self, total: s.Variable, monoid: Monoid, share: Share) -> s.Operand:
        """With no team: combines the totals of all threads that share the row, or the lanes."""
        schedule, dtype, threads = self.schedule, monoid.identity.dtype, share.spread.threads
        cluster = schedule.cluster if share is self.thread.row else 1
        if cluster == threads == 1:
            return self.builder.let(dtype, total)
        if cluster > 1:
            if self._sites == 0:
                self.builder.add(s.Barrier(Scope.CLUSTER))
            self._sites += 1
        adjacent = (share is self.thread.lanes) == schedule.lanes_adjacent
        stride = 1 if adjacent else schedule.threads // threads
        peers = s.Peers(threads, stride, schedule.threads, cluster=cluster, site=self._sites)
        return self.builder.let(dtype, s.Exchange((total,), monoid.op, dtype, peers))
