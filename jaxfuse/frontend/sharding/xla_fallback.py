"""A kernel's XLA fallback: the same arrays from XLA's own operations, as under plain `jax.jit`.

It stands in for each plan that the shardings do not suit, which so gets XLA's collectives and no
others. Where the plan does run, its fallback is dead code.
"""

from collections.abc import Sequence
from typing import Any

from jaxfuse import compat
from jaxfuse.frontend.sharding.devices import Arrays, read, zeros
from jaxfuse.planner.graph.loops import LoopNode
from jaxfuse.planner.graph.nodes import Var, producers
from jaxfuse.planner.sequence.steps import KernelStep


def has_fallback(step: KernelStep) -> bool:
    """A loop whose sums were moved out of it has results that the user's loop has not."""
    return not any(isinstance(node, LoopNode) and not node.is_as_written for node in step.nodes)


def computed_by_xla(wanted: Sequence[Var], step: KernelStep, known: Arrays) -> list[Any]:
    arrays, own = dict(known), set(step.nodes)
    unread = lambda node: (
        node not in own and (node.refusal is not None or isinstance(node, LoopNode))
    )
    for node in producers(wanted, lambda n: () if unread(n) else n.operands, known.__contains__):
        if unread(node):  # the kernel does not wait for it, so no result depends on its value
            results = [zeros(var) for var in node.outputs]
        else:
            operands = [read(var, arrays) for var in node.operands]
            results = operands if node.kind == "duplicate" else compat.rebind(node.eqn, operands)
            if isinstance(node, LoopNode):
                arrays.update((var, results[number]) for var, number in node.written.items())
                continue
        arrays.update(zip(node.outputs, results, strict=True))
    return [read(var, arrays) for var in wanted]
