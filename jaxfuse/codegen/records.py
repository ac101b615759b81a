"""Writes stores through shared memory, where each thread has a record of an array to itself."""

from jaxfuse.codegen.accesses import Access, Element
from jaxfuse.codegen.thread import Thread
from jaxfuse.ir.plan import Buffer
from jaxfuse.launch.traffic import LARGEST_RECORD, MERGED_SPAN


def write_staged(thread: Thread, values: dict[Element, str]) -> None:
    """Only the last block can have threads that have left, and it stores directly."""
    lanes, writer = thread.lanes, thread.writer
    by_buffer: dict[Buffer, dict[Element, str]] = {}
    for element, name in values.items():
        by_buffer.setdefault(element.buffer, {})[element] = name
    full = writer.guards([lanes.extent - (lanes.block + 1) * lanes.spread.threads])
    for buffer, own in by_buffer.items():
        start = (lanes.flat[0] * len(own)).recombined()
        fields = [own.get(Element(buffer, start + k, frozenset())) for k in range(len(own))]
        size = len(own) * buffer.dtype.itemsize
        if full is None or None in fields or not MERGED_SPAN < size <= LARGEST_RECORD:
            thread.write(own)
            continue
        address = thread.memory.address(Access(buffer, start, 1, {}))
        staged = f"jf::store_record({', '.join([address, *filter(None, fields)])});"
        writer.line_if(writer.condition(full), staged)
        if full:
            with writer.block("else"):
                thread.write(own)
