"""Sorts equations by what it would cost a backward pass to run them again."""

import enum
import math

from jax.extend.core import JaxprEqn, jaxprs_in_params

from jaxfuse import compat
from jaxfuse.ir.ops import OPS


class Work(enum.IntEnum):
    """From the lightest to the heaviest."""

    VIEW = enum.auto()  # the same data again, so never worth saving
    CHEAP = enum.auto()  # recomputed wherever that saves traffic
    SMALL = enum.auto()  # recomputed only within a step of a loop, to save just its carry
    FUSED = enum.auto()  # never recomputed, but a kernel can take it in with its neighbours
    WALL = enum.auto()  # left to XLA, with its operands and results in memory


_SHORT_AXIS = 16

# Beside the op table's own, the primitives that the planner spells with several of its ops.
ELEMENTWISE = {*OPS, "select_n", "integer_pow", "round", "polynomial", "eq_to", "lt_to", "le_to"}
_VIEWS = {"broadcast_in_dim", "reshape", "squeeze", "name", "stop_gradient", "copy", "pvary"}
_MOVES = {"transpose", "rev", "slice", "split", "unstack", "stack", "concatenate", "pad", "tile"}
_GLUE = {"iota", "add_any", "stage", "jaxfuse_elementwise"}
_INDEXING = {"gather", "dynamic_slice", "dynamic_update_slice"}
_RANDOM = {f"random_{step}" for step in ("bits", "split", "fold_in", "seed", "wrap", "unwrap")}
_REDUCTIONS = {f"reduce_{op}" for op in ("sum", "max", "min", "prod", "and", "or")}
_REDUCTIONS |= {"argmax", "argmin"}
_CALLS = {"jit", "fuse", "closed_call", "eval_jaxpr", "custom_jvp_call", "custom_vjp_call"}
_LEAST_WITH_BODY = dict.fromkeys(_CALLS, Work.CHEAP)
_LEAST_WITH_BODY |= {"cond": Work.SMALL, "scan": Work.FUSED, "while": Work.FUSED}


def work_of(eqn: JaxprEqn, *, in_loop: bool = False) -> Work:
    name = compat.primitive_name(eqn)
    if eqn.effects:
        return Work.WALL
    if name in _VIEWS and len(eqn.invars) == 1:
        return Work.VIEW
    if name in ELEMENTWISE or name in _MOVES or name in _GLUE:
        return Work.CHEAP
    if name in _INDEXING or name in _RANDOM:
        return Work.SMALL
    if name in _REDUCTIONS:
        return Work.SMALL if _is_short(eqn, eqn.params["axes"]) else Work.FUSED
    if in_loop and name == "dot_general":
        (contracted, _), _ = eqn.params["dimension_numbers"]
        return Work.SMALL if _is_short(eqn, contracted) else Work.WALL
    if in_loop and name.startswith("scatter"):
        return Work.SMALL
    if name in _LEAST_WITH_BODY:
        in_loop |= name in ("scan", "while")
        steps = [step for body in jaxprs_in_params(eqn.params) for step in body.eqns]
        if name.startswith("custom_") and _keeps_shape(eqn):
            # Its row statistics cannot be saved without opening it, which would lose its rule.
            # Finding them again costs less than a copy of its whole result.
            steps = [step for step in steps if step.primitive.name not in _REDUCTIONS]
        return max([_LEAST_WITH_BODY[name], *(work_of(step, in_loop=in_loop) for step in steps)])
    return Work.WALL


def _keeps_shape(eqn: JaxprEqn) -> bool:
    shapes = {getattr(var.aval, "shape", None) for var in (*eqn.invars[:1], *eqn.outvars)}
    return len(shapes) == 1


def _is_short(eqn: JaxprEqn, axes: tuple[int, ...]) -> bool:
    extent = math.prod(eqn.invars[0].aval.shape[axis] for axis in axes)  # type: ignore[attr-defined]
    return isinstance(extent, int) and extent <= _SHORT_AXIS
