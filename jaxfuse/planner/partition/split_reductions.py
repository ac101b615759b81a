"""Splits a reduction with too few results to fill a GPU into parts, which a second plan finishes.

The numbers are an H100's. The same plan serves every GPU.
"""

import itertools
import math
import operator

from jaxfuse.ir.gpu import H100, SHORT_LANE_RUN, SHORT_ROW_RUN
from jaxfuse.planner.graph.nodes import Var
from jaxfuse.planner.rules import Family, family_of
from jaxfuse.planner.rules.reductions import Reduction

WANTED_BLOCKS = 8 * H100.multiprocessors
ENOUGH_ROWS = 128  # to fill the GPU with a block each
LONE_ROW, CLUSTER_ROW = 1 << 14, 1 << 17  # the longest that are done sooner without a second launch
ROW_PART = 8192  # elements, at least

MANY_COLUMNS, ENOUGH_COLUMNS = 1 << 13, 1 << 15  # nearly to fill the GPU, and to fill it
SHORT_COLUMN, BLOCK_COLUMN = 256, 4096  # lengths that a few threads, and that a block, take whole
SMALL_ARRAY, CACHED_ARRAY = 1 << 18, 1 << 22  # elements
COLUMNS_PART, PARTS_SIZE = 2048, 1 << 21  # the least that a part reads, and the most that all write
THREAD_COLUMN, HELD_COLUMN = 32, 2048  # lengths that a thread, and a block, can keep in registers

SEARCH_DEPTH = 32  # nodes, which keeps planning linear


def partials_for(reduction: Reduction) -> int:
    """Into how many parts to split a reduction so that it fills a GPU; 1 to leave it whole."""
    if not reduction.has_one_pass:
        return 1
    results, order = reduction.node.output.size, _memory_order(reduction.operand)
    if _contiguous_dimension(reduction.operand, order) in reduction.dims:
        return _parts_of_rows(results // _neighbours(reduction, order), reduction.length)
    return _parts_of_columns(results, reduction.length)


def has_ragged_columns(reduction: Reduction) -> bool:
    """Whether blocks that take a few long columns each would share sectors all the way down.

    Reading them so costs little. Writing them costs more than a second pass over the array.
    """
    neighbours = _neighbours(reduction, _memory_order(reduction.operand))
    if neighbours <= SHORT_LANE_RUN or reduction.operand.size < CACHED_ARRAY:
        return False
    alignment = 32 if reduction.length > HELD_COLUMN else 2
    return reduction.length > THREAD_COLUMN and neighbours % alignment != 0


def _parts_of_rows(rows: int, length: int) -> int:
    if rows >= ENOUGH_ROWS or length <= (LONE_ROW if rows == 1 else CLUSTER_ROW):
        return 1
    return min(math.ceil(length / ROW_PART), math.ceil(WANTED_BLOCKS / rows))


def _parts_of_columns(columns: int, length: int) -> int:
    size = columns * length
    if length < SHORT_COLUMN or size < SMALL_ARRAY or columns >= ENOUGH_COLUMNS:
        return 1
    if columns > MANY_COLUMNS:
        return 1 if length <= BLOCK_COLUMN and columns % 4 == 0 else 8
    # The parts are written and read again, which matters once they no longer stay in the cache.
    rows_a_part = 4 if size <= CACHED_ARRAY else 16
    parts = max(min(PARTS_SIZE // columns, length // rows_a_part, size // COLUMNS_PART), 1)
    whole_waves = (n * H100.multiprocessors for n in (4, 2, 1))
    return next((wave for wave in whole_waves if wave <= parts), parts)


def _neighbours(reduction: Reduction, order: list[int]) -> int:
    """How many results have their terms side by side in memory."""
    inner = itertools.takewhile(lambda d: d not in reduction.dims, order)
    return math.prod(reduction.operand.shape[d] for d in inner)


def _contiguous_dimension(var: Var, order: list[int]) -> int | None:
    """The innermost, but for short ones that one thread takes whole."""
    together = itertools.accumulate((var.shape[d] for d in order), operator.mul)
    return next((d for d, n in zip(order, together, strict=True) if n > SHORT_ROW_RUN), None)


def _memory_order(var: Var) -> list[int]:
    """Its dimensions from the innermost, in the array that it is computed from."""
    dims = list(range(len(var.shape)))
    for _ in range(SEARCH_DEPTH):
        node = var.node
        if node is None or node.reason is not None:
            break
        if node.kind == "transpose":
            dims = [d for _, d in sorted(zip(node.params["permutation"], dims, strict=True))]
            var = node.inputs[0]
        elif family_of(node) is Family.ARITHMETIC and (
            alike := [source for source in node.inputs if source.shape == var.shape]
        ):
            var = alike[0]
        else:
            break
    return dims[::-1]
