"""The statement IR: what one thread does, in order.

It stands between a schedule and its text. Lowering makes it, each of the `passes` turns it into
more of the same, and the printer spells it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from enum import Enum
from typing import NamedTuple

import numpy as np

from jaxfuse.codegen.guards import Guards, guards_for
from jaxfuse.ir.affine import Affine, Atom, atoms_in
from jaxfuse.ir.gpu import WARP
from jaxfuse.ir.hierarchy import Scope
from jaxfuse.ir.ops import Op

# ---- Types and operands ----


class Pack(NamedTuple):
    """Neighbouring elements, as one wide access moves them."""

    dtype: np.dtype
    width: int


Type = np.dtype | Pack | None  # None: a pointer


@dataclass(frozen=True, eq=False)
class Register:
    """A value that is defined once. That of a branch is defined again after it, by a phi."""

    type: Type
    prefix: str = "v"  # of the name that it will be printed with


@dataclass(frozen=True, eq=False)
class Variable(Register):
    """One that is assigned again, so that what it holds depends on where it is read."""


@dataclass(frozen=True, eq=False)
class Symbol(Register, Atom):
    """An integer in `[0, limit]`, which indices are made of."""

    limit: int = 0
    given_as: str | None = None  # the name of a parameter or a built-in
    is_data: bool = False  # the program computes it, as it does the index of a gather

    @property
    def hi(self) -> int:
        return self.limit


@dataclass(frozen=True, eq=False)
class Array:
    """Memory: a parameter of the kernel, or with no `parameter` one that is `Allocate`d."""

    dtype: np.dtype
    size: int
    parameter: str | None = None
    _: KW_ONLY
    is_rewritten: bool = False  # an element may be written twice, or read after it is written
    shared_by: Scope = Scope.THREAD  # the threads that read what another of them has written
    stride: int = 1  # between its elements, where those of other threads lie in between
    is_in_shared_memory: bool = False
    is_stash: bool = False  # it stands in for registers, so each use loads from it again
    holds_ghosts: bool = False  # so `GhostBarrier`s order the threads that share it, and no pass
    takes: Array | None = None  # the operand whose buffer it has, if other threads read that too

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_private(self) -> bool:
        """Whether it is a thread's own, so that the compiler may make registers of it."""
        is_seen = self.parameter or self.is_in_shared_memory or self.shared_by is Scope.GRID
        return not is_seen


@dataclass(frozen=True)
class Literal:
    dtype: np.dtype
    bits: bytes

    @staticmethod
    def of(scalar: np.generic) -> Literal:
        return Literal(scalar.dtype, scalar.tobytes())

    @property
    def scalar(self) -> np.generic:
        return np.frombuffer(self.bits, self.dtype).flat[0]


@dataclass(frozen=True)
class Zero:
    type: Type


TRUE, FALSE = Literal.of(np.True_), Literal.of(np.False_)

# ---- Expressions ----


@dataclass(frozen=True)
class Expression:
    """Equal expressions have equal values, unless they read a variable, memory or other threads."""

    operands: tuple[Operand, ...]


Operand = Register | Array | Literal | Zero | Expression


@dataclass(frozen=True)
class Call(Expression):
    """An op of the table. With a flag as one more operand it is the op's fast path."""

    op: Op
    dtype: np.dtype
    has_fast_path: bool = False


@dataclass(frozen=True)
class OnlyIf(Expression):
    """Its first operand, which matters to a `Call` only if its second holds."""


@dataclass(frozen=True)
class Cast(Expression):
    """Between integers."""

    dtype: np.dtype


@dataclass(frozen=True)
class Member(Expression):
    """One element of a pack."""

    number: int


@dataclass(frozen=True)
class Packed(Expression):
    """The pack of its operands."""


@dataclass(frozen=True)
class Logical(Expression):
    class Kind(Enum):
        ALL = "all"
        ANY = "any"
        NOT = "not"

    kind: Kind


@dataclass(frozen=True)
class Choice(Expression):
    """Evaluates its second operand if the first holds, and otherwise its third."""


class Peers(NamedTuple):
    """Threads of a block that combine their values: so many, which lie `stride` apart."""

    threads: int
    stride: int
    block: int  # threads in all
    cluster: int = 1  # blocks whose peers join in
    site: int = 0  # tells the exchanges across a cluster apart, as each has its own memory
    converged: int = WARP  # neighbouring threads that are sure to come to the exchange together


@dataclass(frozen=True)
class Exchange(Expression):
    """Its operand combined over some threads, each of which gets the result."""

    op: Op
    dtype: np.dtype
    peers: Peers


@dataclass(frozen=True)
class PrefixExchange(Exchange):
    """Within a warp, over only the threads before this one. Its second operand is the identity."""

    reverse: bool


# Indices stay in the affine algebra for as long as passes reason about them ...


@dataclass(frozen=True)
class IndexOf(Expression):
    affine: Affine


@dataclass(frozen=True)
class Holds(Expression):
    guards: Guards


# ... and `passes.addresses` then spells them, and all accesses, in these.


@dataclass(frozen=True)
class Linear(Expression):
    """`offset + sum(coefficient * operand)`, of integers or of a pointer and an integer."""

    coefficients: tuple[int, ...]
    offset: int = 0


@dataclass(frozen=True)
class Divide(Expression):
    """The quotient or the remainder of an unsigned operand."""

    divisor: int
    is_remainder: bool


@dataclass(frozen=True)
class Opaque(Expression):
    """Its operand, of which the CUDA compiler is to know nothing."""


