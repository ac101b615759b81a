"""Which device holds which piece of an array, whatever mesh or partitioner decided it."""

import math
from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np

from jaxfuse import compat

Cut = tuple[int, ...]
"""One way to cut a dimension: the number of the piece that each device holds.

On a mesh of 2 x 2, a dimension that is sharded over the first axis has (0, 0, 1, 1).
"""

Layout = tuple[Cut | None, ...]
"""The cut of each dimension of an array; None where every device holds all of it."""


def pieces(cut: Cut) -> int:
    return max(cut) + 1


def are_independent(cuts: Collection[Cut]) -> bool:
    """Whether every combination of pieces is on some device."""
    return len(set(zip(*cuts))) == math.prod(map(pieces, cuts))


def groups_across(across: Sequence[Cut], within: Sequence[Cut]) -> list[list[int]]:
    """Groups of devices that hold each piece of `across` once, and the same piece of `within`."""
    groups: dict[object, list[int]] = {}
    copies: Counter[Cut] = Counter()
    for device, held in enumerate(zip(*across, *within)):
        copies[held] += 1
        groups.setdefault((held[len(across) :], copies[held]), []).append(device)
    return list(groups.values())


def layout_of(sharding: object, rank: int) -> Layout:
    tiles = compat.tiles_of(sharding, rank)
    places = np.unravel_index(np.argsort(tiles, axis=None), tiles.shape)
    return tuple(tuple(places[d].tolist()) if tiles.shape[d] > 1 else None for d in range(rank))


def tiles_for(layout: Layout, devices: int) -> np.ndarray:
    """The devices by the piece that they hold, with copies along one more dimension."""
    order = sorted(range(devices), key=lambda device: [cut[device] for cut in layout if cut])
    return np.reshape(order, [*(pieces(cut) if cut else 1 for cut in layout), -1])
