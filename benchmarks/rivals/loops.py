"""What a JAX user can do about a slow loop without jaxfuse."""

import functools
import types

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.trial import Variant
from benchmarks.workloads import loops
from benchmarks.workloads.base import bf16, f32

CUDA_GRAPHS = {
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUSTOM_CALL,CONDITIONAL,WHILE",
    "xla_gpu_graph_min_graph_size": 1,
}
# Bodies of much arithmetic do best with less unrolling. A while_loop has no such option.
UNROLL = {"kepler": 8, "lorenz_rk4": 8, "asian_option": 8, "mandelbrot": None}


def variants(workload):
    found = {"CUDA graphs": Variant(workload.fn, CUDA_GRAPHS)}
    if count := UNROLL.get(workload.name, 32):
        fn = unrolled(workload.fn, count)
        found[f"unroll={count}"] = Variant(fn)
        found[f"unroll={count} + CUDA graphs"] = Variant(fn, CUDA_GRAPHS)
    if workload.fn in ASSOCIATIVE:
        found["associative_scan"] = Variant(ASSOCIATIVE[workload.fn])
    return found


def unrolled(fn, count):
    """`fn` as if its author had passed `unroll=count` to each loop."""
    unrolling = types.SimpleNamespace(**vars(lax))
    unrolling.scan = functools.partial(lax.scan, unroll=count)
    unrolling.fori_loop = functools.partial(lax.fori_loop, unroll=count)
    return types.FunctionType(fn.__code__, fn.__globals__ | {"lax": unrolling})


def linear_recurrence(a, x, **options):
    def compose(first, then):
        return first[0] * then[0], then[0] * first[1] + then[1]

    return lax.associative_scan(compose, (a, x), **options)[1]


def gated_recurrence(x, gate, decay):
    a = jnp.exp(-8 * jax.nn.softplus(decay) * jax.nn.sigmoid(gate.astype(f32)))
    return linear_recurrence(a, jnp.sqrt(1 - a * a) * x, axis=1).astype(bf16)


def gae(reward, value, done):
    alive = 0.99 * (1 - done.astype(f32))
    next_value = jnp.concatenate([value[1:], jnp.zeros_like(value[:1])])
    return linear_recurrence(0.95 * alive, reward + alive * next_value - value, reverse=True)


ASSOCIATIVE = {
    loops.linear_recurrence: linear_recurrence,
    loops.gated_recurrence: gated_recurrence,
    loops.gae: gae,
}
