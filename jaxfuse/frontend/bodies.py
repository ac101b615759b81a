"""The jaxprs inside control flow that XLA runs. Each is planned as a program of its own."""

from collections.abc import Callable
from typing import Any

from jaxfuse import compat
from jaxfuse.compat import Jaxpr
from jaxfuse.planner.graph.nodes import Node
from jaxfuse.planner.setting import Setting

_PLAIN = Setting(is_body=True)


def map_bodies(node: Node, change: Callable[[Jaxpr, Setting], Any]) -> dict[str, Any]:
    """The parameters of a node's equation that hold bodies, with each body changed."""
    vmaps = compat.vmaps_around(node.eqn) if node.eqn else 0
    return _map_bodies(
        node, lambda body, setting: change(compat.all_under_vmaps(body, vmaps), setting)
    )


def _map_bodies(node: Node, change: Callable[[Jaxpr, Setting], Any]) -> dict[str, Any]:
    params = node.params
    match node.kind:
        case "scan":
            consts, carry = compat.scan_counts(dict(params))
            body = params["jaxpr"]
            setting = Setting(
                is_body=True,
                reusable=_carried(consts, carry),
                sliced=tuple(range(consts + carry, len(body.in_avals))),
                stacked=tuple(range(carry, len(body.out_avals))),
            )
            return {"jaxpr": change(body, setting), "unroll": params["unroll"]}
        case "while":
            # With a predicate for each lane, XLA selects between the old carry and the new one.
            per_lane = params["cond_jaxpr"].out_avals[0].shape
            carried = () if per_lane else _carried(params["body_nconsts"], len(node.outputs))
            return {
                "cond_jaxpr": change(params["cond_jaxpr"], _PLAIN),
                "body_jaxpr": change(params["body_jaxpr"], Setting(is_body=True, reusable=carried)),
            }
        case "cond":
            return {"branches": tuple(change(branch, _PLAIN) for branch in params["branches"])}
        case "remat2" | "jit":
            return {"jaxpr": change(params["jaxpr"], _PLAIN)}
        case "shard_map":
            return {"jaxpr": change(params["jaxpr"], Setting())}
    return {}


def _carried(first: int, count: int) -> tuple[tuple[int, int], ...]:
    return tuple((first + n, n) for n in range(count))
