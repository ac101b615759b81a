"""Small and medium neural networks: training steps, decoding and higher derivatives."""

import jax
import jax.numpy as jnp
from jax import lax, nn, random

from benchmarks.workloads.base import bf16, f32
from benchmarks.workloads.fields.common import (
    Programs,
    adam_state,
    cross_entropy,
    layers,
    mlp,
    trained,
    unit,
)
from benchmarks.workloads.programs.common import dense

PROGRAMS = Programs()

# ---- training steps ----


def classifier_args(batch, *widths):
    def make(d, s):
        n, sizes = s(batch, 8), s(widths, (6, 12, 10))
        return adam_state(layers(d, *sizes)), d.normal(n, sizes[0]), d.ints(sizes[-1], n)

    return make


@PROGRAMS.add(classifier_args(4096, 784, 1024, 1024, 10), "mlp_step")
@PROGRAMS.add(classifier_args(32, 20, *[48] * 8, 10), "deep_tiny_mlp_step")
@trained
def classifier(params, x, labels):
    return cross_entropy(mlp(params, x, nn.gelu), labels)


def vae_args(d, s):
    n, pixels, hidden, latent = s((1024, 784, 400, 20), (8, 14, 10, 3))
    params = layers(d, pixels, hidden, 2 * latent), layers(d, latent, hidden, pixels)
    return adam_state(params), d.uniform(0, 1, n, pixels), d.key()


@PROGRAMS.add(vae_args)
@trained
def vae_step(params, x, key):
    encoder, decoder = params
    mean, log_var = jnp.split(mlp(encoder, x, nn.softplus), 2, -1)
    z = mean + jnp.exp(0.5 * log_var) * random.normal(key, mean.shape)
    logits = mlp(decoder, z, nn.softplus)
    divergence = -0.5 * jnp.sum(1 + log_var - mean**2 - jnp.exp(log_var))
    return (jnp.sum(jnp.logaddexp(0, logits) - x * logits) + divergence) / x.size


def graph_args(d, s):
    nodes, edges, width = s((20000, 200000, 64), (11, 40, 6))
    rounds = [(layers(d, 2 * width, width), layers(d, 2 * width, width)) for _ in range(2)]
    ends = d.ints(nodes, edges), d.ints(nodes, edges)
    return adam_state(rounds), d.normal(nodes, width), *ends, d.ints(width, nodes)


@PROGRAMS.add(graph_args)
@trained
def graph_network_step(rounds, h, senders, receivers, labels):
    degree = jax.ops.segment_sum(jnp.ones(len(receivers)), receivers, len(h))
    for on_edges, on_nodes in rounds:
        messages = nn.silu(mlp(on_edges, jnp.concatenate([h[senders], h[receivers]], -1)))
        pooled = jax.ops.segment_sum(messages, receivers, len(h)) / jnp.maximum(degree, 1)[:, None]
        h = nn.standardize(h + mlp(on_nodes, jnp.concatenate([h, pooled], -1)))
    return cross_entropy(h, labels)


def recommender_args(d, s):
    users, items, width, n = s((100000, 50000, 64, 4096), (20, 15, 6, 8))
    params = d.normal(users, width), d.normal(items, width), layers(d, width, 2 * width, width)
    return adam_state(params), d.ints(users, n), d.ints(items, n)


@PROGRAMS.add(recommender_args)
@trained
def two_tower_step(params, user_ids, item_ids):
    users, items, tower = params
    scores = unit(mlp(tower, users[user_ids])) @ unit(items[item_ids]).T / 0.2
    return -jnp.diag(nn.log_softmax(scores, 1) + nn.log_softmax(scores, 0)).mean() / 2


def flow_args(d, s):
    n, half, hidden, depth = s((128, 2, 64, 6), (8, 2, 6, 2))
    couplings = [layers(d, half, hidden, 2 * half) for _ in range(depth)]
    return adam_state(couplings), d.normal(n, 2 * half)


@PROGRAMS.add(flow_args)
@trained
def coupling_flow_step(couplings, x):
    log_det = 0
    for net in couplings:
        kept, moved = jnp.split(x, 2, -1)
        scale, shift = jnp.split(mlp(net, kept), 2, -1)
        scale = 0.3 * jnp.tanh(scale)
        x = jnp.concatenate([moved * jnp.exp(scale) + shift, kept], -1)
        log_det += scale.sum(-1)
    return -(jax.scipy.stats.norm.logpdf(x).sum(-1) + log_det).mean()


