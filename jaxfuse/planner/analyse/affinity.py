"""Whether a scan's state is affine in itself, so that a stretch of steps is one affine map.

All that does not depend on the state is a coefficient, however it is computed. The `ys` and the
terms of totals may be any function of the state.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from jaxfuse.ir import dtypes
from jaxfuse.ir.dtypes import C64, C128, F32, F64
from jaxfuse.planner import limits
from jaxfuse.planner.analyse.axes import Role, dimensions_in
from jaxfuse.planner.analyse.carries import totals_in
from jaxfuse.planner.analyse.invariance import computed_from
from jaxfuse.planner.graph.loops import Carried, LoopNode, make_loop
from jaxfuse.planner.graph.nodes import Node, Var

# Narrower state rounds so coarsely that the rounding is part of what the loop computes.
_PRECISE = frozenset([F32, F64, C64, C128])
_AFFINE = frozenset({
    "add", "add_any", "sub", "neg", "reduce_sum", "select_n", "convert_element_type", "identity",
    "reshape", "squeeze", "transpose", "broadcast_in_dim", "rev", "slice", "pad", "concatenate",
    "stack", "split", "unstack", "dynamic_slice", "dynamic_update_slice", "gather",
})  # fmt: skip


@dataclass(frozen=True, eq=False)
class System:
    """Carries that depend on each other, and on no other carry."""

    carries: tuple[Carried, ...]
    lane_dims: tuple[tuple[int, ...], ...]  # of each carry, in one order for all
    nodes: tuple[Node, ...]  # from their current values to their next ones

    @property
    def dtype(self) -> np.dtype:
        return self.carries[0].current.dtype

    @property
    def lanes(self) -> tuple[int, ...]:
        return tuple(self.carries[0].current.shape[d] for d in self.lane_dims[0])

    @property
    def order(self) -> int:
        """The values of state in one lane."""
        return sum(carry.current.size for carry in self.carries) // math.prod(self.lanes)


@dataclass(frozen=True)
class Recurrence:
    """The carries of a scan by their roles. No step reads those that have neither."""

    systems: tuple[System, ...]
    totals: tuple[Carried, ...]

    @property
    def state(self) -> list[Carried]:
        return [carry for system in self.systems for carry in system.carries]


def recurrence_of(loop: LoopNode) -> Recurrence | None:
    """None unless it is a scan with no inner loop, all of whose state is small and affine."""
    if not loop.control.length or loop.is_map or len(list(loop.nest())) > 1:
        return None
    found = totals_in(loop)
    totals = [carry for carry in loop.carries if carry in found]
    state = [carry for carry in loop.carries if carry not in found and carry.current in loop.read]
    rounded = (c for c in totals if dtypes.is_inexact(c.current.dtype))
    if any(carry.current.dtype not in _PRECISE for carry in (*state, *rounded)):
        return None
    systems = []
    for carries in _connected(loop, state):
        if not (system := _system(loop, carries)) or system.order > limits.AFFINE_STATE:
            return None
        systems.append(system)
    return Recurrence(tuple(systems), tuple(totals))


def _connected(loop: LoopNode, state: Sequence[Carried]) -> Iterator[list[Carried]]:
    groups: list[set[Carried]] = []
    for carry in state:
        reached = computed_from(loop.body, [carry.current])
        group = {carry, *(other for other in state if other.next in reached)}
        apart = [other for other in groups if group.isdisjoint(other)]
        groups = [*apart, group.union(*(other for other in groups if other not in apart))]
    return ([carry for carry in state if carry in group] for group in groups)


def _system(loop: LoopNode, carries: Sequence[Carried]) -> System | None:
    dtype = carries[0].current.dtype
    # Alone, as a sum for the `ys` would hide that the values of a diagonal state never meet.
    copies = [replace(carry, final=carry.final.like()) for carry in carries]
    alone = make_loop(loop, loop.control, copies, [], loop.body)
    varying = computed_from(alone.body, [carry.current for carry in carries])
    nodes = tuple(node for node in alone.body if not varying.isdisjoint(node.inputs))
    if any(carry.current.dtype != dtype for carry in carries):
        return None
    if not all(_is_affine(node, varying) and _keeps_digits(node, dtype) for node in nodes):
        return None
    classes = dimensions_in(alone, {}, frozenset())
    dims = [{found: d for d, found in classes[carry.current].items()} for carry in carries]
    lanes = [x for x in dims[0] if x.role is Role.BATCH and all(x in each for each in dims)]
    return System(tuple(carries), tuple(tuple(each[x] for x in lanes) for each in dims), nodes)


def _is_affine(node: Node, varying: Collection[Var]) -> bool:
    varies = [var in varying for var in node.inputs]
    if node.kind in ("mul", "dot_general"):
        return not all(varies)
    if node.kind == "div":
        return not varies[1]
    if node.kind == "scatter":  # as in `h.at[0].set(x)`
        return node.params["unique_indices"] and node.params["update_jaxpr"] is None
    return node.kind in _AFFINE


def _keeps_digits(node: Node, state: np.dtype) -> bool:
    result = node.output.dtype
    return dtypes.kind(result) == dtypes.kind(state) and result.itemsize >= state.itemsize
