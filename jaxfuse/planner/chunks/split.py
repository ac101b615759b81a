"""Cuts a scan into chunks, maps the loops of its passes, and weighs them against the whole scan."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from jaxfuse.ir.gpu import WORD, Gpu
from jaxfuse.ir.powers import power_above
from jaxfuse.ir.values import extent_of
from jaxfuse.planner import limits
from jaxfuse.planner.analyse.affinity import Recurrence, System, recurrence_of
from jaxfuse.planner.analyse.facts import analyse
from jaxfuse.planner.chunks.indexed import stream_indexed
from jaxfuse.planner.chunks.passes import Chunking, in_chunks
from jaxfuse.planner.chunks.steps import can_retrace
from jaxfuse.planner.graph import kinds, verifier
from jaxfuse.planner.graph.loops import LoopNode
from jaxfuse.planner.graph.nodes import Node, Var
from jaxfuse.planner.mapping.mapping import MappedLoop, TimeSplit
from jaxfuse.planner.mapping.rank import Option
from jaxfuse.planner.mapping.search import Search
from jaxfuse.planner.read.inline import Inliner, Notes
from jaxfuse.planner.read.loops import add_loop
from jaxfuse.planner.rewrite.rewriter import Rewriter, Version
from jaxfuse.planner.rewrite.widening import wide_dtype
from jaxfuse.planner.setting import Target

_MOST_LEVELS = 6  # of the scan of the chunks


@dataclass(frozen=True)
class _Split:
    version: Version
    us: float


def split_over_time(
    listed: Sequence[Option], xla_us: float, notes: Notes, target: Target
) -> Version | None:
    """The fastest split of a version of a loop, if it beats every way to run the loop whole."""
    if target.may_fall_back:  # XLA would run each pass a step at a time
        return None
    gpu = target.gpu
    whole_us = min([xla_us, *(_time(option, gpu) for option in listed)])
    # This bound spares most loops the analysis.
    hopeful = (x for x in _candidates(listed) if pays(x.streaming_us + x.moved_us, whole_us, gpu))
    splits = filter(None, (_split(option, whole_us, xla_us, notes, gpu) for option in hopeful))
    best = min(splits, key=lambda split: split.us, default=None)
    if best is None or not pays(best.us, whole_us, gpu):
        return None
    # With that many lanes one kernel is near enough, and keeps the serial loop's own rounding.
    is_wide = min(extent_of(x.phased.mapping.lanes) for x in listed) >= gpu.tuning.split_lanes
    return None if is_wide and whole_us - best.us < gpu.tuning.split_gain_us else best.version


def pays(split_us: float, whole_us: float, gpu: Gpu) -> bool:
    return max(split_us, gpu.tuning.hidden_us) < whole_us


def _candidates(listed: Iterable[Option]) -> Iterator[Option]:
    """The best option of each version that has one loop, which is a plain scan."""
    best = {x.version.loop: x for x in sorted(listed, key=lambda option: -option.price)}
    for loop, option in best.items():
        nodes = (*option.version.nodes, *loop.body)
        is_alone = sum(isinstance(node, LoopNode) for node in nodes) == 1
        if is_alone and loop.control.length and can_retrace(loop):
            yield option


def _split(option: Option, whole_us: float, xla_us: float, notes: Notes, gpu: Gpu) -> _Split | None:
    version = option.version.rewritten(notes, stream_indexed)
    loop, lanes = version.loop, extent_of(option.phased.mapping.lanes)
    if not (recurrence := recurrence_of(loop)):
        return None
    if not (chunking := chunking_for(loop, recurrence, lanes, gpu)):
        return None
    version = version.rewritten(notes, partial(_rewrite, recurrence, chunking))
    note = TimeSplit(loop.control.length or 0, chunking.length, whole_us)
    split = _mapped(version, note, xla_us, gpu)
    return split and replace(split, us=split.us + option.moved_us)


def _time(option: Option, gpu: Gpu) -> float:
    """Its price, or if that is more, what one thread waits for its `xs`."""
    waiting_us = option.phased.work.streamed * gpu.streamed_word_us + option.moved_us
    return gpu.tuning.pass_us + max(option.price, waiting_us)


def chunking_for(loop: LoopNode, recurrence: Recurrence, lanes: int, gpu: Gpu) -> Chunking | None:
    """As many chunks as fill the GPU, and as take little memory beside the `xs` and `ys`."""
    steps, tuning, systems = loop.control.length or 0, gpu.tuning, recurrence.systems
    lanes = max([lanes, *(math.prod(system.lanes) for system in systems)])
    streamed = sum(var.nbytes for var in {*loop.xs.values(), *(y.whole for y in loop.ys)})
    kept = sum(2 * _map_bytes(system) * math.prod(system.lanes) for system in systems)
    kept += sum(carry.current.nbytes for carry in loop.carries)
    room = max(limits.LEAN_MEMORY * streamed, limits.SPARE_CHUNK_BYTES)
    most = min(tuning.chunk_occupancy * gpu.filling_blocks / lanes, room / kept)
    length = max(power_above(steps / most), tuning.shortest_chunk)
    if 2 * length > steps:
        return None
    step_us = max(map(_map_bytes, systems), default=0) / WORD * gpu.streamed_word_us
    fan_ins = {
        levels: power_above((steps / length) ** (1 / levels))
        for levels in range(1, _MOST_LEVELS + 1)
    }
    levels = min(fan_ins, key=lambda n: n * (tuning.pass_us + fan_ins[n] * step_us))
    return Chunking(length, fan_ins[levels])


def _map_bytes(system: System) -> int:
    """In one lane: a matrix, an offset, and two peaks or a drift."""
    return (system.order * (system.order + 1) + 2) * wide_dtype(system.dtype).itemsize


class _Reader(Inliner):
    def add(self, node: Node) -> Sequence[Var]:
        return add_loop(self, node) if node.kind in kinds.LOOPS else super().add(node)


def _rewrite(recurrence: Recurrence, chunking: Chunking, scope: Rewriter, loop: LoopNode) -> None:
    reader = _Reader(scope.notes)
    outputs = reader.call(loop.eqn, partial(in_chunks, loop, recurrence, chunking), loop.inputs)
    verifier.check("in_chunks", verifier.faults_in(reader.nodes, outputs, loop.inputs))
    scope.nodes += reader.nodes
    scope.replaced.update(zip(loop.outputs, outputs, strict=True))


def _mapped(version: Version, note: TimeSplit, xla_us: float, gpu: Gpu) -> _Split | None:
    """None if a pass has no kernel, as where `vmap` has made something of a step that has none."""
    nodes, us = list(version.nodes), 0.0
    for number, loop in enumerate(nodes):
        if not isinstance(loop, LoopNode):
            continue
        if any(node.refusal for node in loop.operations()):
            return None
        is_run = loop.control.length is not None  # the while loop nearly always has no step
        alone = Version((loop,), loop, ())
        listed = list(Search(gpu).options(alone, analyse(loop), has_teams=is_run))
        best = min(listed, key=lambda option: option.price)
        if math.isinf(best.price):
            return None
        mapped = best.mapped(listed, xla_us).loop
        assert isinstance(mapped, MappedLoop)
        nodes[number] = replace(mapped, ranking=replace(mapped.ranking, split=note))
        us += _time(best, gpu) if is_run else gpu.tuning.pass_us
    return _Split(replace(version, nodes=tuple(nodes)), us)
