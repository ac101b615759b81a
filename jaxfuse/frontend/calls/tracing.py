"""Traces a call, and records what it returns and what it changes in its arguments.

The function runs on copies of its containers and nnx objects. What it changes in them becomes
extra outputs, which each call writes into the caller's own objects.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from jaxfuse import compat
from jaxfuse.compat import Jaxpr
from jaxfuse.frontend import jaxprs
from jaxfuse.frontend.calls import equinox, nnx
from jaxfuse.frontend.calls.arguments import Call, Form, Slot, is_traced
from jaxfuse.frontend.calls.edits import Edit, find_edit
from jaxfuse.frontend.calls.leaks import take_back_tracers
from jaxfuse.frontend.calls.objects import (
    can_look_inside,
    changed_keys,
    contents,
    is_container,
    reachable,
)
from jaxfuse.frontend.calls.options import name_of
from jaxfuse.frontend.calls.snapshot import Snapshot

_KEEP_STATE_ELSEWHERE = (
    "Return the new value instead, or keep it in a dict, a list, a registered pytree, a jax.Ref or "
    "a Flax nnx object."
)


@dataclass(frozen=True)
class _Node:
    """Stands for a part of the arguments, by its index in `Form.nodes_of`."""

    index: int


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class Outcome:
    """How the outputs of a trace become the result and the changes to the arguments."""

    treedef: Any  # of (result, new parts of the edited nodes, new values of nnx variables)
    leaves: tuple[Any, ...]  # static values, slots and nodes
    edited: tuple[tuple[int, Edit], ...]  # by the index of the node
    updated: tuple[int, ...]  # positions among the values of the nnx variables
    changed_trees: tuple[int, ...]  # those of the call that hold any of these
    with_edited_container: tuple[int, ...]  # those with an edited dict or list

    @property
    def is_only_arrays(self) -> bool:
        changes = self.edited or self.updated
        return not changes and all(leaf is Slot.ARRAY for leaf in self.leaves)

    def returned_nodes(self, call: Call) -> dict[int, Any]:
        """The parts of the arguments that the result or a change refers to, by their index."""
        indices = (leaf.index for leaf in self.leaves if isinstance(leaf, _Node))
        return {index: call.nodes[index] for index in indices}

    def result(self, outputs: Sequence[Any], nodes: dict[int, Any]) -> Any:
        return self._filled(outputs, nodes)[0]

    def _filled(self, outputs: Sequence[Any], nodes: list[Any] | dict[int, Any]) -> Any:
        supply = iter(outputs)

        def fill(leaf: Any) -> Any:
            if leaf is Slot.ARRAY:
                return next(supply)
            return nodes[leaf.index] if isinstance(leaf, _Node) else leaf

        return self.treedef.unflatten(map(fill, self.leaves))

    def deliver(self, call: Call, outputs: Sequence[Any]) -> Any:
        """Carries out the changes to the arguments of `call`, and gives its result."""
        nodes = call.nodes
        result, new_parts, new_values = self._filled(outputs, nodes)
        for index, edit in self.edited:
            _check_deliverable(call, nodes[index], edit)
        for (index, edit), parts in zip(self.edited, new_parts, strict=True):
            edit.apply(nodes[index], parts)
        if call.form.graph is not None and self.updated:
            values = dict(enumerate(call.values)) | dict(zip(self.updated, new_values, strict=True))
            call.form.graph.update(call.objects, list(values.values()), self.updated)
        return result


def _check_deliverable(call: Call, node: Any, edit: Edit) -> None:
    kind = type(node).__name__
    if sum(other is node for other in call.nodes) > 1:
        raise ValueError(
            f"A fused function changes a {kind} that its arguments hold twice. Pass it once, or "
            "return its new value."
        )
    if id(node) in call.lists and not edit.fits(node, call.lists[id(node)]):
        raise RuntimeError(
            f"A fused function overwrites or removes items of a {kind} that something else, such "
            "as another thread, moved or replaced during the call. None of the function's changes "
            "were carried out. Hold a lock around the call."
        )


def trace_call(
    fun: Callable[..., Any], body: Callable[..., Any], form: Form, avals: Sequence[Any]
) -> tuple[Jaxpr, Outcome]:
    """The closed jaxpr of `body(owner, *args, **kwargs)`, which the user knows as `fun`."""
    outcomes = []

    def flat(*arrays: Any) -> list[Any]:
        outcome, outputs = _observe(name_of(fun), body, form, arrays)
        outcomes.append(outcome)
        return outputs

    try:
        jaxpr = compat.trace_flat(flat, avals, fun, form.array_names(fun))
    except (jax.errors.ConcretizationTypeError, jax.errors.TracerIntegerConversionError) as error:
        error.add_note(
            "jaxfuse.fuse traces arrays, ints and floats. To branch on a setting, name it in "
            "static_argnames; to branch on data, use jnp.where or lax.cond."
        )
        raise
    except (TypeError, AttributeError) as error:
        for name, leaf in zip(form.leaf_names(fun), form.leaves, strict=True):
            if f"{type(leaf).__name__}'" in str(error) and leaf is not None:
                error.add_note(
                    f"Argument {name} of {name_of(fun)} is a {type(leaf).__name__}, which is not "
                    "an array or a pytree, so jaxfuse.fuse passed it on as it is."
                )
        raise
    arrays = [i for i in form.donated if isinstance(avals[i], jax.core.ShapedArray)]
    return jaxprs.mark_donated(compat.spread_uniform_constants(jaxpr), arrays), outcomes[0]


def _observe(
    name: str, body: Callable[..., Any], form: Form, arrays: Sequence[Any]
) -> tuple[Outcome, list[Any]]:
    trees, objects, values = form.rebuild(arrays)
    by_tree = form.nodes_by_tree(trees)
    nodes = [node for own in by_tree for node in own]
    donated = {id(arrays[position]) for position in form.donated}
    known = {id(node): _Node(index) for index, node in enumerate(nodes) if id(node) not in donated}
    copies = {i: _Copy(node, known) for i, node in enumerate(nodes) if _is_editable(node)}
    _reject_iterators(form.static_values, f"{name} takes")
    result = _apply_watched(name, body, form, trees)

    edited = {index: copy.edit(donated) for index, copy in copies.items() if copy.has_changed()}
    if not edited and not _same_leaves(nodes, form.nodes_of(trees)):
        raise TypeError(
            f"{name} changes the inside of a custom pytree in a way that jaxfuse.fuse cannot carry "
            "out. Assign to the pytree's attributes, or return the new value."
        )
    updated = _updated_values(name, form, objects, values, donated)

    # The result holds copies of containers, as under jit, but the very objects passed in.
    passed = [*objects, *filter(can_look_inside, form.static_values)]
    same = {id(item): known[id(item)] for item in passed if id(item) in known}
    result = _refer(result, same)
    new_parts = [_refer(parts, known) for _, parts in edited.values()]
    everything = result, new_parts, list(updated.values())
    leaves, treedef = jax.tree.flatten(everything)
    settings = equinox.settings_in(everything)
    skeleton = tuple(
        Slot.ARRAY if is_traced(leaf) and position not in settings else leaf
        for position, leaf in enumerate(leaves)
    )
    _reject_iterators(skeleton, f"{name} returns")
    for leaf in skeleton:
        if not isinstance(leaf, Slot | _Node) and Snapshot([leaf]).holds_tracer:
            raise TypeError(
                f"{name} returns a {type(leaf).__name__} that holds traced arrays but is not a "
                "pytree. Return a dict or a tuple, or use jax.tree_util.register_dataclass."
            )
    edits = tuple((index, edit) for index, (edit, _) in edited.items())
    outputs = [leaf for leaf, slot in zip(leaves, skeleton, strict=True) if slot is Slot.ARRAY]
    changed = [nodes[index] for index in edited]
    if form.graph is not None:
        owners = [objects[path[0]] for path in form.graph.value_paths()]
        changed += [owners[position] for position in updated]
    holders = _holders(by_tree, changed), _holders(by_tree, filter(is_container, changed))
    return Outcome(treedef, skeleton, edits, tuple(updated), *holders), outputs


def _holders(nodes_by_tree: list[list[Any]], nodes: Iterable[Any]) -> tuple[int, ...]:
    """The trees that hold any of these nodes."""
    ids = set(map(id, nodes))
    return tuple(n for n, own in enumerate(nodes_by_tree) if not ids.isdisjoint(map(id, own)))


def _apply_watched(name: str, body: Callable[..., Any], form: Form, trees: list[Any]) -> Any:
    """Runs the function, and refuses its trace if a static value has changed meanwhile."""
    before = Snapshot([*form.static_values, *form.tree_metadata()], watch=True)
    try:
        result = form.apply(body, trees)
    finally:
        leak = take_back_tracers(before)
    if leak is not None:
        raise TypeError(
            f"{name} changes {leak}, which is static under jaxfuse.fuse, so later calls would drop "
            f"the change. {_KEEP_STATE_ELSEWHERE} The traced arrays that it stored were taken out "
            "again, and no other change was undone."
        )
    if (change := before.find_change()) is not None:
        raise TypeError(
            f"Something changed {change} while {name} was traced, and that was not undone. It is "
            f"static under jaxfuse.fuse. If {name} made the change, later calls would drop it. "
            f"{_KEEP_STATE_ELSEWHERE} If another thread made it, keep what threads share in a "
            "queue.Queue or out of the arguments, or hold a lock around the call."
        )
    return result


class _Copy:
    """A container or pytree that the function gets in place of the caller's."""

    def __init__(self, node: Any, known: dict[int, _Node]) -> None:
        self._node, self._known, self._before = node, known, contents(node)
        # A pytree may keep its children in a list of its own, which is no node of the call.
        self._within = {key: reachable(part, known) for key, part in self._before.items()}

    def has_changed(self) -> bool:
        return bool(changed_keys(self._before, contents(self._node)))

    def edit(self, donated: set[int]) -> tuple[Edit, list[Any]]:
        """Also writes the entries whose arrays the caller gives up, or that changed inside."""
        stale = set()
        for key, part in self._before.items():
            old = list(map(id, self._within[key]))
            if old != list(map(id, reachable(part, self._known))) or not donated.isdisjoint(old):
                stale.add(key)
        return find_edit(self._node, self._before, stale)


