"""Takes the arguments of a call apart into arrays, which are traced, and a static form."""

import enum
import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import jax
import numpy as np

from jaxfuse import compat
from jaxfuse.frontend.calls import equinox, nnx
from jaxfuse.frontend.calls.objects import SEQUENCES, contents
from jaxfuse.frontend.calls.options import Options, positional_names
from jaxfuse.frontend.calls.snapshot import Snapshot

_ABSTRACT = (jax.ShapeDtypeStruct, jax.core.ShapedArray)


class Slot(enum.Enum):
    """Stands in a form for a leaf that was taken out."""

    ARRAY = enum.auto()
    NNX_OBJECT = enum.auto()


def is_traced(leaf: Any) -> bool:
    """Whether a leaf is an array or a number, rather than static."""
    kind: Any = type(leaf)
    return _is_traced_type(kind)


@functools.lru_cache(maxsize=1024)
def _is_traced_type(kind: type) -> bool:
    if issubclass(kind, bool | enum.Enum | str | bytes):
        return False
    arrays = (jax.Array, compat.Tracer, jax.Ref, np.ndarray, np.generic)
    return issubclass(kind, (*arrays, int, float, complex))


def flatten(tree: Any, nodes: list[Any]) -> tuple[list[Any], Any]:
    """The leaves and structure of an argument. `nodes` receives all its containers and leaves."""
    types = nnx.object_types()

    def visit(node: Any) -> bool:
        nodes.append(node)
        return isinstance(node, types)

    return jax.tree.flatten(tree, visit if types else nodes.append)  # type: ignore[arg-type]


