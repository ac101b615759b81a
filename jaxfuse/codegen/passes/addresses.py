"""Spells indices, guards and accesses in plain arithmetic, branches and dereferences.

The part of an index that varies gets a register of its own, and its constant stays apart. A
thread's points differ mostly in the constants, so CSE then leaves them one pointer and one test.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from jaxfuse.codegen import statements as s
from jaxfuse.codegen.guards import Guards, guards_for
from jaxfuse.ir.affine import Affine, Atom, Division, Remainder
from jaxfuse.ir.dtypes import BOOL, U32, U64
from jaxfuse.ir.hierarchy import Scope


def spell_addresses(body: s.Body, index_type: np.dtype, cluster: int = 1) -> s.Body:
    speller = _Speller(index_type, cluster)
    for statement in body:
        speller.statement(statement)
    return speller.body


class _Speller:
    def __init__(self, index_type: np.dtype, cluster: int) -> None:
        self.index_type, self.cluster = index_type, cluster
        self.body: list[s.Statement] = []

    def statement(self, statement: s.Statement) -> None:
        match statement:
            case s.Let(target, s.Holds(guards=guards)):
                self.body.append(s.Let(target, self.tests(guards)))
            case s.Let(target, value):
                self.body.append(s.Let(target, self.operand(value)))
            case s.Load(target, access):
                self.body.append(s.Let(target, self.loaded(access)))
            case s.Store(access, values, staged=True):
                self.body.append(s.Intrinsic("jf::store_record", (self.address(access), *values)))
            case s.Store(access, values):
                self.store(access, values)
            case s.Prefetch(access):
                condition = self.condition(_of_all(access))
                self.add_if(condition, s.Intrinsic("jf::ptx::prefetch", (self.address(access),)))
            case s.Discard():
                pass
            case s.If():
                self.nested(replace(statement, condition=self.operand(statement.condition)))
            case s.For(start=start, stop=stop, stride=stride):
                start, stop, stride = map(self.operand, (start, stop, stride))
                self.nested(replace(statement, start=start, stop=stop, stride=stride))
            case _:
                self.nested(statement)

    def nested(self, statement: s.Statement) -> None:
        spell = partial(spell_addresses, index_type=self.index_type, cluster=self.cluster)
        self.body.append(s.with_bodies(statement, spell))

    def let(self, type_: s.Type, value: s.Operand, prefix: str) -> s.Register:
        register = s.Register(type_, prefix)
        self.body.append(s.Let(register, value))
        return register

    def add_if(self, condition: s.Operand, statement: s.Statement) -> None:
        self.body.append(statement if condition == s.TRUE else s.If(condition, [statement]))

    # ---- Indices ----

    def operand(self, operand: s.Operand) -> s.Operand:
        match operand:
            case s.IndexOf(affine=affine):
                return self.index(affine)
            case s.Holds(guards=guards):
                return self.condition(guards)
            case s.Cast() | s.Logical() | s.Choice():
                return replace(operand, operands=tuple(map(self.operand, operand.operands)))
        return operand

    def index(self, affine: Affine) -> s.Linear:
        varying = (self.varying(affine),) if affine.terms else ()
        return s.Linear(varying, (1,) * len(varying), affine.offset)

    def varying(self, affine: Affine) -> s.Operand:
        atoms, coefficients = tuple(map(self.atom, affine.terms)), tuple(affine.terms.values())
        if coefficients == (1,):
            return atoms[0]
        return self.let(self.index_type, s.Linear(atoms, coefficients), "i")

    def atom(self, atom: Atom) -> s.Operand:
        if isinstance(atom, s.Symbol):
            return atom
        assert isinstance(atom, Division)
        unsigned = U32 if max(atom.operand.hi, atom.divisor) < 1 << 32 else U64
        dividend = s.Cast((self.index(atom.operand),), unsigned)
        division = s.Divide((dividend,), atom.divisor, isinstance(atom, Remainder))
        return self.let(self.index_type, division, "i")

    def condition(self, guards: Guards | None) -> s.Operand:
        tests = s.FALSE if guards is None else self.tests(guards)
        return tests if isinstance(tests, s.Literal) else self.let(BOOL, tests, "in")

    def tests(self, guards: Guards) -> s.Operand:
        tests = []
        for guard in guards:
            if guard.is_constant and guard.offset < 0:
                return s.FALSE
            if guard.terms and next(iter(guard.terms.values())) < 0:
                tests.append(s.Compare((self.varying(-guard),), guard.offset, is_upper=True))
            elif guard.terms:
                tests.append(s.Compare((self.varying(guard),), -guard.offset, is_upper=False))
        return s.Logical(tuple(tests), s.Logical.Kind.ALL) if tests else s.TRUE

    # ---- Accesses. A wide one whose elements differ in their guards falls apart at the edges. ----

    def place(self, access: s.Access) -> s.Dereference:
        array, start = access.array, access.start * access.array.stride
        if start.is_constant:
            return s.Dereference((array,), start.offset, access.width)
        index, offset = self.varying(start), start.offset
        if array.is_rewritten and _may_run_backwards(start):
            # NVRTC 13 takes a negative factor for a large positive one when it asks whether two
            # accesses meet, and then moves loads past the stores that they read. Hiding an index
            # can slow a kernel, so it is done only where order matters.
            index = self.let(self.index_type, s.Opaque((index,)), "i")
        if array.is_private:
            # The compiler knows this array's bounds, so no pointer may pass them.
            index, offset = self.let(self.index_type, s.Linear((index,), (1,), offset), "i"), 0
        pointer = self.let(None, s.Linear((array, index), (1, 1)), "p")
        return s.Dereference((pointer,), offset, access.width)

    def address(self, access: s.Access) -> s.Operand:
        place = self.place(access)
        return s.Linear(place.operands, (1,), place.offset)

    def loaded(self, access: s.Access) -> s.Operand:
        whole = self.place(access)
        condition, zero = self.condition(_of_all(access)), s.Zero(access.array.dtype)
        if condition == s.TRUE:
            return whole
        if _has_one_guard(access):
            return s.Choice((condition, whole, s.Zero(access.type)))
        pieces = (
            zero if guards is None else s.Choice((self.condition(guards), _one(whole, k), zero))
            for k, guards in enumerate(access.guards)
        )
        return s.Choice((condition, whole, s.Packed(tuple(pieces))))

    def store(self, access: s.Access, values: tuple[s.Operand, ...]) -> None:
        whole = self.place(access)
        at_once = self.written(
            access.array, whole, s.Packed(values) if access.width > 1 else values[0]
        )
        condition = self.condition(_of_all(access))
        if _has_one_guard(access):
            self.add_if(condition, at_once)
            return
        apart = _Speller(self.index_type, self.cluster)
        for k, (guards, value) in enumerate(zip(access.guards, values, strict=True)):
            apart.add_if(apart.condition(guards), self.written(access.array, _one(whole, k), value))
        self.body.append(s.If(condition, [at_once], apart.body))

    def written(self, array: s.Array, place: s.Dereference, value: s.Operand) -> s.Statement:
        if not array.is_in_shared_memory or array.shared_by is not Scope.CLUSTER:
            return s.Assign(place, value)
        address = s.Linear(place.operands, (1,), place.offset)
        return s.Intrinsic(f"jf::store_in_cluster<{self.cluster}>", (address, value))


def _may_run_backwards(index: Affine) -> bool:
    return any(
        coefficient < 0 or (isinstance(atom, s.Symbol) and atom.is_data)
        for part in index.parts()
        for atom, coefficient in part.terms.items()
    )


def _of_all(access: s.Access) -> Guards | None:
    """The guards under which all of an access's elements are touched."""
    touched = [guards for guards in access.guards if guards is not None]
    if len(set(touched)) == 1:
        return touched[0]
    return guards_for(check for guards in touched for check in guards) if touched else None


def _has_one_guard(access: s.Access) -> bool:
    return len(set(access.guards) - {None}) <= 1


def _one(whole: s.Dereference, k: int) -> s.Dereference:
    return s.Dereference(whole.operands, whole.offset + k, 1)
