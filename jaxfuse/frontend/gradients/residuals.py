"""Chooses what a forward pass saves for its backward pass, and what that computes again.

The two run as separate kernels, so each saved value goes through memory. The choice is a minimum
cut of the forward pass, in bytes moved.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from jaxfuse import compat
from jaxfuse.frontend.gradients.min_cut import cheapest_cut
from jaxfuse.frontend.gradients.work import Work, work_of
from jaxfuse.frontend.jaxprs import Atom
from jaxfuse.planner.analyse.invariance import dependents
from jaxfuse.planner.graph import kinds

# What saving a byte costs, in eighths of one transfer. The first two are only read, as the third
# is, but they come first in a tie because they take no new memory.
_OUTPUT = 6
_INPUT = 7
_READ = 8
_WRITE_AND_READ = 16
_PAIRS_PER_CARRY = 8  # in bytes, from which a sum is worth computing again

# The user chose what these get: by a checkpoint policy, or in the forward rule of a custom_vjp.
_USERS_CHOICE = (kinds.CHECKPOINT, "custom_lin")


class Forward:
    """A forward pass without plain calls. `loop` is (constants, carries) for a step of a scan."""

    def __init__(
        self,
        invars: Sequence[Var],
        eqns: Sequence[JaxprEqn],
        outputs: Sequence[Atom],
        loop: tuple[Sequence[Var], Sequence[Var]] | None,
    ) -> None:
        self.eqns = eqns
        self._in_loop = loop is not None
        self._work = [work_of(eqn, in_loop=self._in_loop) for eqn in eqns]
        light_step = self._in_loop and max(self._work, default=Work.VIEW) <= Work.SMALL
        heaviest = Work.SMALL if light_step else Work.CHEAP
        pair_sums = _sums_over_pairs(eqns, self._work, loop[1]) if loop and not light_step else {}
        self._viewed: dict[Var, Var] = {}
        self._recipes = dict(pair_sums)
        for eqn, work in zip(eqns, self._work, strict=True):
            if work is Work.VIEW and isinstance(eqn.invars[0], Var):
                self._viewed[eqn.outvars[0]] = self._source(eqn.invars[0])
            if work <= heaviest:
                self._recipes.update(dict.fromkeys(eqn.outvars, eqn))

        if Work.BARRIER in self._work or pair_sums:
            for var in self._ties():
                self._recipes.pop(var, None)

        written, self._after_convolution = self._find_barriers()
        self._rates = {} if self._in_loop else dict.fromkeys(written, _READ)
        self._rates |= dict.fromkeys(invars, _INPUT)
        self._rates |= dict.fromkeys(self._sources(outputs), _OUTPUT)
        self._invariant: set[Var] = set()
        if loop is not None:
            constants, carries = loop
            self._invariant = self._invariants(invars, constants)
            saved_once = self._invariant if compat.SCAN_HOISTS_RESIDUALS else constants
            self._rates |= dict.fromkeys(carries, _WRITE_AND_READ) | dict.fromkeys(saved_once, 0)

    def choose(self, residuals: Sequence[Atom], backward: Sequence[JaxprEqn]) -> set[Var]:
        """The values to save, where the equations of `backward` need `residuals`."""
        needed = self._sources(residuals)
        pinned, operands = self._after_convolution & set(needed), set()
        for eqn in backward:
            if compat.primitive_name(eqn) in _USERS_CHOICE:
                pinned.update(self._sources(eqn.invars))
            elif work_of(eqn, in_loop=self._in_loop) is Work.BARRIER:
                operands.update(self._sources(eqn.invars))
        if not compat.SCAN_HOISTS_RESIDUALS:
            operands -= self._invariant  # a copy of `w.T` for each step would fill the memory

        inputs: dict[Var, list[Var] | None] = {}
        pending = list(needed)
        while pending:
            if (var := pending.pop()) not in inputs:
                recipe = None if var in pinned else self._recipes.get(var)
                inputs[var] = None if recipe is None else self._sources(recipe.invars)
                pending += inputs[var] or []
        sizes = {var: _bytes(var.aval) for var in inputs}
        if not needed or not all(isinstance(size, int) for size in sizes.values()):
            return set(needed)

        rates = {var: self._rates.get(var, _WRITE_AND_READ) for var in inputs}
        cost = {var: 0 if var in pinned else rates[var] * sizes[var] for var in inputs}
        penalty = {var: _WRITE_AND_READ * sizes[var] for var in inputs if var in operands}
        saved = cheapest_cut(inputs, needed, cost, penalty)

        def new_memory(chosen: Iterable[Var]) -> int:
            return sum(sizes[var] for var in set(chosen) if rates[var] >= _READ)

        return saved if new_memory(saved) <= new_memory(needed) else set(needed)

    def recipe(self, residuals: Sequence[Atom], saved: set[Var]) -> tuple[list[int], list[Var]]:
        """The positions of the equations that give `residuals`, and the saved values they read."""
        wanted = dict.fromkeys(_variables(residuals))
        positions = []
        for position, eqn in reversed(list(enumerate(self.eqns))):
            if any(var in wanted and var not in saved for var in eqn.outvars):
                positions.append(position)
                wanted.update(dict.fromkeys(_variables(eqn.invars)))
        return positions[::-1], [var for var in wanted if var in saved]

    def _source(self, var: Var) -> Var:
        return self._viewed.get(var, var)

    def _sources(self, atoms: Iterable[Atom]) -> list[Var]:
        return [self._source(var) for var in _variables(atoms)]

    def _ties(self) -> Iterator[Var]:
        """Comparisons of two computed floats, such as `y == max(y)`, which must not be repeated.

        Beside a fusion barrier a kernel may run one pass and XLA the other, which rounds otherwise.
        So may a second sum of the same terms.
        """
        computed: set[Var] = set()
        for eqn, work in zip(self.eqns, self._work, strict=True):
            sources = self._sources(eqn.invars)
            compares = eqn.primitive.name in kinds.COMPARISONS and len(sources) == 2
            if compares and computed.issuperset(sources) and _is_float(sources[0].aval):
                yield from eqn.outvars
            if sources and work is not Work.VIEW:
                computed.update(eqn.outvars)

    def _find_barriers(self) -> tuple[set[Var], set[Var]]:
        """The values that reach memory anyway, and those whose last product was a convolution.

        XLA fuses what follows a convolution in layouts of its own, and needs no advice there.
        """
        written: set[Var] = set()
        depth: dict[Var, tuple[int, bool]] = defaultdict(lambda: (0, False))
        for eqn, work in zip(self.eqns, self._work, strict=True):
            operands = self._sources(eqn.invars)
            barriers, convolved = max((depth[var] for var in operands), default=(0, False))
            if work is Work.BARRIER:
                written.update(eqn.outvars)
                name, barriers = eqn.primitive.name, barriers + 1
                convolved &= name not in kinds.MATRIX_PRODUCTS
                convolved |= name == kinds.CONVOLUTION
            # What is used on the far side of a fusion barrier must wait in memory.
            written.update(var for var in operands if depth[var][0] < barriers)
            depth.update(dict.fromkeys(eqn.outvars, (barriers, convolved)))
        return written, {var for var, (_, convolved) in depth.items() if convolved}

    def _invariants(self, invars: Sequence[Var], constants: Sequence[Var]) -> set[Var]:
        """The values that are the same in every step."""
        effectful = (var for eqn in self.eqns if eqn.effects for var in eqn.outvars)
        operations = [(_variables(eqn.invars), eqn.outvars) for eqn in self.eqns]
        varying = dependents(operations, {*invars, *effectful}.difference(constants))
        return {*constants, *(var for eqn in self.eqns for var in eqn.outvars)} - varying


def _sums_over_pairs(
    eqns: Sequence[JaxprEqn], works: Sequence[Work], carries: Sequence[Var]
) -> dict[Var, JaxprEqn]:
    """Short sums that far outgrow the state, as the distances of all pairs of particles do.

    Reading them would cost more than computing them again.
    """
    carried = sum(_bytes(var.aval) for var in carries)
    small = (eqn for eqn, work in zip(eqns, works, strict=True) if work is Work.SMALL)
    sums = {eqn.outvars[0]: eqn for eqn in small if eqn.primitive.name == "reduce_sum"}
    excess = {var: _bytes(var.aval) - _PAIRS_PER_CARRY * carried for var in sums}
    return {var: sums[var] for var, size in excess.items() if isinstance(size, int) and size > 0}


def _variables(atoms: Iterable[Atom]) -> list[Var]:
    return [atom for atom in atoms if isinstance(atom, Var)]


def _is_float(aval: Any) -> bool:
    return bool(jnp.issubdtype(aval.dtype, jnp.floating))


def _bytes(aval: Any) -> Any:
    """An int, or an expression if the shape is symbolic."""
    return math.prod(aval.shape) * aval.dtype.itemsize if hasattr(aval, "dtype") else 0
