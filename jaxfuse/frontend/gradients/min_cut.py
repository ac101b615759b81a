"""The cheapest set of nodes that separates the sources of a graph from its sinks."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

import numpy as np

Node = TypeVar("Node", bound=Hashable)

_UNLIMITED = 2**30  # SciPy's flows are 32-bit
_SOURCE, _SINK = 0, 1


def cheapest_cut(
    inputs: Mapping[Node, Sequence[Node] | None],
    sinks: Iterable[Node],
    cost: Mapping[Node, int],
    penalty: Mapping[Node, int],
) -> set[Node]:
    """The nodes to keep so that all `sinks` can be computed from them, at the least total cost.

    `inputs` says what each node is computed from, or None where it cannot be computed. Keeping a
    node takes its `cost`, and computing it its `penalty`, if any. Of equally cheap answers this
    is the one that computes least.
    """
    from scipy.sparse import csgraph, csr_array  # slow to import, and needed only by gradients

    # A node is an edge from its entry to its exit, which is cut if the node is kept.
    entry = {node: 2 * position + 2 for position, node in enumerate(inputs)}
    scale = (_UNLIMITED // 2) / max(sum(cost.values()) + sum(penalty.values()), 1)
    edges = {(entry[node] + 1, _SINK): _UNLIMITED for node in sinks}
    for node, sources in inputs.items():
        edges[entry[node], entry[node] + 1] = max(round(cost[node] * scale), 1)
        if sources is None:
            edges[_SOURCE, entry[node]] = _UNLIMITED
            continue
        edges.update({(entry[source] + 1, entry[node]): _UNLIMITED for source in sources})
        if node in penalty:
            edges[_SOURCE, entry[node]] = max(round(penalty[node] * scale), 1)

    size = 2 * len(entry) + 2
    tails, heads = np.array(list(edges), np.int32).reshape(-1, 2).T
    capacity = csr_array((np.array(list(edges.values()), np.int32), (tails, heads)), (size, size))
    spare = (capacity - csgraph.maximum_flow(capacity, _SOURCE, _SINK).flow) > 0
    behind = set(csgraph.breadth_first_order(spare.T, _SINK, return_predecessors=False).tolist())
    return {node for node, at in entry.items() if at not in behind and at + 1 in behind}
