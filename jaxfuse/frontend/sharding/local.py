"""The kernel that one device runs on its own shards, given how each array is laid out."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxfuse.frontend.backends import Backend
from jaxfuse.frontend.kernel_call import call_kernel
from jaxfuse.frontend.sharding.devices import logger
from jaxfuse.frontend.sharding.layouts import Cut, Layout, are_independent, groups_across, pieces
from jaxfuse.frontend.sharding.xla_fallback import has_fallback
from jaxfuse.ir.affine import Axis
from jaxfuse.ir.dtypes import I32
from jaxfuse.ir.plan import Kernel, Plan
from jaxfuse.ir.shards import CutBy, Rewriter, Split, divisible_axes
from jaxfuse.ir.values import Buffer, Store
from jaxfuse.ir.verifier import verify
from jaxfuse.planner.graph.nodes import Var
from jaxfuse.planner.sequence.steps import KernelStep

# How a split reduction is finished: over its partial results, and then over the devices.
_FINISHES = {
    "reduce_sum": (lax.reduce_sum, lax.psum),
    "reduce_max": (lax.reduce_max, lax.pmax),
    "reduce_min": (lax.reduce_min, lax.pmin),
}


class ShardedStep:
    """A step as several devices see it.

    Partial results never leave their device: the step that makes them also finishes the
    reduction. What would have finished it is small, and is left to its XLA fallback.
    """

    def __init__(self, step: KernelStep) -> None:
        self.kernel, self.has_fallback = step.kernel, has_fallback(step)
        self.var_of = {var.buffer: var for var in (*step.operands, *step.results)}
        self.plans = [plan for plan in step.kernel.plans if self._might_run(plan)]
        inputs = dict.fromkeys(buffer for plan in self.plans for buffer in plan.inputs)
        self.operands = [self.var_of[buffer] for buffer in inputs]
        self.results = self.results_of(self.plans)
        self.all_results = self.results_of(step.kernel.plans)

    def array_in(self, buffer: Buffer) -> Var:
        var = self.var_of[buffer]
        return var.partials_of or var

    def results_of(self, plans: Sequence[Plan]) -> list[Var]:
        return [self.array_in(buffer) for plan in plans for buffer in plan.outputs]

    def _might_run(self, plan: Plan) -> bool:
        reduced = [var.node for b in plan.outputs if (var := self.var_of[b].partials_of)]
        finishes = any(self.var_of[buffer].partials_of for buffer in plan.inputs)
        return not finishes and all(node and node.kind in _FINISHES for node in reduced)


class LocalKernel:
    """Takes the plans that suit the `given` layouts, so that no more data moves than in XLA.

    A plan with no fallback is always taken. `layouts` differs from `given` where data must move.
    """

    def __init__(self, step: ShardedStep, given: Mapping[Var, Layout]) -> None:
        self.step, self.layouts = step, dict(given)
        self._pieces: dict[Buffer, Buffer] = {}
        self._numbers: dict[Cut, Buffer] = {}
        self._split_across: dict[Buffer, list[Cut]] = {}
        taken = {plan: local for plan in step.plans if (local := self._localized(plan))}
        self.results = step.results_of(list(taken))
        self.kernel = Kernel(step.kernel.name, tuple(taken.values()))
        inputs, outputs = set(self.kernel.inputs), set(self.kernel.outputs)
        for old, new in step.kernel.in_place.items():
            source, target = self._pieces.get(old), self._pieces.get(new)
            if source in inputs and target in outputs and self._layout(old) == self._layout(new):
                self.kernel.in_place[self._pieces[old]] = self._pieces[new]
        verify(self.kernel)

    def run(self, backend: Backend, shards: Mapping[Var, Any], axes: Any, like: Any) -> list[Any]:
        """This device's shards of `results`.

        `axes` are the manual axes that count the devices. `like(var, shape)` gives the type of a
        shard of an array.
        """
        whole = {local: buffer for buffer, local in self._pieces.items()}
        numbers = {local: cut for cut, local in self._numbers.items()}
        operands = [
            jnp.asarray(numbers[local], I32)[lax.axis_index(axes)]
            if local in numbers
            else shards[self.step.var_of[whole[local]]]
            for local in self.kernel.inputs
        ]
        outputs = [(self.step.var_of[whole[local]], local) for local in self.kernel.outputs]
        avals = [
            jax.core.ShapedArray(local.shape, local.dtype)
            if v.partials_of
            else like(v, local.shape)
            for v, local in outputs
        ]
        results = call_kernel(self.kernel, backend, operands, avals)
        return [self._finished(var, x, axes) for (var, _), x in zip(outputs, results, strict=True)]

    def _finished(self, var: Var, partials: Any, axes: Any) -> Any:
        if var.partials_of is None or var.partials_of.node is None:
            return partials
        over_partials, over_devices = _FINISHES[var.partials_of.node.kind]
        total = over_partials(partials, (0,))
        if across := self._split_across[var.buffer]:
            within = [cut for cut in self.layouts[var.partials_of] if cut]
            total = over_devices(total, axes, axis_index_groups=groups_across(across, within))
        return total.astype(var.partials_of.dtype)

    def _layout(self, buffer: Buffer) -> Layout:
        layout = self.layouts[self.step.array_in(buffer)]
        return (None, *layout) if self.step.var_of[buffer].partials_of else layout

    def _localized(self, plan: Plan) -> Plan | None:
        cuts = self._deal_out(plan)
        split = _split(plan, cuts)
        cut_by: dict[Buffer, CutBy] = {buffer: split.cut_by(buffer) for buffer in plan.outputs}
        for buffer in plan.inputs:  # what a device holds whole, it reads at the global position
            dimensions = zip(split.cut_by(buffer), self._layout(buffer), strict=True)
            cut_by[buffer] = tuple(a if a and cuts[a] == cut else None for a, cut in dimensions)
        needed = {b: tuple(cuts[a] if a else None for a in axes) for b, axes in cut_by.items()}
        misfits = [buffer for buffer, layout in needed.items() if layout != self._layout(buffer)]
        costly = [b for b in misfits if not self._xla_moves_it_too(b, needed[b], plan, cuts)]
        if costly and self.step.has_fallback:
            logger.info(
                "A plan of %s is left to XLA: with its array of shape %s sharded as it is, "
                "a device needs elements that another one holds.",
                self.step.kernel.name,
                costly[0].shape,
            )
            return None
        for buffer in misfits:
            var = self.step.array_in(buffer)
            self.layouts[var] = needed[buffer][len(buffer.shape) - len(var.shape) :]
        for buffer, axes in cut_by.items():
            self._pieces.setdefault(buffer, split.shard_of(buffer, axes))
            self._split_across[buffer] = [cuts[axis] for axis in plan.split if axis in cuts]
        local = {buffer: (self._pieces[buffer], axes) for buffer, axes in cut_by.items()}
        number_of = lambda axis: self._numbers.setdefault(cuts[axis], Buffer((), I32))
        return Rewriter(split, local, number_of).plan()

    def _xla_moves_it_too(
        self, buffer: Buffer, needed: Layout, plan: Plan, cuts: Mapping[Axis, Cut]
    ) -> bool:
        """True of a weight, or its gradient, that is sharded over the same devices as the batch.

        Every device needs all of the weight and adds to all of the gradient, whoever computes it.
        """
        accesses = [access for access in plan.accesses if access.buffer is buffer]
        if buffer in self._pieces or any(type(access) is Store for access in accesses):
            return False
        batch = [cut for axis, cut in cuts.items() if all(axis not in a.axes for a in accesses)]
        changed = [pair for pair in zip(self._layout(buffer), needed) if pair[0] != pair[1]]
        return all(new is None and old in batch for old, new in changed)

    def _deal_out(self, plan: Plan) -> dict[Axis, Cut]:
        """Cut the plan's axes as its arrays are cut. Where those disagree, the largest decides."""
        cuts: dict[Axis, Cut] = {}
        for buffer in sorted((*plan.outputs, *plan.inputs), key=lambda buffer: -buffer.size):
            for d, cut in enumerate(self._layout(buffer)):
                if cut is None or not are_independent([*cuts.values(), cut]):
                    continue
                for axis in (axis for axis in divisible_axes(plan) if axis not in cuts):
                    split = _split(plan, {**cuts, axis: cut})
                    if split.cut_by(buffer)[d] is axis and split.is_sound():
                        cuts[axis] = cut
                        break
        return cuts


def _split(plan: Plan, cuts: Mapping[Axis, Cut]) -> Split:
    return Split(plan, {axis: pieces(cut) for axis, cut in cuts.items()})
