"""Gives the slots and teams that lie past the end something harmless to load.

Nothing uses what they compute. But with zeros they would divide by zero on every step, and their
whole warp would wait for the slow path. So they load what the block's first thread does.
"""

import math
from collections.abc import Sequence

from jaxfuse.codegen import statements as s
from jaxfuse.codegen.guards import Guards, guards_for
from jaxfuse.codegen.lowering.builder import Builder, holds
from jaxfuse.ir.affine import ZERO, Affine, Atom


class StandIns:
    def __init__(self, builder: Builder, thread: Affine, block: Affine) -> None:
        self.builder = builder
        self._thread = set(s.symbols_in([thread]))
        self._fixed = self._thread.union(s.symbols_in([block]))
        self._chosen: dict[tuple[Guards, Affine], Affine] = {}

    def redirected(self, offset: Affine, checks: Sequence[Affine]) -> tuple[Affine, list[Affine]]:
        """A load's offset, and the checks that it still needs. Every step has the same choice."""
        first: dict[Atom, Affine] = dict.fromkeys(self._thread, ZERO)
        passed = [c for c in checks if self._is_fixed(c) and s.substituted(c, first).lo >= 0]
        others, guards = [check for check in checks if check not in passed], guards_for(passed)
        stand_in = s.substituted(offset, first)
        # Any other check would be of the thread's own element, and not of the one that it loads.
        if not guards or any(c.lo < 0 for c in others) or not self._is_fixed(offset - stand_in):
            return offset, list(checks)
        return stand_in + self._if_inside(guards, offset - stand_in), []

    def _is_fixed(self, affine: Affine) -> bool:
        return self._fixed.issuperset(s.symbols_in([affine]))

    def _if_inside(self, guards: Guards, distance: Affine) -> Affine:
        """Else zero. It keeps its alignment, so that loads can still be wide."""
        if (guards, distance) not in self._chosen:
            unit, lowest = math.gcd(distance.alignment, distance.offset) or 1, min(distance.lo, 0)
            own, _ = divmod(distance - lowest, unit)
            choice = s.Choice(
                (holds(guards), s.IndexOf((), own), s.IndexOf((), ZERO - lowest // unit))
            )
            symbol = self.builder.symbol_at_start(choice, max(own.hi, -lowest // unit))
            self._chosen[guards, distance] = symbol * unit + lowest
        return self._chosen[guards, distance]
