"""Ranks the mappings of all versions of a loop, and XLA's own loop, by their estimated times."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from typing import Any

import jax

from jaxfuse.ir.affine import along
from jaxfuse.ir.dtypes import BOOL
from jaxfuse.planner import limits
from jaxfuse.planner.analyse.axes import Role
from jaxfuse.planner.analyse.carries import products_of_inputs
from jaxfuse.planner.analyse.facts import Facts
from jaxfuse.planner.analyse.uses import Use
from jaxfuse.planner.graph.loops import LoopNode
from jaxfuse.planner.graph.nodes import Var
from jaxfuse.planner.mapping.mapping import Estimate, MappedLoop, Mapping, Ranking
from jaxfuse.planner.mapping.phases import Phased
from jaxfuse.planner.read import support
from jaxfuse.planner.refusal import Cause, Miss, Refusal
from jaxfuse.planner.rewrite.rewriter import Version
from jaxfuse.planner.rules.reductions import terms_of

_TEAM_DOUBT = 1.25


@dataclass(frozen=True)
class Option:
    version: Version
    facts: Facts
    phased: Phased
    estimate: Estimate
    added_memory: float  # by its version, as a share of what the loop as written keeps
    moved_us: float  # the part of the estimate that is for nodes outside the loop
    streaming_us: float  # to move its `xs` and `ys`, which a kernel does as it computes

    @property
    def price(self) -> float:
        """What ranks it among the others. Its time counts double if it takes much more memory."""
        us = math.hypot(self.estimate.us - self.moved_us, self.streaming_us) + self.moved_us
        return us * self.surcharge

    @property
    def surcharge(self) -> int:
        return 2 if self.added_memory > limits.LEAN_MEMORY else 1

    def beats(self, xla_us: float) -> bool:
        """A team's estimate can be a quarter too low, where a thread's errs on the high side."""
        doubt = _TEAM_DOUBT if self.phased.mapping.team.sides else 1
        return self.estimate.us * self.surcharge * doubt <= xla_us

    def mapped(self, listed: Iterable["Option"], xla_us: float) -> Version:
        """Its version, with the mapping attached to the loop."""
        loop, phased = self.version.loop, self.phased
        parts = {field.name: getattr(loop, field.name) for field in fields(loop)}
        if loop.has_traps:
            parts["outputs"] += (_flag_for_each_lane(phased.mapping),)
        slowest_first = sorted(listed, key=lambda option: -option.price)
        best = {option.phased.mapping.team.scope: option.estimate for option in slowest_first}
        others = {scope: best[scope] for scope in sorted(best.keys() - {phased.mapping.team.scope})}
        parts["ranking"] = Ranking(self.estimate, others, xla_us)
        mapped = MappedLoop(**parts, mapping=phased.mapping, operand_uses=phased.work.operands)
        nodes = tuple(mapped if node is loop else node for node in self.version.nodes)
        return replace(self.version, nodes=nodes, loop=mapped)


def _flag_for_each_lane(mapping: Mapping) -> Var:
    """It is sharded as the state is, or else every device would have to run all lanes."""

    def spec_of(var: Var) -> list[Any]:
        axes = dict(zip(mapping.state[var].coordinates, var.aval.sharding.spec))
        return [axes.get(along(lane)) for lane in mapping.lanes]

    like = min(mapping.state, key=lambda var: spec_of(var).count(None))
    shape = tuple(lane.extent for lane in mapping.lanes)
    sharding = like.aval.sharding.update(spec=jax.P(*spec_of(like)))
    return support.var_of(jax.core.ShapedArray(shape, BOOL, sharding=sharding))


def choose(listed: Iterable[Option], xla_us: float) -> Option | Refusal:
    """The fastest, or why XLA's loop is no slower. A tie goes to the one with more threads."""
    listed = list(listed)
    best = min(
        [option for option in listed if option.beats(xla_us)] or listed,
        key=lambda option: (option.price, option.estimate.bound.value, -option.phased.mapping.size),
    )
    if best.beats(xla_us):
        return best
    nearest = Miss(best.phased.mapping.team.scope, best.estimate.bound, best.estimate.us, xla_us)
    otherwise = Cause.STEP_TOO_LARGE if math.isinf(best.estimate.us) else Cause.NO_FASTER
    found = _obstacle(best.version.loop, best.facts) or Refusal(otherwise)
    return replace(found, nearest=nearest)


def _obstacle(loop: LoopNode, facts: Facts) -> Refusal | None:
    """Why a thread has too much to do: the longest dimension that cannot be a lane."""
    ordered = [found for some in facts.dimensions.values() for found in some.values()]
    coupled = [
        d
        for d in ordered
        if d.role in (Role.EXCHANGED, Role.REDUCED) and d.extent > limits.FEW_VALUES
    ]
    widest = max(coupled, key=lambda found: found.extent, default=None)
    of_inputs = products_of_inputs(loop)
    product = max(of_inputs, key=lambda node: node.output.size * terms_of(node), default=None)
    if product and terms_of(product) > (widest.extent if widest else limits.FEW_VALUES):
        return Refusal(Cause.PRODUCT_OF_INPUTS, eqn=product.eqn)
    if widest is None:
        return None
    waiting = [node for node in widest.reduced_by if not facts.can_wait(node)]
    products = [node for node in waiting if node.kind == "dot_general"]
    culprit = (*products, *filter(None, [widest.exchanged_by]), *waiting, *widest.reduced_by)[0]
    if widest.exchanged_by:
        cause = Cause.COUPLED_LANES
    elif not waiting:
        is_returned = any(Use.RETURNED in facts.uses[node.output] for node in widest.reduced_by)
        cause = Cause.SUMMARY_TOO_LARGE if is_returned else Cause.COUPLED_LANES
    elif all(Use.PREDICATE in facts.uses[node.output] for node in waiting):
        cause = Cause.PREDICATE_OVER_LANES
    else:
        cause = Cause.COUPLED_LANES
    return Refusal(cause, {"extent": widest.extent}, culprit.eqn)
