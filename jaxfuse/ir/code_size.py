"""How much code a plan gives NVRTC, whose time grows faster than the code does.

The unit is one addition of float32. `Value.cost` is no such measure: it counts the instructions
that run, for float32, and leaves out rare branches, index arithmetic and stores. The weights here
were fitted to the compile times of long chains of one op.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterable
from functools import lru_cache

import numpy as np

from jaxfuse.ir.affine import Affine, Axis, Division, atoms_in, flatten
from jaxfuse.ir.dtypes import BF16, E4M3, E5M2, F16, F64, kind
from jaxfuse.ir.gpu import Gpu
from jaxfuse.ir.keys import plan_key
from jaxfuse.ir.ops import Op
from jaxfuse.ir.plan import Plan, once_per_plan
from jaxfuse.ir.sweeps import sweeps
from jaxfuse.ir.values import Apply, Const, Load, Partial, Reduce, Store, Value, extent_of

_PROLOGUE = 20  # a plan's parameters and coordinates
ACCESS_SIZE = 2  # a load or a store, with its address
_INDEX_STEP = 5  # a guard, which becomes a branch, or a division in an index
_EXCHANGE = 20  # the shuffles and barriers that combine one total across threads
_ROUNDING = {F16: 2, BF16: 2, E4M3: 5, E5M2: 5}  # to and from float32, for each op


def value_size(value: Value) -> int:
    """Of one copy. That of a reduction is what each of its terms adds."""
    if isinstance(value, Apply):
        return op_size(value.op, value.dtype, *(argument.dtype for argument in value.arguments))
    if isinstance(value, Load):
        return ACCESS_SIZE + _INDEX_STEP * len(value.guards) + _index_size([value.offset])
    return value.cost + _index_size(value.affines)


@lru_cache(maxsize=1024)
def op_size(op: Op, *dtypes: np.dtype) -> int:
    """`dtypes` are those of its operands and its result."""
    kinds = set(map(kind, dtypes))
    if "complex" in kinds:  # a function is several real ones, with branches for the special cases
        return op.cost * (10 if op.cost > 1 or op.name == "abs" else 2)
    if not kinds & {"float", "bool"}:  # the optimizer is quadratic in a chain of integer ops
        return op.cost + 3
    size = op.cost
    if op.name == "tan":  # the only one whose reduction of huge angles is inlined
        size *= 3
    elif F64 in dtypes:
        size *= 2
    elif op.fast_path and any(dtype in op.fast_dtypes for dtype in dtypes):
        size += size // 2  # the branch to the slow path, and its call
    return size + max(_ROUNDING.get(dtype, 0) for dtype in dtypes)


def _index_size(affines: Iterable[Affine]) -> int:
    return _INDEX_STEP * len({atom for atom in atoms_in(affines) if isinstance(atom, Division)})


class CodeSize:
    """A plan's code by the axes that it varies over. It is copied for each point along them."""

    def __init__(self, plan: Plan) -> None:
        self._held: Counter[frozenset[Axis]] = Counter({frozenset(): _PROLOGUE})
        for value in plan.values:
            if isinstance(value, Reduce):
                self._add_total(value.axes, value.operand.axes.union(plan.row))
            else:
                self._held[value.axes] += value_size(value)
        for store in plan.stores:
            self._held[store.axes] += ACCESS_SIZE + _index_size(store.affines)
            if isinstance(store, Partial):
                self._add_total(store.axes, store.axes.union(plan.split))
        self._streamed = self._streamed_sizes(plan) if plan.row else self._held

    def _add_total(self, axes: frozenset[Axis], term_axes: frozenset[Axis]) -> None:
        self._held[axes] += _EXCHANGE
        self._held[term_axes] += 1

    def _streamed_sizes(self, plan: Plan) -> Counter[frozenset[Axis]]:
        """Each sweep computes again what it needs, and has a second copy for the row's two ends."""
        sizes = self._held.copy()
        for value, count in Counter(value for sweep in sweeps(plan) for value in sweep).items():
            sizes[value.axes] += (count - 1) * value_size(value)
        return Counter({a: n if a.isdisjoint(plan.row) else 2 * n for a, n in sizes.items()})

    def unrolled(self, points: dict[frozenset[Axis], int], streamed: bool = False) -> int:
        """Where a thread takes so many points of each set of axes. `streamed`: not all the row."""
        return sum(
            size * math.prod(n for unrolled, n in points.items() if unrolled & axes)
            for axes, size in (self._streamed if streamed else self._held).items()
        )


code_size = once_per_plan(CodeSize)


def least_code_size(plan: Plan, gpu: Gpu) -> int:
    """What `launch/` can bring a plan without loops down to, in any launch.

    A thread then takes one point at a time, or as few as let a block hold the row.
    """
    size, points = code_size(plan), math.ceil(extent_of(plan.row) / gpu.tuning.block)
    held, streamed = size.unrolled({frozenset(plan.row): points}), size.unrolled({}, streamed=True)
    if plan.splits_lanes:  # a thread keeps a sum for each of its columns
        return held
    return min(held, streamed) if points <= gpu.tuning.batch.points else streamed


@once_per_plan
def code_key(plan: Plan) -> Hashable:
    """Equal for plans that share their code in a launch, as those for a tree's leaves do."""
    if not _is_flat(plan):
        return plan_key(plan)
    numbers = {value: number for number, value in enumerate(plan.values)}
    nodes: tuple[Value | Store, ...] = (*plan.values, *plan.stores)
    return tuple((_without_shape(node), *(numbers[v] for v in node.operands)) for node in nodes)


def _is_flat(plan: Plan) -> bool:
    """Whether it walks whole arrays in order. Its code then takes their size as a parameter."""
    axes = (*plan.lanes, *plan.row)
    in_order = flatten(tuple(map(Affine.of, axes)), tuple(axis.extent for axis in axes))
    one_spread = not (plan.lanes and plan.row) and not plan.loops
    return one_spread and all(a == in_order or a.is_constant for a in plan.affines)


def _without_shape(node: Value | Store) -> Hashable:
    """All that tells a node of a flat plan from another, but for its operands."""
    dtype = node.buffer.dtype if isinstance(node, Store) else node.dtype
    what: Hashable
    match node:
        case Const():
            what = node.scalar.tobytes()
        case Apply():
            what = node.op
        case Reduce() | Partial():
            what = node.monoid.op
        case _:
            what = tuple(affine.offset for affine in node.affines)
    return type(node).__name__, dtype, bool(node.axes), what
