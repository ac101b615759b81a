"""The planner's view of a program: a flat graph of whole-array operations."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from jaxfuse import compat
from jaxfuse.ir.values import Buffer
from jaxfuse.planner.refusal import Cause, Refusal

_THE_INPUTS: Any = object()


@dataclass(eq=False, repr=False)
class Var:
    """An array. One with neither a node nor a constant is an input, a loop's state, or empty."""

    shape: tuple[int, ...]
    dtype: np.dtype  # a threefry key is one uint64; `object` stands for all that kernels lack
    aval: Any = None  # None where only kernels ever see the array
    node: Node | None = None
    constant: np.generic | None = None  # the value of every element
    partials_of: Var | None = None  # the result of the reduction whose partial results it holds
    is_closed_over: bool = False  # by the jaxpr, so that `Graph.constants` has its value
    contents: np.ndarray | None = None  # that value, if it is known and on the host
    is_named: bool = False  # by the program, which so asks for it to be rounded

    def like(self) -> Var:
        """A new array of the same type."""
        return Var(self.shape, self.dtype, self.aval, is_named=self.is_named)

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @cached_property
    def buffer(self) -> Buffer:
        return Buffer(self.shape, self.dtype)


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """One operation, named like the primitive that it comes from.

    Kernels compute it by `kind` from `inputs`. XLA computes it by `eqn` from `operands`, so a pass
    that rewrites the former leaves the way back to XLA open. Making a node defines its outputs.
    """

    kind: str
    inputs: tuple[Var, ...]
    outputs: tuple[Var, ...]
    params: Mapping[str, Any] = field(default_factory=dict)
    eqn: Any = None
    refusal: Refusal | None = None  # why no kernel can compute it
    operands: tuple[Var, ...] = _THE_INPUTS
    is_decomposed: bool = False  # it is part of what XLA has one call for

    def __post_init__(self) -> None:
        if self.operands is _THE_INPUTS:
            object.__setattr__(self, "operands", self.inputs)
        for output in self.outputs:
            output.node = self

    @property
    def output(self) -> Var:
        return self.outputs[0]

    @property
    def sources(self) -> tuple[Var, ...]:
        """What it is computed from, by a kernel or by XLA."""
        return (*self.inputs, *self.operands)

    @property
    def is_understood(self) -> bool:
        """Whether passes may reason about it. A scatter to too many places may yet be rewritten."""
        return self.refusal is None or self.refusal.cause is Cause.TOO_MANY_PLACES

    @cached_property
    def number_of(self) -> dict[Var, int]:
        """Each output's place among them. A split can have thousands."""
        return {output: number for number, output in enumerate(self.outputs)}

    @cached_property
    def elements_before(self) -> list[int]:
        """For each output, the size of all earlier ones together; and last, that of all."""
        return [0, *accumulate(output.size for output in self.outputs)]

    @property
    def primitive(self) -> str:
        """The name that the user would find in the jaxpr."""
        return self.kind if self.eqn is None else compat.primitive_name(self.eqn)

    @property
    def has_effects(self) -> bool:
        return self.eqn is not None and bool(self.eqn.effects) and self.kind != "pvary"

    @property
    def is_sharded(self) -> bool:
        """Explicitly. JAX may then reject the types of what a pass would put in its place."""
        shardings = (getattr(var.aval, "sharding", None) for var in (*self.inputs, *self.outputs))
        return any(any(sharding.spec) for sharding in shardings if sharding)

    @property
    def line(self) -> str:
        return "" if self.eqn is None else compat.user_line(self.eqn)


@dataclass(frozen=True, eq=False)
class Graph:
    inputs: list[Var]
    outputs: list[Var]
    nodes: list[Node]  # each after its inputs; those with effects in the order of their effects
    constants: dict[Var, Any]  # arrays that the jaxpr closed over
    donated: set[Var]


def constant(value: Any, dtype: np.dtype, shape: tuple[int, ...] = ()) -> Var:
    return Var(shape, dtype, constant=np.asarray(value, dtype).flat[0])


def unspread(var: Var) -> Var:
    """The array that one was broadcast from, or else itself."""
    while var.node and var.node.kind in ("broadcast_in_dim", "identity", "pvary", "transpose"):
        var = var.node.inputs[0]
    return var


def constant_in(var: Var) -> np.generic | None:
    """The value of every element, if the array is only a scalar that has been spread out."""
    return unspread(var).constant


def makers_of(node: Node, kind: str) -> list[Node]:
    """The nodes that its inputs come from, if all are fusible and of this kind."""
    found = [var.node for var in node.inputs if var.node and var.node.kind == kind]
    return found if len(found) == len(node.inputs) and not any(n.refusal for n in found) else []


def bytes_of(arrays: Iterable[Var]) -> int:
    return sum(var.nbytes for var in arrays)


def producers(
    roots: Iterable[Var], sources: Callable[[Node], Iterable[Var]], stop: Callable[[Var], bool]
) -> Iterator[Node]:
    """The nodes that compute `roots` from arrays that pass `stop`, each after its sources."""
    seen: set[Node] = set()
    stack: list[tuple[Node | None, Iterator[Var]]] = [(None, iter(roots))]
    while stack:
        for var in stack[-1][1]:
            if var.node is not None and var.node not in seen and not stop(var):
                seen.add(var.node)
                stack.append((var.node, iter(sources(var.node))))
                break
        else:
            node, _ = stack.pop()
            if node is not None:
                yield node
