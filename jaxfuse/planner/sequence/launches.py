"""Packs independent plans into launches, and names those."""

import re
from collections.abc import Hashable, Iterator, Sequence

from jaxfuse.ir.code_size import code_key, least_code_size
from jaxfuse.ir.gpu import Gpu
from jaxfuse.ir.plan import Plan
from jaxfuse.ir.values import Apply
from jaxfuse.planner import limits
from jaxfuse.planner.partition.groups import Unit

Launch = list[tuple[Unit, Plan]]


def packed(groups: Launch, gpu: Gpu) -> Iterator[Launch]:
    shared: Launch = []
    pointers, codes = 0, dict[Hashable, int]()
    # A quarter of the budget lets each thread still take a wide group of points.
    room = gpu.tuning.code_budget // 4
    most_pointers = min(limits.KERNEL_BUFFERS, gpu.limits.pointers)
    for unit, plan in groups:
        if len(groups) == 1 or not unit.can_share_launch(gpu):
            yield [(unit, plan)]
            continue
        count, key = len(plan.inputs) + len(plan.outputs), code_key(plan)
        size = codes.get(key) or least_code_size(plan, gpu)
        is_full = key not in codes and sum(codes.values()) + size > room
        if shared and (is_full or pointers + count > most_pointers):
            yield shared
            shared, pointers, codes = [], 0, {}
        shared.append((unit, plan))
        pointers, codes[key] = pointers + count, size
    if shared:
        yield shared


def kernel_name(function: str, plans: Sequence[Plan]) -> str:
    """The function and what stands out in the kernel. Only ASCII words of the user's get in."""
    plan = max(plans, key=lambda plan: plan.size)
    features = {"loop": plan.loops, "rows": plan.reductions, "partial": plan.split}
    words = [word for word, present in features.items() if present]
    ops = dict.fromkeys(value.op for value in plan.values if isinstance(value, Apply))
    ranked = sorted(ops, key=lambda op: (op.name == "convert_element_type", -op.cost))
    words += [op.label.removesuffix("_element_type") for op in ranked[:3]] or ["copy"]
    return "_".join(["fused", *re.findall("[A-Za-z0-9]+", " ".join([function[:40], *words]))])
