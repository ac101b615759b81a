"""A scan whose state is affine in itself is split over time, and stays as right as the loop."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxfuse
from jaxfuse.planner.chunks import split, stretches
from jaxfuse.planner.chunks.passes import Chunking
from loops.loop_checks import assert_same, loop_plans, loops_left, normal, uniform

STEPS = 101  # a prime, and 13 chunks of 8 in 4 groups


@pytest.fixture
def in_chunks(monkeypatch):
    """Splits whatever can be split, however short it is."""
    monkeypatch.setattr(split, "pays", lambda *_: True)
    monkeypatch.setattr(split, "chunking_for", lambda *_: Chunking(length=8, fan_in=4))


def assert_splits(launches, function, *args):
    assert_same(jaxfuse.fuse(function), function, *args)
    assert any(loop.condition for plan in loop_plans(launches) for loop in plan.loops)
    assert not loops_left(jaxfuse.explain(function, *args))


def is_split(function, *shapes, dtype=np.float32):
    report = jaxfuse.explain(function, *(jax.ShapeDtypeStruct(shape, dtype) for shape in shapes))
    return any("split into chunks" in str(kernel.team) for kernel in report.kernels)


def scan_of(update, reverse=False):
    def function(a, x):
        return lax.scan(lambda h, ax: (update(h, *ax),) * 2, x[0], (a, x), reverse=reverse)

    return function


linear = scan_of(lambda h, a, x: a * h + x)
moving_average = scan_of(lambda h, a, x: h + 0.1 * (x - h))
returns = scan_of(lambda g, a, r: r + 0.99 * jnp.where(a > 0.9, 0, g), reverse=True)


def biquad(a, x):
    def step(z, x):
        y = 0.2 * x + z[0]
        return jnp.stack([0.4 * x + 1.6 * y + z[1], 0.2 * x - 0.8 * y]), y

    return lax.scan(step, jnp.zeros((2, *x.shape[1:])), x)


def holt(a, x):
    """With a total that is not affine in the state, and a carry that no step reads."""

    def step(carry, x):
        level, trend, loss, _ = carry
        error = x - (level + trend)
        new = level + trend + a[0] * error
        return (new, 0.1 * (new - level) + 0.9 * trend, loss + (error**2).sum(), error > 0), None

    return lax.scan(step, (x[0], x[1], 1.0, x[0] > 0), x)[0]


def autoregressive(a, x):
    def one(x):
        def step(past, x):
            y = past @ jnp.array([0.5, -0.3, 0.1]) + x
            return jnp.roll(past, 1).at[0].set(y), jnp.tanh(y)

        return lax.scan(step, x[:3], x)

    return jax.vmap(one)(x.reshape(len(x), -1).T)


def state_space(a, x):
    rotation = jnp.array([[0.8, -0.6], [0.6, 0.8]])
    step = lambda h, x: (h @ rotation + x[..., None], h.sum(-1))
    return lax.scan(step, jnp.ones((*x.shape[1:], 2)), x)


def complex_diagonal(a, x):
    poles = 0.9 * jnp.exp(1j * jnp.arange(12.0))
    step = lambda h, x: (poles * h + x[..., None], (h * poles).sum(-1).real)
    return lax.scan(step, jnp.zeros((*x.shape[1:], 12), jnp.complex64), x)


def moments(a, x):
    """Two systems, and a counter."""

    def step(carry, x):
        n, mean, square = carry
        mean, square = mean + (x - mean) / (n + 1), 0.9 * square + 0.1 * x * x
        return (n + 1, mean, square), mean / jnp.sqrt(square)

    return lax.scan(step, (0, x[0], x[0] ** 2), x, reverse=True)


def counted(a, x):
    def step(i, carry):
        h = a[-i] * carry[0] + x[i - 1] + x[i // 2]
        return h, carry[1].at[i].set(h)

    return lax.fori_loop(3, len(x), step, (x[0], a))


def counted_backwards(a, x):
    def one(x):
        def step(i, carry):
            h = 0.9 * carry[0] + x[-1 - i]
            return h, carry[1].at[-1 - i].set(h)

        return lax.fori_loop(0, len(x), step, (0.0, jnp.zeros_like(x)))

    return jax.vmap(one)(x.reshape(len(x), -1).T)


def noisy(a, x):
    step = lambda h, key: (0.9 * h + jax.random.normal(key, h.shape), h)
    return lax.scan(step, x[0], jax.random.split(jax.random.key(0), len(x)))


def gradient(function):
    return jax.grad(lambda a, x: jnp.sin(jax.tree.leaves(function(a, x))[-1]).sum(), (0, 1))


def shared_factor(a, x):
    return scan_of(lambda h, _, x: a.mean() * h + x)(a, x)


def holt_loss(a, x):
    return holt(a, x)[2] / 100


FORMS = [returns, holt, counted]
MORE_FORMS = [
    *(moving_average, autoregressive, state_space, complex_diagonal, moments, noisy),
    *(linear, biquad, counted_backwards),
    *map(gradient, (linear, returns, biquad, shared_factor, holt_loss)),
]


@pytest.mark.usefixtures("backend", "in_chunks")
class TestSplit:
    @pytest.mark.parametrize("function", FORMS)
    def test_forms(self, launches, function):
        assert_splits(launches, function, uniform(0, 1, STEPS, 3), normal(STEPS, 3))

    @pytest.mark.slow
    @pytest.mark.parametrize("function", FORMS + MORE_FORMS)
    @pytest.mark.parametrize("shape", [(128,), (STEPS, 20)])
    def test_more_forms(self, launches, function, shape):
        assert_splits(launches, function, uniform(0, 1, *shape), normal(*shape))

    def test_padding_takes_no_copy(self, launches):
        sequences = jax.vmap(lambda a, x: returns(a, x)[1])
        assert_splits(launches, sequences, uniform(0, 1, 3, STEPS), normal(3, STEPS))
        written = [buffer.size for kernel in launches for buffer in kernel.outputs]
        assert [size for size in written if size >= 3 * STEPS] == [3 * STEPS]

    def test_hostile_factors(self):
        """Rounding is the same as in the loop, or exact, so the bits are."""
        fused, x = jax.jit(jaxfuse.fuse(linear)), np.ones((STEPS, 3), np.float32)

        def check(a, x):
            a, x = (np.broadcast_to(np.float32(v).T, (3, STEPS)).T for v in (a, x))
            with jax.default_device(jax.devices("cpu")[0]):
                expected = jax.jit(linear)(a, x)
            jax.tree.map(np.testing.assert_array_equal, fused(a, x), expected)

        def at(usual, **others):
            values = np.full(STEPS, usual, np.float32)
            values[[int(name[1:]) for name in others]] = list(others.values())
            return values

        check(at(-1, t17=0, t40=2), x)
        check(at(1, t50=0), at(1, t20=np.inf))  # zero times infinity
        check(at(-1), at(1, t20=np.inf, t61=np.inf))
        check(at(1, t99=np.nan), x)
        check(at(1, t9=np.inf), at(0))
        check(at(1, t9=2.0**100, t10=2.0**100, t11=2.0**-100, t12=2.0**-100), at(0, t0=1))
        check(at(1), at(0, t9=3e38, t10=3e38, t11=-3e38, t12=-3e38))  # it overflows on the way
        check(at(1, t9=2.0**-100, t10=2.0**-100, t30=2.0**100, t31=2.0**100), at(0, t0=1))
        check(at(2.0**20), at(0))  # no product of the factors is finite
        check(at(3, t0=0), at(-2, t0=1))  # an unstable fixed point, behind a zero

    def test_an_infinity_ends_at_a_reset(self, launches):
        a, x = uniform(0, 1, STEPS, 3), normal(STEPS, 3)
        x[60] = np.inf, np.nan, 0
        assert_splits(launches, returns, a, x)

    @pytest.mark.slow
    def test_float64(self):
        with jax.enable_x64():
            a, x = uniform(-1.2, 1.2, STEPS, 3).astype(float), normal(STEPS, 3).astype(float)
            np.testing.assert_allclose(jaxfuse.fuse(linear)(a, x)[1], linear(a, x)[1], atol=1e-13)


@pytest.mark.slow
@pytest.mark.usefixtures("backend")
def test_a_slow_average_is_no_worse_than_the_loop(launches):
    def average(x):
        return lax.scan(lambda h, x: (h + 1e-4 * (x - h),) * 2, 0.0, x)[1]

    x = 1 + normal(50_001)
    with jax.enable_x64():
        exact = np.asarray(average(x.astype(float)))
    errors = [np.abs(f(x) - exact).max() for f in (jaxfuse.fuse(average), jax.jit(average))]
    assert len(loop_plans(launches)) > 1
    assert errors[0] <= errors[1]


@pytest.mark.parametrize(("radius", "is_trusted"), [(0.998, True), (1.0001, False)])
def test_a_resonance_is_not_taken_for_growth(radius, is_trusted):
    """The poles of a high-pass filter at 20 Hz. Powers of its matrix grow 300-fold and decay."""
    step = np.array([[2 * radius * np.cos(0.002), 1], [-(radius**2), 0]])
    powers = [np.linalg.matrix_power(step, n) for n in range(513)]
    with jax.enable_x64():
        each = lambda x: jnp.full(4096, x)
        maps = stretches.with_error([[*map(each, x)] for x in powers[-1].T], [each(1.0)] * 2)
        starts, _ = stretches.scanned(stretches.with_error([], [jnp.zeros(())] * 2), maps, 64)
        peaks = stretches.Peaks(each(np.linalg.norm(powers)), each(512.0))
        assert stretches.is_trusted(starts, peaks, np.dtype("f")) == is_trusted


def test_only_long_scans_of_few_lanes_are_split():
    assert is_split(biquad, (), (1 << 22,))
    assert is_split(linear, *[(8192, 16)] * 2)
    assert not is_split(linear, *[(512, 16)] * 2)
    assert not is_split(linear, *[(8192, 16384)] * 2)
    assert not is_split(linear, *[(8192, 16)] * 2, dtype=jnp.bfloat16)


@pytest.mark.usefixtures("in_chunks")
@pytest.mark.parametrize(
    "update",
    [
        lambda h, a, x: h * h + x,
        lambda h, a, x: x / h,
        lambda h, a, x: jnp.where(h > 1, 0, a * h + x),
        lambda h, a, x: jnp.maximum(a * h, x),
        lambda h, a, x: (a * h).astype(jnp.bfloat16) + x,
        lambda h, a, x: jnp.roll(h, 1) + x,  # too many values of state
    ],
)
def test_other_steps_are_not_split(update):
    assert not is_split(scan_of(update), *[(STEPS, 20)] * 2)


@pytest.mark.slow
@pytest.mark.usefixtures("in_chunks")
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_sharded_lanes(kind):
    mesh = jax.make_mesh((4,), ("i",), (kind,), devices=jax.devices("cpu"))
    sharding = jax.NamedSharding(mesh, jax.P(None, "i"))
    args = jax.device_put((uniform(0, 1, STEPS, 8), normal(STEPS, 8)), sharding)
    by_hand = lambda f: jax.shard_map(
        lambda *xs: f(*xs)[1], mesh=mesh, in_specs=sharding.spec, out_specs=sharding.spec
    )
    expected = linear(*args)[1]
    for fused in (lambda *xs: jaxfuse.fuse(linear)(*xs)[1], by_hand(jaxfuse.fuse(linear))):
        np.testing.assert_allclose(jax.jit(fused)(*args), expected, atol=1e-5)
