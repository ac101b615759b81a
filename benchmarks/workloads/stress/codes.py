"""Sequences of symbols: genomes, text, codes and games."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.workloads.stress.common import (
    Programs,
    bf16,
    f16,
    f32,
    i8,
    i16,
    mask,
    pixels,
    u8,
    u32,
)

PROGRAMS = Programs()


@PROGRAMS.add(lambda d: (d.ints(256, 50_000, 626, dtype=u8),))
def unpack_genotypes(packed):
    g = ((packed[..., None] >> jnp.array([0, 2, 4, 6], u8)) & 3).reshape(len(packed), -1)
    called = g != 3
    p = jnp.where(called, g, 0).sum(1, keepdims=True) / (2 * called.sum(1, keepdims=True))
    return jnp.where(called, (g - 2 * p) / jnp.sqrt(2 * p * (1 - p)), 0).astype(bf16)


@PROGRAMS.add(lambda d: (d.ints(4, 100_000, 151, dtype=i8),))
def canonical_kmer_minimizers(reads):
    r, k = reads.astype(u32), 13
    forward = sum(r[:, i : 139 + i] << (2 * (k - 1 - i)) for i in range(k))
    backward = sum((3 - r[:, i : 139 + i]) << (2 * i) for i in range(k))
    h = jnp.minimum(forward, backward) * u32(2654435761)
    return lax.reduce_window(h, np.uint32(2**32 - 1), lax.min, (1, 10), (1, 1), "VALID")


@PROGRAMS.add(lambda d: (d.ints(4, 2048, 1001, dtype=i8), d.normal(11, 4, 24)))
def motif_scan(dna, motifs):
    x = jax.nn.one_hot(dna, 4)
    scan = lambda m: lax.conv_general_dilated(
        x, m, (1,), "VALID", dimension_numbers=("NWC", "WIO", "NWC")
    )
    return jnp.maximum(scan(motifs), scan(motifs[::-1, ::-1])).max(1)


@PROGRAMS.add(lambda d: (jnp.maximum(d.ints(40, 20_000, 2001) - 30, 0).astype(i16),))
def single_cell_residuals(counts):
    x = counts.astype(f32)
    mu = x.sum(1, keepdims=True) * x.sum(0) / x.sum()
    z = jnp.clip((x - mu) / jnp.sqrt(mu + mu**2 / 100), -10, 10)
    return z.astype(f16), z.var(0)


@PROGRAMS.add(lambda d: (pixels(d, 60_000_003), pixels(d, 64)))
def base64_encode(data, alphabet):
    a, b, c = data.reshape(-1, 3).T
    return alphabet[
        jnp.stack([a >> 2, (a & 3) << 4 | b >> 4, (b & 15) << 2 | c >> 6, c & 63], 1)
    ].ravel()


@PROGRAMS.add(
    lambda d: (
        pixels(d, 10, 3_000_017),
        pixels(d, 4, 10),
        d.ints(255, 256, dtype=i16),
        pixels(d, 510),
    )
)
def reed_solomon_parity(shards, matrix, log, exp):
    product = jnp.where(
        (shards != 0) & (matrix != 0)[..., None], exp[log[matrix][..., None] + log[shards]], 0
    )
    return lax.reduce(product, np.uint8(0), lax.bitwise_xor, (1,))


@PROGRAMS.add(
    lambda d: (d.ints(1 << 30, 20_011, 97, dtype=u32), d.ints(1 << 30, 2, 128, dtype=u32))
)
def minhash_bands(shingles, seeds):
    h = shingles[..., None] * (seeds[0] | 1) + seeds[1]
    signature = (h ^ h >> 15).min(1)
    return signature, (signature.reshape(-1, 32, 4) * jnp.array([1, 31, 961, 29791], u32)).sum(-1)


@PROGRAMS.add(lambda d: (d.ints(1 << 30, 6_000_011, dtype=u32), pixels(d, 1 << 22)))
def bloom_filter_query(keys, bits):
    h = (
        keys[:, None] * jnp.uint32(2654435761)
        + jnp.arange(7, dtype=u32) * (keys[:, None] * 40503 | 1)
    ) >> 7
    hit = (bits[h >> 3] >> (h & 7) & 1).astype(bool).all(1)
    return hit, hit.sum()


@PROGRAMS.add(lambda d: (d.normal(4001, 648, 6, dtype=f16),))
def ldpc_min_sum(messages):
    size, sign = jnp.abs(messages), jnp.where(messages < 0, -1, 1).astype(i8)
    first = jnp.arange(6) == size.argmin(-1, keepdims=True)
    second = jnp.where(first, jnp.inf, size).min(-1, keepdims=True)
    return (
        0.75
        * jnp.where(first, second, size.min(-1, keepdims=True))
        * sign
        * sign.prod(-1, keepdims=True, dtype=i8)
    )


@PROGRAMS.add(lambda d: (d.ints(10, 100_003, 9, 9, dtype=i8) * mask(d, 0.4, 100_003, 9, 9),))
def sudoku_candidates(board):
    has = board[..., None] == jnp.arange(1, 10)
    box = has.reshape(-1, 3, 3, 3, 3, 9).any((2, 4)).repeat(3, 1).repeat(3, 2)
    free = ~(has.any(1, keepdims=True) | has.any(2, keepdims=True) | box) & (board == 0)[..., None]
    return free, jnp.where(board == 0, free.sum(-1), 10).reshape(-1, 81).argmin(1)


@PROGRAMS.add(lambda d: (mask(d, 0.3, 8191, 19, 19, 17), d.ints(8, 8191)))
def go_board_symmetries(planes, which):
    def one(p, k):
        return lax.switch(
            k, [lambda p, n=n: jnp.rot90(p[::-1] if n > 3 else p, n % 4) for n in range(8)], p
        )

    return jax.vmap(one)(planes, which).transpose(0, 3, 1, 2).astype(bf16)


@PROGRAMS.add(lambda d: (d.ints(1000, 301, 301), d.ints(301, 512, 301)))
def two_opt_best_move(distance, tours):
    def one(a):
        b = jnp.roll(a, -1)
        edge = distance[a, b]
        gain = jnp.triu(edge[:, None] + edge - distance[a[:, None], a] - distance[b[:, None], b], 2)
        return jnp.unravel_index(gain.argmax(), gain.shape), gain.max(), edge.sum()

    return jax.vmap(one)(tours)
