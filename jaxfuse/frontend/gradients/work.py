"""Sorts equations by what it would cost a backward pass to run them again."""

import enum
import math

from jax.extend.core import JaxprEqn, jaxprs_in_params

from jaxfuse import compat
from jaxfuse.planner.graph import kinds
from jaxfuse.planner.rules import RULES, Family


class Work(enum.IntEnum):
    """From the lightest to the heaviest."""

    VIEW = enum.auto()  # the same data again, so never worth saving
    CHEAP = enum.auto()  # recomputed wherever that saves traffic
    SMALL = enum.auto()  # recomputed only within a step of a loop, to save just its carry
    FUSED = enum.auto()  # never recomputed, but a kernel can take it in with its neighbours
    BARRIER = enum.auto()  # to fusion: left to XLA, with its operands and results in memory


_SHORT_AXIS = 16
# The rest are cheap. Computed again by another team, a running result would round otherwise.
_WORK = {Family.RESHAPE: Work.VIEW, Family.INDEXING: Work.SMALL, Family.RUNNING: Work.FUSED}
_LEAST_WITH_BODY = dict.fromkeys(kinds.PLAIN_CALLS | kinds.CUSTOM_CALLS, Work.CHEAP)
_LEAST_WITH_BODY |= {"cond": Work.SMALL} | dict.fromkeys(kinds.LOOPS, Work.FUSED)


def work_of(eqn: JaxprEqn, *, in_loop: bool = False) -> Work:
    name = compat.primitive_name(eqn)
    needs_a_loop = name in kinds.MATRIX_PRODUCTS or name.startswith("scatter")
    if eqn.effects or name in kinds.RESHARDINGS or (needs_a_loop and not in_loop):
        return Work.BARRIER
    if name in _LEAST_WITH_BODY:
        return _of_bodies(eqn, name, in_loop or name in kinds.LOOPS)
    if (name in kinds.MARKERS or name == "broadcast_in_dim") and len(eqn.invars) == 1:
        return Work.VIEW
    if (family := _family(eqn)) is None:
        return Work.BARRIER
    if name == "dot_general":
        (contracted, _), _ = eqn.params["dimension_numbers"]
        return Work.SMALL if _is_short(eqn, contracted) else Work.BARRIER
    if family is Family.REDUCTION:
        return Work.SMALL if _is_short(eqn, eqn.params["axes"]) else Work.FUSED
    work = Work.SMALL if kinds.is_random(name) else _WORK.get(family, Work.CHEAP)
    return work if len(eqn.invars) == 1 else max(work, Work.CHEAP)


def _family(eqn: JaxprEqn) -> Family | None:
    rule = RULES.get(compat.primitive_name(eqn))
    return rule.family if rule else None


def _of_bodies(eqn: JaxprEqn, name: str, in_loop: bool) -> Work:
    steps = [step for body in jaxprs_in_params(eqn.params) for step in body.eqns]
    if name in kinds.CUSTOM_CALLS and _keeps_shape(eqn):
        # Its row statistics cannot be saved without opening it, which would lose its rule.
        # Finding them again costs less than a copy of its whole result.
        steps = [step for step in steps if not _is_statistic(step)]
    return max([_LEAST_WITH_BODY[name], *(work_of(step, in_loop=in_loop) for step in steps)])


def _is_statistic(eqn: JaxprEqn) -> bool:
    return _family(eqn) is Family.REDUCTION and eqn.primitive.name not in kinds.MATRIX_PRODUCTS


def _keeps_shape(eqn: JaxprEqn) -> bool:
    shapes = {getattr(var.aval, "shape", None) for var in (*eqn.invars[:1], *eqn.outvars)}
    return len(shapes) == 1


def _is_short(eqn: JaxprEqn, axes: tuple[int, ...]) -> bool:
    extent = math.prod(eqn.invars[0].aval.shape[axis] for axis in axes)  # type: ignore[attr-defined]
    return isinstance(extent, int) and extent <= _SHORT_AXIS
