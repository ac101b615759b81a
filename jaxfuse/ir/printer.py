"""Plans as text, for people to read."""

import numpy as np

from jaxfuse.ir.affine import Affine, Atom, Axis, Division, Position, Quotient
from jaxfuse.ir.plan import Kernel, Plan
from jaxfuse.ir.values import (
    NO_DATA,
    AfterLoop,
    Apply,
    Buffer,
    Carry,
    Computed,
    Const,
    Final,
    Index,
    Load,
    NonNegative,
    Partial,
    Prefix,
    Published,
    Reduce,
    StepStart,
    Store,
    Table,
    Value,
    axes_of,
)


def format_kernel(kernel: Kernel) -> str:
    lines = [f"kernel {kernel.name}"]
    lines += [f"result {j} takes the buffer of operand {i}" for i, j in kernel.aliases.items()]
    number = {buffer: n for n, buffer in enumerate(kernel.inputs)}
    for plan in kernel.plans:
        lines.append(format_plan(plan))
        if len(kernel.plans) > 1:
            lines.append(f"  reads operands {[number[buffer] for buffer in plan.inputs]}")
    return "\n".join(lines)


def format_plan(plan: Plan) -> str:
    return "\n".join(_Printer(plan).lines())


def _number(scalar: np.generic) -> str:
    """The shortest digits that tell it from all others, whatever NumPy's print options are."""
    with np.printoptions(legacy=False):
        return str(scalar)


def _declaration(buffer: Buffer) -> str:
    entries = f" = {' '.join(map(_number, buffer.entries))}" if isinstance(buffer, Table) else ""
    return f"{buffer.dtype.name}{list(buffer.shape)}{entries}"


class _Printer:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.axes: dict[Axis, str] = {axis: f"i{n}" for n, axis in enumerate(plan.lanes)}
        self.axes |= {axis: f"r{n}" for n, axis in enumerate(plan.row)}
        self.axes |= {loop.step: f"t{n}" for n, loop in enumerate(plan.loops)}
        self.buffers = {buffer: f"in{n}" for n, buffer in enumerate(plan.inputs)}
        self.buffers |= {buffer: f"out{n}" for n, buffer in enumerate(plan.outputs)}
        self.buffers |= {buffer: f"local{n}" for n, buffer in enumerate(plan.local_buffers)}
        self.buffers |= {buffer: f"shared{n}" for n, buffer in enumerate(plan.shared_buffers)}
        self.buffers |= {buffer: f"table{n}" for n, buffer in enumerate(plan.tables)}
        carries = [carry for loop in plan.loops for carry in loop.carries]
        values = dict.fromkeys([*plan.values, *carries])
        self.names = {value: f"%{n}" for n, value in enumerate(values)}

    def lines(self) -> list[str]:
        plan, names = self.plan, self.names
        domain = [f"{self.axes[axis]} < {axis.extent}" for axis in (*plan.lanes, *plan.row)]
        lines = [f"plan {', '.join(domain)}".rstrip()]
        if team := plan.team:
            lines.append(f"  team of {team.blocks} block(s), for {team.problems} problem(s)")
            lines += [
                f"  tiles of {tile.owned} along {self.axes[axis]}, with {tile.ghosts} ghost(s)"
                for axis, tile in zip(plan.row, team.tiles)
            ]
        lines += [f"  {name}: {_declaration(buffer)}" for buffer, name in self.buffers.items()]
        for value in plan.values:
            kind = "moment" if value.dtype == NO_DATA else value.dtype.name
            axes = self.listed(value.axes)
            lines.append(f"  {names[value]}: {kind}{{{axes}}} = {self.define(value)}")
        for loop in plan.loops:
            step = loop.step
            limit = f"while {names[loop.condition]}" if loop.condition else f"< {step.extent}"
            inside = f" in {self.axes[step.parent]}" if step.parent else ""
            after = "".join(f" after {names[moment]}" for moment in loop.after)
            limit += " in any lane" * loop.may_overrun
            kind = "phase" if loop.is_phase else "loop"
            lines.append(f"  {kind} {self.axes[step]} {limit}{inside}{after}")
            for carry, init, following in zip(loop.carries, loop.inits, loop.nexts, strict=True):
                lines.append(f"    {names[carry]} = {names[init]}, then {names[following]}")
        return lines + [f"  {self.assignment(store)}" for store in plan.stores]

    def assignment(self, store: Store) -> str:
        stored = self.names[store.value]
        if isinstance(store, Partial):
            split = " ".join(self.axes[axis] for axis in self.plan.split)
            stored = f"partial {store.monoid.op.name} {stored} over {split}"
        elif unseen := store.axes - axes_of(store.position):
            stored += f" at each {self.listed(unseen)}"
        return f"{self.element(store.buffer, store.position)} = {stored}"

    def listed(self, axes: frozenset[Axis]) -> str:
        return " ".join(name for axis, name in self.axes.items() if axis in axes)

    def define(self, value: Value) -> str:
        match value:
            case Const() if value.scalar != value.scalar:
                return f"nan 0x{value.scalar.tobytes()[::-1].hex()}"
            case Const():
                return _number(value.scalar)
            case NonNegative():
                return f"{self.affine(value.affine)} >= 0"
            case Index():
                return self.affine(value.affine)
            case Load():
                after = f" after {self.names[value.after]}" if value.after else ""
                return self.element(value.buffer, value.position) + after
            case Apply():
                return " ".join([value.op.name, *(self.names[a] for a in value.arguments)])
            case Prefix():
                kind, over = "suffix" if value.reverse else "prefix", self.listed(value.over)
                return f"{kind} {value.monoid.op.name} {self.names[value.operand]} over {over}"
            case Reduce():
                over = f" over {self.listed(value.over)}" if self.plan.team else ""
                return f"reduce {value.monoid.op.name} {self.names[value.operand]}{over}"
            case Published():
                return f"publish {'; '.join(map(self.assignment, value.stores))}"
            case Final():
                return f"final {self.names[value.carry]}"
            case AfterLoop():
                return f"end of {self.axes[value.loop.step]}"
            case StepStart():
                return "start of the step"
        assert isinstance(value, Carry)
        return "carry"

    def element(self, buffer: Buffer, position: Position) -> str:
        return f"{self.buffers[buffer]}[{', '.join(map(self.affine, position))}]"

    def affine(self, affine: Affine) -> str:
        return affine.format(self.atom)

    def atom(self, atom: Atom) -> str:
        if isinstance(atom, Division):
            sign = "/" if isinstance(atom, Quotient) else "%"
            return f"(({self.affine(atom.operand)}) {sign} {atom.divisor})"
        if isinstance(atom, Computed):
            return self.names[atom.value]
        assert isinstance(atom, Axis)
        return self.axes[atom]
