"""Small JAX programs, each aimed at a kind of fault that another fuser has shipped."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

NAN, INF = float("nan"), float("inf")
I32_MIN = -(2**31)


@dataclass(frozen=True)
class Case:
    """`jit(wrap(fuse(fn)))(*args())` must give what it gives without `fuse`.

    `compare` is "exact" (signs of zero count, all NaNs are equal), "close" (rtol 1e-5), or
    "policy": `jax.jit` itself varies there, so op-by-op JAX on the CPU is the referee, and NumPy
    for subnormals. `big_args` are for a GPU only.
    """

    fn: Callable
    kind: str
    fault: str
    args: Callable[[], tuple]
    compare: str = "exact"
    wrap: Callable = lambda f: f
    big_args: Callable[[], tuple] | None = None


CASES = {}


def arr(values, dtype=np.float32):
    return jnp.asarray(np.array(values, dtype=dtype))


def ramp(*shape, dtype=np.float32):
    return arr(np.arange(int(np.prod(shape))).reshape(shape), dtype)


def case(kind, fault, args, **extra):
    def register(fn):
        CASES[fn.__name__] = Case(fn, kind, fault, args, **extra)
        return fn

    return register


# ---- floating-point special values ----


@case(
    "nan",
    "Generated max and clamp dropped a NaN, depending on which operand held it.",
    lambda: (arr([NAN, 2, -3]), arr([1, NAN, 4])),
)
def nan_in_max_min(a, b):
    return jnp.maximum(a, b), jnp.minimum(a, b), lax.clamp(-1.0, a, 1.0), jax.nn.relu(a)


@case(
    "signed-zero",
    "Compiled minimum of the two zeros came out with the wrong sign.",
    lambda: (arr([-0.0, 0.0]), arr([0.0, -0.0])),
)
def zero_sign_in_max_min(a, b):
    return 1 / jnp.minimum(a, b), 1 / jnp.maximum(a, b)


@case(
    "signed-zero",
    "Adding a constant zero was simplified away, leaving -0 where IEEE gives +0.",
    lambda: (arr([-0.0, 2.0]),),
    compare="policy",
)
def add_zero_is_not_identity(x):
    return 1 / (x + 0.0)


@case(
    "subnormal",
    "CuPy appends its flush-to-zero flag to the caller's options, so it is always on.",
    lambda: (arr([2e-38, 1e-40]), arr([0.25, 1e10])),
    compare="policy",
)
def subnormal_product(x, scale):
    return x * scale


@case(
    "literal",
    "NaN and infinity constants were printed as bare words and the kernel did not compile.",
    lambda: (arr([0, 1, 2, 3]), arr([5, I32_MIN], np.int32)),
)
def awkward_literals(x, i):
    y = jnp.where(x == 0, NAN, jnp.where(x == 1, -INF, jnp.where(x == 2, -0.0, np.finfo("f4").min)))
    return y, i == I32_MIN, i.astype(jnp.uint32) ^ np.uint32(0xFFFFFFFF)


# ---- integers and casts ----


@case(
    "int-div",
    "Integer floor division rounded toward zero when the signs differed.",
    lambda: (arr([-9, 9, -9], np.int32), arr([4, -4, -4], np.int32)),
)
def division_with_mixed_signs(a, b):
    return a // b, a % b, lax.div(a, b), lax.rem(a, b)


@case(
    "int-div",
    "The lowest int32 divided by -1 killed the process.",
    lambda: (arr([I32_MIN, 6, -6, 0], np.int32), arr([-1, 0, 0, 0], np.int32)),
)
def division_overflow_and_by_zero(a, b):
    return lax.div(a, b), lax.rem(a, b), lax.div(a.astype(jnp.uint32), b.astype(jnp.uint32))


@case(
    "shift",
    "A shift by the full width wrapped the count and returned the operand.",
    lambda: (arr([-20] * 4, np.int32), arr([31, 32, 33, -1], np.int32)),
)
def shift_count_out_of_range(x, n):
    return lax.shift_left(x + 1, n), lax.shift_right_logical(x, n), lax.shift_right_arithmetic(x, n)


@case(
    "cast",
    "Casting NaN or a huge float to int gave different answers compiled and uncompiled.",
    lambda: (arr([NAN, INF, -INF, 3e9, 300.7, -1.5]),),
)
def float_to_int_saturates(x):
    return x.astype(jnp.int32), x.astype(jnp.uint8), x.astype(jnp.int8), x.astype(bool)


@case(
    "weak-type",
    "cupy.fuse failed on arithmetic between scalars that later met an array.",
    lambda: (arr([1, 2], jnp.bfloat16), arr([3, 4], np.int8), 0.5, 2),
)
def python_scalars_stay_weak(x, i, step, k):
    return 2 - x * (step * step), i * (k + 1)


# ---- rounding of intermediates ----


@case(
    "low-precision",
    "XLA on GPU removed an explicit round trip through bfloat16; on CPU it stayed.",
    lambda: (arr([1.00390625, 257.0, 70000.0]),),
    compare="policy",
)
def explicit_narrowing_round_trip(x):
    return x.astype(jnp.bfloat16).astype(jnp.float32), x.astype(jnp.float16).astype(jnp.float32)


@case(
    "low-precision",
    "Under jit the rounding error of a bfloat16 sum was computed as zero.",
    lambda: (arr([256, 512], jnp.bfloat16), arr([1, 1.5], jnp.bfloat16)),
    compare="policy",
)
def bf16_absorbs_small_addend(big, small):
    return (big + small) - big


@case(
    "low-precision",
    "A float16 value was infinite when stored but finite in the register its overflow test read.",
    lambda: (arr([40000, 3], np.float16),),
    compare="policy",
)
def fp16_overflow_is_seen_by_guard(x):
    twice = x + x
    return twice, jnp.isfinite(twice), jnp.where(jnp.isfinite(twice), twice, -1)


@case(
    "fma",
    "A product recomputed in an FMA no longer equalled its row's maximum; softmax gave NaN.",
    lambda: (arr([[1.1, 7.7, 3.3], [9.3, 2.9, 0.1]]), arr(1.2345e10)),
    compare="policy",
)
def scaled_softmax_contraction(x, scale):
    return jax.nn.softmax(x * scale, axis=-1)


@case(
    "fast-math",
    "Compiled float32 division differed from the correctly rounded quotient in the last bit.",
    lambda: (arr([41, 47, 55, 3e38]), arr([41, 47, 55, 2e38])),
    compare="policy",
)
def division_is_correctly_rounded(a, b):
    return a / b, jnp.floor(a / b)


# ---- row reductions ----


def _masked_rows():
    x = np.full((3, 1031), -INF, np.float32)
    x[0, -2:] = 0
    x[1, 0] = -1e4
    return (arr(x),)


@case(
    "reduction",
    "Online softmax gave NaN when one warp saw nothing but -inf.",
    _masked_rows,
    compare="close",
)
def softmax_with_masked_stretch(x):
    p = jax.nn.softmax(x, axis=-1)
    return p[:, 0], p[:, -1], jax.nn.logsumexp(x, axis=-1)


# ---- shapes, indexing, buffers ----


@case(
    "broadcast",
    "cupy.fuse broadcast the smaller of two outputs up to the larger one's shape.",
    lambda: (ramp(2, 3), ramp(3), ramp(2, 1)),
)
def outputs_of_different_shapes(full, row, col):
    r, c = row + 1, col - 1
    return r, c, full * r + c


@case(
    "index-overflow",
    "A norm kernel faulted once the array held more than 2**31 elements.",
    lambda: (ramp(5, 1, dtype=np.int8), ramp(1, 3, dtype=np.int8)),
    big_args=lambda: (ramp(65539, 1, dtype=np.int8), ramp(1, 32771, dtype=np.int8)),
)
def output_past_int32_range(col, row):
    return (col ^ row) + 1


@case(
    "aliasing",
    "An output was matched with the wrong same-shaped input buffer for reuse.",
    lambda: (arr([1, 2, 3, 4]), arr([10, 20, 30, 40])),
)
def inputs_reused_after_write(a, b):
    return b - a, a[::-1] + a[0], b


@case(
    "many-args",
    "A fusion with many operands overran the 4096-byte kernel parameter space.",
    lambda: (
        [arr(np.full(i % 4, i)) for i in range(200)],
        [arr(np.ones(i % 4)) for i in range(200)],
    ),
)
def update_of_many_leaves(params, grads):
    return [p - 0.5 * g for p, g in zip(params, grads)]


# ---- loops ----


@case(
    "loop",
    "A scan asked to run backwards returned wrong values.",
    lambda: (arr([1, 2, 3, 4, 5]), arr([0.5, 0.5, 0, 0.5, 0.5])),
)
def reverse_scan_with_ragged_unroll(reward, keep):
    def step(total, inputs):
        return inputs[0] + inputs[1] * total, total

    return (
        lax.scan(step, jnp.float32(8), (reward, keep), reverse=True, unroll=2),
        lax.scan(step, jnp.float32(8), (reward[:0], keep[:0])),
    )


# ---- transformations and the runtime ----


@jax.custom_jvp
def _spike(v):
    return (v > 0).astype(v.dtype)


@_spike.defjvp
def _spike_tangent(primals, tangents):
    return _spike(primals[0]), tangents[0] / (1 + jnp.abs(primals[0]))


@jax.custom_vjp
def _half_gradient(v):
    return v


_half_gradient.defvjp(lambda v: (v, None), lambda _, g: (g / 2,))


@case(
    "custom-derivative",
    "A user's derivative rule vanished once another transformation had inlined the function.",
    lambda: (arr([-1, 0, 3]),),
    compare="close",
    wrap=lambda f: jax.grad(
        lambda x: sum(y.sum() * w for y, w in zip(jax.vmap(f)(x), (1, 10, 100, 1000)))
    ),
)
def custom_rules_survive(x):
    return _spike(x), _half_gradient(x), jax.nn.relu(x), lax.stop_gradient(x)


@case(
    "vmap",
    "Nested vmap gave a callback operands whose batch axes did not line up.",
    lambda: (arr([1, 2]), arr([10, 20])),
    wrap=lambda f: jax.vmap(jax.vmap(f, (None, 0)), (0, None)),
)
def nested_vmap_of_separate_operands(a, b):
    return b - 3 * a


@case(
    "sharding", "Sharded operands of an FFI call are silently all-gathered.", lambda: (ramp(4, 2),)
)
def sharded_rows_need_no_gather(x):
    return x * x - x.sum(-1, keepdims=True)


def _repeat_in_while(f):
    return lambda x: lax.while_loop(lambda v: v.sum() < 100, lambda v: f(v @ jnp.eye(2)), x)


@case(
    "cuda-graph",
    "An FFI call inside a while loop failed when XLA captured the loop as a CUDA graph.",
    lambda: (arr([1, 2]),),
    wrap=_repeat_in_while,
)
def first_launch_inside_captured_loop(x):
    return x * 2 + 1


@case(
    "deadlock",
    "Running JAX operations inside pure_callback hung on CPU.",
    lambda: (arr(np.ones((512, 512))),),
)
def many_async_calls_on_cpu(x):
    return jnp.where(x == 1, x * 3, x)


@case("leak", "Every equivalent retrace registered one more FFI callable.", lambda: (arr([1, 2]),))
def retrace_reuses_kernel(x):
    return x * x + 2
