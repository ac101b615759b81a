"""Explicit axes: the types say how arrays are sharded, and `shard_map` runs the local kernel."""

from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jaxfuse import compat
from jaxfuse.frontend.backends import Backend
from jaxfuse.frontend.sharding.devices import Arrays, Devices, read
from jaxfuse.frontend.sharding.layouts import Cut, Layout, layout_of
from jaxfuse.frontend.sharding.local import LocalKernel, ShardedStep
from jaxfuse.frontend.sharding.xla_fallback import computed_by_xla
from jaxfuse.planner.graph.nodes import Var
from jaxfuse.planner.sequence.steps import KernelStep


class ExplicitDevices(Devices):
    may_fall_back = True

    def __init__(self, backend: Backend, mesh: Any) -> None:
        super().__init__(backend)
        self.mesh = mesh
        self._axes_of: dict[Cut | None, Any] = {}

    def call(self, step: KernelStep, arrays: Arrays) -> Arrays:
        sharded, results = ShardedStep(step), {}
        boundary = (*sharded.operands, *sharded.results)
        if not sharded.has_fallback or all(map(self._is_plain, boundary)):
            local = LocalKernel(sharded, {var: self._layout(var) for var in boundary})
            if local.results:
                with jax.sharding.use_abstract_mesh(self.mesh), compat.own_config():
                    results = self._run(local, arrays)
        rest = [var for var in sharded.all_results if var not in results]
        return results | dict(zip(rest, computed_by_xla(rest, step, arrays), strict=True))

    def _run(self, local: LocalKernel, arrays: Arrays) -> dict[Var, Any]:
        self.called.append(local.kernel)
        operands = local.step.operands

        def on_one_device(*shards: Any) -> tuple[Any, ...]:
            held = dict(zip(operands, shards, strict=True))
            return tuple(local.run(self.backend, held, self.mesh.axis_names, _shard_type))

        in_specs = tuple(self._spec(local.layouts[var]) for var in operands)
        out_specs = tuple(self._spec(local.layouts[var]) for var in local.results)
        mapped = jax.shard_map(
            on_one_device, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
        )
        results = mapped(*map(self._placed, (read(var, arrays) for var in operands), in_specs))
        return {v: self._placed(x, v.aval.sharding.spec) for v, x in zip(local.results, results)}

    def _is_plain(self, var: Var) -> bool:
        """Whether the shards are pieces of the array on this mesh, and not terms of a sum."""
        mesh, spec = var.aval.sharding.mesh, var.aval.sharding.spec
        return (mesh.empty or mesh == self.mesh) and not spec.unreduced and not spec.reduced

    def _layout(self, var: Var) -> Layout:
        axes = _axes_by_dimension(var.aval.sharding.spec)
        layout = layout_of(NamedSharding(self.mesh, PartitionSpec(*axes)), len(var.shape))
        self._axes_of.update((cut, names) for cut, names in zip(layout, axes) if cut)
        return layout

    def _spec(self, layout: Layout) -> PartitionSpec:
        return PartitionSpec(*map(self._axes_of.get, layout))

    def _placed(self, array: Any, spec: PartitionSpec) -> Any:
        if jax.typeof(array).sharding.spec == spec:
            return array
        return jax.sharding.reshard(array, NamedSharding(self.mesh, spec))


def _axes_by_dimension(spec: PartitionSpec) -> tuple[Any, ...]:
    return tuple(spec.update(unreduced=frozenset(), reduced=frozenset()))


def _shard_type(var: Var, shape: tuple[int, ...]) -> Any:
    sharding = NamedSharding(jax.sharding.get_abstract_mesh(), PartitionSpec())
    return jax.core.ShapedArray(shape, var.aval.dtype, var.aval.weak_type, sharding=sharding)