def _reject_iterators(leaves: Sequence[Any], subject: str) -> None:
    for leaf in leaves:
        if isinstance(leaf, Iterator) and not can_look_inside(leaf):
            raise TypeError(
                f"{subject} a {type(leaf).__name__}, but under jaxfuse.fuse an iterator would "
                "advance only once, while the function is traced. Use a list or a tuple."
            )


def _updated_values(
    name: str, form: Form, objects: list[Any], before: list[Any], donated: set[int]
) -> dict[int, Any]:
    """The values of nnx variables that the caller must take over: new ones, and donated ones."""
    if form.graph is None:
        return {}
    graph, after = nnx.Graph.split(objects)
    if graph.key != form.graph.key:
        raise TypeError(
            f"{name} adds, removes or replaces an attribute of a Flax nnx object, and jaxfuse.fuse "
            "carries out only changes to the values of its variables. Create the nnx.Variable "
            "before the call and assign to `variable[...]`, or return the value."
        )
    pairs = enumerate(zip(before, after, strict=True))
    return {index: new for index, (old, new) in pairs if new is not old or id(old) in donated}


def _is_editable(node: Any) -> bool:
    if is_traced(node) or isinstance(node, (tuple, *nnx.object_types())):
        return False
    return can_look_inside(node) and jax.tree_util.is_tree_node(type(node))


def _same_leaves(before: list[Any], after: list[Any]) -> bool:
    return len(before) == len(after) and all(
        old is new or not isinstance(old, compat.Tracer) for old, new in zip(before, after)
    )


def _refer(tree: Any, nodes: dict[int, _Node]) -> Any:
    """Replaces the parts of `tree` that are among `nodes` by references to them."""
    if not nodes:
        return tree
    return jax.tree.map(lambda x: nodes.get(id(x), x), tree, is_leaf=lambda x: id(x) in nodes)
