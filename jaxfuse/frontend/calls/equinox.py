"""Equinox modules as arguments and results. Equinox is touched only if the user has imported it.

Its layers keep settings, such as a dropout rate, as Python numbers among their leaves, and branch
on them. So these are static, as under `equinox.filter_jit`.
"""

import sys
from collections.abc import Callable
from typing import Any

import jax


def settings_in(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> set[int]:
    """The positions, among the leaves of `tree`, of the Python numbers that modules hold."""
    equinox = sys.modules.get("equinox")
    if equinox is None:
        return set()

    def ends_search(node: Any) -> bool:
        return isinstance(node, equinox.Module) or (is_leaf is not None and is_leaf(node))

    found: list[bool] = []
    for part in jax.tree.leaves(tree, ends_search):
        if isinstance(part, equinox.Module):
            found += [type(x) in (int, float, complex) for x in jax.tree.leaves(part, is_leaf)]
        else:
            found.append(False)
    return {position for position, is_setting in enumerate(found) if is_setting}
