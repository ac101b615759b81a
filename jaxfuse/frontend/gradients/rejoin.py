"""Puts a forward pass whose results nobody wants into its backward pass.

Under `grad`, the forward call only saves residuals, such as the statistics of rows. XLA would
merge the two passes, so two kernels that each read the inputs would lose to it. JAX lowers one call
at a time, and so the backward call takes the forward one in, which is then dead code.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from jax.extend.core import JaxprEqn, Var

from jaxfuse import compat
from jaxfuse.compat import Jaxpr
from jaxfuse.frontend import jaxprs
from jaxfuse.frontend.gradients.work import Work, work_of
from jaxfuse.frontend.jaxprs import Builder
from jaxfuse.frontend.marker import is_marker, marking
from jaxfuse.planner.graph import kinds

# An array and its type, since in MLIR a key and its data are one value.
Typed = tuple[Hashable, Any]

_RESIDUAL = "jaxfuse_residual"


def mark_residuals(eqns: list[JaxprEqn], residuals: Sequence[Var]) -> list[Var]:
    """Appends markers, if the pass has only chains and rows. They outlast JAX's transformations."""
    if any(work_of(eqn) is Work.BARRIER or eqn.primitive.name in kinds.LOOPS for eqn in eqns):
        return list(residuals)
    marked = jaxprs.fresh_vars(var.aval for var in residuals)
    for var, result in zip(residuals, marked, strict=True):
        eqns.append(marking(var, result, _RESIDUAL))
    return marked


@dataclass(frozen=True, eq=False)
class _Call:
    jaxpr: Jaxpr
    operands: list[Typed]
    results: list[Typed]


class ForwardPasses:
    """The calls of one program that have only saved residuals, and wait for a backward pass."""

    def __init__(self) -> None:
        self._makers: dict[Typed, _Call] = {}

    def note(self, jaxpr: Jaxpr, operands: Sequence[Any], results: Sequence[Any]) -> None:
        if _only_saves(jaxpr):
            call = _Call(jaxpr, [*zip(operands, jaxpr.in_avals)], [*zip(results, jaxpr.out_avals)])
            self._makers.update(dict.fromkeys(call.results, call))

    def joined(self, jaxpr: Jaxpr, operands: Sequence[Any]) -> tuple[Jaxpr, Sequence[Any]]:
        """The call with the forward pass inside. A second backward pass reads what was saved."""
        if not self._makers or jaxpr.effects:
            return jaxpr, operands
        typed = [*zip(operands, jaxpr.in_avals)]
        forward = next((self._makers[x] for x in typed if x in self._makers), None)
        if forward is None or not set(typed).issuperset(forward.results):
            return jaxpr, operands
        for result in forward.results:
            self._makers.pop(result, None)
        others = (x for x in typed if x not in forward.results)
        inputs = {(array, aval): Var(aval) for array, aval in (*forward.operands, *others)}
        builder = Builder(flatten=False)
        saved = builder.inline(forward.jaxpr, [inputs[x] for x in forward.operands])
        atoms = inputs | dict(zip(forward.results, saved, strict=True))
        outputs = builder.inline(jaxpr, [atoms[x] for x in typed])
        return builder.finish([*inputs.values()], outputs, jaxpr), [array for array, _ in inputs]


def with_forward_passes(jaxpr: Jaxpr, primitive: Any) -> Jaxpr:
    """A program as it runs: what lowering does to these calls, and then XLA to the dead ones."""
    body, consts = compat.open_jaxpr(jaxpr)
    passes, eqns = ForwardPasses(), []
    atoms = {id(atom): atom for eqn in body.eqns for atom in eqn.invars}
    for eqn in body.eqns:
        if eqn.primitive is primitive:
            callee, operands = passes.joined(eqn.params["call_jaxpr"], [*map(id, eqn.invars)])
            passes.note(callee, operands, [*map(id, eqn.outvars)])
            params = {**eqn.params, "call_jaxpr": callee}
            eqn = eqn.replace(invars=[atoms[x] for x in operands], params=params)
        eqns.append(eqn)
    bound = dict(zip(body.constvars, consts, strict=True))
    return compat.dce(compat.new_jaxpr(body.invars, body.outvars, eqns, body, bound))


def _only_saves(jaxpr: Jaxpr) -> bool:
    body, _ = compat.open_jaxpr(jaxpr)
    markers = (eqn for eqn in body.eqns if is_marker(eqn, _RESIDUAL))
    marked = {id(eqn.outvars[0]) for eqn in markers}
    return not body.effects and marked.issuperset(map(id, body.outvars))
