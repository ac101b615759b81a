"""Graphics, robotics and molecules."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.workloads.stress.common import (
    M,
    Programs,
    f16,
    f32,
    i8,
    i32,
    mask,
    normalize,
    u8,
    u32,
)

PROGRAMS = Programs()


@PROGRAMS.add(
    lambda d: (
        d.normal(2_000_000, 3),
        d.ints(64, 2_000_000, 4),
        d.uniform(0.1, 1, 2_000_000, 4),
        d.normal(64, 3, 4),
    )
)
def linear_blend_skinning(v, joints, weights, bones):
    m = (bones[joints] * (weights / weights.sum(1, keepdims=True))[..., None, None]).sum(1)
    return (m * jnp.pad(v, ((0, 0), (0, 1)), constant_values=1)[:, None]).sum(-1)


@PROGRAMS.add(lambda d: (d.normal(1_000_003, 3), d.ints(1_000_003, 2_000_000, 3)))
def vertex_normals(v, faces):
    t = v[faces]
    n = jnp.cross(t[:, 1] - t[:, 0], t[:, 2] - t[:, 0])
    total = jnp.zeros_like(v).at[faces].add(n[:, None])
    return total / jnp.sqrt(1 + (total**2).sum(-1, keepdims=True))


@PROGRAMS.add(lambda d: (d.uniform(0, 1, 500_000, 3), d.normal(8, 1 << 17, 2, dtype=f16)))
def hash_grid_encoding(x, tables):
    corners = np.array(list(np.ndindex(2, 2, 2)), np.uint32)

    def level(table, size):
        p = x * size
        h = (p.astype(u32)[:, None] + corners) * np.array([1, 2654435761, 805459861], np.uint32)
        at = (h[..., 0] ^ h[..., 1] ^ h[..., 2]) % len(table)
        t = (p % 1)[:, None]
        return (jnp.where(corners, t, 1 - t).prod(-1)[..., None] * table[at]).sum(1)

    return jax.vmap(level, out_axes=1)(tables, 16 << jnp.arange(8)).reshape(len(x), -1)


@PROGRAMS.add(lambda d: (d.normal(1_500_000, 3), d.normal(1_500_000, 9, 3)))
def spherical_harmonic_colour(direction, coefficients):
    x, y, z = normalize(direction).T
    basis = [
        0.282 + 0 * x,
        -0.489 * y,
        0.489 * z,
        -0.489 * x,
        1.093 * x * y,
        -1.093 * y * z,
        0.315 * (3 * z * z - 1),
        -1.093 * x * z,
        0.546 * (x * x - y * y),
    ]
    return jnp.clip((jnp.stack(basis, 1)[..., None] * coefficients).sum(1) + 0.5, 0, 1)


@PROGRAMS.add(lambda d: (d.uniform(0, 1, 7, 1080, 1920, 4),))
def alpha_composite(layers):
    rgb, alpha = layers[..., :3] ** 2.2, layers[..., 3:]
    through = jnp.cumprod(jnp.concatenate([jnp.ones_like(alpha[:1]), 1 - alpha[:-1]]), 0)
    return (rgb * alpha * through).sum(0) ** (1 / 2.2)


@PROGRAMS.add(lambda d: (d.ints(1024, 32, 16384, 3).astype(f32),))
def farthest_point_sampling(clouds):
    def sample(p):
        def pick(best, _):
            i = best.argmax()
            return jnp.minimum(best, ((p - p[i]) ** 2).sum(-1)), i

        return lax.scan(pick, jnp.full(len(p), 1e9), length=96)[1]

    return jax.vmap(sample)(clouds)


@PROGRAMS.add(lambda d: (d.normal(400, 16384, 3),))
def gyro_integration(rates):
    def step(q, w):
        s, v = q[:, :1], q[:, 1:]
        dq = jnp.concatenate([-(v * w).sum(1, keepdims=True), s * w + jnp.cross(v, w)], 1)
        q = normalize(q + 0.005 * dq)
        return q, q

    return lax.scan(step, jnp.tile(jnp.array([1.0, 0, 0, 0]), (16384, 1)), rates)[1]


@PROGRAMS.add(lambda d: (d.normal(32768, 50, 2), d.normal(37, 2) * 2))
def mppi_planner(controls, obstacles):
    heading = jnp.cumsum(0.1 * controls[..., 1], 1)
    path = jnp.cumsum(
        0.1 * (1 + controls[..., :1]) * jnp.stack([jnp.cos(heading), jnp.sin(heading)], -1), 1
    )
    clearance = jnp.linalg.norm(path[:, :, None] - obstacles, axis=-1).min(-1)
    cost = jnp.exp(-4 * clearance).sum(1) + ((path[:, -1] - 3) ** 2).sum(-1)
    return (jax.nn.softmax(-0.2 * cost)[:, None, None] * controls).sum(0), cost


@PROGRAMS.add(
    lambda d: (
        d.normal(500, 6) * 0.1,
        d.uniform(-1, 1, 200_000, 3),
        d.ints(500, 2_000_000),
        d.ints(200_000, 2_000_000),
        d.normal(2_000_000, 2),
    )
)
def bundle_adjustment_grad(cameras, points, ci, pi, seen):
    def loss(cameras, points):
        c, p = cameras[ci], points[pi]
        p = p + jnp.cross(c[:, :3], p) + c[:, 3:] + jnp.array([0, 0, 5.0])
        return jnp.log1p(((p[:, :2] / p[:, 2:] - seen) ** 2).sum(-1)).sum()

    return jax.grad(loss, (0, 1))(cameras, points)


@PROGRAMS.add(lambda d: (d.normal(8, 4099, 3), d.normal(8, 3001, 3)))
def chamfer_distance(a, b):
    squared = ((a[:, :, None] - b[:, None]) ** 2).sum(-1)
    return squared.min(1).mean(1) + squared.min(2).mean(1)


@PROGRAMS.add(lambda d: (d.ints(1000, 3_000_001, 2), d.ints(1000, 39, 2)))
def points_in_polygon(points, corners):
    a, b = corners - points[:, None], jnp.roll(corners, -1, 0) - points[:, None]
    side = a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0]
    up, down = (a[..., 1] <= 0) & (b[..., 1] > 0), (a[..., 1] > 0) & (b[..., 1] <= 0)
    return (up & (side > 0)).sum(1) != (down & (side < 0)).sum(1)


@PROGRAMS.add(lambda d: (d.normal(300, 301, 303),))
def marching_cubes_cases(field):
    corners = [field[i : 299 + i, j : 300 + j, k : 302 + k] > 0 for i, j, k in np.ndindex(2, 2, 2)]
    return (jnp.stack(corners).astype(u8) << jnp.arange(8, dtype=u8)[:, None, None, None]).sum(
        0, dtype=u8
    )


@PROGRAMS.add(lambda d: (d.uniform(0, 100, 4 * M, 2), d.ints(256, 512), d.normal(256, 2)))
def perlin_octaves(points, table, slopes):
    def octave(k):
        p = points * 2**k
        cell, f = p.astype(i32) & 255, p % 1
        s = f**3 * (f * (6 * f - 15) + 10)
        c = jnp.array([[0, 0], [0, 1], [1, 0], [1, 1]])[:, None]
        g = slopes[table[table[cell[:, 0] + c[..., 0]] + cell[:, 1] + c[..., 1]]]
        return ((g * (f - c)).sum(-1) * jnp.where(c, s, 1 - s).prod(-1)).sum(0) / 2**k

    return sum(octave(k) for k in range(3))


@PROGRAMS.add(lambda d: (d.normal(67, 67, 3), d.uniform(0, 63.9, 2_000_003, 2)))
def b_spline_surface(control, uv):
    t = uv % 1
    w = (
        jnp.stack(
            [(1 - t) ** 3, 3 * t**3 - 6 * t**2 + 4, -3 * t**3 + 3 * t**2 + 3 * t + 1, t**3], -1
        )
        / 6
    )
    patch = jax.vmap(lambda c: lax.dynamic_slice(control, (c[0], c[1], 0), (4, 4, 3)))(
        uv.astype(i32)
    )
    return (patch * w[:, 0, :, None, None] * w[:, 1, None, :, None]).sum((1, 2))


@PROGRAMS.add(
    lambda d: (
        d.uniform(0, 200, 1500, 2),
        d.uniform(0.005, 0.03, 1500, 2),
        d.uniform(0, 1, 1500, 3),
    )
)
def gaussian_splat_image(centres, precision, colours):
    grid = jnp.stack(jnp.meshgrid(jnp.arange(241.0), jnp.arange(201.0)), -1)
    w = jnp.exp(-(((grid[:, :, None] - centres) ** 2) * precision).sum(-1))
    return (w[..., None] * colours).sum(2) / (1 + w.sum(2, keepdims=True))


@PROGRAMS.add(lambda d: (d.normal(40_000, 211, 3), d.uniform(1, 16, 211)))
def gyration_tensors(x, mass):
    r = x - (x * mass[:, None]).sum(1, keepdims=True) / mass.sum()
    return (mass[:, None, None] * r[..., None] * r[:, :, None]).sum(
        1
    ) / mass.sum(), jnp.linalg.norm(r, axis=-1).max(1)


@PROGRAMS.add(lambda d: (d.normal(6000, 903, 3),))
def backbone_torsions(x):
    b = jnp.diff(x, axis=1)
    n, m = jnp.cross(b[:, :-2], b[:, 1:-1]), jnp.cross(b[:, 1:-1], b[:, 2:])
    pair = jnp.stack([(n * m).sum(-1), (jnp.cross(n, m) * normalize(b[:, 1:-1])).sum(-1)], -1)
    return jnp.pad(
        pair / jnp.sqrt(1 + (pair**2).sum(-1, keepdims=True)), ((0, 0), (1, 2), (0, 0))
    ).reshape(6000, 301, 6)


@PROGRAMS.add(
    lambda d: (
        d.uniform(0, 20, 100_003, 3),
        d.ints(100_003, 100_003, 38),
        d.ints(5, 100_003, dtype=i8),
    )
)
def radial_symmetry_functions(x, neighbours, species):
    r = jnp.sqrt(((x[neighbours] - x[:, None]) ** 2).sum(-1) + 0.01)
    g = (
        jnp.exp(-((r[..., None] - jnp.linspace(1, 12, 12)) ** 2))
        * (1 + jnp.cos(np.pi * jnp.minimum(r / 14, 1)))[..., None]
    )
    return (g[:, :, None] * jax.nn.one_hot(species[neighbours], 5)[..., None]).sum(1)


@PROGRAMS.add(lambda d: (d.uniform(0, 1, 20_011, 3), d.normal(20_011), d.normal(3001, 3)))
def ewald_structure_factor(x, charge, k):
    s = (charge * jnp.exp(1j * (k[:, None] * x).sum(-1))).sum(1)
    return s, (jnp.abs(s) ** 2 * jnp.exp(-(k * k).sum(1))).sum()


@PROGRAMS.add(lambda d: (d.normal(64, 767, 3), d.normal(64, 767, 3), mask(d, 0.9, 64, 767)))
def smooth_lddt(guess, truth, known):
    far = lambda x: jnp.sqrt(((x[:, :, None] - x[:, None]) ** 2).sum(-1) + 1e-6)
    t = far(truth)
    score = jax.nn.sigmoid(jnp.array([0.5, 1, 2, 4]) - jnp.abs(far(guess) - t)[..., None]).mean(-1)
    w = (known[:, :, None] & known[:, None] & ~jnp.eye(767, dtype=bool)) * jax.nn.sigmoid(3 - t)
    return (score * w).sum(2) / (w.sum(2) + 1)


@PROGRAMS.add(lambda d: (d.normal(1201, 1301, 3),))
def cloth_forces(x):
    def energy(x):
        spring = lambda a, b, rest: ((jnp.sqrt(((a - b) ** 2).sum(-1) + 0.01) - rest) ** 2).sum()
        return (
            spring(x[1:], x[:-1], 1)
            + spring(x[:, 1:], x[:, :-1], 1)
            + spring(x[1:, 1:], x[:-1, :-1], 1.4)
        )

    return jax.value_and_grad(energy)(x)
