"""Votes: reductions over all lanes that a loop's kernel takes over a thread's own lanes alone.

Under `vmap`, libraries ask whether *any* lane needs another step or a branch, and mask the others.
A thread that asks only its own lanes runs the same program on a smaller batch, so they get the same
results. But what lanes shared, such as the number of steps, may now differ between threads.
Outside a loop's kernel a vote is a reduction like any other.
"""

from dataclasses import replace

from jaxfuse.planner.graph.nodes import Node

VOTING = frozenset(["reduce_or", "reduce_and", "reduce_max", "reduce_min"])


def is_vote(node: Node) -> bool:
    return node.kind in VOTING and "is_vote" in node.params


def as_vote(reduction: Node) -> Node:
    """Takes the place of a reduction to a scalar, and so defines its result anew."""
    return replace(reduction, params={**reduction.params, "is_vote": True})


def as_reduction(vote: Node) -> Node:
    return replace(vote, params={k: v for k, v in vote.params.items() if k != "is_vote"})