@dataclass(frozen=True, eq=False)
class Form:
    """A call without its arrays. Two calls of equal form and array types share a trace.

    A call is a list of trees: the object whose method is called (or None), the positional
    arguments, and the keyword arguments in sorted order.
    """

    keywords: tuple[str, ...]  # in the caller's order
    treedefs: tuple[Any, ...]  # None for an argument that is static as a whole
    leaves: tuple[Any, ...]  # static values and slots; those of the nnx variables come last
    graph: nnx.Graph | None
    donated: tuple[int, ...]  # positions among the arrays
    holds_tracer: bool  # within a static value
    key: Hashable

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Form) and self.key == other.key

    @property
    def static_values(self) -> list[Any]:
        return [leaf for leaf in self.leaves if not isinstance(leaf, Slot)]

    @property
    def tree_leaf_count(self) -> int:
        return sum(map(_leaf_count, self.treedefs))

    def tree_metadata(self) -> list[Any]:
        """What the pytrees keep beside their leaves, such as the static fields of a dataclass."""
        found, pending = [], [treedef for treedef in self.treedefs if treedef is not None]
        while pending:
            treedef = pending.pop()
            found.append(treedef.node_data())
            pending += treedef.children()
        return found

    def rebuild(self, arrays: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        """New trees around these arrays, the nnx objects in them, and those objects' values."""
        supply = iter(arrays)
        leaves = [next(supply) if leaf is Slot.ARRAY else leaf for leaf in self.leaves]
        values = leaves[self.tree_leaf_count :]
        objects = [] if self.graph is None else self.graph.merge(values)
        supply = iter(objects)
        leaves = [next(supply) if leaf is Slot.NNX_OBJECT else leaf for leaf in leaves]
        trees, start = [], 0
        for treedef in self.treedefs:
            own = leaves[start : start + _leaf_count(treedef)]
            trees.append(own[0] if treedef is None else treedef.unflatten(own))
            start += len(own)
        return trees, objects, values

    def leaves_by_tree(self) -> list[tuple[Any, ...]]:
        supply = iter(self.leaves)
        return [tuple(islice(supply, _leaf_count(treedef))) for treedef in self.treedefs]

    def nodes_by_tree(self, trees: list[Any]) -> list[list[Any]]:
        """All containers and leaves of a call, in an order that depends only on the form."""
        found: list[list[Any]] = [[] for _ in trees]
        for tree, treedef, nodes in zip(trees, self.treedefs, found, strict=True):
            if treedef is None:
                nodes.append(tree)
            else:
                flatten(tree, nodes)
        return found

    def nodes_of(self, trees: list[Any]) -> list[Any]:
        return [node for nodes in self.nodes_by_tree(trees) for node in nodes]

    def apply(self, body: Callable[..., Any], trees: list[Any]) -> Any:
        count = len(trees) - len(self.keywords)
        named = dict(zip(sorted(self.keywords), trees[count:], strict=True))
        return body(*trees[:count], **{name: named[name] for name in self.keywords})

    def tree_names(self, fun: Callable[..., Any]) -> list[str]:
        count = len(self.treedefs) - len(self.keywords) - 1
        return ["self", *positional_names(fun, count), *sorted(self.keywords)]

    def leaf_names(self, fun: Callable[..., Any]) -> list[str]:
        """The path of each leaf, as the author of `fun` would write it."""
        names = []
        for root, treedef in zip(self.tree_names(fun), self.treedefs, strict=True):
            names += [root + path for path in ([""] if treedef is None else _paths(treedef))]
        if self.graph is not None:
            owners = [name for name, leaf in zip(names, self.leaves) if leaf is Slot.NNX_OBJECT]
            for index, *path in self.graph.value_paths():
                names.append(".".join([owners[index], *map(str, path)]))
        return names

    def array_names(self, fun: Callable[..., Any]) -> list[str]:
        pairs = zip(self.leaf_names(fun), self.leaves, strict=True)
        return [name for name, leaf in pairs if leaf is Slot.ARRAY]


class Call:
    """One call, taken apart. With `abstract`, a `ShapeDtypeStruct` counts as an array."""

    def __init__(
        self,
        options: Options,
        owner: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        *,
        abstract: bool = False,
    ) -> None:
        names = sorted(kwargs)
        trees = [owner, *args, *(kwargs[name] for name in names)]
        # Those of `Form.nodes_of`, as they are now: other threads may move them during the call.
        self.nodes: list[Any] = []
        self.arrays: list[Any] = []
        self.objects: list[Any] = []  # of nnx
        self.values: list[Any] = []  # of their variables
        self._abstract = abstract
        self._nnx_types = nnx.object_types()
        self._leaves: list[Any] = []
        self._donated: list[int] = []
        self._donated_objects: set[int] = set()

        static = [False, *options.static.mask(len(args), names)]
        donated = [False, *options.donated.mask(len(args), names)]
        treedefs = tuple(map(self._add_tree, trees, static, donated))
        self.lists = {id(x): contents(x) for x in self.nodes if isinstance(x, SEQUENCES)}
        graph = self._add_variables() if self.objects else None

        constants = [leaf for leaf in self._leaves if not isinstance(leaf, Slot)]
        snapshot = Snapshot(constants)
        slots = bytes(leaf.value if isinstance(leaf, Slot) else 0 for leaf in self._leaves)
        structure = tuple(() if t is None else (t,) for t in treedefs)  # never compared with None
        key = tuple(kwargs), structure, slots, snapshot.key, graph and graph.key
        leaves, positions = tuple(self._leaves), tuple(self._donated)
        self.form = Form(
            tuple(kwargs), treedefs, leaves, graph, positions, snapshot.holds_tracer, key
        )

    def avals(self, fun: Callable[..., Any]) -> tuple[Any, ...]:
        return abstractify(self.form, self.arrays, fun)

    def _add_tree(self, tree: Any, static: bool, donated: bool) -> Any:
        if static:
            _check_hashable(tree)
            self.nodes.append(tree)
            self._leaves.append(tree)
            return None
        types = self._nnx_types
        is_leaf = (lambda x: isinstance(x, types)) if types else None
        leaves, treedef = flatten(tree, self.nodes)
        has_numbers = any(type(leaf) in (int, float, complex) for leaf in leaves)
        settings = equinox.settings_in(tree, is_leaf) if has_numbers else set()
        for position, leaf in enumerate(leaves):
            if position in settings:
                self._leaves.append(leaf)
            else:
                self._add_leaf(leaf, donated)
        return treedef

    def _add_leaf(self, leaf: Any, donated: bool) -> None:
        if is_traced(leaf) or (self._abstract and isinstance(leaf, _ABSTRACT)):
            if donated:
                self._donated.append(len(self.arrays))
            self.arrays.append(leaf)
            self._leaves.append(Slot.ARRAY)
        elif isinstance(leaf, self._nnx_types):
            if donated:
                self._donated_objects.add(len(self.objects))
            self.objects.append(leaf)
            self._leaves.append(Slot.NNX_OBJECT)
        else:
            self._leaves.append(leaf)

    def _add_variables(self) -> nnx.Graph:
        graph, self.values = nnx.Graph.split(self.objects)
        for value, path in zip(self.values, graph.value_paths(), strict=True):
            self._add_leaf(value, path[0] in self._donated_objects)
        return graph


def abstractify(form: Form, arrays: Sequence[Any], fun: Callable[..., Any]) -> tuple[Any, ...]:
    """The types of a call's arrays. An error names the argument at fault."""
    avals: list[Any] = []
    try:
        for array in arrays:
            avals.append(compat.abstractify(array))
    except (TypeError, OverflowError) as error:
        raise type(error)(
            f"Argument {form.array_names(fun)[len(avals)]} cannot become a JAX array: {error} "
            "If it is a setting, name it in static_argnames."
        ) from None
    return tuple(avals)


def _check_hashable(value: Any) -> None:
    try:
        hash(value)
    except TypeError as error:
        if Snapshot([value]).holds_tracer:
            raise ValueError(
                "A static argument of a fused function is traced by something around the call, "
                "such as jax.jit, jax.vmap or jaxfuse.explain. Make it static there too, or bind "
                "it first with functools.partial."
            ) from None
        raise ValueError(
            f"A static argument must be hashable, but this {type(value).__name__} is not "
            f"({error}). Leave it out of static_argnums and static_argnames: fuse traces the "
            "arrays and numbers in an argument, and keeps its other leaves static."
        ) from None


def _leaf_count(treedef: Any) -> int:
    return 1 if treedef is None else int(treedef.num_leaves)


def skeleton(treedef: Any) -> Any:
    """A tree of this structure, whose leaves mean nothing."""
    return treedef.unflatten([object()] * treedef.num_leaves)


def _paths(treedef: Any) -> list[str]:
    found, _ = jax.tree.flatten_with_path(skeleton(treedef))
    return [jax.tree_util.keystr(path) for path, _ in found]
