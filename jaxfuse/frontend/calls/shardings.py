"""`in_shardings` and `out_shardings`, spread over the arrays of a call as `jax.jit` spreads them.

They are prefixes of the user's trees. What they say of a static leaf is ignored.
"""

from typing import Any

import jax

from jaxfuse.frontend.calls.arguments import Form, Slot, skeleton
from jaxfuse.frontend.calls.tracing import Outcome

_NO_PREFIX_OF_ARGUMENTS = (
    "in_shardings must be a prefix of the tuple of the arguments, less those named as static, and "
    "with an nnx object as one leaf"
)
_NO_PREFIX_OF_RESULT = "out_shardings must be a prefix of the result"


def of_arguments(prefix: Any, form: Form) -> tuple[Any, ...]:
    """One for each array. The variables of an nnx object all get the object's."""
    end = len(form.treedefs) - len(form.keywords)
    if any(treedef is not None for treedef in form.treedefs[end:]):
        raise ValueError(
            "With in_shardings, pass the arguments by position, as jax.jit requires too. Only "
            "those named in static_argnames can be keywords."
        )
    arguments = tuple(skeleton(treedef) for treedef in form.treedefs[1:] if treedef is not None)
    prefix = tuple(prefix) if isinstance(prefix, list) else prefix
    entries = iter(_spread(prefix, arguments, _NO_PREFIX_OF_ARGUMENTS))
    by_leaf = [
        next(entries) if number and form.treedefs[number] is not None else None  # 0 is `self`
        for number, leaves in enumerate(form.leaves_by_tree())
        for _ in leaves
    ]
    if form.graph is not None:
        by_object = [s for s, leaf in zip(by_leaf, form.leaves) if leaf is Slot.NNX_OBJECT]
        by_leaf += [by_object[path[0]] for path in form.graph.value_paths()]
    return tuple(s for s, leaf in zip(by_leaf, form.leaves, strict=True) if leaf is Slot.ARRAY)


def of_outputs(prefix: Any, outcome: Outcome) -> tuple[Any, ...]:
    """One for each output. Those that change arguments are left to the compiler."""
    by_leaf = _spread((prefix, None, None), skeleton(outcome.treedef), _NO_PREFIX_OF_RESULT)
    return tuple(s for s, leaf in zip(by_leaf, outcome.leaves, strict=True) if leaf is Slot.ARRAY)


def _spread(prefix: Any, tree: Any, complaint: str) -> list[Any]:
    treedef: Any
    entries, treedef = jax.tree.flatten(prefix, is_leaf=lambda entry: entry is None)
    try:
        subtrees = treedef.flatten_up_to(tree)
    except ValueError as error:
        raise ValueError(f"{complaint}: {error}") from None
    return [entry for entry, part in zip(entries, subtrees) for _ in jax.tree.leaves(part)]
