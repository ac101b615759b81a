"""Splits a reduction with too few results to fill a GPU into parts, which a second plan finishes.

The numbers are an H100's. The same plan serves every GPU.
"""

import itertools
import math
import operator

from jaxfuse.ir.gpu import H100
from jaxfuse.planner.graph import Var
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

SHORT_RUN = 16  # elements that one thread takes whole
SEARCH_DEPTH = 32  # nodes, which keeps planning linear


def parts_for(reduction: Reduction) -> int:
    """Into how many parts to split a reduction so that it fills a GPU; 1 to leave it whole."""
    if not reduction.has_one_pass:
        return 1
    along_memory = _contiguous_dimension(reduction.operand) in reduction.dims
    split = _parts_of_rows if along_memory else _parts_of_columns
    return split(reduction.operand.size // reduction.length, reduction.length)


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


def _contiguous_dimension(var: Var) -> int | None:
    """The dimension along which what `var` is computed from lies together in memory.

    Short dimensions inside it do not count, as one thread takes them whole.
    """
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
    together = itertools.accumulate(var.shape[::-1], operator.mul)
    return next((d for d, n in zip(dims[::-1], together, strict=True) if n > SHORT_RUN), None)
