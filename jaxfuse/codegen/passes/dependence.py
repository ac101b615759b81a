"""Which accesses must keep their order. No pass decides that for itself.

Lowering emits accesses in the order that `ir.order` defines. Two may change places unless they may
touch one element and one of them writes it. Most arrays are only read, or written once for each
element and never read, and have no such pairs.

An operand whose buffer a result has taken counts as another array. That is sound because each of
its elements is read before it is written, and passes move loads only up and stores only down.
"""

from collections.abc import Iterable
from typing import NamedTuple

from jaxfuse.codegen.statements import Access, Array, Body, Load, Store, walk
from jaxfuse.ir.affine import Affine
from jaxfuse.ir.hierarchy import Scope


class Touched:
    """The elements of rewritten arrays that some accesses touch, in one iteration of a loop."""

    def __init__(self, accesses: Iterable[Access] = ()) -> None:
        self._offsets: dict[Array, dict[Affine, set[int]]] = {}  # by the part that varies
        for access in accesses:
            self.add(access)

    def add(self, access: Access) -> None:
        if access.array.is_rewritten:
            base, offsets = _elements(access)
            self._offsets.setdefault(access.array, {}).setdefault(base, set()).update(offsets)

    def may_reach(self, load: Access) -> bool:
        """Whether a load could see one of them, perhaps as another thread's."""
        is_shared = load.array.shared_by is not Scope.THREAD and load.array in self._offsets
        return is_shared or self.may_overlap(load)

    def may_overlap(self, access: Access) -> bool:
        """Addresses are known to differ only if they do by a constant, as `i` and `i + 1` do."""
        if access.array not in self._offsets:
            return False
        base, offsets = _elements(access)
        return any(
            other != base or not taken.isdisjoint(offsets)
            for other, taken in self._offsets[access.array].items()
        )


def written_in(body: Body) -> set[Array]:
    """The arrays of which a load may not leave, enter or cross a body.

    Addresses tell nothing here: `i + 1` in one iteration of a loop is `i` in the next.
    """
    return {s.access.array for s in walk(body) if isinstance(s, Store)}


class SharedAccess(NamedTuple):
    """A read or a write of an array that other threads use too. Addresses tell nothing here."""

    array: Array
    is_write: bool

    @property
    def scope(self) -> Scope:
        return self.array.shared_by

    @property
    def is_remote(self) -> bool:
        """Whether it writes to other blocks, which must not end before that."""
        return self.is_write and self.array.is_in_shared_memory and self.scope is Scope.CLUSTER

    def races_with(self, earlier: "SharedAccess") -> bool:
        if earlier.array is self.array.takes:
            return self.is_write
        return earlier.array is self.array and earlier.is_write != self.is_write


def shared_accesses(body: Body) -> frozenset[SharedAccess]:
    accesses = (s for s in walk(body) if isinstance(s, Load | Store))
    found = (SharedAccess(s.access.array, isinstance(s, Store)) for s in accesses)
    return frozenset(x for x in found if x.scope > Scope.THREAD and not x.array.holds_ghosts)


def _elements(access: Access) -> tuple[Affine, range]:
    first = access.start.offset
    return access.start - first, range(first, first + access.width)