@dataclass(frozen=True)
class Compare(Expression):
    bound: int
    is_upper: bool


@dataclass(frozen=True)
class Dereference(Expression):
    """`width` elements, from `offset` past a pointer."""

    offset: int
    width: int


# ---- Statements ----


@dataclass(frozen=True)
class Access:
    """Neighbouring elements from `start` on, each touched if its guards hold. None never holds."""

    array: Array
    start: Affine
    guards: tuple[Guards | None, ...]

    @property
    def width(self) -> int:
        return len(self.guards)

    @property
    def type(self) -> Type:
        return self.array.dtype if self.width == 1 else Pack(self.array.dtype, self.width)

    def substituted(self, symbols: Mapping[Atom, Affine]) -> Access:
        guards = (g and guards_for(substituted(c, symbols) for c in g) for g in self.guards)
        return Access(self.array, substituted(self.start, symbols), tuple(guards))


@dataclass(frozen=True)
class Let:
    target: Register
    value: Operand


@dataclass(frozen=True)
class Declare:
    """As `Let`, for a target that is assigned again."""

    target: Register
    value: Operand


@dataclass(frozen=True)
class Assign:
    target: Register | Dereference
    value: Operand


class Constants(NamedTuple):
    """The constant cache serves one address at a time, so it is only for `is_uniform` indices."""

    entries: tuple[Literal, ...]
    is_uniform: bool


class OwnScratch(NamedTuple):
    """A place in the kernel's global scratch for a thread's own array, in bytes."""

    block_bytes: int
    offset: int


class GridScratch(NamedTuple):
    """A place in that scratch for what the blocks of a grid share, in bytes."""

    offset: int


class Shared(NamedTuple):
    """A place in the block's shared memory, in bytes."""

    offset: int


@dataclass(frozen=True)
class Allocate:
    array: Array
    home: Constants | OwnScratch | GridScratch | Shared | None = None  # None: local memory


@dataclass(frozen=True)
class Discard:
    """Nothing reads what a local array holds now, nor what it holds at the end of this body."""

    array: Array


@dataclass(frozen=True)
class Load:
    """An element whose guards fail is zero."""

    target: Register
    access: Access


@dataclass(frozen=True)
class Store:
    access: Access
    values: tuple[Operand, ...]
    staged: bool = False  # a record for each thread, which a warp gathers in shared memory first


@dataclass(frozen=True)
class Prefetch:
    """Asks the L2 cache for what a later load will read. Unlike a load, it takes no registers."""

    access: Access


@dataclass(frozen=True)
class Intrinsic:
    """A function of the headers that is called for its effect."""

    function: str
    operands: tuple[Operand, ...]


@dataclass(frozen=True)
class Barrier:
    scope: Scope
    converged: int = WARP  # as for `Peers`


class GhostBarrier(Enum):
    """The waits of a grid around a refresh of ghosts, in order. Each is a method of `grid.cuh`.

    Unlike a `Barrier` it is put in by lowering, and stands in a branch that all threads take alike.
    """

    BEFORE_STORES = "wait_for_readers"
    BEFORE_LOADS = "sync"
    AFTER_LOADS = "done_reading"


class Jump(Enum):
    BREAK = "break"
    CONTINUE = "continue"
    RETURN = "return"


@dataclass(frozen=True)
class If:
    condition: Operand
    body: Body
    otherwise: Body = ()
    is_rare: bool = False


@dataclass(frozen=True)
class For:
    """`counter` goes from `start` by `stride` while `scale * counter < stop`."""

    counter: Symbol
    start: Operand
    stop: Operand
    stride: Operand
    body: Body
    scale: int = 1
    unroll: int | None = None  # how often the compiler is to repeat the body; None: as it likes
    store_batch: int = 1  # how many runs of stores to gather, for a body of several steps
    pipelined: bool = False  # the loads that the body starts with are issued an iteration early
    prefetch: int = 0  # the L2 cache is asked for them so many iterations early


@dataclass(frozen=True)
class Forever:
    body: Body


Statement = (
    Let | Declare | Assign | Allocate | Discard | Load | Store | Prefetch | Intrinsic
    | Barrier | GhostBarrier | Jump | If | For | Forever
)  # fmt: skip
Body = Sequence[Statement]


# ---- Walking ----


def with_bodies(statement: Statement, change: Callable[[Body], Body]) -> Statement:
    """The statement, with each body directly inside it changed."""
    if isinstance(statement, If):
        return replace(
            statement, body=change(statement.body), otherwise=change(statement.otherwise)
        )
    if isinstance(statement, For | Forever):
        return replace(statement, body=change(statement.body))
    return statement


def walk(body: Body) -> Iterator[Statement]:
    """All statements, at any depth."""
    for statement in body:
        yield statement
        if isinstance(statement, If | For | Forever):
            yield from walk(statement.body)
        if isinstance(statement, If):
            yield from walk(statement.otherwise)


def unmarked(operand: Operand) -> Operand:
    """Without `OnlyIf`."""
    if isinstance(operand, Call) and any(isinstance(x, OnlyIf) for x in operand.operands):
        return replace(operand, operands=tuple(map(unmarked, operand.operands)))
    return operand.operands[0] if isinstance(operand, OnlyIf) else operand


def symbols_in(affines: Iterable[Affine]) -> Iterator[Symbol]:
    return (atom for atom in atoms_in(affines) if isinstance(atom, Symbol))


def substituted(affine: Affine, symbols: Mapping[Atom, Affine]) -> Affine:
    return affine.substitute(lambda atom: symbols.get(atom) or Affine.of(atom))
