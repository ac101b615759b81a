"""Splits a reduction with too few results to fill a GPU. A second plan combines partial results.

Each choice looks ahead to the schedule that `launch/` will give the plan. Sizes count elements,
which are taken to be words.
"""

import itertools
import math
import operator
from collections.abc import Set
from typing import NamedTuple

from jaxfuse.ir.gpu import LARGEST_BLOCK, VECTOR_WORDS, WORD, Gpu
from jaxfuse.planner.graph.nodes import Var
from jaxfuse.planner.rules import Family, family_of
from jaxfuse.planner.rules.reductions import Reduction

SEARCH_DEPTH = 32  # nodes, which keeps planning linear


class _Rows(NamedTuple):
    number: int
    length: int
    loads: int  # of a term. With many, a thread takes fewer terms at a time
    together: int  # results that lie side by side in a row, which likewise means fewer
    reuse: int  # rows that a thread can take as a patch, since they read the same elements


def partials_for(reduction: Reduction, leaves: Set[Var], gpu: Gpu) -> int:
    """How many partial results a reduction needs to fill the GPU; 1 to leave it whole."""
    if not reduction.has_one_pass:
        return 1
    results, order = reduction.node.output.size, _memory_order(reduction.operand)
    if _contiguous_dimension(reduction.operand, order, gpu) in reduction.dims:
        together, loads = _neighbours(reduction, order), sum(x.size > 1 for x in leaves)
        largest = max((leaf.size for leaf in leaves), default=1)
        reuse = min(reduction.operand.size // largest, results // together, gpu.tuning.patch_lanes)
        rows = _Rows(results // together, reduction.length, loads, together, max(reuse, 1))
        return _partials_of_rows(rows, gpu)
    return _partials_of_columns(results, reduction.length, gpu)


def has_ragged_columns(reduction: Reduction, gpu: Gpu) -> bool:
    """Whether blocks that take a few long columns each would share sectors all the way down.

    Reading them so costs little. Writing them costs more than a second pass over the array.
    """
    neighbours = _neighbours(reduction, _memory_order(reduction.operand))
    if neighbours <= gpu.tuning.short_run or reduction.operand.size < gpu.cached_words:
        return False
    # At the most, a thread holds two batches, and a block's columns are half a cache line wide.
    line, thread_holds = gpu.line_bytes // WORD, gpu.tuning.batch.points
    block_holds = gpu.row_block * 2 * thread_holds // (line // 2)
    alignment = line if reduction.length > block_holds else 2
    return reduction.length > thread_holds and neighbours % alignment != 0


def needs_tiles(var: Var, gpu: Gpu) -> bool:
    """Whether a large array has another long dimension innermost than what it is computed from."""
    read = [d for d in _memory_order(var) if var.shape[d] > 1]
    if gpu.memory_us(var.nbytes) < gpu.launch_us / 2 or read[0] == max(read):
        return False
    return min(var.shape[read[0]], var.shape[max(read)]) >= gpu.line_bytes // WORD


def _partials_of_rows(rows: _Rows, gpu: Gpu) -> int:
    """A row that a cluster streams in one iteration is done sooner without a second launch.

    A single row has only a block.
    """
    points = gpu.tuning.streamed_points
    threads = LARGEST_BLOCK * (gpu.largest_cluster if rows.number > 1 else 1)
    stay_whole = _fill_the_gpu(rows, gpu) and not _outgrow_the_cache(rows, gpu)
    if stay_whole or rows.length <= threads * points:
        return 1
    batches = max(math.ceil(rows.loads / gpu.tuning.batch.loads), 1)
    points = max(points // batches // rows.together, 1)
    wanted = max(math.ceil(gpu.wave_blocks * rows.reuse / rows.number), 2)
    return min(math.ceil(rows.length / (gpu.row_block * points)), wanted)


def _fill_the_gpu(rows: _Rows, gpu: Gpu) -> bool:
    """A row has one block, and a last wave may leave most multiprocessors idle.

    That counts where rows reuse their elements, as multiprocessors then set the pace. With no
    cluster to spread a row, it also counts past the L2 cache, where a split reads no more.
    """
    if rows.reuse >= gpu.tuning.paired_reuse:
        return rows.number >= gpu.tuning.wanted_blocks * gpu.multiprocessors
    if gpu.largest_cluster > 1 or rows.number * rows.length <= gpu.cached_words:
        return rows.number >= gpu.filling_blocks
    wave = gpu.multiprocessors * (gpu.resident_threads // LARGEST_BLOCK)
    is_held = rows.length <= gpu.row_block * gpu.tuning.held_points
    return rows.number >= (gpu.filling_blocks if is_held else gpu.tuning.tail_waves * wave)


def _outgrow_the_cache(rows: _Rows, gpu: Gpu) -> bool:
    """Whether a cluster's next sweep would miss the L2 cache. Its barriers then buy nothing."""
    at_once = gpu.multiprocessors // gpu.largest_cluster
    is_swept_by_a_cluster = gpu.largest_cluster > 1 and rows.reuse == 1
    return is_swept_by_a_cluster and at_once * rows.length * WORD > gpu.l2_bytes


def _partials_of_columns(columns: int, length: int, gpu: Gpu) -> int:
    tuning, size = gpu.tuning, columns * length
    filling_threads = gpu.filling_blocks * tuning.block
    iterations = size // (tuning.block * tuning.unroll)  # of a block, which needs at least one
    if (
        length < tuning.short_column
        or iterations < gpu.filling_blocks
        or columns >= filling_threads
        or _is_done_before_a_launch(columns, length, gpu)
    ):
        return 1
    if 4 * columns > filling_threads:  # nearly enough, if their accesses are aligned
        is_enough = length <= tuning.block_column and columns % VECTOR_WORDS == 0
        return 1 if is_enough else tuning.wide_partials
    # Partial results are written and read again, so they should be few and stay in the cache.
    cached, uncached = tuning.rows_per_partial
    by_rows = length // (cached if size <= gpu.cached_words else uncached)
    most = max(min(by_rows, gpu.cached_words // 2 // columns, iterations), 1)
    whole_waves = (n * gpu.multiprocessors for n in (tuning.wanted_blocks, 2, 1))
    return next((blocks for blocks in whole_waves if blocks <= most), most)


def _is_done_before_a_launch(columns: int, length: int, gpu: Gpu) -> bool:
    """Whether the narrowest blocks walk down whole columns in less than a split adds.

    That is taken to be half a launch, since the second halves of several splits share one.
    """
    width = gpu.line_threads  # of such a block, in threads, each of which takes one column
    blocks, ragged = divmod(columns, width)
    rows_at_once = gpu.tuning.block // width * gpu.tuning.unroll
    waits = math.ceil(length / rows_at_once) - 1
    us = max(waits * gpu.cache_miss_us, gpu.memory_us(WORD * columns * length))
    return not ragged and 2 * blocks >= gpu.filling_blocks and us <= gpu.launch_us / 2


def _neighbours(reduction: Reduction, order: list[int]) -> int:
    """How many results have their terms side by side in memory."""
    inner = itertools.takewhile(lambda d: d not in reduction.dims, order)
    return math.prod(reduction.operand.shape[d] for d in inner)


def _contiguous_dimension(var: Var, order: list[int], gpu: Gpu) -> int | None:
    """The innermost, but for short ones that one thread takes whole."""
    together = itertools.accumulate((var.shape[d] for d in order), operator.mul)
    short = gpu.tuning.short_reduced_run
    return next((d for d, n in zip(order, together, strict=True) if n > short), None)


def _memory_order(var: Var) -> list[int]:
    """Its dimensions from the innermost, in the array that it is computed from."""
    dims = list(range(len(var.shape)))
    for _ in range(SEARCH_DEPTH):
        node = var.node
        if node is None or node.refusal is not None:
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
