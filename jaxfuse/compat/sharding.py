"""Shardings as plain tilings of devices."""

from typing import Any

import jax
import numpy as np
from jax._src.lib import xla_client
from jax.extend.sharding import GSPMDSharding
from jax.interpreters.mlir import ShardingContext


def tiles_of(sharding: Any, rank: int) -> np.ndarray:
    """The numbers of the devices by the tile that they hold. Further dimensions list copies."""
    tiling = sharding._to_xla_hlo_sharding(rank)
    if not tiling.is_tiled():
        return np.zeros((1,) * (rank + 1), int)
    return np.reshape(tiling.tile_assignment_devices(), tiling.tile_assignment_dimensions())


def with_tiles(sharding: Any, tiles: np.ndarray) -> Any:
    """A sharding over the same devices, from tiles whose last dimension lists copies."""
    copies = [xla_client.OpSharding.Type.REPLICATED]
    tiling = xla_client.HloSharding.subgroup_with_device_ordering(tiles, copies)
    return GSPMDSharding(sharding._device_assignment, tiling)


def for_custom_partitioning(ctx: Any) -> Any:
    """A lowering context in which `custom_partitioning` hands over plain tilings.

    It insists on devices, but then only counts them. Asking `jit` for the real ones would tie
    every fused program to its devices and to a single mesh.
    """
    count = ctx.module_context.axis_context.num_devices
    context = ShardingContext(count, (jax.local_devices()[0],) * count)
    return ctx.replace(module_context=ctx.module_context.replace(axis_context=context))
