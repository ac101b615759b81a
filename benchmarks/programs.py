"""What a compiled program launches, and how much memory it takes."""

import collections
import math
import re
import tempfile
from pathlib import Path

import jax

LARGE_BYTES = 1 << 17

_COMPUTATION = re.compile(r"^(?:ENTRY )?%?([\w.-]+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"\s*(?:ROOT )?%?([\w.-]+) = (.*?) ([a-z][\w-]*)\((.*?)\)(.*)")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_NO_KERNEL = {
    *("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"),
    *("call", "while", "conditional", "after-all", "add-dependency"),
}


def count_kernels(text):
    """jaxfuse's launches in the compiled `text`."""
    return text.count('custom_call_target="jaxfuse')


def count_loops(text):
    """The loops in the compiled `text` that XLA runs, less those that it would after an error."""
    return sum("jaxfuse_recheck" not in line for line in re.findall(r" while\(.*", text))


def has_callbacks(text):
    return bool(re.search(r'custom_call_target="xla_\w*python\w*callback', text))


def large_xla_kernels(text):
    """Counts, by description, XLA's kernels and copies that read or write a large array."""
    fused = set(re.findall(r" fusion\(.*?calls=%?([\w.-]+)", text))
    found = collections.Counter()
    for computation, body in _COMPUTATION.findall(text):
        if computation in fused:
            continue
        sizes = {}
        for match in filter(None, map(_INSTRUCTION.match, body.splitlines())):
            name, result, opcode, operands, attributes = match.groups()
            sizes[name] = _largest_array(result)
            if opcode in _NO_KERNEL or count_kernels(attributes):
                continue
            touched = [sizes.get(word, 0) for word in (name, *re.findall(r"[\w.-]+", operands))]
            if max(touched) >= LARGE_BYTES:
                kind = re.sub(r"[.\d]+$", "", name)
                found[f"{kind} {re.sub(r'[{].*?[}]', '', result)[:60]}"] += 1
    return dict(found)


def peak_bytes(compiled):
    """Arguments, results and temporaries, with donated buffers counted once."""
    memory = compiled.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    return held - memory.alias_size_in_bytes


def profile(batch, calls, top=25):
    """(kernel, launches a call, microseconds a call) from JAX's profiler, the costliest first."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    options.enable_hlo_proto = False
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            batch(calls)
        traces = [
            jax.profiler.ProfileData.from_file(str(path))
            for path in Path(folder).rglob("*.xplane.pb")
        ]
    durations = collections.defaultdict(list)
    for trace in traces:
        for event in _kernel_events(trace):
            durations[event.name].append(event.duration_ns / 1e3)
    rows = [(name, len(times) / calls, sum(times) / calls) for name, times in durations.items()]
    rows.sort(key=lambda row: -row[2])
    if rest := rows[top:]:
        rows[top:] = [(f"{len(rest)} others", sum(r[1] for r in rest), sum(r[2] for r in rest))]
    return rows


def _kernel_events(trace):
    on_gpu = jax.default_backend() == "gpu"
    for plane in trace.planes:
        for line in plane.lines:
            if not on_gpu:
                yield from (event for event in line.events if "hlo_op" in dict(event.stats))
            elif plane.name.startswith("/device:GPU") and line.name.startswith("Stream"):
                yield from line.events


def _largest_array(types):
    return max(
        (
            math.prod(int(n) for n in shape.split(",") if n) * int(bits or 8) // 8
            for bits, shape in _ARRAY.findall(types)
        ),
        default=0,
    )
