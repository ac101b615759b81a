"""Programs with no target, as people write them. They guard the promise of "never slower"."""

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.workloads import chains, loops, rows
from benchmarks.workloads.base import Workload, bf16, f32, with_vjp

VARIETY = []


def program(*shapes, dtype=f32, outer=lambda f: f, name=None):
    """Registers a function of normal arrays. At the small size no dimension exceeds 9."""

    def make(draw, size):
        return tuple(draw.normal(*(size(n, min(n, 9)) for n in s), dtype=dtype) for s in shapes)

    def register(fn):
        VARIETY.append(Workload(name or fn.__name__, "variety", fn, make, outer))
        return fn

    return register


def gradient(f):
    return jax.grad(lambda *args: f(*args).astype(f32).sum(), argnums=(0, 1))


for side in (32, 1024, 3000):
    program((side, side), (side,), name=f"gelu_{side}_square")(chains.bias_gelu)
    program((side, side), name=f"softmax_{side}_square")(rows.softmax)
program(
    *[(512, 1024)] * 2, *[(1024,)] * 2, (512, 1024), outer=with_vjp, name="layer_norm_vjp_small"
)(rows.residual_layer_norm)
program((1 << 20, 64), (64,), (1 << 20, 64), outer=with_vjp, name="rms_norm_vjp_64")(rows.rms_norm)
program((4099, 4099), (4099, 4099), dtype=bf16, name="symmetrize_odd")(chains.symmetrize)
program((8192, 8192), (8192, 8192), dtype=bf16, name="symmetrize_bf16")(chains.symmetrize)
program((4099, 4099), name="diffusion_odd")(chains.diffusion_step)
program((1 << 18, 256), outer=jax.vmap, name="biquad_many_lanes")(loops.biquad)

# ---- views ----


@program((16384, 4096), (16384, 2048), dtype=bf16)
def interleaved_rope(x, angle):
    even, odd = x[:, :-1:2], x[:, 1::2]
    cos, sin = (f(angle[:, : odd.shape[1]]) for f in (jnp.cos, jnp.sin))
    return jnp.stack([even * cos - odd * sin, odd * cos + even * sin], -1).reshape(len(x), -1)


@program((64, 256, 56, 56), dtype=bf16)
def channels_last(x):
    return jax.nn.relu(x).transpose(0, 2, 3, 1)


@program((64, 512, 512, 3))
def channels_first(x):
    return (x * 2 - 1).transpose(0, 3, 1, 2)


@program((8192, 49, 64), dtype=bf16)
def odd_channels_first(x):
    return jax.nn.relu(x).mT


@program((1 << 24, 3))
def coordinates_apart(points):
    return (points * 2).T


@program((4096, 4096, 3))
def turn_picture(x):
    return jnp.rot90(x * 2)


@program((1 << 23, 3), (1 << 23, 3))
def cross_product(a, b):
    return jnp.cross(a, b)


@program((1 << 22, 3))
def harmonics(v):
    x, y, z = v.T
    return jnp.stack([x + 1, y, z, x, x * y, y * z, 3 * z * z - 1, x * z, x * x - y * y], -1)


@program(*[(n << 19,) for n in (24, 20, 14, 8, 9, 2, 16)])
def flatten_updates(*leaves):
    return jnp.concatenate([jnp.tanh(x) * jnp.exp(-x * x) for x in leaves])


def laplace_step(u):
    return u + 0.1 * (sum(jnp.roll(u, by, axis) for by in (1, -1) for axis in range(3)) - 6 * u)


program((384, 384, 384))(laplace_step)


@program((256, 256, 256))
def laplace_step_grad(u):
    return jax.value_and_grad(lambda u: jnp.sum(laplace_step(u) ** 2))(u)


@program((4000, 4000))
def sobel_grad(image):
    def energy(image):
        p = jnp.pad(image, 1, mode="edge")
        across = p[:-2, 2:] + 2 * p[1:-1, 2:] + p[2:, 2:] - p[:-2, :-2] - 2 * p[1:-1, :-2]
        down = p[2:, :-2] + 2 * p[2:, 1:-1] + p[2:, 2:] - p[:-2, :-2] - 2 * p[:-2, 1:-1]
        across, down = across - p[2:, :-2], down - p[:-2, 2:]
        return jnp.sum(jnp.sqrt(across * across + down * down) ** 2)

    return jax.value_and_grad(energy)(image)


@program((1 << 20, 40), (1 << 20, 3))
def join_features(a, b):
    return jnp.concatenate([jnp.tanh(a), b * 2], -1)


@program((8191, 8191), dtype=bf16)
def differences(x):
    return jnp.abs(x[:, 1:] - x[:, :-1])


@program((4096, 4096))
def four_diffusion_steps(u):
    for _ in range(4):
        u = chains.diffusion_step(u)
    return u


@program((50000, 1024), (32768,))
def embed(table, seeds):
    return table[(jnp.abs(seeds) * 1e4).astype(jnp.int32) % len(table)] * 32


@program((1 << 25,))
def add_noise(x):
    return x + 0.1 * jax.random.normal(jax.random.key(0), x.shape)


# ---- reductions ----


@program((1 << 26,), (1 << 26,))
def squared_error(a, b):
    return jnp.mean((a - b) ** 2)


@program((1 << 16,), (1 << 16,))
def squared_error_small(a, b):
    return squared_error(a, b)


@program((16384, 4096))
def standardize_columns(x):
    return (x - x.mean(0)) / x.std(0)


@program((1024, 16384))
def softmax_down(x):
    return jax.nn.softmax(x, axis=0)


@program((3 << 20, 10))
def softmax_of_ten(x):
    return jax.nn.softmax(x)


