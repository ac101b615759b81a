"""Scans, loops and cumulative operations."""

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
    pixels,
    take,
    u8,
    u32,
)

PROGRAMS = Programs()


@PROGRAMS.add(lambda d: (pixels(d, 64, 400_009), d.ints(1 << 30, 256, dtype=u32)))
def table_crc(data, table):
    start = jnp.full(data.shape[1], 0xFFFFFFFF, u32)
    return ~lax.scan(lambda c, b: (table[(c ^ b) & 255] ^ c >> 8, None), start, data)[0]


@PROGRAMS.add(lambda d: (pixels(d, 100_003, 120), d.ints(11, 256), d.ints(37, 37, 11)))
def dfa_lexer(text, classes, moves):
    def one(line):
        return lax.scan(lambda s, c: (moves[s, classes[c]], s.astype(u8)), jnp.int32(0), line)

    return jax.vmap(one)(text)


@PROGRAMS.add(lambda d: (d.ints(4, 20_011, 31, dtype=i8), d.ints(4, 20_011, 37, dtype=i8)))
def levenshtein_rows(a, b):
    k = jnp.arange(38)

    def one(a, b):
        def row(prev, c):
            best = jnp.concatenate([prev[:1] + 1, jnp.minimum(prev[1:] + 1, prev[:-1] + (b != c))])
            return lax.cummin(best - k) + k, None

        return lax.scan(row, k, a)[0][-1]

    return jax.vmap(one)(a, b)


@PROGRAMS.add(lambda d: (d.ints(90, 40, 2003), d.ints(100, 40, 2003)))
def knapsack_values(weights, values):
    room = jnp.arange(1001)

    def item(best, wv):
        left = room - wv[0][:, None]
        return jnp.maximum(
            best, jnp.where(left >= 0, take(best, jnp.maximum(left, 0)) + wv[1][:, None], 0)
        ), None

    return lax.scan(item, jnp.zeros((2003, 1001), i32), (weights, values))[0]


@PROGRAMS.add(lambda d: (d.ints(1 << 30, 2_000_003), d.ints(1 << 30, 2_000_003)))
def euclid_gcd(a, b):
    g = jnp.gcd(a, b)
    return g, (g == 1).sum()


@PROGRAMS.add(lambda d: (d.ints(4_000_037, 4_000_037),))
def forest_roots(noise):
    parent = noise % (jnp.arange(len(noise)) + 1)
    return lax.while_loop(lambda p: (p[p] != p).any(), lambda p: p[p], parent)


@PROGRAMS.add(lambda d: (mask(d, 0.5, 2047, 2049),))
def life_population(board):
    def step(b, _):
        n = sum(jnp.roll(b, (i - 1, j - 1), (0, 1)).astype(u8) for i, j in np.ndindex(3, 3))
        b = (n == 3) | (b & (n == 4))
        return b, b.sum()

    return lax.scan(step, board, length=20)


@PROGRAMS.add(lambda d: (pixels(d, 64, 120, 701),))
def seam_carving_costs(energy):
    def row(cost, e):
        p = jnp.pad(cost, ((0, 0), (1, 1)), constant_values=1 << 20)
        options = jnp.stack([p[:, :-2], cost, p[:, 2:]])
        return options.min(0) + e, options.argmin(0).astype(i8)

    return lax.scan(row, jnp.zeros((64, 701), i32), energy.swapaxes(0, 1))


@PROGRAMS.add(lambda d: (d.uniform(5, 15, 96, 50_021),))
def holt_winters(y):
    def step(state, x):
        level, trend, season = state
        new = 0.3 * (x - season[0]) + 0.7 * (level + trend)
        last = 0.2 * (x - new) + 0.8 * season[0]
        return (
            new,
            0.1 * (new - level) + 0.9 * trend,
            jnp.roll(season, -1, 0).at[-1].set(last),
        ), level + trend + season[0]

    fit = lax.scan(step, (y[0], 0 * y[0], y[:12] - y[:12].mean(0)), y)[1]
    return jnp.abs(fit - y).mean(0)


@PROGRAMS.add(lambda d: (d.uniform(0.2, 1, 60, 30_011, 5), d.uniform(0, 0.15, 5, 5)))
def age_structured_epidemic_grad(mobility, contacts):
    def peak(c):
        def day(state, m):
            s, i = state
            new = s * -jnp.expm1(-m * (c * i[:, None]).sum(-1))
            return (s - new, 0.9 * i + new), new.sum(-1)

        i = jnp.full((30_011, 5), 0.01)
        return (lax.scan(day, (1 - i, i), mobility)[1] ** 2).sum(0).mean()

    return jax.grad(peak)(contacts)