def unet_args(d, s):
    n, side, c = s((64, 32, 64), (2, 4, 8))
    channels = (3, c), (c, 2 * c), (3 * c, c), (c, 3)
    filters = [dense(d, 3, 3, *pair) / 3 for pair in channels]
    return adam_state((filters, layers(d, 16, c, c))), d.normal(n, side, side, 3), d.key()


def convolve(x, w, stride=1):
    numbers = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(x, w, (stride, stride), "SAME", dimension_numbers=numbers)


@PROGRAMS.add(unet_args)
@trained
def denoising_unet_step(params, images, key):
    (first, down, up, last), clock = params
    time_key, noise_key = random.split(key)
    t = random.uniform(time_key, (len(images), 1, 1, 1))
    noise = random.normal(noise_key, images.shape)
    x = jnp.cos(t * jnp.pi / 2) * images + jnp.sin(t * jnp.pi / 2) * noise
    phases = t * 2.0 ** jnp.arange(8)
    when = mlp(clock, jnp.concatenate([jnp.sin(phases), jnp.cos(phases)], -1))
    skip = nn.silu(nn.standardize(convolve(x, first), (1, 2)) + when)
    low = nn.silu(convolve(skip, down, 2))
    x = nn.silu(convolve(jnp.concatenate([low.repeat(2, 1).repeat(2, 2), skip], -1), up))
    return jnp.mean((convolve(x, last) - noise) ** 2)


def mixer_args(d, s):
    n, patches, width, depth = s((64, 196, 250, 3), (2, 7, 10, 1))
    block = lambda: (layers(d, patches, width, patches), layers(d, width, 3 * width, width))
    params = [block() for _ in range(depth)], layers(d, width, width)
    return adam_state(params), d.normal(n, patches, width), d.ints(width, n)


@PROGRAMS.add(mixer_args)
@trained
def mixer_step(params, x, labels):
    blocks, head = params
    for over_patches, over_channels in blocks:
        x += mlp(over_patches, nn.standardize(x).mT, nn.gelu).mT
        x += mlp(over_channels, nn.standardize(x), nn.gelu)
    return cross_entropy(mlp(head, x.mean(1)), labels)


# ---- inference ----


