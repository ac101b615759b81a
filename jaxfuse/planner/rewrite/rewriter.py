"""What the passes build with. None changes a node: what uses a replaced array is copied."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from jaxfuse.planner.graph.loops import Carried, Control, LoopNode, Stacked, make_loop
from jaxfuse.planner.graph.nodes import Node, Var
from jaxfuse.planner.read.inline import Inliner, Notes

Pass = Callable[["Rewriter", LoopNode], object]
"""Adds to a scope what replaces a loop."""


class Rewriter(Inliner):
    """Collects the nodes of one scope. It shares with its inner scopes what has been replaced."""

    def __init__(self, notes: Notes, outer: "Rewriter | None" = None) -> None:
        super().__init__(notes)
        self.replaced: dict[Var, Var] = outer.replaced if outer else {}
        # The totals that have left their loops, and are right only if they come out finite.
        self.to_recheck: set[Carried] = outer.to_recheck if outer else set()

    def inner(self) -> "Rewriter":
        return Rewriter(self.notes, self)

    def now(self, var: Var) -> Var:
        """What stands for an array."""
        while var in self.replaced:
            var = self.replaced[var]
        return var

    def keep(self, node: Node) -> Node:
        """Adds a node as it is, or a copy if something that it uses has been replaced."""
        if self.replaced.keys().isdisjoint(node.sources):
            self.nodes.append(node)
            return node
        if isinstance(node, LoopNode):
            body = self.inner()
            body.keep_all(node.body)
            return self.add_loop(node, body.nodes)
        return self.copy(node)

    def copy(self, node: Node) -> Node:
        """Adds a node that is no loop, with new results."""
        inputs, operands = (tuple(map(self.now, v)) for v in (node.inputs, node.operands))
        outputs = tuple(map(self._fresh, node.outputs))
        self.nodes.append(replace(node, inputs=inputs, operands=operands, outputs=outputs))
        return self.nodes[-1]

    def keep_all(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            self.keep(node)

    def body_of(self, loop: LoopNode, rewrite: Pass) -> "Rewriter":
        """A new scope with a loop's nodes, of which the loops are rewritten."""
        body = self.inner()
        for node in loop.body:
            if isinstance(node, LoopNode):
                rewrite(body, node)
            else:
                body.keep(node)
        return body

    def draft(self, loop: LoopNode, body: "Rewriter") -> LoopNode:
        """The loop with a new body, for a pass to look at before it adds the final one."""
        return self.inner().add_loop(loop, body.nodes)

    def add_loop(
        self,
        old: LoopNode,
        body: Sequence[Node],
        carries: Sequence[Carried] | None = None,
        ys: Sequence[Stacked] | None = None,
        control: Control | None = None,
    ) -> LoopNode:
        """Adds a loop in the place of `old`, with this body and by default its other parts."""
        now, control = self.now, control or old.control
        loop = make_loop(
            old,
            replace(
                control,
                predicate=control.predicate and now(control.predicate),
                enabled=control.enabled and now(control.enabled),
            ),
            [
                replace(c, init=now(c.init), next=now(c.next), final=self._fresh(c.final))
                for c in (old.carries if carries is None else carries)
            ],
            [
                replace(y, element=now(y.element), whole=self._fresh(y.whole))
                for y in (old.ys if ys is None else ys)
            ],
            body,
            operands=tuple(map(now, old.operands)),
            library_calls=old.library_calls,
        )
        self.nodes.append(loop)
        return loop

    def add_nest(self, loop: LoopNode, add: Callable[["Rewriter", Node], None]) -> LoopNode:
        """Adds a loop and those in it. `add` puts each of their other nodes into its new body."""
        body = self.inner()
        for node in loop.body:
            if isinstance(node, LoopNode):
                body.add_nest(node, add)
            else:
                add(body, node)
        return self.add_loop(loop, body.nodes)

    def _fresh(self, var: Var) -> Var:
        self.replaced[var] = var.like()
        return self.replaced[var]


@dataclass(frozen=True)
class Version:
    """One way to compute a loop's results: a loop, and nodes before and after it.

    Those before it may be loops too, such as one that counts its steps.
    """

    nodes: tuple[Node, ...]
    loop: LoopNode
    results: tuple[Var, ...]
    needs_recheck: bool = False  # a total that has left the loop is only right if it is finite

    def rewritten(self, notes: Notes, rewrite: Pass) -> "Version":
        scope = Rewriter(notes)
        for node in self.nodes:
            if node is self.loop:
                rewrite(scope, self.loop)
            else:
                scope.keep(node)
        *_, loop = (node for node in scope.nodes if isinstance(node, LoopNode))
        needs_recheck = self.needs_recheck or bool(scope.to_recheck)
        return Version(tuple(scope.nodes), loop, tuple(map(scope.now, self.results)), needs_recheck)
