"""Flax nnx objects as arguments. Flax is touched only if the user has imported it.

They are pytrees, but flattening them as such would untie shared variables and lose every update.
"""

import sys
from collections.abc import Sequence
from typing import Any

import jax


def object_types() -> tuple[type, ...]:
    nnx = sys.modules.get("flax.nnx")
    return () if nnx is None else (nnx.Pytree, nnx.Variable)


class Graph:
    """The structure of some nnx objects, taken together so that what they share stays shared."""

    def __init__(self, graphdef: Any, paths: tuple[Any, ...], treedef: Any) -> None:
        self._graphdef, self._paths, self._treedef = graphdef, paths, treedef
        self.key = graphdef, treedef

    @classmethod
    def split(cls, objects: Sequence[Any]) -> tuple["Graph", list[Any]]:
        """The structure, and the values of all variables."""
        nnx = sys.modules["flax.nnx"]
        graphdef, state = nnx.split(list(objects))
        entries = nnx.to_flat_state(state)
        values, treedef = jax.tree.flatten([variable for _, variable in entries])
        return cls(graphdef, tuple(path for path, _ in entries), treedef), values

    def value_paths(self) -> list[tuple[Any, ...]]:
        """For each value, the index of its object and then the attributes that lead to it."""
        variables = zip(self._paths, self._treedef.children(), strict=True)
        return [path for path, variable in variables for _ in range(variable.num_leaves)]

    def merge(self, values: Sequence[Any]) -> list[Any]:
        """New objects of this structure that hold these values."""
        return list(sys.modules["flax.nnx"].merge(self._graphdef, self._state(values, None)))

    def update(self, objects: Sequence[Any], values: Sequence[Any], changed: Sequence[int]) -> None:
        """Writes the variables that hold the `changed` values into existing objects."""
        paths = self.value_paths()
        state = self._state(values, {paths[index] for index in changed})
        sys.modules["flax.nnx"].update(list(objects), state)

    def _state(self, values: Sequence[Any], only: set[Any] | None) -> Any:
        entries = zip(self._paths, self._treedef.unflatten(values), strict=True)
        chosen = [entry for entry in entries if only is None or entry[0] in only]
        return sys.modules["flax.nnx"].from_flat_state(chosen)
