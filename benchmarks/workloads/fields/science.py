"""Spectral methods, quantum circuits, molecules and mechanics."""

import jax
import jax.numpy as jnp
from jax import lax, nn

from benchmarks.workloads.base import complex_normal
from benchmarks.workloads.fields.common import Programs, unit
from benchmarks.workloads.programs.common import dense, exact

PROGRAMS = Programs()


@PROGRAMS.add(lambda d, s: (d.normal(*s((512, 512), (8, 8))),))
def spectral_vorticity(vorticity):
    n = len(vorticity)
    kx, ky = n * jnp.fft.fftfreq(n)[:, None], n * jnp.fft.rfftfreq(n)
    k2 = kx**2 + ky**2

    def advance(_, w):
        stream = w / jnp.maximum(k2, 1)
        spectra = ky * stream, -kx * stream, kx * w, ky * w
        u, v, wx, wy = (jnp.fft.irfft2(1j * spectrum) for spectrum in spectra)
        advection = jnp.fft.rfft2(u * wx + v * wy) * (k2 < (n / 3) ** 2)
        return (w - 1e-2 * advection) / (1 + 1e-6 * k2)

    return jnp.fft.irfft2(lax.fori_loop(0, 10, advance, jnp.fft.rfft2(vorticity)))


def operator_args(d, s):
    n, side, c, modes = s((16, 128, 32, 12), (2, 8, 3, 2))
    return d.normal(n, side, side, c), complex_normal(d, modes, modes, c, c) / c, dense(d, c, c)


@PROGRAMS.add(operator_args)
def fourier_operator_layer(x, spectral, pointwise):
    modes, spectrum = len(spectral), jnp.fft.rfft2(x, axes=(1, 2))
    low = jnp.einsum("bxyi,xyio->bxyo", spectrum[:, :modes, :modes], spectral)
    spectrum = jnp.zeros_like(spectrum).at[:, :modes, :modes].set(low)
    return nn.gelu(jnp.fft.irfft2(spectrum, axes=(1, 2)) + x @ pointwise)


def sound_args(d, s):
    n, samples, bins, bands = s((32, 160000, 257, 80), (2, 70, 9, 4))
    return d.normal(n, samples), d.uniform(0, 1, bins, bands) ** 8


@PROGRAMS.add(sound_args)
def mel_spectrogram(sound, filters):
    window = 2 * (len(filters) - 1)
    sound = sound[:, 1:] - 0.97 * sound[:, :-1]
    starts = jnp.arange(0, sound.shape[1] - window, window // 3)
    frames = sound[:, starts[:, None] + jnp.arange(window)] * jnp.hanning(window)
    return nn.standardize(jnp.log(jnp.abs(jnp.fft.rfft(frames)) ** 2 @ filters + 1e-6), 1)


def circuit_args(qubits):
    return lambda d, s: (unit(complex_normal(d, 2 ** s(qubits, 3))), d.normal(2, s(qubits, 3)))


@PROGRAMS.add(circuit_args(22), "quantum_circuit")
@PROGRAMS.add(circuit_args(6), "tiny_quantum_circuit")
@exact
def circuit(state, angles):
    for qubit, (theta, phi) in enumerate(angles.T):
        cos, sin = jnp.cos(theta / 2), -1j * jnp.sin(theta / 2)
        gate = jnp.array([[cos, sin], [sin, cos]])
        state = jnp.einsum("ab,ibj->iaj", gate, state.reshape(2**qubit, 2, -1)).ravel()
        both_set = (jnp.arange(state.size) >> qubit) & 3 == 3
        state = jnp.where(both_set, jnp.exp(1j * phi) * state, state)
    return state, (jnp.abs(state.reshape(2, -1)) ** 2).sum(1)


@PROGRAMS.add(lambda d, s: (d.normal(*s((40, 200, 2, 200), (4, 5, 2, 5))),))
@exact
def matrix_product_state_norm(sites):
    def absorb(left, site):
        left = jnp.einsum("ab,asc,bsd->cd", left, site, site)
        norm = jnp.linalg.norm(left)
        return left / norm, jnp.log(norm)

    return lax.scan(absorb, jnp.eye(sites.shape[1]), sites)


def molecule_args(d, s):
    atoms, neighbours = s((50000, 64), (12, 4))
    offsets = 1 + d.ints(atoms - 1, atoms, neighbours)
    return (
        d.uniform(0, 5, atoms, 3),
        d.normal(atoms),
        (jnp.arange(atoms)[:, None] + offsets) % atoms,
    )


@PROGRAMS.add(molecule_args, "neighbour_list_forces")
@jax.grad
def pair_energy(positions, charges, neighbours):
    apart = positions[neighbours] - positions[:, None]
    r = jnp.sqrt(jnp.sum((5 / jnp.pi * jnp.sin(jnp.pi / 5 * apart)) ** 2, -1) + 0.8)
    screened = charges[:, None] * charges[neighbours] * jax.scipy.special.erfc(0.4 * r) / r
    return 0.5 * jnp.sum(4 * (r**-12 - r**-6) + screened)


def mesh_args(d, s):
    nodes, cells = s((100000, 500000), (10, 14))
    corners = jnp.eye(4, 3) + d.uniform(-0.1, 0.1, cells, 4, 3)
    return corners, d.ints(nodes, cells, 4), d.normal(nodes)


@PROGRAMS.add(mesh_args)
@exact
def finite_element_residual(corners, cells, u):
    edges = corners[:, :3] - corners[:, 3:]
    volume = jnp.linalg.det(edges) / 6
    slopes = jnp.cross(edges[:, [1, 2, 0]], edges[:, [2, 0, 1]]) / (6 * volume[:, None, None])
    slopes = jnp.concatenate([slopes, -slopes.sum(1, keepdims=True)], 1)
    stiffness = jnp.einsum("e,eid,ejd->eij", volume, slopes, slopes)
    return jnp.zeros_like(u).at[cells].add(jnp.einsum("eij,ej->ei", stiffness, u[cells]))


@PROGRAMS.add(lambda d, s: (d.normal(s(7, 3)), d.normal(s(7, 3), 3)))
@exact
def robot_arm_jacobian(angles, links):
    def tip(angles):
        frame, position = jnp.eye(3), jnp.zeros(3)
        for joint, (angle, link) in enumerate(zip(angles, links)):
            cos, sin = jnp.cos(angle), jnp.sin(angle)
            turn = jnp.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])
            frame = frame @ jnp.roll(turn, joint, (0, 1))
            position += frame @ link
        return position

    return tip(angles), jax.jacfwd(tip)(angles)


def chain_args(d, s):
    steps, n = s((4096, 16), (6, 3))
    return 0.5 * dense(d, steps, n, n), d.normal(steps, n, 1)


@PROGRAMS.add(chain_args)
@exact
def parallel_affine_maps(matrices, offsets):
    compose = lambda first, then: (then[0] @ first[0], then[0] @ first[1] + then[1])
    return lax.associative_scan(compose, (matrices, offsets))[1]


@PROGRAMS.add(lambda d, s: (d.normal(*s((1000, 3001), (5, 9))),))
def newton_schulz(g):
    x = g / jnp.linalg.norm(g)
    for _ in range(5):
        x = 1.5 * x - 0.5 * (x @ x.T) @ x
    return x
