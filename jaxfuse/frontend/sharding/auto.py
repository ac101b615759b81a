"""Auto axes: XLA picks the shardings while it compiles, and only then is the kernel chosen.

The custom call takes the kernel's operands and the results of its XLA fallback. Its sharding rule
says only that each result is sharded as the fallback's is, so shardings propagate through the
fallback, exactly as they do without jaxfuse. Once they are known, each result is either computed by
the local kernel, which leaves the fallback dead, or passed through.
"""

from dataclasses import astuple
from typing import Any

import jax
import numpy as np
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.sharding import AbstractMesh

from jaxfuse import compat
from jaxfuse.frontend.backends import DeviceBackend
from jaxfuse.frontend.kernel_call import on_plain_arrays, plain_type
from jaxfuse.frontend.sharding.devices import Arrays, Devices, read
from jaxfuse.frontend.sharding.layouts import Layout, layout_of, tiles_for
from jaxfuse.frontend.sharding.local import LocalKernel, ShardedStep
from jaxfuse.frontend.sharding.xla_fallback import computed_by_xla
from jaxfuse.ir.shards import divisible_axes
from jaxfuse.planner.graph.nodes import Var
from jaxfuse.planner.sequence.steps import KernelStep
from jaxfuse.runtime.hashing import digest

_DEVICE = "jaxfuse_device"


class AutoDevices(Devices):
    backend: DeviceBackend
    may_fall_back = True

    def __init__(self, backend: DeviceBackend, count: int) -> None:
        super().__init__(backend)
        self.count = count

    def call(self, step: KernelStep, arrays: Arrays) -> Arrays:
        sharded, results, from_xla = ShardedStep(step), {}, []
        if sharded.has_fallback:
            results = dict(
                zip(sharded.all_results, computed_by_xla(sharded.all_results, step, arrays))
            )
            from_xla = [results[var] for var in sharded.results]
        if not sharded.plans:
            return results
        operands = [read(var, arrays) for var in sharded.operands]
        chosen = on_plain_arrays(
            _Choice(sharded, self.backend, self.count),
            [*operands, *from_xla],
            [var.aval for var in sharded.results],
            partitioned=True,
        )
        return results | dict(zip(sharded.results, chosen, strict=True))


class _Choice:
    """One custom call. It takes a fingerprint, the operands, and any fallback's results."""

    def __init__(self, step: ShardedStep, backend: DeviceBackend, count: int) -> None:
        self.step, self.backend, self.count = step, backend, count

    def __call__(self, *arrays: Any) -> list[Any]:
        types = [plain_type(var.aval) for var in self.step.results]
        call = custom_partitioning(lambda *_: [jax.lax.empty(t.shape, t.dtype) for t in types])
        call.def_partition(self._partition, decode_shardings=False, sharding_rule=self._rule())
        return list(call(self._fingerprint(), *arrays))

    def _fingerprint(self) -> np.ndarray:
        """The kernel is not in the program yet, but JAX's cache must tell it from other ones."""
        kernel = self.step.kernel
        found = digest(astuple(self.backend.code(kernel)), sorted(kernel.aliases.items()))
        return np.frombuffer(bytes.fromhex(found)[:16], np.uint32)

    def _rule(self) -> SdyShardingRule:
        step = self.step
        # With no fallback to carry shardings across, the lanes of the loop do.
        lanes = {} if step.has_fallback else _whole_lanes(step)
        operands, results = (
            [
                ArrayMapping(
                    *(lanes.get((v, d), f"{side}{n}_{d}") for d in range(plain_type(v.aval).ndim))
                )
                for n, v in enumerate(arrays)
            ]
            for side, arrays in (("operand", step.operands), ("result", step.results))
        )
        from_xla = results if step.has_fallback else []
        return SdyShardingRule((ArrayMapping("fingerprint"), *operands, *from_xla), tuple(results))

    def _partition(self, _: Any, arguments: Any, results: Any) -> tuple[Any, ...]:
        step, (fingerprint, *arguments) = self.step, arguments
        count = len(step.operands)
        boundary = [*step.operands, *step.results]
        given = arguments if step.has_fallback else [*arguments, *results]
        layouts = {v: layout_of(x.sharding, x.ndim) for v, x in zip(boundary, given, strict=True)}
        local = LocalKernel(step, {var: cuts[: len(var.shape)] for var, cuts in layouts.items()})

        def sharding(var: Var, array: Any) -> Any:
            words: Layout = (None,) * (array.ndim - len(var.shape))  # of a key
            needed = (*local.layouts[var], *words)
            if needed == layouts[var]:
                return array.sharding
            return compat.with_tiles(array.sharding, tiles_for(needed, self.count))

        def on_one_device(_: Any, *shards: Any) -> list[Any]:
            arrays = dict(zip(step.results, shards[count:]))
            if local.results:
                with compat.own_config():  # XLA asks later, and perhaps in another thread
                    held = dict(zip(step.operands, shards))
                    arrays.update(zip(local.results, local.run(self.backend, held, _DEVICE, _like)))
            return [arrays[var] for var in step.results]

        shardings = list(map(sharding, boundary, given))
        mesh = AbstractMesh((self.count,), (_DEVICE,))
        taken = (fingerprint.sharding, *shardings[: len(arguments)])
        return mesh, on_one_device, shardings[count:], taken


def _like(var: Var, shape: tuple[int, ...]) -> Any:
    whole = plain_type(var.aval)
    return jax.core.ShapedArray((*shape, *whole.shape[len(shape) :]), whole.dtype)


def _whole_lanes(step: ShardedStep) -> dict[tuple[Var, int], str]:
    """A name for each dimension of an array that is nothing but a lane, shared by its like."""
    names: dict[tuple[Var, int], str] = {}
    for number, plan in enumerate(step.plans):
        for n, lane in enumerate(divisible_axes(plan)):
            dimensions = {
                step.var_of[access.buffer]: d
                for access in plan.accesses
                for d, coordinate in enumerate(access.position)
                if coordinate.atom is lane and access.buffer.shape[d] == lane.extent
            }
            names |= dict.fromkeys(dimensions.items(), f"lane{number}_{n}")
    return names
