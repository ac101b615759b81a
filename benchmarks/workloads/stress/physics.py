"""Physics, engineering and geoscience."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.workloads.base import complex_normal
from benchmarks.workloads.stress.common import (
    Programs,
    f32,
    i8,
    i16,
    i32,
    pixels,
    u8,
)

PROGRAMS = Programs()


@PROGRAMS.add(lambda d: (d.uniform(0.09, 0.13, 1024, 1025, 9),))
def lattice_boltzmann(f):
    c = np.array([(i, j) for i in (-1, 0, 1) for j in (-1, 0, 1)])
    w = np.array([1, 4, 1, 4, 16, 4, 1, 4, 1], np.float32) / 36

    def step(_, f):
        rho = f.sum(-1, keepdims=True)
        u = (f[..., None] * c).sum(-2) / rho
        cu = (u[..., None, :] * c).sum(-1)
        f += 1.2 * (w * rho * (1 + 3 * cu + 4.5 * cu**2 - 1.5 * (u * u).sum(-1, keepdims=True)) - f)
        return jnp.stack([jnp.roll(f[..., k], tuple(c[k]), (0, 1)) for k in range(9)], -1)

    return lax.fori_loop(0, 4, step, f)


@PROGRAMS.add(lambda d: (d.ints(2, 4096, 4096, dtype=i8) * 2 - 1, d.key()))
def ising_checkerboard(spins, key):
    parity = jnp.indices(spins.shape).sum(0) % 2
    accept = jnp.asarray(np.exp(-0.88 * np.arange(-4, 5)), f32)
    for colour, k in enumerate(jax.random.split(key)):
        field = sum(jnp.roll(spins, s, a) for s in (1, -1) for a in (0, 1))
        flip = jax.random.uniform(k, spins.shape) < accept[spins * field + 4]
        spins = jnp.where(flip & (parity == colour), -spins, spins)
    return spins, spins.sum(dtype=i32)


@PROGRAMS.add(
    lambda d: (
        d.normal(3, 161, 161, 161),
        d.normal(3, 161, 161, 161),
        d.uniform(1, 4, 161, 161, 161),
    )
)
def maxwell_fdtd(e, h, eps):
    def curl(v, s):
        diff = lambda c, a: s * (jnp.roll(v[c], -s, a) - v[c])
        return jnp.stack(
            [diff(2, 1) - diff(1, 2), diff(0, 2) - diff(2, 0), diff(1, 0) - diff(0, 1)]
        )

    def step(state, _):
        e, h = state
        h -= 0.4 * curl(e, 1)
        e += 0.4 * curl(h, -1) / eps
        return (e, h), e[2, 80, 80]

    return lax.scan(step, (e, h), length=4)


@PROGRAMS.add(
    lambda d: (d.uniform(0, 255, 4_000_000, 2), d.normal(4_000_000, 2), d.normal(256, 256, 2))
)
def particle_in_cell(x, v, field):
    v = v + 0.1 * field[x[:, 0].astype(i32), x[:, 1].astype(i32)]
    i = x.astype(i32)
    t, rho = x - i, jnp.zeros((257, 257))
    for a, b in np.ndindex(2, 2):
        rho = rho.at[i[:, 0] + a, i[:, 1] + b].add(
            jnp.abs(1 - a - t[:, 0]) * jnp.abs(1 - b - t[:, 1])
        )
    return x + 0.1 * v, v, rho


@PROGRAMS.add(lambda d: (complex_normal(d, 2048, 2048), d.uniform(0, 1, 2048, 2048)))
def split_step_condensate(psi, potential):
    k = jnp.fft.fftfreq(2048)
    kinetic = jnp.exp(-1j * (k[:, None] ** 2 + k**2))
    for _ in range(3):
        psi *= jnp.exp(-0.05j * (potential + jnp.abs(psi) ** 2))
        psi = jnp.fft.ifft2(kinetic * jnp.fft.fft2(psi))
    return psi / jnp.sqrt(jnp.mean(jnp.abs(psi) ** 2))


@PROGRAMS.add(lambda d: (complex_normal(d, 2, 24, 24, 24, 24, 3, 3),))
def gauge_plaquette(u):
    mul = lambda a, b: (a[..., :, :, None] * b[..., None, :, :]).sum(-2)
    a, b = mul(u[0], jnp.roll(u[1], -1, 0)), mul(u[1], jnp.roll(u[0], -1, 1))
    return jnp.trace(mul(a, b.conj().swapaxes(-1, -2)), axis1=-2, axis2=-1).real


@PROGRAMS.add(lambda d: (d.uniform(1, 2, 3, 6_000_001),))
def weno_reconstruction(q):
    p = jnp.pad(q, ((0, 0), (2, 2)), mode="wrap")
    a, b, c, e, f = (p[:, i : i + q.shape[1]] for i in range(5))
    beta = jnp.stack(
        [
            13 / 12 * (a - 2 * b + c) ** 2 + (a - 4 * b + 3 * c) ** 2 / 4,
            13 / 12 * (b - 2 * c + e) ** 2 + (b - e) ** 2 / 4,
            13 / 12 * (c - 2 * e + f) ** 2 + (3 * c - 4 * e + f) ** 2 / 4,
        ]
    )
    w = jnp.array([0.1, 0.6, 0.3])[:, None, None] / (1e-3 + beta) ** 2
    values = jnp.stack([2 * a - 7 * b + 11 * c, -b + 5 * c + 2 * e, 2 * c + 5 * e - f]) / 6
    return jnp.diff((w * values).sum(0) / w.sum(0), axis=1)


@PROGRAMS.add(
    lambda d: (
        d.uniform(20, 200, 3_000_000, 6),
        d.normal(3_000_000, 6),
        d.uniform(-3, 3, 3_000_000, 6),
        d.ints(7, 3_000_000),
    )
)
def collider_event_mass(pt, eta, phi, count):
    p = jnp.stack(
        [pt * jnp.cosh(eta), pt * jnp.cos(phi), pt * jnp.sin(phi), pt * jnp.sinh(eta)], -1
    )
    total = jnp.where((jnp.arange(6) < count[:, None])[..., None], p, 0).sum(1)
    return total, (total**2 * jnp.array([1, -1, -1, -1])).sum(-1) / (1 + total[:, 0] ** 2)


@PROGRAMS.add(lambda d: (d.normal(240, 181, 720), d.uniform(0, 1, 181, 720) > 0.3))
def climate_anomalies(t, ocean):
    years = t.reshape(20, 12, 181, 720)
    anomaly = (years - years.mean(0)).reshape(t.shape)
    area = jnp.cos(jnp.deg2rad(jnp.linspace(-89.5, 89.5, 181)))[:, None] * ocean
    time = jnp.arange(240.0) - 119.5
    return (anomaly * area).sum((1, 2)) / area.sum(), (anomaly * time[:, None, None]).sum(0) / (
        time**2
    ).sum()


@PROGRAMS.add(lambda d: (d.uniform(0, 100, 3601, 3601),))
def terrain_flow_and_shade(z):
    p = jnp.pad(z, 1, mode="edge")
    drops = [z - p[i : i + 3601, j : j + 3601] for i, j in np.ndindex(3, 3) if (i, j) != (1, 1)]
    gy, gx = jnp.gradient(z, 30.0)
    slope = jnp.arctan(jnp.hypot(gx, gy))
    shade = 0.7 * jnp.cos(slope) + 0.7 * jnp.sin(slope) * jnp.cos(5.5 - jnp.arctan2(gy, -gx))
    return jnp.stack(drops).argmax(0).astype(u8), shade


@PROGRAMS.add(
    lambda d: (
        d.ints(10000, 23, 4, 1024, 1024, dtype=jnp.uint16),
        d.ints(256, 23, 1024, 1024, dtype=u8),
    )
)
def greenest_pixel_composite(bands, quality):
    clear = (quality & 0b1010) == 0
    best = jnp.where(clear, bands[:, 3].astype(i32) - bands[:, 2], -99999).argmax(0)
    pixel = jnp.take_along_axis(bands, best[None, None], 0)[0] * 1e-4
    return pixel.transpose(1, 2, 0), (pixel[3] - pixel[2]) / (pixel[3] + pixel[2] + 0.01)


@PROGRAMS.add(
    lambda d: (
        d.uniform(220, 300, 37, 361, 720),
        d.uniform(0, 0.02, 37, 361, 720),
        d.uniform(9e4, 1.03e5, 361, 720),
    )
)
def hydrostatic_geopotential(t, q, surface):
    half = jnp.linspace(0.02, 1, 38)[:, None, None] * surface + 200
    layer = 287 * t * (1 + 0.61 * q) * jnp.log(half[1:] / half[:-1])
    return jnp.cumsum(layer[::-1], 0)[::-1] - layer / 2, (q * jnp.diff(half, axis=0)).sum(0) / 9.81


@PROGRAMS.add(lambda d: (d.uniform(0.1, 1, 300_000, 50), d.normal(300_000, 50)))
def ocean_column_mixing(k, temperature):
    def down(carry, x):
        (c, r), (k, t) = carry, x
        pivot = 1 + 2 * k + k * c
        carry = (-k / pivot, (t + k * r) / pivot)
        return carry, carry

    def up(below, x):
        value = x[1] - x[0] * below
        return value, value

    zero = jnp.zeros(len(k))
    return lax.scan(up, zero, lax.scan(down, (zero, zero), (k.T, temperature.T))[1], reverse=True)[
        1
    ].T


@PROGRAMS.add(
    lambda d: (
        d.normal(1_500_007, 6),
        d.normal(1_500_007, 6),
        d.ints(7, 1_500_007),
        d.normal(7, 6, 6),
    )
)
def plastic_return_mapping(stress, strain, material, stiffness):
    trial = stress + (stiffness[material] * strain[:, None]).sum(-1)
    dev = trial - trial[:, :3].mean(1, keepdims=True) * jnp.array([1, 1, 1, 0, 0, 0])
    mises = jnp.sqrt(1.5 * (dev**2 * jnp.array([1, 1, 1, 2, 2, 2])).sum(1, keepdims=True))
    return trial - dev * jnp.maximum(0, 1 - 3 / mises), mises.max()


@PROGRAMS.add(lambda d: (d.uniform(1, 1.2, 161, 163, 165, 5),))
def euler_rusanov_step(q):
    v = q[..., 1:4] / q[..., :1]
    p = 0.4 * (q[..., 4:] + 3 - 0.5 * (q[..., 1:4] * v).sum(-1, keepdims=True))
    speed = (jnp.abs(v) + jnp.sqrt(1.4 * p / q[..., :1])).max()
    out = q
    for a in range(3):
        u = v[..., a : a + 1]
        f = q * u + jnp.concatenate([0 * p, p * jnp.eye(3)[a], p * u], -1)
        face = f + jnp.roll(f, -1, a) - speed * (jnp.roll(q, -1, a) - q)
        out -= 0.1 / speed * (face - jnp.roll(face, 1, a))
    return out


@PROGRAMS.add(lambda d: (d.normal(257, 257, 257),))
def multigrid_restrict_prolong(r):
    c = r
    for a in range(3):
        c = jnp.moveaxis(c, a, 0)
        c = jnp.moveaxis((c[:-2:2] + 2 * c[1:-1:2] + c[2::2]) / 4, 0, a)
    return c, r - jnp.pad(c.repeat(2, 0).repeat(2, 1).repeat(2, 2), ((0, 1),) * 3)


@PROGRAMS.add(
    lambda d: (d.normal(2_000_003, 13), d.ints(4001, 2_000_003, 13, dtype=i16), d.normal(2_000_003))
)
def ellpack_residual(values, offsets, x):
    columns = (jnp.arange(len(x))[:, None] + offsets - 2000) % len(x)
    y = (values * x[columns]).sum(1)
    return y, (y * y).sum(), jnp.abs(y - x).max()


@PROGRAMS.add(
    lambda d: (
        d.uniform(0.8, 2, 400_009),
        d.uniform(0.1, 1, 400_009, 9),
        d.ints(9, 21, 3),
        d.uniform(0, 2, 3, 21),
    )
)
def arrhenius_rates(t, concentration, reactants, c):
    rate = (
        c[0]
        * t[:, None] ** c[1]
        * jnp.exp(-c[2] / t[:, None])
        * concentration[:, reactants].prod(-1)
    )
    return -(rate[..., None] * jax.nn.one_hot(reactants, 9).sum(1)).sum(1)


@PROGRAMS.add(lambda d: (complex_normal(d, 1 << 23),))
def pauli_z_expectations(psi):
    p = jnp.abs(psi) ** 2
    signs = 1 - 2 * ((jnp.arange(1 << 23)[:, None] >> jnp.arange(23)) & 1)
    return (p[:, None] * signs).sum(0) / p.sum()


@PROGRAMS.add(
    lambda d: (complex_normal(d, 1 << 22), d.ints(1 << 22, 19), d.ints(1 << 22, 19), d.normal(19))
)
def pauli_hamiltonian_apply(psi, flips, phases, weights):
    k = jnp.arange(1 << 22)
    term = lambda x, z, w: w * psi[k ^ x] * (1 - 2 * (lax.population_count(k & z) & 1))
    return jax.vmap(term)(flips, phases, weights).sum(0)


@PROGRAMS.add(lambda d: (complex_normal(d, 2016, 1021, 2, 2), complex_normal(d, 64, 1021, 2, 2)))
def jones_calibration(visibility, gains):
    a, b = np.triu_indices(64, 1)
    times = lambda x, y: (x[..., None] * y[..., None, :, :]).sum(-2)
    return times(times(gains[a], visibility), gains[b].conj().swapaxes(-1, -2))


@PROGRAMS.add(lambda d: (pixels(d, 337, 20_011), d.ints(2000, 41, 337)))
def pulsar_dedispersion(spectra, delays):
    shift = jax.vmap(lambda row, k: lax.dynamic_slice(row, (k,), (18_001,)))
    series = jax.vmap(lambda k: shift(spectra, k).astype(i32).sum(0))(delays)
    return series.max(1), series.argmax(1), series.std(1)


@PROGRAMS.add(lambda d: (d.normal(11, 2047, 2049), d.uniform(0.8, 1.2, 2047, 2049)))
def robust_frame_coadd(frames, flat):
    x = frames / flat
    w = 1 / (1 + ((x - x.mean(0)) / x.std(0)) ** 4)
    return (w * x).sum(0) / w.sum(0), (x.sum(0) - x.max(0) - x.min(0)) / 9


@PROGRAMS.add(lambda d: (d.normal(96, 3001), d.ints(1500, 601, 96), d.ints(1500, 801, 96)))
def ultrasound_delay_and_sum(traces, depth_delay, lateral_delay):
    samples = traces[jnp.arange(96), depth_delay[:, None] + lateral_delay] * jnp.hanning(96)
    total = samples.sum(-1)
    return total, total**2 / (96 * (samples**2).sum(-1))


@PROGRAMS.add(
    lambda d: (
        complex_normal(d, 700, 700),
        complex_normal(d, 128, 128),
        d.ints(572, 500, 2),
        d.uniform(0, 2, 500, 128, 128),
    )
)
def ptychography_error(sample, probe, at, measured):
    patches = jax.vmap(lambda p: lax.dynamic_slice(sample, p, (128, 128)))(at)
    far = jnp.fft.fftshift(jnp.fft.fft2(patches * probe, norm="ortho"), (1, 2))
    error = (jnp.abs(far) - measured) ** 2
    return error.mean((1, 2)), error.mean(0)


@PROGRAMS.add(lambda d: (d.normal(64, 200, 1024),))
def eeg_phase_locking(x):
    z = jnp.fft.rfft(x * jnp.hanning(1024))[..., 4:41]
    z = z / (jnp.abs(z) + 0.1)
    return jnp.abs((z[:, None] * z.conj()).mean(2))


@PROGRAMS.add(lambda d: (d.ints(200, 50_000, 14, 73, 2, dtype=u8), complex_normal(d, 73)))
def ofdm_equalize(iq, channel):
    z = lax.complex(iq[..., 0] - 99.5, iq[..., 1] - 99.5)[::2] / 100
    z = z * channel.conj() / (jnp.abs(channel) ** 2 + 0.1)
    return (z[:, 1:] * z[:, :-1].conj()).sum(2), (jnp.abs(z) ** 2).mean((0, 1))


@PROGRAMS.add(lambda d: (d.uniform(0, 2000, 2000, 61, 2), d.uniform(5, 12, 7)))
def wind_farm_wakes(layout, speeds):
    def power(x):
        r = x[:, None] - x
        down = jax.nn.softplus(r[..., 0] / 50)
        loss = (
            jax.nn.sigmoid(r[..., 0] / 20 - 3)
            * jnp.exp(-((r[..., 1] / (40 + 2 * down)) ** 2))
            / (2 + 0.1 * down)
        )
        return jnp.tanh((speeds[:, None] * (1 - jnp.sqrt((loss**2).sum(1) + 1e-3)) / 10) ** 3).sum()

    return jax.vmap(jax.value_and_grad(power))(layout)
