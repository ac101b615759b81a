"""Walks a traced program as lowering does, and notes what becomes of each part."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from jax.extend.core import Literal, jaxprs_in_params

from jaxfuse import compat
from jaxfuse.compat import Jaxpr
from jaxfuse.frontend import jaxprs
from jaxfuse.frontend.bodies import map_bodies
from jaxfuse.frontend.custom.source_primitive import source_kernel_p
from jaxfuse.frontend.gradients.rejoin import with_forward_passes
from jaxfuse.frontend.gradients.work import Work, work_of
from jaxfuse.frontend.primitive import fuse_p
from jaxfuse.frontend.sharding import PARTLY_MANUAL
from jaxfuse.planner.graph import kinds
from jaxfuse.planner.graph.nodes import Var
from jaxfuse.planner.program import plan_program
from jaxfuse.planner.refusal import Cause, Refusal, refusal
from jaxfuse.planner.rules import Family, family_of
from jaxfuse.planner.sequence.steps import KernelStep, XlaStep
from jaxfuse.planner.setting import Setting, Target
from jaxfuse.report.kernels import Describer
from jaxfuse.report.reasons import reason_for
from jaxfuse.report.records import Entry, KernelReport, LeftToXla

OUTSIDE = "it is outside any fused function"
HAND_WRITTEN = "it is your own kernel, which is launched as it is and joins no other"


@dataclass(frozen=True)
class Flow:
    """Where an array comes from."""

    makers: frozenset[int] = frozenset()  # entries
    donated: bool = False  # an argument that the directly enclosing `jit` donates


class Survey:
    """Collects `entries`. Views that cost nothing get none, and pass their operands on."""

    def __init__(self, describer: Describer) -> None:
        self.entries: list[Entry] = []
        self._describer = describer
        self._parent: int | None = None

    def outside(self, jaxpr: Jaxpr, args: Sequence[Flow]) -> list[Flow]:
        """Code that XLA runs as it is, apart from the fused calls in it."""
        body, _ = compat.open_jaxpr(with_forward_passes(jaxpr, fuse_p))
        flows = dict(zip(body.invars, args, strict=True))

        def read(atoms: Iterable[Any]) -> list[Flow]:
            return [Flow() if isinstance(a, Literal) else flows.get(a, Flow()) for a in atoms]

        for eqn in body.eqns:
            flows.update(zip(eqn.outvars, self._equation(eqn, read(eqn.invars)), strict=True))
        return read(body.outvars)

    def fused(self, jaxpr: Jaxpr, name: str, setting: Setting, args: Sequence[Flow]) -> list[Flow]:
        """The body of one fused call."""
        setting = setting.donating(n for n, arg in enumerate(args) if arg.donated)
        target = Target(self._describer.gpu, _mesh_objection(jaxpr))
        program = plan_program(jaxpr, name, setting, target)
        flows = dict(zip(program.graph.inputs, args, strict=True))

        def read(arrays: Iterable[Var]) -> list[Flow]:
            return [flows.get(var, Flow()) for var in arrays]

        for step in program.steps:
            operands = read(step.operands)
            if isinstance(step, KernelStep):
                flow = self._add(self._describer.describe(step, self._inside()), operands)
            else:
                flow = self._xla_step(step, name, target, operands)
            flows.update(dict.fromkeys(step.results, flow))
        return [_merged([flow]) for flow in read(program.graph.outputs)]

    def _equation(self, eqn: Any, args: list[Flow]) -> list[Flow]:
        kind, params = compat.primitive_name(eqn), eqn.params
        if eqn.primitive is fuse_p:
            return self.fused(params["call_jaxpr"], params["name"], Setting(), args)
        bodies = list(jaxprs_in_params(params))
        leads_on = any(jaxprs.holds(body, fuse_p) for body in bodies)
        if leads_on and kind in kinds.CALLS:
            return self.outside(bodies[0], [_merged([arg]) for arg in args])
        if work_of(eqn) is Work.VIEW and eqn.invars[0].aval.size == eqn.outvars[0].aval.size:
            return [_merged(args)] * len(eqn.outvars)
        # jax.numpy's own functions are jits, which the user knows by their names.
        primitive = params["name"] if kind == "jit" else kind
        flow = self._add(LeftToXla(primitive, OUTSIDE, compat.user_line(eqn), self._inside()), args)
        around, self._parent = self._parent, len(self.entries) - 1
        for body in bodies if leads_on else ():
            self.outside(body, [flow] * len(body.invars))
        self._parent = around
        return [flow] * len(eqn.outvars)

    def _xla_step(self, step: XlaStep, name: str, target: Target, args: list[Flow]) -> Flow:
        node = step.node
        if step.refusal.cause is Cause.FREE_VIEW or family_of(node) is Family.RESHAPE:
            return _merged(args)
        is_own = node.primitive == source_kernel_p.name
        reason = HAND_WRITTEN if is_own else reason_for(node, step.refusal, target)
        flow = self._add(LeftToXla(node.primitive, reason, node.line, self._inside()), args)
        around, self._parent = self._parent, len(self.entries) - 1

        def visit(body: Jaxpr, setting: Setting) -> None:
            self.fused(body, name, setting, [flow] * len(body.in_avals))

        map_bodies(node, visit)
        self._parent = around
        return flow

    def _add(self, record: KernelReport | LeftToXla, args: Iterable[Flow]) -> Flow:
        self.entries.append(Entry(record, tuple(sorted(_merged(args).makers)), self._parent))
        return Flow(frozenset([len(self.entries) - 1]))

    def _inside(self) -> str:
        if self._parent is None:
            return ""
        around = self.entries[self._parent].record
        assert isinstance(around, LeftToXla)
        return f"{around.primitive} at {around.line}" if around.line else around.primitive


def _mesh_objection(jaxpr: Jaxpr) -> Refusal | None:
    """Lowering reads this from its context, and here the types have to tell."""
    meshes = (aval.sharding.mesh for aval in jaxpr.in_avals if hasattr(aval, "sharding"))
    partly = any(mesh.manual_axes and not mesh.are_all_axes_manual for mesh in meshes)
    return refusal(Cause.DEVICES, why=PARTLY_MANUAL) if partly else None


def _merged(flows: Iterable[Flow]) -> Flow:
    """What is computed from these arrays, and so is no donated argument any more."""
    return Flow(frozenset().union(*(flow.makers for flow in flows)))
