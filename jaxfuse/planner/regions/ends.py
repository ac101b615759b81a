"""Makes reductions of running results whose last elements alone are used, as in `paths[-1]`."""

from dataclasses import replace

from jax import Array, lax

from jaxfuse import compat
from jaxfuse.planner.graph.nodes import Graph, Node
from jaxfuse.planner.regions.cutout import Arrays, Cutout, compute
from jaxfuse.planner.regions.growth import Region
from jaxfuse.planner.regions.monoids import monoid_in, needs_its_order
from jaxfuse.planner.rules.running import RUNNING, Running


def as_reductions(strand: Region, seed: Running, graph: Graph, platform: str) -> Graph | None:
    """None if anything needs more of the strand, which another running result in it would."""
    inside, axis, last = set(strand.members), seed.axis, 0 if seed.reverse else seed.length - 1
    readers = [node for node in graph.nodes if any(var.node in inside for var in node.sources)]
    ends = [node for node in readers if node not in inside or node.kind in RUNNING]
    if any(var.node in inside for var in graph.outputs) or any(map(needs_its_order, inside)):
        return None
    if not ends or not all(_takes_one(node, axis, last) for node in ends):
        return None
    cutout = Cutout(replace(strand, members=[*strand.members, *ends]), graph, platform)

    def at_the_end(x: Array) -> Array:
        return lax.index_in_dim(x, last, axis) if x.shape and x.shape[axis] > 1 else x

    def reduced(operands: Arrays) -> list[Array]:
        arrays = {var: at_the_end(x) for var, x in operands.items()}
        for node in cutout.members:
            if node.kind in RUNNING:
                arrays[node.output] = _total(node, operands[node.inputs[0]])
            elif node in inside:
                compute(node, arrays)
            else:
                arrays[node.output] = _sliced(node, arrays[node.inputs[0]], axis)
        return [arrays[var] for var in cutout.results]

    return cutout.filled(cutout.filling(reduced)) if cutout.results else None


def _takes_one(node: Node, axis: int, index: int) -> bool:
    if node.kind != "slice" or node.refusal or node.eqn is None:
        return False
    return node.params["start_indices"][axis] == index and node.output.shape[axis] == 1


def _total(running: Node, terms: Array) -> Array:
    monoid, axes = monoid_in(running), [Running(running).axis]
    total = monoid.reduce(terms.astype(monoid.identity.dtype), axes)
    return lax.expand_dims(total.astype(terms.dtype), axes)


def _sliced(node: Node, end: Array, axis: int) -> Array:
    """The slice, of an array that has only the one element along the axis."""
    starts, limits = (list(node.params[name]) for name in ("start_indices", "limit_indices"))
    starts[axis], limits[axis] = 0, 1
    return compat.rebind(node.eqn, [end], start_indices=(*starts,), limit_indices=(*limits,))[0]
