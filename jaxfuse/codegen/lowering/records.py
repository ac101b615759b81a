"""Stores through shared memory, where each thread has a record of an array to itself."""

from collections.abc import Sequence

from jaxfuse.codegen import statements as s
from jaxfuse.codegen.guards import ALWAYS
from jaxfuse.codegen.lowering.builder import holds
from jaxfuse.codegen.lowering.thread import Thread
from jaxfuse.launch.traffic import LARGEST_RECORD, MERGED_SPAN


def emit_staged(thread: Thread, stores: Sequence[s.Store]) -> None:
    """Only the last block can have threads that have left, and it stores directly."""
    lanes, builder = thread.lanes, thread.builder
    by_array: dict[s.Array, dict[s.Access, s.Store]] = {}
    for store in stores:
        by_array.setdefault(store.access.array, {})[store.access] = store
    full = builder.guards([lanes.extent - (lanes.block + 1) * lanes.spread.threads])
    for array, own in by_array.items():
        start = (lanes.flat[0] * len(own)).recombined()
        fields = [s.Access(array, start + k, (ALWAYS,)) for k in range(len(own))]
        size, direct = len(own) * array.dtype.itemsize, list(own.values())
        if full is None or set(fields) != set(own) or not MERGED_SPAN < size <= LARGEST_RECORD:
            builder.body += direct
            continue
        record = s.Access(array, start, (ALWAYS,) * len(fields))
        staged = s.Store(record, tuple(own[field].values[0] for field in fields), staged=True)
        builder.add(s.If(holds(full), [staged], direct) if full else staged)
