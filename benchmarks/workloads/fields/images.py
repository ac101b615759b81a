"""Image processing, detection and rendering."""

from itertools import product

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy import ndimage, signal

from benchmarks.workloads.fields.common import Programs, unit

PROGRAMS = Programs()


def pictures(full, tiny, count=1):
    return lambda d, s: tuple(d.uniform(0, 1, *s(full, tiny)) for _ in range(count))


@PROGRAMS.add(pictures((1080, 1920, 3), (6, 7, 3)))
def bilateral_filter(image):
    height, width, _ = image.shape
    padded = jnp.pad(image, ((2, 2), (2, 2), (0, 0)), "edge")
    total = weights = 0
    for i, j in product(range(5), repeat=2):
        shifted = padded[i : i + height, j : j + width]
        contrast = ((shifted - image) ** 2).sum(-1, keepdims=True)
        weight = jnp.exp(-((i - 2) ** 2 + (j - 2) ** 2) / 4 - 5 * contrast)
        total, weights = total + weight * shifted, weights + weight
    return total / weights


@PROGRAMS.add(lambda d, s: (d.ints(256, *s((32, 375, 500, 3), (2, 9, 11, 3)), dtype=jnp.uint8),))
def resize_and_normalize(images):
    n, height, width, channels = images.shape
    x = jax.image.resize(images / 255, (n, height * 3 // 5, width * 3 // 5, channels), "bilinear")
    return (x[:, :, ::-1] - jnp.array([0.485, 0.456, 0.406])) / jnp.array([0.229, 0.224, 0.225])


@PROGRAMS.add(lambda d, s: (d.ints(200, *s((16, 512, 512), (2, 6, 7)), dtype=jnp.uint8),))
def equalize_levels(images):
    def equalize(image):
        levels = image.astype(jnp.int32)
        below = jnp.bincount(levels.ravel(), length=256).cumsum()
        return ((below - below[0]) / (image.size - below[0]))[levels]

    return jax.vmap(equalize)(images)


@PROGRAMS.add(pictures((8, 512, 512), (2, 13, 14), count=2))
def structural_similarity(a, b):
    bell = jnp.exp(-(jnp.arange(-5.0, 6) ** 2) / 4.5)
    window = jnp.outer(bell, bell) / bell.sum() ** 2
    blur = jax.vmap(lambda x: signal.convolve2d(x, window, "valid", precision="highest"))
    b = 0.8 * a + 0.2 * b
    mean_a, mean_b = blur(a), blur(b)
    squares, cross = mean_a**2 + mean_b**2, mean_a * mean_b
    contrast = (2 * (blur(a * b) - cross) + 9e-4) / (blur(a * a) + blur(b * b) - squares + 9e-4)
    return ((2 * cross + 1e-4) / (squares + 1e-4) * contrast).mean((1, 2))


@PROGRAMS.add(pictures((64, 64), (7, 7)))
def rotate_thumbnail(image):
    centre = (len(image) - 1) / 2
    y, x = jnp.indices(image.shape) - centre
    sources = [0.8 * y - 0.6 * x + centre, 0.6 * y + 0.8 * x + centre]
    return ndimage.map_coordinates(image, sources, order=1, mode="nearest")


@PROGRAMS.add(pictures((300, 5), (9, 5)), flips=True)
def suppress_overlaps(detections):
    boxes = detections[jnp.argsort(-detections[:, 4])]
    low, high = boxes[:, :2], boxes[:, :2] + 0.1 + 0.3 * boxes[:, 2:4]
    area = (high - low).prod(-1)
    sides = jnp.minimum(high[:, None], high) - jnp.maximum(low[:, None], low)
    shared = jnp.maximum(sides, 0).prod(-1)
    covers = jnp.triu(shared / (area[:, None] + area - shared) > 0.5, 1)
    suppress = lambda i, kept: kept & ~(kept[i] & covers[i])
    return lax.fori_loop(0, len(boxes), suppress, jnp.ones(len(boxes), bool))


def scene_args(d, s):
    rays, spheres = s((1 << 20, 32), (20, 4))
    ahead = jnp.array([0.0, 0.0, 1.0])
    directions = unit(d.uniform(-0.5, 0.5, rays, 3) + ahead)
    centres = d.uniform(-2, 2, spheres, 3) + 5 * ahead
    return directions, centres, d.uniform(0.5, 1, spheres), d.uniform(0, 1, spheres, 3)


@PROGRAMS.add(scene_args, flips=True)
def trace_spheres(directions, centres, radii, colours):
    def shade(direction):
        along = (centres * direction).sum(-1)
        gap = along**2 - (centres**2).sum(-1) + radii**2
        depths = jnp.where(gap > 0, along - jnp.sqrt(jnp.abs(gap)), 1e3)
        nearest = depths.argmin()
        normal = unit(depths[nearest] * direction - centres[nearest])
        light = 0.6 + 0.4 * (normal * jnp.array([0.0, 0.6, -0.8])).sum()
        return jnp.where(depths[nearest] < 1e3, light * colours[nearest], 0.1)

    return jax.vmap(shade)(directions)
