"""Finance, statistics and queries on tables."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.workloads.stress.common import (
    Programs,
    f32,
    i8,
    i16,
    i32,
    mask,
    take,
    u8,
)

PROGRAMS = Programs()


@PROGRAMS.add(lambda d: (d.normal(2521, 8000),))
def bollinger_bands(prices):
    w = jnp.stack([prices[i : len(prices) - 19 + i] for i in range(20)])
    mid, sd = w.mean(0), w.std(0)
    return mid - 2 * sd, mid + 2 * sd


@PROGRAMS.add(lambda d: (d.uniform(90, 110, 3000, 390, 32), d.ints(1000, 3000, 390, 32, dtype=i16)))
def ohlc_bars(price, size):
    p = price.reshape(3000, 26, 15, 32)
    v = size.reshape(p.shape).astype(f32) + 1
    vwap = (p * v).sum(2) / v.sum(2)
    return jnp.stack([p[:, :, 0], p.max(2), p.min(2), p[:, :, -1], vwap], -1)


@PROGRAMS.add(lambda d: (d.uniform(80, 120, 16384), d.uniform(0.15, 0.4, 16384)))
def american_put_tree(strike, vol):
    n, r = 100, 0.03
    step = vol[:, None] * np.sqrt(1 / n)
    p = (np.exp(r / n) - jnp.exp(-step)) / (2 * jnp.sinh(step))
    j = jnp.arange(n + 1)

    def exercise(t):
        return jnp.maximum(strike[:, None] - 100 * jnp.exp(step * (2 * j - t)), 0)

    def back(i, v):
        hold = np.exp(-r / n) * (p * jnp.roll(v, -1, 1) + (1 - p) * v)
        return jnp.maximum(hold, exercise(n - 1 - i))

    return lax.fori_loop(0, n, back, exercise(n))[:, 0]


@PROGRAMS.add(
    lambda d: (
        d.uniform(0.01, 0.05, 33),
        d.uniform(0, 30, 200_000, 41),
        d.uniform(0, 5, 200_000, 41),
    )
)
def key_rate_durations(curve, times, cash):
    def value(c):
        i = times.astype(i32)
        w = times - i
        return (cash * jnp.exp(-((1 - w) * c[i] + w * c[i + 1]) * times)).sum(1).mean()

    return jax.value_and_grad(value)(curve)


@PROGRAMS.add(lambda d: (d.normal(8192, 16), d.normal(16, 5001), d.uniform(0, 1, 5001)))
def credit_expected_shortfall(factors, loadings, exposure):
    default = jax.scipy.stats.norm.cdf((-2 - 0.1 * factors @ loadings) / 0.9)
    loss = jnp.sort((default * exposure).sum(1))
    return loss[-82], loss[-82:].mean(), default.mean(0)


@PROGRAMS.add(lambda d: (d.normal(1000, 32768) * 0.01,))
def garch_likelihood(returns):
    def step(h, r):
        return 1e-5 + 0.08 * r * r + 0.85 * h, jnp.log(h) + r * r / h

    return -0.5 * lax.scan(step, returns.var(0), returns)[1].mean(0)


@PROGRAMS.add(lambda d: (d.normal(8, 1000, 5003),))
def split_r_hat(draws):
    x = jnp.concatenate([draws[:, :500], draws[:, 500:]])
    within = x.var(1, ddof=1).mean(0)
    return jnp.sqrt(499 / 500 + x.mean(1).var(0, ddof=1) / within)


@PROGRAMS.add(lambda d: (d.normal(20_011, 2), d.key()))
def bootstrap_correlation(data, key):
    def one(k):
        s = data[jax.random.randint(k, (len(data),), 0, len(data))]
        return ((s - s.mean(0)) / s.std(0)).prod(1).mean()

    return jax.vmap(one)(jax.random.split(key, 1000))


@PROGRAMS.add(lambda d: (d.normal(1_500_001, 27), d.ints(10, 1_500_001, 27, dtype=i8) == 0))
def masked_column_moments(x, missing):
    x = jnp.where(missing, jnp.nan, x)
    z = (x - jnp.nanmean(x, 0)) / jnp.nanstd(x, 0)
    return jnp.nanmean(z**3, 0), jnp.nanmean(z**4, 0), jnp.nanargmax(x, 0), missing.any(1)


@PROGRAMS.add(
    lambda d: (d.normal(60_000, 50), d.ints(50, 100, 63), d.normal(100, 63), d.normal(100, 64))
)
def boosted_tree_inference(x, feature, threshold, leaves):
    def tree(row, f, t, leaf):
        node = 0
        for _ in range(6):
            node = 2 * node + 1 + (row[f[node]] > t[node])
        return leaf[node - 63]

    votes = jax.vmap(lambda row: jax.vmap(tree, (None, 0, 0, 0))(row, feature, threshold, leaves))(
        x
    )
    return jax.nn.sigmoid(0.1 * votes.sum(1))


@PROGRAMS.add(lambda d: (d.normal(100_000), d.normal(301, 2), d.ints(3, 100_000, 301, dtype=i8)))
def item_response_grad(ability, items, answers):
    def loss(a, items):
        z = jax.nn.softplus(items[:, 0]) * (a[:, None] - items[:, 1])
        return -jnp.where(answers < 2, jax.nn.log_sigmoid(jnp.where(answers == 1, z, -z)), 0).sum()

    return jax.value_and_grad(loss, (0, 1))(ability, items)


@PROGRAMS.add(lambda d: (d.normal(21, 361, 720), d.normal(361, 720)))
def ensemble_crps(members, truth):
    spread = jnp.abs(members[:, None] - members[None]).mean((0, 1))
    return (
        jnp.abs(members - truth).mean(0) - spread / 2,
        (members < truth).sum(0),
        jnp.sort(members, 0)[10],
    )


@PROGRAMS.add(
    lambda d: (
        d.normal(4099, 8191),
        d.normal(4099, 8191),
        d.uniform(0.5, 1, 4099),
        d.uniform(0.5, 1, 8191),
    )
)
def adafactor_update(w, g, rows, columns):
    rows, columns = 0.9 * rows + 0.1 * (g * g).mean(1), 0.9 * columns + 0.1 * (g * g).mean(0)
    u = g * lax.rsqrt(rows[:, None] * columns / rows.mean())
    return (
        w - 0.01 * jnp.sqrt((w * w).mean()) * u / jnp.maximum(1, jnp.sqrt((u * u).mean())),
        rows,
        columns,
    )


@PROGRAMS.add(lambda d: (d.normal(100_000, 100),))
def simplex_projection(x):
    top = jnp.sort(x, 1)[:, ::-1]
    return jnp.maximum(x - ((jnp.cumsum(top, 1) - 1) / jnp.arange(1, 101)).max(1, keepdims=True), 0)


@PROGRAMS.add(lambda d: (d.uniform(-5, 5, 200_000, 63), d.ints(200_000, 3, 200_000), d.key()))
def differential_evolution(x, parents, key):
    rastrigin = lambda v: (v * v + 10 - 10 * jnp.cos(2 * np.pi * v)).sum(1)
    a, b, c = x[parents]
    trial = jnp.where(
        jax.random.bernoulli(key, 0.7, x.shape), jnp.clip(a + 0.5 * (b - c), -5, 5), x
    )
    return trial, jnp.minimum(rastrigin(trial), rastrigin(x))


@PROGRAMS.add(lambda d: (d.normal(1500, 2000),))
def total_variation_denoise(image):
    def div(p):
        return jnp.diff(p[..., 0], axis=0, prepend=0.0) + jnp.diff(p[..., 1], axis=1, prepend=0.0)

    def step(_, p):
        u = div(p) - image
        g = jnp.stack(
            [jnp.diff(u, axis=0, append=u[-1:]), jnp.diff(u, axis=1, append=u[:, -1:])], -1
        )
        return (p + g / 8) / (1 + jnp.linalg.norm(g, axis=-1, keepdims=True) / 8)

    return image - div(lax.fori_loop(0, 12, step, jnp.zeros((*image.shape, 2))))


@PROGRAMS.add(
    lambda d: (
        d.ints(6, 10_000_019, dtype=i8),
        d.uniform(1, 50, 10_000_019),
        d.uniform(0, 0.1, 10_000_019),
        d.ints(2500, 10_000_019, dtype=i16),
    )
)
def pricing_summary_query(group, price, discount, day):
    columns = jnp.stack([price, price * (1 - discount), discount, jnp.ones_like(price)], 1)
    on = (group[:, None] == jnp.arange(6)) & (day < 2400)[:, None]
    return jnp.where(on[..., None], columns[:, None], 0).sum(0)


@PROGRAMS.add(lambda d: (d.normal(3, 5_000_011), d.ints(200_000, 5_000_011)))
def grouped_z_scores(columns, group):
    x = columns.T
    sums = jax.ops.segment_sum(
        jnp.concatenate([x, x * x, jnp.ones((len(x), 1))], 1), group, 200_000
    )[group]
    mean = sums[:, :3] / sums[:, 6:]
    return (x - mean) * lax.rsqrt(sums[:, 3:6] / sums[:, 6:] - mean**2 + 0.1)


@PROGRAMS.add(lambda d: (d.normal(12, 2003),))
def kendall_tau_matrix(x):
    s = jnp.sign(x[:, :, None] - x[:, None]).astype(i8)
    return (s[:, None] * s).sum((2, 3)) / (2003 * 2002)


@PROGRAMS.add(lambda d: (d.ints(50, 14_009, 5, dtype=i16),))
def pareto_dominance(cost):
    beats = (cost[:, None] <= cost).all(-1) & (cost[:, None] < cost).any(-1)
    return beats.sum(0), beats.sum(1)


@PROGRAMS.add(lambda d: (d.uniform(0, 1, 8_000_009), mask(d, 0.3, 8_000_009)))
def calibration_bins(p, label):
    edges = np.linspace(0, 1, 16, dtype=np.float32)
    inside = (p >= edges[:-1, None]) & (p < edges[1:, None])
    return inside.sum(1), (inside * p).sum(1), (inside & label).sum(1), ((p - label) ** 2).mean()


@PROGRAMS.add(lambda d: (d.normal(23, 41, 6, 37, 131),))
def factorial_anova(y):
    r = jnp.exp(0.3 * y)
    return r.mean((1, 2, 3, 4)), r.mean((0, 2, 4)), r.mean((0, 1, 3)), r.var(2).mean((0, 3))


@PROGRAMS.add(lambda d: (d.normal(400_009, 31), d.normal(400_009, 31)))
def wilcoxon_signed_rank(a, b):
    size = jnp.abs(a - b)
    rank = size.argsort(1).argsort(1) + 1
    return (jnp.where(a > b, rank, 0).sum(1) - 248) / np.sqrt(2604), jnp.median(size, 1)


@PROGRAMS.add(lambda d: (d.ints(1000, 3001, 6), d.ints(1000, 6007, 6), d.normal(6007)))
def manhattan_knn_regression(queries, points, y):
    near, which = lax.top_k(
        -(jnp.abs(queries[:, None] - points).sum(-1) * 8192 + jnp.arange(6007)), 5
    )
    w = 1 / (1 - near // 8192)
    return (w * y[which]).sum(1) / w.sum(1)


@PROGRAMS.add(lambda d: (d.ints(12, 500_009, 23, dtype=u8), d.normal(23, 12, 5)))
def categorical_naive_bayes(x, logits):
    post = jax.nn.softmax(jax.nn.log_softmax(logits, 1)[jnp.arange(23), x].sum(1))
    return post, post.mean(0)


@PROGRAMS.add(lambda d: (d.normal(3001, 5, 3), d.normal(3, 200), d.ints(5, 3001), d.normal(11, 3)))
def mixed_logit_grad(x, draws, chosen, means):
    def likelihood(mean):
        p = jax.nn.softmax((x[..., None] * (mean[:, None] + draws)).sum(2), 1)
        return jnp.log(take(p, chosen[:, None, None], 1).mean(-1)).sum()

    return jax.vmap(jax.value_and_grad(likelihood))(means)


@PROGRAMS.add(lambda d: (d.normal(5, 1001), d.uniform(0.5, 3, 5, 1001)))
def consumption_savings_bellman(value, cash):
    saved = jnp.linspace(0, 0.49, 20_001)
    future = jax.vmap(lambda v: jnp.interp(saved, jnp.linspace(0, 0.5, 1001), v))(value)
    total = -((cash[..., None] - saved) ** -1.5) / 1.5 + 0.95 * future[:, None]
    return total.max(-1), jax.nn.logsumexp(total, -1)
