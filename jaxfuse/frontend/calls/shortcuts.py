"""Lets C++ repeat calls that have static arguments which `jax.jit` could not tell apart.

Its dispatcher takes a flag for an array and `(1.0,)` for `(1,)`, compares a `self` by identity, and
forgets the order of keywords. So Python folds all that into one static value, and passes the rest
on beside it.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax

from jaxfuse.frontend.calls import nnx
from jaxfuse.frontend.calls.arguments import is_traced
from jaxfuse.frontend.calls.options import Selection
from jaxfuse.frontend.calls.snapshot import Snapshot


@dataclass(frozen=True)
class Statics:
    """The arguments of a call that are static as a whole. Equal ones can share a program."""

    keywords: tuple[str, ...]  # in the caller's order
    mask: tuple[bool, ...]  # over the owner, the positional arguments and the sorted keywords
    state: Hashable
    values: list[Any] = field(compare=False)
    suit_jit: bool = field(compare=False)  # all are named in `static_arg*`, and `==` suffices

    def join(self, others: Sequence[Any]) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
        """The owner, the positional arguments and the keywords that `split` took apart."""
        values, rest = iter(self.values), iter(others)
        owner, *trees = (next(values if is_static else rest) for is_static in self.mask)
        count = len(trees) - len(self.keywords)
        named = dict(zip(sorted(self.keywords), trees[count:], strict=True))
        return owner, tuple(trees[:count]), {name: named[name] for name in self.keywords}


def split(
    static: Selection, owner: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Statics, list[Any]]:
    """The static arguments of a call, and the others in the order of their arrays."""
    names = sorted(kwargs)
    trees = [owner, *args, *(kwargs[name] for name in names)]
    named = [False, *static.mask(len(args), names)] if static else [False] * len(trees)
    mask = [is_named or _is_static_leaf(tree) for tree, is_named in zip(trees, named)]
    values = [tree for tree, is_static in zip(trees, mask) if is_static]
    snapshot = Snapshot(values)
    suit_jit = owner is None and mask == named and _equality_suffices(values, snapshot)
    statics = Statics(tuple(kwargs), tuple(mask), snapshot.key, values, suit_jit)
    return statics, [tree for tree, is_static in zip(trees, mask) if not is_static]


def _equality_suffices(values: list[Any], snapshot: Snapshot) -> bool:
    """Whether arguments of the same types that equal these are the same in every way.

    That is not so of a float zero, which has a sign, or of a number within another value.
    """
    exact = sum(isinstance(x, int) or (type(x) is float and x != 0) for x in values)
    return not snapshot.can_change and snapshot.number_count == exact


def _is_static_leaf(tree: Any) -> bool:
    if tree is None or is_traced(tree):
        return False
    return jax.tree_util.all_leaves([tree]) and not isinstance(tree, nnx.object_types())