@program((16, 21, 512, 256))
def classes_of_pixels(x):
    return jax.nn.log_softmax(x, axis=1)


@program((1024, 768, 7, 7))
def norm_of_odd_maps(x):
    return jax.nn.standardize(x, axis=1)


@program((64, 256, 56, 56))
def batch_norm_channels_first(x):
    return jax.nn.standardize(x, axis=(0, 2, 3))


@program((64, 56, 56, 256))
def pool_channels_last(x):
    return jax.nn.relu(x).mean((1, 2))


def upsample_grad(x, skip, axes):
    def energy(x, skip):
        for axis in axes:
            x = jnp.repeat(x, 2, axis)
        return jnp.sum((x[tuple(map(slice, skip.shape))] + skip).astype(f32) ** 2)

    return jax.value_and_grad(energy, (0, 1))(x, skip)


@program((32, 64, 64, 128), (32, 128, 128, 128), dtype=bf16)
def upsample_grad_last(x, skip):
    return upsample_grad(x, skip, (1, 2))


@program((32, 128, 64, 64), (32, 128, 128, 128), dtype=bf16)
def upsample_grad_first(x, skip):
    return upsample_grad(x, skip, (2, 3))


def divergence(a, b):
    return jnp.sum(jax.nn.softmax(b) * (jax.nn.log_softmax(b) - jax.nn.log_softmax(a)))


program(*[(4096, 8192)] * 2, name="kl_grad_inside")(jax.grad(divergence))
program(*[(4096, 8192)] * 2, name="kl_grad_outside", outer=jax.grad)(divergence)


@program((32, 64, 64, 320))
def group_norm(x):
    groups = x.reshape(len(x), -1, 32 if x.shape[-1] % 32 == 0 else 1, x.shape[-1] // 32 or 9)
    return jax.nn.silu(jax.nn.standardize(groups, axis=(1, 3)).reshape(x.shape))


@program((4096, 32000), dtype=bf16)
def greedy_token(logits):
    return jnp.argmax(logits, -1)


@program((1 << 24, 3))
def unit_vectors(v):
    return v / jnp.linalg.norm(v, axis=-1, keepdims=True)


@program((8192, 3), (8192, 3))
def pairwise_distances(a, b):
    return jnp.sqrt(jnp.sum((a[:, None] - b[None]) ** 2, -1))


@program((16384, 3))
def gravity(x):
    gap = x[None] - x[:, None]
    return jnp.sum(gap * (jnp.sum(gap**2, -1, keepdims=True) + 0.1) ** -1.5, 1)


@program((32, 8), (32, 8), (1 << 20, 8), outer=gradient)
def mixture_grad(means, log_scales, x):
    distances = jnp.sum(((x[:, None] - means) * jnp.exp(-0.1 * log_scales)) ** 2, -1)
    return jax.nn.logsumexp(-distances / 2, 1)


@program((1 << 23,))
def histogram(x):
    return jnp.sum(jnp.clip((x * 8 + 32).astype(jnp.int32), 0, 63)[:, None] == jnp.arange(64), 0)


@program(*[(768, 3072), (3072,), (768, 768), (768,)] * 12)
def clip_by_global_norm(*grads):
    norm = jnp.sqrt(sum(jnp.sum(g * g) for g in grads))
    return [g * jnp.minimum(1, 1 / norm) for g in grads]


# ---- beside matrix products ----


@program((8192, 1024), (1024, 4096), (4096,), (4096, 1024), dtype=bf16)
def gelu_mlp(x, up, bias, down):
    return jax.nn.gelu(x @ up + bias) @ down


@program((8192, 1024), (1024, 4096), (1024, 4096), (4096, 1024), dtype=bf16, outer=gradient)
def gated_mlp_grad(x, gate, up, down):
    return (jax.nn.silu(x @ gate) * (x @ up)) @ down


@program((256, 256), (256, 256), (256,), dtype=bf16, outer=gradient)
def small_tanh_mlp_grad(x, w, bias):
    for _ in range(4):
        x = jnp.tanh(x @ w / 16 + bias)
    return x


@program(*[(8, 16, 1024, 64)] * 3, dtype=bf16)
def attention(q, k, v):
    return jax.nn.softmax((q @ k.mT / 8).astype(f32)).astype(bf16) @ v


# ---- loops ----


@program((100, 128, 512), (512, 512), dtype=bf16)
def tanh_rnn(xs, w):
    def step(h, x):
        h = jnp.tanh(h @ w / 32 + x)
        return h, h

    return lax.scan(step, xs[0], xs)[1]


@program((200, 4096, 32), (32, 32))
def small_rnn(xs, w):
    def step(h, x):
        h = jnp.tanh(jnp.matmul(h, w, precision="highest") / 8 + x)
        return h, h

    return lax.scan(step, xs[0], xs)[1]


@program((1024, 3), (1024, 3))
def small_n_body(x, v):
    def step(_, state):
        x, v = state
        v += 1e-5 * gravity(x)
        return x + 0.01 * v, v

    return lax.fori_loop(0, 30, step, (x, v))


@program((20000,))
def one_moving_average(xs):
    return lax.scan(lambda mean, x: (0.9 * mean + 0.1 * x,) * 2, xs[0], xs)[1]


@program((4, 1 << 23))
def four_steps(xs):
    return lax.scan(lambda h, x: (jnp.tanh(h + x),) * 2, xs[0], xs)[1]


@program((500, 16384))
def filled_by_index(x):
    return lax.fori_loop(1, len(x), lambda i, y: y.at[i].set(0.5 * y[i - 1] + x[i]), x)
