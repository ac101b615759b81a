"""The stages that give a loop its options: analyse, rewrite, list mappings, estimate."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache

from jaxfuse.planner import limits
from jaxfuse.planner.analyse.facts import Facts, analyse
from jaxfuse.planner.graph.loops import LoopNode
from jaxfuse.planner.graph.nodes import Var
from jaxfuse.planner.mapping.rank import Option
from jaxfuse.planner.mapping.search import Search
from jaxfuse.planner.mapping.xla_cost import xla_time
from jaxfuse.planner.read.inline import Notes
from jaxfuse.planner.refusal import Cause, Refusal
from jaxfuse.planner.rewrite import versions
from jaxfuse.planner.rewrite.memory import added_memory, fits_memory
from jaxfuse.planner.rewrite.rewriter import Version
from jaxfuse.planner.rules.reductions import depends_on_order, terms_of
from jaxfuse.planner.setting import Target


@dataclass(frozen=True)
class Listing:
    loop: LoopNode  # after the passes that always pay
    facts: Facts
    xla_us: float
    options: Sequence[Option]

    @property
    def least_us(self) -> float:
        return min((option.estimate.us for option in self.options), default=math.inf)


def list_options(
    loop: LoopNode, used: Sequence[Var], notes: Notes, target: Target
) -> Listing | Refusal:
    """The mappings of all versions of a loop, or why no kernel can compute it."""
    plain, facts_of = versions.simplified(loop, used, notes), cache(analyse)
    if found := _refusal_in(plain, but=[Cause.TOO_MANY_PLACES]) or target.refusal:
        return found
    most_arrays = target.gpu.limits.pointers - limits.PLAN_BUFFERS  # chains join its kernel
    if len(plain.loop.operands) + len(plain.loop.outputs) > most_arrays:
        return Refusal(Cause.TOO_MANY_ARRAYS, {"limit": most_arrays})
    xla_us = xla_time(plain.loop, facts_of(plain.loop), target.gpu)
    search = Search(target.gpu, xla_us, finalists=notes.finalists)

    def options_for(version: Version) -> Iterator[Option]:
        for each in versions.with_products_ahead(version, notes):
            if fits_memory(each, plain):
                apart = versions.with_lanes_apart(each, facts_of(each.loop), notes)
                memory, has_teams = added_memory(apart, plain), not must_round_alike(apart)
                yield from search.options(apart, facts_of(apart.loop), memory, has_teams)

    def with_sunk(version: Version) -> list[Option]:
        listed: list[Option] = []
        for each in versions.sunk_versions(version, facts_of(version.loop), notes):
            listed += [] if search.has_done_enough else options_for(each)
        # A sum over lanes may be one over devices, which a kernel cannot wait for.
        must_sink = target.may_fall_back and any(found.beats(xla_us) for found in listed)
        return listed if _refusal_in(version) or must_sink else [*options_for(version), *listed]

    listed = with_sunk(plain)
    if (refusal := _refusal_in(plain)) and not listed:
        listed = with_sunk(versions.with_scatters_reduced(plain, notes))
        if not any(found.beats(xla_us) for found in listed):
            return refusal
    return Listing(plain.loop, facts_of(plain.loop), xla_us, listed)


def must_round_alike(version: Version) -> bool:
    """Whether a lesser loop decides by a sum of floats how many steps the main one takes.

    A team adds in an order of its own, so one loop could stop before the other is done. Where XLA
    tests the predicate afterwards that only costs time, which long sums make up for.
    """
    loops = [node for node in version.nodes if isinstance(node, LoopNode)]
    deciding = [node for loop in loops[:-1] if loop.control.predicate for node in loop.operations()]
    lengths = [terms_of(node) for node in deciding if depends_on_order(node)]
    is_retested = any(n.refusal and n.refusal.cause is Cause.LAST_LANES for n in version.nodes)
    return bool(lengths) and not (is_retested and max(lengths) > limits.FEW_VALUES)


def _refusal_in(version: Version, but: Iterable[Cause] = ()) -> Refusal | None:
    """Why no kernel can compute a loop. `but` has the causes that a rewrite may yet remove."""
    for node in version.loop.operations():
        if node.refusal and node.refusal.cause not in but:
            return node.refusal.blaming(node.eqn)
    return None
