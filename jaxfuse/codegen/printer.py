"""Spells statements in CUDA C++, one for one."""

from collections.abc import Iterator

import numpy as np

from jaxfuse.codegen import statements as s
from jaxfuse.codegen.literals import literal
from jaxfuse.codegen.signature import GRID, SCRATCH, SHARED
from jaxfuse.ir.affine import format_sum
from jaxfuse.ir.dtypes import C_TYPES
from jaxfuse.ir.gpu import WARP
from jaxfuse.ir.hierarchy import Scope

_BARRIERS = {
    Scope.WARP: "__syncwarp();",
    Scope.BLOCK: "__syncthreads();",
    Scope.CLUSTER: "jf::cluster_sync();",
    Scope.GRID: f"{GRID}.sync();",
}


def print_body(body: s.Body) -> str:
    return "\n".join(_Printer().block(body))


def _c_type(type_: s.Type) -> str:
    if isinstance(type_, s.Pack):
        return f"jf::Pack<{C_TYPES[type_.dtype]}, {type_.width}>"
    return "auto" if type_ is None else C_TYPES[type_]


class _Printer:
    def __init__(self) -> None:
        self.names: dict[s.Register | s.Array, str] = {}

    def block(self, body: s.Body) -> Iterator[str]:
        return (f"  {line}" for statement in body for line in self.lines(statement))

    def lines(self, statement: s.Statement) -> list[str]:
        text = self.text
        match statement:
            case s.Let(target, value):
                return [f"const {self.declared(target)} = {text(value)};"]
            case s.Declare(target, value):
                return [f"{self.declared(target)} = {text(value)};"]
            case s.Assign(s.Dereference(width=width) as target, value) if width > 1:
                return [f"jf::store({self.address(target)}, {text(value)});"]
            case s.Assign(target, value):
                return [f"{text(target)} = {text(value)};"]
            case s.Allocate():
                return [self.allocation(statement)]
            case s.Intrinsic(function, operands):
                return [f"{function}({', '.join(map(text, operands))});"]
            case s.Barrier(Scope.WARP, converged) if converged < WARP:
                return [f"__syncwarp({_mask(converged)});"]
            case s.Barrier(scope):
                return [_BARRIERS[scope]]
            case s.GhostBarrier():
                return [f"{GRID}.{statement.value}();"]
            case s.Jump():
                return [f"{statement.value};"]
            case s.If():
                return self.branch(statement)
            case s.For():
                return self.loop(statement)
        assert isinstance(statement, s.Forever), "an access has not been given its address"
        return ["while (true) {", *self.block(statement.body), "}"]

    def allocation(self, statement: s.Allocate) -> str:
        array, c_type = statement.array, C_TYPES[statement.array.dtype]
        match statement.home:
            case s.Constants(entries, is_uniform):
                space = "__constant__" if is_uniform else "__device__"
                name = self.named(array, "table")
                listed = ", ".join(map(self.text, entries))
                return f"static {space} const {c_type} {name}[] = {{{listed}}};"
            case s.OwnScratch(block_bytes, offset):
                start = f"jf::own_scratch<{c_type}>({SCRATCH}, {block_bytes}, {offset})"
                return f"{c_type}* const {self.named(array, 'own')} = {start};"
            case s.Shared(offset) | s.GridScratch(offset):
                memory = SHARED if array.is_in_shared_memory else SCRATCH
                start = f"reinterpret_cast<{c_type}*>({memory} + {offset})"
                name = self.named(array, "stash" if array.is_stash else "team")
                return f"{c_type}* const {name} = {start};"
        return f"{c_type} {self.named(array, 'local')}[{array.size}];"

    def branch(self, branch: s.If) -> list[str]:
        condition = self.text(branch.condition)
        head = f"if (__builtin_expect({condition}, 0))" if branch.is_rare else f"if ({condition})"
        body = list(self.block(branch.body))
        if branch.otherwise:
            return [f"{head} {{", *body, "} else {", *self.block(branch.otherwise), "}"]
        if len(body) == 1 and isinstance(branch.body[0], s.Assign | s.Intrinsic | s.Jump):
            return [f"{head} {body[0].strip()}"]
        return [f"{head} {{", *body, "}"]

    def loop(self, loop: s.For) -> list[str]:
        start = f"{self.declared(loop.counter)} = {self.text(loop.start)}"
        reached = self.text(s.Linear((loop.counter,), (loop.scale,)))
        advance = f"{self.text(loop.counter)} += {self.text(loop.stride)}"
        head = f"for ({start}; {reached} < {self.text(loop.stop)}; {advance}) {{"
        pragma = [] if loop.unroll is None else [f"#pragma unroll {loop.unroll}"]
        return [*pragma, head, *self.block(loop.body), "}"]

    def named(self, target: s.Register | s.Array, prefix: str) -> str:
        return self.names.setdefault(target, f"{prefix}{len(self.names) + 1}")

    def declared(self, register: s.Register) -> str:
        return f"{_c_type(register.type)} {self.named(register, register.prefix)}"

    def address(self, place: s.Dereference) -> str:
        return self.text(s.Linear(place.operands, (1,), place.offset))

    def text(self, operand: s.Operand) -> str:
        match operand:
            case s.Symbol(given_as=str(name)) | s.Array(parameter=str(name)):
                return name
            case s.Register() | s.Array():
                return self.names[operand]
            case s.Literal(dtype, bits):
                return literal(np.frombuffer(bits, dtype))
            case s.Zero(type_):
                return f"{_c_type(type_)}{{}}"
        return self.expression(operand, list(map(self.text, operand.operands)))

    def expression(self, node: s.Expression, operands: list[str]) -> str:
        match node:
            case s.Call(op=op) if len(operands) > op.arity:
                assert op.fast_path
                return op.fast_path.format(*operands, T=C_TYPES[node.dtype], ok=operands[-1])
            case s.Call():
                return node.op.cuda.format(*operands, T=C_TYPES[node.dtype])
            case s.Member():
                return f"{operands[0]}[{node.number}]"
            case s.Linear():
                return format_sum(zip(node.coefficients, operands, strict=True), node.offset)
            case s.Dereference(width=1):
                return f"{operands[0]}[{node.offset}]"
            case s.Dereference():
                return f"jf::load<{node.width}>({self.address(node)})"
            case s.Packed():
                return f"jf::pack({', '.join(operands)})"
            case s.Cast():
                return f"{C_TYPES[node.dtype]}({operands[0]})"
            case s.Divide():
                return f"{operands[0]} {'%' if node.is_remainder else '/'} {node.divisor}"
            case s.Opaque():
                return f"jf::ptx::opaque({operands[0]})"
            case s.Compare():
                return f"{operands[0]} {'<=' if node.is_upper else '>='} {node.bound}"
            case s.Logical(kind=s.Logical.Kind.NOT):
                return f"!{operands[0]}"
            case s.Logical():
                return (" && " if node.kind is s.Logical.Kind.ALL else " || ").join(operands)
            case s.Choice():
                return "{} ? {} : {}".format(*operands)
        assert isinstance(node, s.Exchange), "an index has not been spelled out"
        return _exchange(node, ", ".join(operands))


def _mask(threads: int) -> str:
    return f"jf::team_mask<{threads}>()"


def _exchange(node: s.Exchange, value: str) -> str:
    c_type = C_TYPES[node.dtype]
    combine = f"[]({c_type} a, {c_type} b) {{ return {node.op.cuda.format('a', 'b', T=c_type)}; }}"
    peers = node.peers
    span, is_part_of_warp = peers.stride * peers.threads, peers.converged < WARP
    mask = _mask(peers.converged) if is_part_of_warp else "~0u"
    if isinstance(node, s.PrefixExchange):
        function = f"jf::prefix<{peers.stride}, {span}, {str(node.reverse).lower()}>"
        return f"{function}({value}, {combine}, {mask})"
    if is_part_of_warp:
        return f"jf::butterfly<{peers.stride}, {span}>({value}, {combine}, {mask})"
    if peers.cluster > 1:
        function = f"jf::across_cluster<{peers.cluster}, {peers.block}, {peers.site}>"
    else:
        function = f"jf::across_threads<{peers.threads}, {peers.stride}, {peers.block}>"
    return f"{function}({value}, {combine})"