def decode_args(d, s):
    n, length, heads, width, depth = s((16, 1024, 8, 512, 4), (2, 9, 2, 16, 1))
    shapes = (width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)
    blocks = [[dense(d, *shape).astype(bf16) for shape in shapes] for _ in range(depth)]
    cache = lambda: d.normal(n, length, heads, width // heads, dtype=bf16)
    caches = [(cache(), cache()) for _ in range(depth)]
    return blocks, caches, d.normal(n, width, dtype=bf16), jnp.int32(length // 2)


def rms_norm(x):
    return (x * lax.rsqrt(jnp.mean(x.astype(f32) ** 2, -1, keepdims=True) + 1e-6)).astype(x.dtype)


@PROGRAMS.add(decode_args)
def cached_decode_step(blocks, caches, x, position):
    written = []
    for (qkv, out, up, down), (keys, values) in zip(blocks, caches):
        q, k, v = jnp.unstack((rms_norm(x) @ qkv).reshape(len(x), 3, *keys.shape[2:]), axis=1)
        keys, values = keys.at[:, position].set(k), values.at[:, position].set(v)
        scores = jnp.einsum("bhd,bthd->bht", q, keys).astype(f32) * q.shape[-1] ** -0.5
        weights = nn.softmax(jnp.where(jnp.arange(keys.shape[1]) <= position, scores, -1e30))
        x += jnp.einsum("bht,bthd->bhd", weights.astype(bf16), values).reshape(x.shape) @ out
        x += nn.gelu(rms_norm(x) @ up) @ down
        written.append((keys, values))
    return x, written


def experts_args(d, s):
    n, width, experts = s((4096, 512, 8), (16, 6, 4))
    weights = dense(d, experts, width, 2 * width), dense(d, experts, 2 * width, width)
    return d.normal(n, width), d.normal(n, experts), *weights


@PROGRAMS.add(experts_args)
def routed_experts(x, router_logits, up, down):
    experts, capacity = len(up), 2 * len(x) // len(up)
    top, chosen = lax.top_k(router_logits, 2)
    chosen = chosen.ravel()
    taken = nn.one_hot(chosen, experts, dtype=jnp.int32)
    slot = (taken.cumsum(0) * taken).sum(1) - 1
    inbox = jnp.zeros((experts, capacity, x.shape[1]))
    inbox = inbox.at[chosen, slot].set(x.repeat(2, 0), mode="drop")
    outbox = jnp.einsum("ecf,efd->ecd", nn.gelu(jnp.einsum("ecd,edf->ecf", inbox, up)), down)
    back = outbox.at[chosen, slot].get(mode="fill", fill_value=0).reshape(len(x), 2, -1)
    return x + (nn.softmax(top)[..., None] * back).sum(1)


def equilibrium_args(d, s):
    n, width = s((2048, 1024), (5, 12))
    return d.normal(n, width), 0.4 * dense(d, width, width)


@PROGRAMS.add(equilibrium_args)
def deep_equilibrium(x, w):
    return lax.fori_loop(0, 20, lambda _, z: 0.5 * z + 0.5 * jnp.tanh(z @ w + x), x)


def triangle_args(d, s):
    n, c = s((192, 64), (5, 6))
    return d.normal(n, n, c), [dense(d, c, c) for _ in range(6)]


@PROGRAMS.add(triangle_args)
def triangle_update(pairs, weights):
    z = nn.standardize(pairs)
    left, left_gate, right, right_gate, gate = (z @ w for w in weights[:5])
    mixed = jnp.einsum("ikc,jkc->ijc", left * nn.sigmoid(left_gate), right * nn.sigmoid(right_gate))
    return pairs + nn.sigmoid(gate) * (nn.standardize(mixed) @ weights[5])


@PROGRAMS.add(lambda d, s: (3 * d.normal(*s((16, 8, 4, 5003), (3, 2, 4, 11))),), flips=True)
def beam_search(logits):
    def extend(scores, step_logits):
        candidates = scores[..., None] + nn.log_softmax(step_logits)
        scores, best = lax.top_k(candidates.reshape(len(scores), -1), scores.shape[1])
        return scores, jnp.divmod(best, step_logits.shape[-1])

    return lax.scan(extend, jnp.zeros(logits.shape[1:3]), logits)


@PROGRAMS.add(lambda d, s: (3 * d.normal(*s((32, 50257), (3, 21))),), flips=True)
def nucleus_filter(logits):
    ranked = jnp.sort(logits, descending=True)
    probabilities = nn.softmax(ranked / 0.8)
    inside = probabilities.cumsum(-1) - probabilities < 0.9
    cutoff = jnp.where(inside, ranked, jnp.inf).min(-1, keepdims=True)
    return jnp.where(logits >= cutoff, logits, -1e4)


# ---- higher derivatives ----


def net_and_points(n, *widths):
    return lambda d, s: (layers(d, *s(widths, (3, 6, 1))), d.normal(*s((n, widths[0]), (5, 3))))


@PROGRAMS.add(net_and_points(16, 6, 32, 32, 1))
def tiny_hessians(params, points):
    return jax.vmap(jax.hessian(lambda x: mlp(params, x).sum()))(points)


@PROGRAMS.add(net_and_points(4096, 30, 128, 128, 1))
def local_energies(params, walkers):
    log_psi = lambda x: mlp(params, x).sum() - 0.5 * x @ x

    def energy(x):
        slope, along = jax.linearize(jax.grad(log_psi), x)
        return 0.5 * (x @ x - jnp.trace(jax.vmap(along)(jnp.eye(len(x)))) - slope @ slope)

    return jax.vmap(energy)(walkers)


@PROGRAMS.add(net_and_points(4096, 256, 512, 512, 10))
def hessian_vector_product(params, x):
    slope = jax.grad(lambda p: nn.logsumexp(mlp(p, x), -1).mean())
    return jax.jvp(slope, (params,), (jax.tree.map(jnp.sin, params),))[1]


@PROGRAMS.add(net_and_points(256, 300, 256, 128, 10))
def clipped_example_gradients(params, batch):
    grads = jax.vmap(jax.grad(lambda p, x: jnp.sum(mlp(p, x) ** 2)), (None, 0))(params, batch)
    squares = sum((g.reshape(len(g), -1) ** 2).sum(1) for g in jax.tree.leaves(grads))
    scale = jnp.minimum(1, lax.rsqrt(squares + 1e-12))
    return jax.tree.map(lambda g: jnp.einsum("b,b...->...", scale, g), grads)
