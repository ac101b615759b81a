"""Conditions on indices, reduced to those that the bounds do not settle."""

from collections.abc import Iterable, Iterator, Mapping

from jaxfuse.ir.affine import Affine

Assumptions = Mapping[Affine, int]
"""For each `varying` part, an offset for which `varying + offset >= 0` is known to hold."""


class Guards:
    """Expressions that must all be at least zero. Their order is kept, but does not count."""

    __slots__ = ("_checks", "_set")

    def __init__(self, checks: Iterable[Affine] = ()) -> None:
        self._checks = tuple(checks)
        self._set = frozenset(self._checks)

    def __iter__(self) -> Iterator[Affine]:
        return iter(self._checks)

    def __len__(self) -> int:
        return len(self._checks)

    def __hash__(self) -> int:
        return hash(self._set)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Guards) and self._set == other._set


ALWAYS = Guards()


def guards_for(checks: Iterable[Affine], assumed: Assumptions | None = None) -> Guards | None:
    """The checks that may fail, in a form that equivalent ones share. None: one always fails."""
    strictest: dict[Affine, int] = {}
    for check in checks:
        if check.hi < 0:
            return None
        if check.lo < 0:
            reduced, _ = divmod(check, check.alignment)
            varying = reduced - reduced.offset
            strictest[varying] = min(reduced.offset, strictest.get(varying, reduced.offset))
    known = assumed or {}
    return Guards(
        v + offset for v, offset in strictest.items() if offset < known.get(v, offset + 1)
    )
