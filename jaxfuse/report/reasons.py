"""Puts the planner's refusals into words."""

import math
from typing import Any

from jaxfuse import compat
from jaxfuse.planner.graph import kinds
from jaxfuse.planner.graph.nodes import Node
from jaxfuse.planner.refusal import Bound, Cause, Miss, Refusal
from jaxfuse.planner.setting import Target
from jaxfuse.report.advice import advice_for
from jaxfuse.report.mappings import TEAMS

_WORDS = {
    Cause.EFFECTS: "it has effects",
    Cause.NO_KERNEL_FORM: "{primitive} has no kernel form",
    Cause.NO_FORM_FOR_DTYPE: "{primitive} has no kernel form for {dtype}",
    Cause.UNKNOWN_PARAMETER: "jaxfuse does not know its parameter {name}={value}",
    Cause.CHANGES_DTYPE: "{primitive} has no kernel form from {source} to {result}",
    Cause.UNSUPPORTED_TYPE: "kernels do not handle {type}",
    Cause.SYMBOLIC_SHAPE: "its shape is symbolic",
    Cause.EMPTY_ARRAY: "it has an empty array",
    Cause.OFFLOADED: "it is under compute_on",
    Cause.MOVES_BETWEEN_DEVICES: "it moves data between devices",
    Cause.LEGACY_RANDOM: "jax_threefry_partitionable is off",
    Cause.TOO_MANY_PIECES: "it joins more than {limit} arrays",
    Cause.TOO_MANY_PLACES: "it scatters to more than {limit} places",
    Cause.ROW_TOO_LONG: "its row has 2**32 elements or more",
    Cause.DEVICES: "{why}",
    Cause.RECHECKS_TOTAL: "only if a total of the loop is not finite, XLA computes it again",
    Cause.TRAPPED: (
        "only if a lane takes a branch with a callback, or one of NaNs, XLA runs the loop again"
    ),
    Cause.LAST_LANES: "only if a lane that was done is active again, XLA runs the last steps",
    Cause.LIBRARY_CALL: "matrix products and convolutions belong to XLA's libraries",
    Cause.UPDATED_IN_PLACE: "XLA updates an array in place, where a kernel would write all of it",
    Cause.BRANCH: "XLA chooses the branch",
    Cause.CHECKPOINT: "it is the recomputation of a checkpoint",
    Cause.FREE_VIEW: "it is a view that costs XLA nothing",
    Cause.CONSTANT: "it is a constant",
    Cause.ONLY_MOVES: "it only moves or counts, which XLA folds into whatever uses it",
    Cause.FEW_SCALARS: "it is a few scalars between other operations",
    Cause.SLICED_BY_LOOP: "XLA merges it with the slicing of the loop around it",
    Cause.COPIES_CARRY: "the loop around it would copy its carry on every step, as XLA need not",
    Cause.NEAR_CONVOLUTION: "XLA lays out and fuses the arrays around a convolution with it",
    Cause.MERGES_WITH_PRODUCER: "XLA merges it with the {primitive} before it",
    Cause.MERGES_WITH_CONSUMER: "XLA merges it into the {primitive} after it",
    Cause.EPILOGUE: "XLA merges it into the matrix product beside it",
    Cause.BARRIER: "XLA fuses it with the {primitive} beside it, which outweighs a kernel's gain",
    Cause.NO_GAIN: "XLA does it in as few passes over memory as a kernel would",
    Cause.SHARES_A_TIE: "XLA also computes one of its values, and a comparison needs the same bits",
    Cause.LIBRARY_IS_FASTER: "a kernel would be no faster than XLA's libraries",
    Cause.TOO_MANY_TO_COMPILE: (
        "kernels for more factorizations would take too long to compile; a lax.scan needs only one"
    ),
    Cause.MAY_CROSS_DEVICES: "on several devices, a kernel takes only sequences that a team holds",
    Cause.TRIP_COUNT: "its length is {length}",
    Cause.NESTED_TOO_DEEP: "it is nested more than {limit} deep",
    Cause.TOO_MANY_ARRAYS: "with this GPU and driver, a loop can have only {limit} arrays",
    Cause.DEPENDS_ON_PLATFORM: "its branch depends on the platform",
    Cause.CHECK_IN_PREDICATE: "a kernel makes no check in the predicate of a while loop",
    Cause.STEP_TOO_LARGE: "its step is more than one kernel can hold",
    Cause.TOO_LONG_TO_DECOMPOSE: "a kernel does {primitive} up to size {limit}, and not {extent}",
    Cause.INNER_SCANS_FASTER: "the scans in its body are faster as kernels of their own",
    Cause.PRODUCT_OF_INPUTS: "it is a large product, neither of whose factors depends on the carry",
    Cause.PREDICATE_OVER_LANES: "it mixes {extent} lanes to decide whether all go on",
    Cause.SUMMARY_TOO_LARGE: "it mixes {extent} lanes, and its terms outweigh the loop's xs and ys",
    Cause.COUPLED_LANES: "it mixes {extent} values, which so belong to one problem",
    Cause.NO_FASTER: "no kernel would be faster",
}
_BOUNDS = {
    Bound.CODE_SIZE: "its code would take too long to compile",
    Bound.LOCAL_MEMORY: "its arrays would take more memory than they do in XLA",
    Bound.SHARED_MEMORY: "its arrays would not fit in shared memory",
    Bound.RESIDENCY: "the blocks of all teams would not fit on the GPU at once",
    Bound.CROSSES_LANES: "a thread would need the state of another",
    Bound.LATENCY: "few threads would do work that XLA spreads over many",
    Bound.THROUGHPUT: "its lanes would repeat work that XLA does once or on tensor cores",
    Bound.SPILLS: "each would keep more values than fit in registers",
}
_LONGEST_FACT = 60  # characters; a parameter can be a whole jaxpr


def reason_for(node: Node, refusal: Refusal, target: Target) -> str:
    """Why XLA runs this node."""
    primitive = node.primitive if refusal.eqn is None else compat.primitive_name(refusal.eqn)
    facts = {name: _brief(fact) for name, fact in refusal.facts.items()}
    words = _WORDS[refusal.cause].format(primitive=primitive, **facts)
    if node.kind not in kinds.LOOPS:
        return words
    place = _place(refusal.eqn) if refusal.eqn else ""
    where = f"{primitive} at {place}" if place else primitive
    parts = [f"the loop stays with XLA{f' because of {where}' if refusal.eqn else ''}: {words}"]
    parts += [_nearest(refusal.nearest)] if refusal.nearest else []
    if compat.library_line(node.eqn):
        parts.append(f"the loop is a library's, at {_place(node.eqn)}")
    if advice := advice_for(node, refusal, target):
        parts.append(f"to fuse it, {advice}")
    return "; ".join(parts)


def _place(eqn: Any) -> str:
    library, own = compat.library_line(eqn), compat.user_line(eqn)
    return own if library in ("", own) else f"{library}, called from {own}"


def _brief(fact: object) -> str:
    text = " ".join(str(fact).split())
    return (
        text
        if len(text) <= _LONGEST_FACT or isinstance(fact, str)
        else f"{text[:_LONGEST_FACT]}..."
    )


def _nearest(miss: Miss) -> str:
    words = f"with {TEAMS[miss.team]} for each problem, {_BOUNDS[miss.bound]}"
    if math.isinf(miss.estimate_us):
        return words
    return f"{words} (about {miss.estimate_us:,.0f} us against {miss.xla_us:,.0f})"
