"""The work around neural networks: recommenders, graphs, agents and language."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.workloads.stress.common import (
    M,
    Programs,
    bf16,
    f16,
    f32,
    i8,
    i32,
    normalize,
    pixels,
    u8,
    u32,
)

PROGRAMS = Programs()


@PROGRAMS.add(
    lambda d: (d.normal(1_000_000, 16), d.ints(1_000_000, 65536, 39), d.uniform(0, 1, 65536, 39))
)
def factorization_machine(table, ids, values):
    v = table[ids] * values[..., None]
    return 0.5 * (v.sum(1) ** 2 - (v**2).sum(1)).sum(-1)


@PROGRAMS.add(lambda d: (d.normal(32768, 26, 32, dtype=bf16), d.normal(32768, 32, dtype=bf16)))
def dlrm_interaction(sparse, dense):
    x = jnp.concatenate([jax.nn.relu(dense)[:, None], sparse], 1)
    i, j = np.tril_indices(27, -1)
    return jnp.concatenate([dense, jnp.einsum("bid,bjd->bij", x, x)[:, i, j]], 1)


@PROGRAMS.add(lambda d: (d.uniform(0, 1, 16, 16, 256), d.ints(256, 500_000, 16, dtype=u8)))
def product_quantizer_scan(tables, codes):
    distance = jax.vmap(lambda t: t[jnp.arange(16), codes].sum(-1))(tables)
    return distance, distance.min(1)


@PROGRAMS.add(
    lambda d: (d.ints(2**31 - 1, 512, 8, dtype=u32), d.ints(2**31 - 1, 100_003, 8, dtype=u32))
)
def hamming_nearest(queries, base):
    distance = lax.population_count(queries[:, None] ^ base).sum(-1)
    return distance.argmin(1), distance.min(1)


@PROGRAMS.add(lambda d: (d.normal(8192, 75), d.ints(5, 8192, 75)))
def pairwise_ranking_grad(scores, grades):
    def loss(s):
        gain = 2.0**grades
        weight = jnp.maximum(gain[:, :, None] - gain[:, None], 0)
        return (weight * jax.nn.softplus(s[:, None] - s[:, :, None])).sum()

    return jax.grad(loss)(scores)


@PROGRAMS.add(
    lambda d: (
        d.normal(100_000, 4, 8),
        d.normal(2, 4, 8),
        d.ints(100_000, 1_200_000),
        jnp.sort(d.ints(100_000, 1_200_000)),
    )
)
def edge_softmax_attention(h, a, src, dst):
    score = jax.nn.leaky_relu((h * a[0]).sum(-1)[src] + (h * a[1]).sum(-1)[dst], 0.2)
    e = jnp.exp(score - jax.ops.segment_max(score, dst, len(h))[dst])
    alpha = e / jax.ops.segment_sum(e, dst, len(h))[dst]
    return jax.nn.elu(jax.ops.segment_sum(alpha[..., None] * h[src], dst, len(h)))


@PROGRAMS.add(
    lambda d: (d.normal(100_000, 48), d.ints(100_000, 100_000, 13), d.ints(13, 100_000) + 1)
)
def neighbourhood_aggregators(h, neighbours, degree):
    x, real = h[neighbours], (jnp.arange(13) < degree[:, None])[..., None]
    parts = [
        x.mean(1, where=real),
        x.var(1, where=real),
        x.max(1, where=real, initial=-9),
        x.min(1, where=real, initial=9),
    ]
    return jnp.concatenate(parts, -1) * jnp.log1p(degree)[:, None]


@PROGRAMS.add(lambda d: (d.uniform(1, 100, 48, 150, 150),))
def floyd_warshall(distance):
    return lax.fori_loop(
        0, 150, lambda k, x: jnp.minimum(x, x[:, :, k, None] + x[:, None, k]), distance
    )


@PROGRAMS.add(
    lambda d: (d.normal(32768, 18, 51), d.ints(18, 32768), d.normal(32768), d.ints(20, 32768) > 0)
)
def categorical_projection(logits, action, reward, alive):
    atoms = jnp.linspace(-10, 10, 51)
    p = jax.nn.softmax(logits)
    target = jnp.clip(reward[:, None] + 0.99 * alive[:, None] * atoms, -10, 10)
    share = jnp.clip(1 - jnp.abs(target[:, None] - atoms[:, None]) / 0.4, 0, 1)
    return (share * p[jnp.arange(len(p)), action][:, None]).sum(-1), (p * atoms).sum(-1)


@PROGRAMS.add(
    lambda d: (d.ints(256, 20_000, 84, 84, dtype=u8), d.ints(19_996, 2048), d.ints(50, 20_000) == 0)
)
def replay_frame_stack(frames, start, done):
    at = start[:, None] + jnp.arange(4)
    keep = jnp.cumsum(done[at][:, ::-1], 1)[:, ::-1] == 0
    return (frames[at] * keep[..., None, None]).transpose(0, 2, 3, 1).astype(f32) / 255


@PROGRAMS.add(
    lambda d: (
        d.ints(250_000, 250_000, 4, 3),
        d.uniform(0.1, 1, 250_000, 4, 3),
        d.normal(250_000, 4),
    )
)
def sparse_value_iteration(successor, weight, reward):
    p = weight / weight.sum(-1, keepdims=True)
    return lax.fori_loop(
        0, 30, lambda _, v: (reward + 0.95 * (p * v[successor]).sum(-1)).max(1), jnp.zeros(len(p))
    )


@PROGRAMS.add(lambda d: (d.ints(3, M, 6, 7, dtype=i8),))
def connect_four_status(board):
    mine = board == 1
    lines = [
        [mine[:, :, i : i + 4] for i in range(4)],
        [mine[:, i : i + 3] for i in range(4)],
        [mine[:, i : i + 3, i : i + 4] for i in range(4)],
        [mine[:, 3 - i : 6 - i, i : i + 4] for i in range(4)],
    ]
    won = jnp.stack([jnp.stack(line).all(0).any((1, 2)) for line in lines]).any(0)
    return won, (board == 0).argmax(1).astype(i8), jnp.stack([mine, board == 2], -1)


@PROGRAMS.add(
    lambda d: (d.normal(512, 50257, dtype=bf16), d.ints(50257, 512, 300), d.uniform(0.5, 1.5, 512))
)
def repetition_penalty(logits, history, temperature):
    counts = jax.vmap(lambda h: jnp.bincount(h, length=50257))(history)
    z = logits.astype(f32)
    z = jnp.where(counts > 0, jnp.where(z > 0, z / 1.2, z * 1.2), z) - 0.1 * counts
    return jax.nn.log_softmax(z / temperature[:, None])


@PROGRAMS.add(lambda d: (d.ints(200, 64, 1537),))
def packed_sequence_masks(tokens):
    start = jnp.pad(tokens[:, :-1] == 0, ((0, 0), (1, 0)))
    segment, i = jnp.cumsum(start, 1), jnp.arange(1537)
    position = i - lax.cummax(jnp.where(start, i, 0), 1)
    return position, (segment[:, :, None] == segment[:, None]) & (i[:, None] >= i)


@PROGRAMS.add(lambda d: (d.normal(2048, 384), d.normal(2048, 384)))
def best_answer_span(start, end):
    score = start[:, :, None] + end[:, None]
    length = jnp.arange(384) - jnp.arange(384)[:, None]
    flat = jnp.where((length >= 0) & (length < 30), score, -1e9).reshape(len(start), -1)
    return jnp.stack(jnp.divmod(flat.argmax(1), 384), 1), flat.max(1)


@PROGRAMS.add(
    lambda d: (
        d.normal(16, 4096, dtype=bf16),
        d.ints(256, 2048, 11008, dtype=u8),
        d.uniform(0.001, 0.01, 32, 11008, dtype=bf16),
    )
)
def int4_weight_matmul(x, packed, scales):
    w = jnp.stack([packed & 15, packed >> 4], 1).astype(i8) - 8
    return x @ (w.reshape(32, 128, -1).astype(bf16) * scales[:, None]).reshape(4096, -1)


@PROGRAMS.add(lambda d: (d.normal(64, 56, 56, 96, dtype=bf16), d.normal(96, dtype=bf16)))
def swin_shift_and_merge(x, gain):
    x = jnp.roll(x, (-3, -3), (1, 2))
    windows = x.reshape(64, 8, 7, 8, 7, 96).swapaxes(2, 3).reshape(-1, 49, 96) * gain
    merged = jnp.concatenate([x[:, i::2, j::2] for i in (0, 1) for j in (0, 1)], -1)
    return windows, jax.nn.standardize(merged.astype(f32)).astype(bf16)


@PROGRAMS.add(lambda d: (d.normal(1024, 6, 49, 49, dtype=bf16), d.normal(169, 6)))
def relative_bias_grad(scores, table):
    y, x = np.divmod(np.arange(49), 7)
    index = (y[:, None] - y + 6) * 13 + x[:, None] - x + 6
    return jax.grad(lambda t: (jax.nn.softmax(scores + t[index].transpose(2, 0, 1)) ** 2).sum())(
        table
    )


@PROGRAMS.add(
    lambda d: (d.normal(4, 8, 767, 767, dtype=bf16), d.normal(4, 8, 767, 767, dtype=bf16))
)
def transformer_xl_shift(content, position):
    shifted = jnp.pad(position, ((0, 0),) * 3 + ((1, 0),)).reshape(4, 8, 768, 767)[:, :, 1:]
    return jax.nn.softmax(
        jnp.where(jnp.tri(767, dtype=bool), content.astype(f32) + shifted, -1e9)
    ).astype(bf16)


@PROGRAMS.add(
    lambda d: (
        d.ints(127, 2048, 16, 4, 64, dtype=i8),
        d.uniform(0, 0.01, 2048, 16, 4),
        d.ints(2048, 96, 63),
        d.normal(96, 4, 64),
    )
)
def paged_int8_key_scores(keys, scales, pages, q):
    k = (keys[pages] * scales[pages][..., None]).reshape(96, -1, 4, 64)
    return jax.nn.softmax((k * q[:, None]).sum(-1) / 8, 1)


@PROGRAMS.add(
    lambda d: (
        d.normal(13, 257, 32, 128, dtype=bf16),
        d.normal(13, 257, 32),
        d.normal(257, 32, 128, dtype=bf16),
    )
)
def merge_attention_splits(parts, lse, gate):
    out = (parts * jax.nn.softmax(lse, 0)[..., None]).sum(0) * jax.nn.sigmoid(gate.astype(f32))
    return out.astype(bf16), jax.nn.logsumexp(lse, 0)


@PROGRAMS.add(lambda d: (d.normal(600_011, 40),))
def router_balance_loss(logits):
    top, which = lax.top_k(logits, 2)
    load = jax.nn.one_hot(which, 40).sum(1).mean(0)
    return (
        jax.nn.softmax(top),
        (load * jax.nn.softmax(logits).mean(0)).sum(),
        (jax.nn.logsumexp(logits, 1) ** 2).mean(),
    )


@PROGRAMS.add(
    lambda d: (pixels(d, 4096, 5504), d.uniform(0.5, 1, 4096, 172, dtype=f16), d.normal(16))
)
def nf4_dequantize_transposed(packed, scales, levels):
    codes = jnp.stack([packed & 15, packed >> 4], -1).reshape(4096, 172, 64)
    return (levels[codes] * scales[..., None]).reshape(4096, -1).T.astype(bf16)


@PROGRAMS.add(lambda d: (d.normal(6144, 6144, dtype=f16),))
def two_of_four_pruning(w):
    g = jnp.abs(w).reshape(6144, -1, 4)
    ahead = (g[..., None, :] > g[..., None]) | (
        (g[..., None, :] == g[..., None]) & jnp.tri(4, k=-1, dtype=bool)
    )
    keep = (ahead.sum(-1) < 2).reshape(w.shape)
    return w * keep, jnp.packbits(keep, axis=1)


@PROGRAMS.add(lambda d: (d.normal(7168, 7168, dtype=bf16),))
def block_scales_both_ways(w):
    a = jnp.abs(w)
    tile = a.reshape(56, 128, 56, 128).max((1, 3)).astype(f32)
    return (w / tile.repeat(128, 0).repeat(128, 1)).astype(f16), a.max(0), a.max(1)


@PROGRAMS.add(lambda d: (d.normal(100_003, 96), d.ints(100_003, 30_000, 27), d.ints(27, 30_000)))
def embedding_bag_pools(table, ids, lengths):
    e, on = table[ids], (jnp.arange(27) <= lengths[:, None])[..., None]
    return jnp.concatenate([e.mean(1, where=on), e.max(1, where=on, initial=-9.0), e[:, 0]], -1)


@PROGRAMS.add(lambda d: (d.normal(128, 1152, 10, 16),))
def capsule_routing(votes):
    logits = jnp.zeros(votes.shape[:3])
    for _ in range(3):
        s = (jax.nn.softmax(logits)[..., None] * votes).sum(1)
        n = (s * s).sum(-1, keepdims=True)
        v = s * jnp.sqrt(n) / (1 + n)
        logits += (votes * v[:, None]).sum(-1)
    return v


@PROGRAMS.add(lambda d: (d.normal(64, 64, 64, 3, 15), pixels(d, 64, 64, 64, 3)))
def logistic_mixture_grad(params, image):
    def loss(p):
        w, mean, scale = jnp.split(p, 3, -1)
        z = (image[..., None] / 127.5 - 1 - mean) * jnp.exp(-0.3 * scale)
        return -jax.nn.logsumexp(
            jax.nn.log_softmax(w) - z - 0.3 * scale - 2 * jax.nn.softplus(-z), -1
        ).sum()

    return jax.value_and_grad(loss)(params)


@PROGRAMS.add(lambda d: (d.normal(48, 28, 28, 192, dtype=bf16), d.normal(192)))
def global_response_norm_grad(x, gamma):
    def loss(x, gamma):
        h = jax.nn.gelu(x.astype(f32))
        g = jnp.sqrt((h * h).sum((1, 2), keepdims=True))
        return ((gamma * h * g / g.mean(-1, keepdims=True) + h) ** 2).sum()

    return jax.grad(loss, (0, 1))(x, gamma)


@PROGRAMS.add(
    lambda d: (d.normal(32, 57, 57, 240, dtype=bf16), d.normal(240, 10) / 8, d.normal(10, 240))
)
def cbam_attention(x, down, up):
    pooled = jnp.stack([x.mean((1, 2), dtype=f32), x.max((1, 2))])
    y = x * jax.nn.sigmoid((jax.nn.relu(pooled @ down) @ up).sum(0))[:, None, None]
    return y.astype(bf16), jnp.stack([y.mean(-1), y.max(-1)], -1)


@PROGRAMS.add(lambda d: (d.normal(8, 2047, 1024, dtype=bf16), d.normal(4, 1024)))
def causal_depthwise_grad(x, taps):
    def loss(x, taps):
        p = jnp.pad(x.astype(f32), ((0, 0), (3, 0), (0, 0)))
        return jax.nn.silu(sum(p[:, k : k + 2047] * taps[k] for k in range(4))).sum()

    return jax.grad(loss, (0, 1))(x, taps)


@PROGRAMS.add(lambda d: (d.normal(16_384, 51), d.normal(16_384, 51)))
def quantile_huber_grad(q, target):
    def loss(q):
        u = target[:, None] - q[..., None]
        huber = jnp.where(jnp.abs(u) < 1, u * u / 2, jnp.abs(u) - 0.5)
        return (jnp.abs((jnp.arange(51)[:, None] + 0.5) / 51 - (u < 0)) * huber).mean(2).sum()

    return jax.value_and_grad(loss)(q)


@PROGRAMS.add(lambda d: (d.normal(4099, 128), d.ints(100, 4099)))
def batch_hard_triplets(x, labels):
    e = normalize(x)
    far, same = 2 - 2 * e @ e.T, labels[:, None] == labels
    return jax.nn.softplus(
        jnp.where(same, far, 0).max(1) - jnp.where(same, 4, far).min(1)
    ), same.sum(0)


@PROGRAMS.add(lambda d: (d.normal(5, 300_007, 21, dtype=bf16),))
def ensemble_uncertainty(logits):
    p = jax.nn.softmax(logits.astype(f32))
    entropy = lambda p: jax.scipy.special.entr(p).sum(-1)
    return (
        entropy(p.mean(0)) - entropy(p).mean(0),
        p.var(0).sum(-1),
        jax.nn.one_hot(logits.argmax(-1), 21, dtype=i8).sum(0).argmax(-1),
    )


@PROGRAMS.add(lambda d: (d.uniform(0, 7.99, 8192, 67), d.normal(67, 9, 48)))
def kan_linear_spline_layer(x, knots):
    k, t, feature = x.astype(i32), (x % 1)[..., None], jnp.arange(67)
    return ((1 - t) * knots[feature, k] + t * knots[feature, k + 1]).sum(1)


@PROGRAMS.add(lambda d: (d.normal(1_000_003, 3),))
def nerf_positional_encoding_grad(x):
    def loss(x):
        z = (x[:, None] * 2.0 ** jnp.arange(6)[:, None]).reshape(-1, 18)
        e = jnp.concatenate([x, jnp.sin(z), jnp.cos(z)], -1)
        return jnp.tanh((e * jnp.linspace(-0.2, 0.2, 39)).sum(-1)).sum(), e.astype(bf16)

    return jax.grad(loss, has_aux=True)(x)
