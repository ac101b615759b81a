"""Signals, audio, images and video."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.workloads.base import complex_normal
from benchmarks.workloads.stress.common import (
    Programs,
    bf16,
    f16,
    f32,
    i8,
    i16,
    i32,
    mask,
    normalize,
    pixels,
    take,
    u8,
    window,
)

PROGRAMS = Programs()


@PROGRAMS.add(lambda d: (complex_normal(d, 2_000_003), complex_normal(d, 16)))
def qam_soft_demapper(y, points):
    metric = -(jnp.abs(y[:, None] - points) ** 2) / 0.5
    bits = (np.arange(16) >> np.arange(4)[:, None]) & 1
    lse = jax.nn.logsumexp
    return jnp.stack([lse(metric[:, b == 1], 1) - lse(metric[:, b == 0], 1) for b in bits], -1)


@PROGRAMS.add(lambda d: (complex_normal(d, 16, 256, 2048),))
def range_doppler_cfar(cube):
    x = jnp.fft.fft(cube * jnp.hanning(256)[:, None], axis=1)
    power = (jnp.abs(jnp.fft.fftshift(x, 1)) ** 2).sum(0)
    noise = sum(jnp.roll(power, s, 1) for s in range(-10, 11) if abs(s) > 2) / 16
    return 10 * jnp.log10(power / noise)


@PROGRAMS.add(lambda d: (d.normal(32, 1001, 512),))
def overlap_add(frames):
    at = (jnp.arange(1001)[:, None] * 128 + jnp.arange(512)).ravel()
    window = jnp.hanning(512)
    out = jnp.zeros((32, 128_512)).at[:, at].add((frames * window).reshape(32, -1))
    return out / (jnp.zeros(128_512).at[at].add(jnp.tile(window**2, 1001)) + 0.1)


@PROGRAMS.add(lambda d: ((d.ints(65536, 24, 960_000, 2) - 32768).astype(i16),))
def pcm_mid_side_mu_law(pcm):
    x = pcm.astype(f32) / 32768
    x = jnp.stack([x[..., 0] + x[..., 1], x[..., 0] - x[..., 1]], 1) / 2
    x = jnp.concatenate([x[..., :1], x[..., 1:] - 0.97 * x[..., :-1]], -1) / 2
    return (jnp.sign(x) * jnp.log1p(255 * jnp.abs(x)) / np.log(256)).astype(f16)


@PROGRAMS.add(lambda d: (d.normal(48, 220_500), d.normal(160, 8)))
def polyphase_resample(x, taps):
    t = jnp.arange(240_000) * 147
    at = jnp.clip(t[:, None] // 160 + jnp.arange(-3, 5), 0, x.shape[1] - 1)
    return (x[:, at] * taps[t % 160]).sum(-1)


@PROGRAMS.add(lambda d: (complex_normal(d, 4, 8, 601, 513), d.normal(4, 601, 513, 3)))
def masked_spatial_covariance(stft, logits):
    mask = jax.nn.softmax(logits, -1)[..., 0]
    cov = jnp.einsum("bctf,bdtf->bfcd", stft * mask[:, None], stft.conj(), precision="highest")
    return cov / mask.sum(1)[..., None, None]


@PROGRAMS.add(lambda d: (d.normal(6000, 1024),))
def yin_pitch_curve(frames):
    lags = jnp.arange(1, 129)
    shifted = jax.vmap(lambda k: lax.dynamic_slice_in_dim(frames, k, 64, 1))(lags)
    diff = ((frames[:, :64] - shifted) ** 2).sum(-1)
    return (diff * lags[:, None] / jnp.cumsum(diff, 0)).T


@PROGRAMS.add(lambda d: (d.uniform(0.001, 0.01, 16, 16000, 1), d.normal(16, 16000, 60)))
def harmonic_synth(f0, logits):
    k = jnp.arange(1, 61)
    phase = 2 * np.pi * f0 * (jnp.arange(16000) % 64)[:, None] * k
    amp = jnp.where(f0 * k < 0.5, 2 * jax.nn.sigmoid(logits) ** 2.3 + 1e-7, 0)
    return (amp / amp.sum(-1, keepdims=True) * jnp.sin(phase)).sum(-1)


@PROGRAMS.add(
    lambda d: (d.ints(256, 16, 1080, 1920, dtype=u8), d.ints(256, 16, 540, 960, 2, dtype=u8))
)
def nv12_to_rgb(y, uv):
    uv = jnp.repeat(jnp.repeat(uv, 2, 1), 2, 2).astype(i32) - 128
    c, u, v = 298 * (y.astype(i32) - 16) + 128, uv[..., 0], uv[..., 1]
    rgb = jnp.stack([c + 409 * v, c - 100 * u - 208 * v, c + 516 * u], -1)
    return jnp.clip(rgb >> 8, 0, 255).astype(u8)


@PROGRAMS.add(lambda d: (d.uniform(0, 1, 2160, 3840, 3), d.uniform(0, 1, 33, 33, 33, 3)))
def colour_lut_3d(image, lut):
    x = image * 32
    i = jnp.minimum(x.astype(i32), 31)
    t, out = x - i, 0
    for corner in np.ndindex(2, 2, 2):
        j = i + np.array(corner)
        w = jnp.where(np.array(corner, bool), t, 1 - t).prod(-1, keepdims=True)
        out += w * lut[j[..., 0], j[..., 1], j[..., 2]]
    return out


@PROGRAMS.add(lambda d: (d.normal(8, 436, 1024, 3), d.normal(8, 436, 1024, 2) * 3))
def optical_flow_warp(images, flow):
    def warp(image, f):
        at = jnp.mgrid[:436, :1024] + jnp.moveaxis(f, -1, 0)
        sample = lambda c: jax.scipy.ndimage.map_coordinates(c, list(at), 1, mode="nearest")
        return jax.vmap(sample, -1, -1)(image)

    return jax.vmap(warp)(images, flow)


@PROGRAMS.add(lambda d: (d.ints(256, 4, 375, 1242, dtype=u8), d.ints(256, 4, 375, 1242, dtype=u8)))
def stereo_block_matching(left, right):
    cost = jnp.stack([jnp.abs(left.astype(i32) - jnp.roll(right, s, 2)) for s in range(24)], 1)
    return lax.reduce_window(cost, 0, lax.add, (1, 1, 5, 5), (1, 1, 1, 1), "SAME").argmin(1)


@PROGRAMS.add(lambda d: (d.uniform(0, 1, 1501, 2001),))
def median_filter(x):
    p = jnp.pad(x, 1, mode="reflect")
    return jnp.median(
        jnp.stack([p[i : i + 1501, j : j + 2001] for i, j in np.ndindex(3, 3)], -1), -1
    )


@PROGRAMS.add(lambda d: (d.ints(256, 12, 1201, 1601, dtype=u8),))
def integral_image_threshold(x):
    s = jnp.pad(x.astype(i32), ((0, 0), (8, 7), (8, 7))).cumsum(1).cumsum(2)
    box = s[:, 15:, 15:] - s[:, :-15, 15:] - s[:, 15:, :-15] + s[:, :-15, :-15]
    return x.astype(i32) * 225 > box


@PROGRAMS.add(lambda d: (d.normal(6, 2048, 2048),))
def haar_wavelet_denoise(x):
    a, b, c, e = x[:, ::2, ::2], x[:, ::2, 1::2], x[:, 1::2, ::2], x[:, 1::2, 1::2]
    shrink = lambda v: jnp.sign(v) * jnp.maximum(jnp.abs(v) - 0.5, 0)
    s, h, v, g = a + b + c + e, shrink(a - b + c - e), shrink(a + b - c - e), shrink(a - b - c + e)
    out = jnp.zeros_like(x).at[:, ::2, ::2].set(s + h + v + g).at[:, ::2, 1::2].set(s - h + v - g)
    return out.at[:, 1::2, ::2].set(s + h - v - g).at[:, 1::2, 1::2].set(s - h - v + g) / 4


@PROGRAMS.add(
    lambda d: (
        d.ints(256, 256, 256, 256, 3, dtype=u8),
        d.ints(33, 256, 2),
        d.ints(2, 256, dtype=bool),
    )
)
def crop_flip_patchify(images, corner, flip):
    def one(x, c, f):
        x = lax.dynamic_slice(x, (c[0], c[1], 0), (224, 224, 3))
        return jnp.where(f, x[:, ::-1], x)

    x = jax.vmap(one)(images, corner, flip).astype(bf16) / 128 - 1
    return x.reshape(-1, 14, 16, 14, 16, 3).transpose(0, 1, 3, 2, 4, 5).reshape(-1, 196, 768)


@PROGRAMS.add(
    lambda d: (
        d.normal(8, 270, 480, 32, dtype=bf16),
        d.normal(3, 3, 32, 48, dtype=bf16) / 16,
        d.normal(48, dtype=bf16),
    )
)
def subpixel_super_resolution(x, w, b):
    y = lax.conv_general_dilated(
        jax.nn.leaky_relu(x), w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
    return jnp.tanh((y + b).reshape(8, 270, 480, 4, 4, 3).swapaxes(2, 3).reshape(8, 1080, 1920, 3))


@PROGRAMS.add(lambda d: (d.normal(2, 5, 96, 128, 128), d.ints(5, 2, 96, 128, 128, dtype=u8)))
def dice_loss_grad(logits, labels):
    def loss(z):
        p, t = jax.nn.softmax(z, 1), jax.nn.one_hot(labels, 5, axis=1)
        return 1e6 * (1 - (2 * (p * t).sum((0, 2, 3, 4)) / (p + t).sum((0, 2, 3, 4))).mean())

    return jax.value_and_grad(loss)(logits)


@PROGRAMS.add(lambda d: (d.normal(180, 729), d.uniform(0, np.pi, 180)))
def ct_backprojection(sinogram, angles):
    y, x = jnp.mgrid[:512, :512] - 255.5

    def view(row, a):
        t = x * jnp.cos(a) + y * jnp.sin(a) + 364
        i = jnp.floor(t).astype(i32)
        return row[i] + (t - i) * (row[i + 1] - row[i])

    return jax.vmap(view)(sinogram, angles).mean(0)


@PROGRAMS.add(lambda d: (d.ints(4096, 4000, 6000, dtype=jnp.uint16),))
def bayer_demosaic(raw):
    n = window(raw.astype(f32) / 4095, 3, "reflect")
    h, v, x = (n[3] + n[5]) / 2, (n[1] + n[7]) / 2, (n[0] + n[2] + n[6] + n[8]) / 4
    site = jnp.tile(jnp.array([[0, 1], [2, 3]]), (2000, 3000))
    at = [site == k for k in range(4)]
    plus = (h + v) / 2
    planes = [n[4], h, v, x], [plus, n[4], n[4], plus], [x, v, h, n[4]]
    return jnp.stack([jnp.select(at, p) for p in planes], -1).astype(f16)


@PROGRAMS.add(lambda d: (pixels(d, 2160, 3840, 3), pixels(d, 37, 3)))
def palette_quantize(image, palette):
    index = ((image[:, :, None].astype(i32) - palette) ** 2).sum(-1).argmin(-1)
    return index.astype(u8), palette[index]


@PROGRAMS.add(lambda d: (pixels(d, 12, 1080, 1920, 3),))
def rgb_to_hsv(image):
    x = image.astype(f32)
    top, span, which = x.max(-1), jnp.ptp(x, -1), image.argmax(-1)[..., None]
    hue = (take(x, (which + 1) % 3) - take(x, (which + 2) % 3) + 2 * which * span[..., None])[
        ..., 0
    ]
    return jnp.stack([hue / (6 * jnp.maximum(span, 1)), span / jnp.maximum(top, 1), top / 255], -1)


@PROGRAMS.add(lambda d: (pixels(d, 4096, 4096), d.uniform(0, 1, 9, 9, 256)))
def clahe_apply(image, tables):
    y, x = jnp.ogrid[:4096, :4096]
    i, j, a, b = y // 512, x // 512, y % 512 / 512, x % 512 / 512
    row = lambda k: (1 - b) * tables[k, j, image] + b * tables[k, j + 1, image]
    return (1 - a) * row(i) + a * row(i + 1)


@PROGRAMS.add(lambda d: (pixels(d, 5001, 7003), d.ints(59, 256, dtype=u8)))
def local_binary_patterns(image, uniform):
    around = jnp.stack([w for k, w in enumerate(window(image, 3)) if k != 4], -1)
    return uniform[((around >= image[..., None]) << jnp.arange(8)).sum(-1)]


@PROGRAMS.add(lambda d: (d.uniform(0, 1, 2400, 3200), d.ints(9, 2400, 3200, dtype=i8)))
def hog_cells(magnitude, orientation):
    cells = (
        (jax.nn.one_hot(orientation, 9) * magnitude[..., None])
        .reshape(300, 8, 400, 8, 9)
        .sum((1, 3))
    )
    return normalize(
        jnp.concatenate([cells[:-1, :-1], cells[1:, :-1], cells[:-1, 1:], cells[1:, 1:]], -1)
    )


@PROGRAMS.add(lambda d: (mask(d, 0.6, 6001, 8001),))
def morphological_opening(image):
    eroded = jnp.stack(window(image, 3)).all(0)
    opened = jnp.stack(window(eroded, 5)).any(0)
    return opened, (image & ~opened).sum()


@PROGRAMS.add(lambda d: (d.uniform(0, 1, 7, 1500, 2000, 3, dtype=f16),))
def exposure_fusion(shots):
    x = shots.astype(f32)
    w = x.std(-1) * jnp.exp(-12.5 * (x - 0.5) ** 2).prod(-1) + 1e-6
    return (x * (w / w.sum(0))[..., None]).sum(0)


@PROGRAMS.add(lambda d: (pixels(d, 96, 480, 641, 3),))
def grey_world_statistics(images):
    x = (images / 255) ** 2.2
    return x.mean((1, 2)), x.max((1, 2)), (x**6).mean((1, 2)) ** (1 / 6), x.std((0, 1, 2))


@PROGRAMS.add(lambda d: (pixels(d, 4320, 7680), d.uniform(8, 100, 8, 8)))
def jpeg_dct_zigzag(image, steps):
    k = np.arange(8)
    c = jnp.asarray(np.cos((2 * k + 1) * k[:, None] * np.pi / 16) / 2, f32)
    blocks = (image.astype(f32) - 128).reshape(540, 8, 960, 8).transpose(0, 2, 1, 3)
    order = sorted(range(64), key=lambda n: (n // 8 + n % 8, n * (-1) ** (n // 8 + n % 8 + 1)))
    return (c @ blocks @ c.T / steps).reshape(-1, 64)[:, np.array(order)]


@PROGRAMS.add(lambda d: (pixels(d, 1088, 1920), pixels(d, 1088, 1920)))
def video_motion_search(now, before):
    error = jnp.abs(jnp.stack(window(before, 5)).astype(i16) - now)
    sad = error.reshape(25, 68, 16, 120, 16).sum((2, 4))
    return sad.argmin(0), sad.min(0)


@PROGRAMS.add(lambda d: (d.ints(2000, 301, 383, 385, dtype=i16),))
def intensity_projections(volume):
    x = jnp.clip(volume * 0.8 - 200, 0, 1200)
    return x.max(0), x.max(1), x.max(2), volume.argmax(1)


@PROGRAMS.add(
    lambda d: (d.normal(200, 64, 48, 17, dtype=bf16), d.normal(200, 64, 48, 17, dtype=bf16))
)
def keypoints_with_flip_test(heat, mirrored):
    swap = np.array([0] + [k + (1 if k % 2 else -1) for k in range(1, 17)])
    h = heat.astype(f32) + mirrored[:, :, ::-1, swap]
    p = jax.nn.softmax(h, (1, 2))
    x, y = (p.sum(1) * jnp.arange(48)[:, None]).sum(1), (p.sum(2) * jnp.arange(64)[:, None]).sum(1)
    return jnp.stack([x, y], -1), h.reshape(200, -1, 17).argmax(1)


@PROGRAMS.add(lambda d: (d.ints(600, 120_001, 4), d.ints(600, 16, 37, 4)))
def anchor_matching(anchors, truth):
    def one(t):
        a = anchors[:, None]
        sides = jnp.minimum(a[..., :2] + a[..., 2:], t[:, :2] + t[:, 2:]) - jnp.maximum(
            a[..., :2], t[:, :2]
        )
        both = jnp.maximum(sides, 0).prod(-1)
        iou = both / (a[..., 2:].prod(-1) + t[:, 2:].prod(-1) - both + 1)
        return iou.max(1), iou.max(0), both.argmax(1)

    return jax.vmap(one)(truth)


@PROGRAMS.add(
    lambda d: (
        d.normal(100, 152, 96, dtype=f16),
        d.uniform(0, 45, 1000, 2),
        d.uniform(5, 50, 1000, 2),
    )
)
def roi_align(features, corners, sizes):
    def one(corner, size):
        at = corner[:, None] + size[:, None] * (jnp.arange(14) + 0.5) / 14
        (y, x), (a, b) = at.astype(i32), at % 1
        rows = lambda k: (
            features[k[:, None], x] * (1 - b[:, None]) + features[k[:, None], x + 1] * b[:, None]
        )
        return (
            (rows(y) * (1 - a[:, None, None]) + rows(y + 1) * a[:, None, None])
            .reshape(7, 2, 7, 2, 96)
            .mean((1, 3))
        )

    return jax.vmap(one)(corners, sizes)


@PROGRAMS.add(
    lambda d: (d.normal(8, 19, 512, 1024, dtype=bf16), d.ints(20, 8, 512, 1024, dtype=u8))
)
def segmentation_iou(logits, labels):
    guess = jax.nn.one_hot(logits.argmax(1), 19, dtype=bool) & (labels < 19)[..., None]
    truth = jax.nn.one_hot(labels, 19, dtype=bool)
    return (guess & truth).sum((0, 1, 2)) / (guess | truth).sum((0, 1, 2))