@PROGRAMS.add(lambda d: (d.ints(30, 100, 40_009, dtype=i16),))
def multi_server_queue(service):
    def arrive(busy, s):
        busy = jnp.maximum(busy - 3, 0)
        return busy + jax.nn.one_hot(busy.argmin(1), 6, dtype=i32) * s[:, None], busy.min(1)

    wait = lax.scan(arrive, jnp.zeros((40_009, 6), i32), service)[1]
    return wait.mean(1), wait.max(0)


@PROGRAMS.add(lambda d: (d.ints(500_009, 500_009, 11), d.ints(1 << 20, 40, 200_003)))
def graph_random_walks(neighbours, dice):
    step = lambda at, r: (neighbours[at, r % 11],) * 2
    return lax.scan(step, jnp.arange(200_003), dice)[1].T


@PROGRAMS.add(lambda d: (d.normal(100_003, 29, 2),))
def weiszfeld_medians(x):
    def step(_, m):
        w = lax.rsqrt(((x - m[:, None]) ** 2).sum(-1, keepdims=True) + 0.01)
        return (w * x).sum(1) / w.sum(1)

    return lax.fori_loop(0, 12, step, x.mean(1))


@PROGRAMS.add(lambda d: (d.uniform(10, 30, 500_009, 17),))
def bond_yield_bisection(cash):
    def halve(_, ends):
        mid = ends.mean(1)
        high = (cash * jnp.exp(-mid[:, None] * jnp.arange(1, 18))).sum(1) > 150
        return jnp.where(
            high[:, None], jnp.stack([mid, ends[:, 1]], 1), jnp.stack([ends[:, 0], mid], 1)
        )

    return lax.fori_loop(0, 24, halve, jnp.tile(jnp.array([0.0, 1.0]), (len(cash), 1))).mean(1)


@PROGRAMS.add(
    lambda d: (
        d.uniform(0, 0.05, 111, 7),
        d.ints(70, 400_009),
        d.ints(7, 400_009),
        d.uniform(0.01, 0.05, 400_009),
    )
)
def life_annuity_values(mortality, age, risk, rate):
    t = jnp.arange(40)
    q = mortality[age[:, None] + t, risk[:, None]]
    value = jnp.cumprod(1 - q, 1) * (1 + rate[:, None]) ** -t
    return value.sum(1), (value * q).sum(1), value.sum(0)


@PROGRAMS.add(lambda d: (mask(d, 0.7, 365, 181, 361),))
def longest_dry_spell(dry):
    day = jnp.arange(365)[:, None, None]
    run = day - lax.cummax(jnp.where(dry, -1, day), 0)
    return run.max(0), run.argmax(0), (run == 5).sum(0)


@PROGRAMS.add(lambda d: (d.ints(5, 300_007, 37, dtype=i8), d.normal(300_007, 37)))
def ranking_metrics(relevance, scores):
    r = take(relevance, jnp.argsort(-scores, 1))
    hit, k = r > 2, jnp.arange(1, 38)
    precision = (hit * jnp.cumsum(hit, 1) / k).sum(1) / jnp.maximum(hit.sum(1), 1)
    return ((2.0**r - 1) / jnp.log2(k + 1)).sum(1), precision, hit.argmax(1)


@PROGRAMS.add(lambda d: (d.ints(6, 4096, 2003, dtype=u8),))
def ctc_collapse(tokens):
    keep = (tokens != 0) & (tokens != jnp.pad(tokens[:, :-1], ((0, 0), (1, 0))))
    slot = jnp.where(keep, jnp.cumsum(keep, 1) - 1, 2003)
    return jnp.zeros_like(tokens).at[jnp.arange(4096)[:, None], slot].set(
        tokens, mode="drop"
    ), keep.sum(1)


@PROGRAMS.add(lambda d: (d.ints(500, 40_009, 256, dtype=i16),))
def otsu_between_class_variance(counts):
    h = counts.astype(i32) + 1
    n, m = jnp.cumsum(h, 1).astype(f32), jnp.cumsum(h * jnp.arange(256), 1).astype(f32)
    a, b = n[:, :-1], n[:, -1:] - n[:, :-1]
    return (a * b * (m[:, :-1] / a - (m[:, -1:] - m[:, :-1]) / b) ** 2).max(1) / n[:, -1] ** 2


@PROGRAMS.add(lambda d: (d.normal(40_009, 6, 30, 2), d.normal(40_009, 30, 2)))
def trajectory_displacement_grad(steps, truth):
    def loss(s):
        error = jnp.sqrt(((jnp.cumsum(s, 2) - truth[:, None]) ** 2).sum(-1) + 0.1)
        return -jax.nn.logsumexp(-error.mean(2), 1).sum(), error[..., -1].min(1)

    return jax.grad(loss, has_aux=True)(steps)
