"""Loops over one big problem, as users write them, for a team of several blocks.

Each maker of arguments takes a size: the side of a field, or the number of particles or units.
"""

import diffrax as dx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from loops.loop_checks import integers, normal, uniform
from loops.team_programs import trained, weights

TIME = 7


def field(*shape, seed=0):
    return normal(*shape, seed=seed) / 2


def line(n):
    return (field(n),)


def plane(n):
    """Not square, so that no mistake between the two axes can hide."""
    return (field(n, n + 3),)


def planes(count):
    return lambda n: tuple(field(n, n + 3, seed=seed) for seed in range(count))


def box(n):
    return (field(n, n + 1, n + 2),)


def stepped(step, state):
    return lax.fori_loop(0, TIME, lambda _, state: step(state), state)


def laplacian(u):
    return sum(jnp.roll(u, 1, d) + jnp.roll(u, -1, d) - 2 * u for d in range(u.ndim))


def neighbours(u):
    """Of the interior."""
    return u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]


# ---- Stencils ----


def heat(u):
    return stepped(lambda u: u + 0.1 * laplacian(u), u)


def heat_dirichlet(u):
    return stepped(lambda u: u.at[1:-1, 1:-1].set(0.2 * (u[1:-1, 1:-1] + neighbours(u))), u)


def heat_neumann(u):
    def step(u):
        u = u.at[1:-1, 1:-1].add(0.1 * (neighbours(u) - 4 * u[1:-1, 1:-1]))
        u = u.at[0].set(u[1]).at[-1].set(u[-2])
        return u.at[:, 0].set(u[:, 1]).at[:, -1].set(u[:, -2])

    return stepped(step, u)


def red_black(u):
    """Gauss-Seidel on every other row, and then on the rest."""

    def step(u):
        for row in (1, 2):
            around = u[row - 1 : -2 : 2, 1:-1] + u[row + 1 :: 2, 1:-1]
            u = u.at[row:-1:2, 1:-1].set(0.25 * (around + u[row:-1:2, 2:] + u[row:-1:2, :-2]))
        return u.at[::2, 1::3].add(0.01)

    return stepped(step, u)


def heat_padded(mode):
    return lambda u: stepped(lambda u: 0.2 * (u + neighbours(jnp.pad(u, 1, mode))), u)


def heated_box(u):
    def step(u):
        p = jnp.pad(u, 1)
        around = p[2:, 1:-1, 1:-1] + p[:-2, 1:-1, 1:-1] + p[1:-1, 2:, 1:-1] + p[1:-1, :-2, 1:-1]
        around += p[1:-1, 1:-1, 2:] + p[1:-1, 1:-1, :-2]
        return (0.4 * u + 0.1 * around).at[0].set(1.0)

    return stepped(step, u)


def gray_scott(u, v):
    def step(state):
        u, v = state
        reaction = u * v * v
        u = u + 0.16 * laplacian(u) - reaction + 0.035 * (1 - u)
        return u, v + 0.08 * laplacian(v) + reaction - 0.1 * v

    return stepped(step, (u, v))


def gray_scott_args(n):
    return uniform(0.5, 1, n, n + 3), uniform(0, 0.3, n, n + 3)


def cahn_hilliard(c):
    """A stencil of a stencil."""
    return stepped(lambda c: c + 0.005 * laplacian(c**3 - c - laplacian(c)), c)


def fourth_order(u):
    taps = {-2: -1 / 12, -1: 4 / 3, 0: -5 / 2, 1: 4 / 3, 2: -1 / 12}
    second = lambda u, axis: sum(tap * jnp.roll(u, shift, axis) for shift, tap in taps.items())
    return stepped(lambda u: u + 0.1 * (second(u, 0) + second(u, 1)), u)


def life(cells):
    def step(cells):
        shifts = [(i, j) for i in (-1, 0, 1) for j in (-1, 0, 1) if i or j]
        count = sum(jnp.roll(cells, shift, (0, 1)).astype(jnp.int32) for shift in shifts)
        return (count == 3) | (cells & (count == 2))

    return stepped(step, cells)


def upwind(u, wind_x, wind_y):
    def slope(u, wind, axis):
        return wind * jnp.where(wind > 0, u - jnp.roll(u, 1, axis), jnp.roll(u, -1, axis) - u)

    return stepped(lambda u: u - 0.1 * (slope(u, wind_x, 0) + slope(u, wind_y, 1)), u)


def fdtd(e, pulse):
    """A Yee grid: the three fields differ in shape."""
    rows, columns = e.shape

    def step(state, source):
        e, h_x, h_y = state
        h_x = h_x - 0.5 * (e[:, 1:] - e[:, :-1])
        h_y = h_y + 0.5 * (e[1:] - e[:-1])
        curl = jnp.diff(h_y[:, 1:-1], axis=0) - jnp.diff(h_x[1:-1], axis=1)
        e = e.at[1:-1, 1:-1].add(0.5 * curl).at[rows // 2, columns // 2].add(source)
        return (e, h_x, h_y), None

    start = e, jnp.zeros((rows, columns - 1)), jnp.zeros((rows - 1, columns))
    return lax.scan(step, start, pulse)[0]


def burgers_rk4(u):
    def rate(u):
        return 0.2 * laplacian(u) - u * (jnp.roll(u, -1) - jnp.roll(u, 1)) / 2

    def step(u, dt=0.2):
        k1 = rate(u)
        k2 = rate(u + dt / 2 * k1)
        k3 = rate(u + dt / 2 * k2)
        return u + dt / 6 * (k1 + 2 * k2 + 2 * k3 + rate(u + dt * k3))

    return stepped(step, u)


def frames(u):
    return lax.scan(lambda u, _: (heat(u),) * 2, u, length=3)[1]


def leapfrog(speed, state):
    before, u = state
    return u, 2 * u - before + speed**2 * laplacian(u)


def wave_with_probe_row(speed, u):
    def step(state, _):
        state = leapfrog(speed, state)
        return state, state[1][3]

    return lax.scan(step, (u, u), length=TIME)[1]


def seismic(speed, wavelet, rows, columns):
    def step(state, source):
        before, u = leapfrog(speed, state)
        u = u.at[2, u.shape[1] // 2].add(source)
        return (before, u), u[rows, columns]

    return lax.scan(step, (jnp.zeros_like(speed),) * 2, wavelet)[1]


def wave_args(n):
    return uniform(0.3, 0.6, n, n + 3), *plane(n)


def seismic_args(n):
    return wave_args(n)[0], normal(TIME), integers(0, 5, 9), (n // 2 + np.arange(-3, 6)) % n


# ---- Lattices ----

VELOCITIES = np.array([(x, y) for x in (0, 1, -1) for y in (0, 1, -1)])
SHARES = np.float32([4 / 9 / 4 ** np.abs(c).sum() for c in VELOCITIES])


def boltzmann(f):
    """D2Q9, with the directions first."""
    c = VELOCITIES.astype(np.float32)

    def step(f):
        density = f.sum(0)
        u = jnp.einsum("qd,qxy->dxy", c, f) / density
        cu = 3 * jnp.einsum("qd,dxy->qxy", c, u)
        balance = SHARES[:, None, None] * density * (1 + cu + cu**2 / 2 - 1.5 * (u**2).sum(0))
        f = f + 1.2 * (balance - f)
        return jnp.stack([jnp.roll(f[q], shift, (0, 1)) for q, shift in enumerate(VELOCITIES)])

    return stepped(step, f)


def boltzmann_with_obstacle(f, solid):
    """With the directions last, and bounce-back."""
    c_x, c_y = VELOCITIES.T.astype(np.float32)
    opposite = np.array([0, 2, 1, 6, 8, 7, 3, 5, 4])

    def step(f):
        density = f.sum(-1, keepdims=True)
        u_x, u_y = ((f * c).sum(-1, keepdims=True) / density for c in (c_x, c_y))
        cu = 3 * (c_x * u_x + c_y * u_y)
        balance = SHARES * density * (1 + cu + cu**2 / 2 - 1.5 * (u_x**2 + u_y**2))
        f = jnp.where(solid[..., None], f[..., opposite], f + 1.2 * (balance - f))
        for q, shift in enumerate(VELOCITIES):
            f = f.at[..., q].set(jnp.roll(f[..., q], shift, (0, 1)))
        return f

    return stepped(step, f)


def populations(n):
    return SHARES * uniform(0.9, 1.1, n, n + 3, 9)


def ising(spins, key):
    colour = jnp.indices(spins.shape).sum(0) % 2

    def sweep(spins, key):
        for parity, half in enumerate(jax.random.split(key)):
            energy = 2 * spins * (laplacian(spins) + 4 * spins)
            flips = jax.random.uniform(half, spins.shape) < jnp.exp(-0.44 * energy)
            spins = jnp.where(flips & (colour == parity), -spins, spins)
        return spins, spins.sum()

    return lax.scan(sweep, spins, jax.random.split(key, TIME))


# ---- Sums over everything ----


def jacobi(source):
    def improve(state):
        u, _, count = state
        new = (neighbours(jnp.pad(u, 1)) + source) / 8
        return new, jnp.abs(new - u).max(), count + 1

    start = jnp.zeros_like(source), jnp.float32(1), 0
    return lax.while_loop(lambda state: state[1] > 1e-3, improve, start)[::2]


def conjugate_gradients(source):
    screened = lambda u: 8 * u - neighbours(jnp.pad(u, 1))
    return jax.scipy.sparse.linalg.cg(screened, source, tol=1e-6, maxiter=20)[0]


def mean_field(phases, frequencies):
    x, y = jnp.cos(phases), jnp.sin(phases)
    return frequencies + 2 * (y.mean() * x - x.mean() * y)


def kuramoto(phases, frequencies):
    def step(phases, _):
        phases = phases + 0.1 * mean_field(phases, frequencies)
        return phases, jnp.hypot(jnp.cos(phases).mean(), jnp.sin(phases).mean())

    return lax.scan(step, phases, length=TIME)


def adaptive_kuramoto(phases, frequencies):
    term = dx.ODETerm(lambda _, phases, frequencies: mean_field(phases, frequencies))
    options = {"stepsize_controller": dx.PIDController(rtol=1e-5, atol=1e-6), "max_steps": 64}
    return dx.diffeqsolve(term, dx.Tsit5(), 0.0, 1.0, 0.1, phases, frequencies, **options).ys


def oscillators(n):
    return uniform(-2, 2, n), normal(n)


def n_body(x, v, mass):
    def step(state):
        x, v = state
        apart = x[None] - x[:, None]
        pull = mass * ((apart**2).sum(-1) + 0.1) ** -1.5
        v = v + 0.05 * (apart * pull[..., None]).sum(1)
        return x + 0.05 * v, v

    return stepped(step, (x, v))


def n_body_args(n):
    return normal(n, 3), field(n, 3, seed=1), uniform(0.5, 1.5, n) / n


def particle_filter(particles, observations, key):
    """Rounding can move a draw to the next particle, so the results agree only roughly."""
    n = len(particles)

    def step(x, inputs):
        y, (move, draw) = inputs[0], jax.random.split(inputs[1])
        x = 0.9 * x + 0.3 * jax.random.normal(move, x.shape)
        w = jax.nn.softmax(-0.5 * (y - x) ** 2)
        chosen = jnp.searchsorted(jnp.cumsum(w), (jnp.arange(n) + jax.random.uniform(draw)) / n)
        return x[jnp.minimum(chosen, n - 1)], w @ x

    return lax.scan(step, particles, (observations, jax.random.split(key, len(observations))))[1]


# ---- Wide recurrent layers ----


def gru(w_x, w_h, xs):
    def step(h, x):
        (x_r, x_z, x_n), (h_r, h_z, h_n) = jnp.split(x @ w_x, 3, -1), jnp.split(h @ w_h, 3, -1)
        r, z = jax.nn.sigmoid(x_r + h_r), jax.nn.sigmoid(x_z + h_z)
        h = (1 - z) * jnp.tanh(x_n + r * h_n) + z * h
        return h, h

    return lax.scan(step, jnp.zeros((xs.shape[1], len(w_h))), xs)[1]


def gru_args(n):
    return weights(6, 3 * n), weights(n, 3 * n), normal(TIME, 3, 6)


@jax.custom_jvp
def spike(v):
    return (v > 0).astype(v.dtype)


spike.defjvps(lambda tangent, _, v: tangent / (1 + 5 * jnp.abs(v)) ** 2)


def spiking(w, currents):
    def step(state, current):
        voltage, fired = state
        voltage = 0.5 * voltage * (1 - fired) + fired @ w + current
        fired = spike(voltage - 1)
        return (voltage, fired), fired

    return lax.scan(step, (jnp.zeros_like(currents[0]),) * 2, currents)[1]


def spiking_args(n):
    """Multiples of 1/64, whose sums are exact, so that no spike hangs on their order."""
    return np.round(64 * weights(n, n)) / 64, np.round(64 * uniform(0, 1.5, TIME, 3, n)) / 64


# Each function, the maker of its arguments, and a small size for it.
PROGRAMS = {
    "heat_1d": (heat, line, 1500),
    "heat_2d": (heat, plane, 38),
    "heat_3d": (heat, box, 11),
    "dirichlet": (heat_dirichlet, plane, 38),
    "neumann": (heat_neumann, plane, 38),
    "red_black": (red_black, plane, 38),
    "pad_constant": (heat_padded("constant"), plane, 38),
    "pad_edge": (heat_padded("edge"), plane, 38),
    "pad_wrap": (heat_padded("wrap"), plane, 38),
    "heated_box": (heated_box, box, 11),
    "gray_scott": (gray_scott, gray_scott_args, 38),
    "cahn_hilliard": (cahn_hilliard, plane, 38),
    "fourth_order": (fourth_order, plane, 38),
    "life": (life, lambda n: (plane(n)[0] > 0.2,), 38),
    "upwind": (upwind, planes(3), 38),
    "fdtd": (fdtd, lambda n: (*plane(n), normal(TIME)), 38),
    "burgers_rk4": (burgers_rk4, line, 1500),
    "frames": (frames, plane, 38),
    "probe_row": (wave_with_probe_row, wave_args, 38),
    "receivers": (seismic, seismic_args, 38),
    "few_fields": (jax.vmap(heat), lambda n: (field(3, n, n + 3),), 38),
    "boltzmann": (boltzmann, lambda n: (np.moveaxis(populations(n), -1, 0),), 22),
    "obstacle": (boltzmann_with_obstacle, lambda n: (populations(n), plane(n)[0] > 0.6), 22),
    "ising": (ising, lambda n: (2 * integers(0, 2, n, n + 2) - 1, jax.random.key(0)), 38),
    "jacobi": (jacobi, plane, 38),
    "cg": (conjugate_gradients, plane, 38),
    "kuramoto": (kuramoto, oscillators, 1500),
    "diffeqsolve": (adaptive_kuramoto, oscillators, 1500),
    "n_body": (n_body, n_body_args, 150),
    "particle_filter": (
        particle_filter,
        lambda n: (*line(n), normal(TIME), jax.random.key(0)),
        1500,
    ),
    "gru": (gru, gru_args, 130),
    "spiking": (spiking, spiking_args, 130),
}
# How many of the first arguments to differentiate by.
_PARAMETERS = {
    "heat_2d": 1,
    "heat_3d": 1,
    "dirichlet": 1,
    "neumann": 1,
    "red_black": 1,
    "pad_edge": 1,
    "gray_scott": 2,
    "burgers_rk4": 1,
    "receivers": 2,
    "boltzmann": 1,
    "cg": 1,
    "kuramoto": 2,
    "diffeqsolve": 2,
    "n_body": 3,
    "gru": 2,
    "spiking": 1,
}
GRADIENTS = {
    name: (trained(PROGRAMS[name][0], count), *PROGRAMS[name][1:])
    for name, count in _PARAMETERS.items()
}
