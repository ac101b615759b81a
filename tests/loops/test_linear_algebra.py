"""Small factorizations for each lane, in a loop and outside one."""

import jax
import jax.numpy as jnp
import jax.scipy.linalg as scipy
import numpy as np
import pytest
from jax import lax, vmap
from jax.experimental import io_callback

import jaxfuse
from loops.loop_checks import LANES, assert_fuses, assert_same, integers, normal


def definite(a):
    return a @ a.mT + jnp.eye(a.shape[-2])


def shifted(a):
    """Well conditioned, and in need of pivoting."""
    return 0.3 * a + 2 * jnp.eye(*a.shape[-2:])[::-1]


def reflections(a):
    packed, taus = jnp.linalg.qr(a, "raw")
    sides = [(True, a), (False, a.T)]
    products = [
        lax.linalg.ormqr(packed.T, taus, c, left=left, transpose=transpose)
        for left, c in sides
        for transpose in (False, True)
    ]
    return packed, taus, products, lax.linalg.householder_product(packed.T, taus[:1])


def substitutions(a):
    triangle, flags = a[:, :2] + 5 * jnp.eye(2), (False, True)
    return [
        lax.linalg.triangular_solve(
            triangle, a if left else a.T, left_side=left, lower=lower, transpose_a=transposed
        )
        for left in flags
        for lower in flags
        for transposed in flags
    ]


def pivoted(a):
    factors, pivots, permutation = lax.linalg.lu(a)
    return factors, permutation, lax.linalg.lu_pivots_to_permutation(pivots, len(a))


def spectrum(a):
    """Nothing here depends on the signs of the eigenvectors."""
    values, vectors = lax.linalg.eigh(a, lower=False, symmetrize_input=False)[::-1]
    return values, (vectors * values) @ vectors.T, vectors.T @ vectors


def singular(a, full_matrices=True):
    u, values, v = jnp.linalg.svd(a, full_matrices)
    return values, (u[:, : len(values)] * values) @ v[: len(values)], u.T @ u, v @ v.T


def tridiagonal(a):
    """Every other row has to pivot."""
    large = 3.0 * (jnp.arange(len(a)) % 2)
    return lax.linalg.tridiagonal_solve(
        0.3 * a[:, 0] + large, 0.3 * a[:, 1], 0.3 * a[:, 2] + 3 - large, a[:, 3:]
    )


def stress(f):
    inverse = jnp.linalg.inv(f).mT
    return f - inverse + 2 * jnp.log(jnp.abs(jnp.linalg.det(f)))[..., None, None] * inverse


def gradient(function):
    return jax.grad(lambda a: sum(jnp.sin(y).sum() for y in jax.tree.leaves(function(a))))


FUNCTIONS = {
    "stress": (lambda a: stress(shifted(a)), (3, 3)),
    "tall_lu": (pivoted, (4, 2)),
    "wide_lu": (lax.linalg.lu, (2, 3)),
    "cho_solve": (lambda a: scipy.cho_solve(scipy.cho_factor(definite(a)), a), (3, 2)),
    "substitutions": (substitutions, (2, 3)),
    "tridiagonal": (tridiagonal, (6, 5)),
    "reflections": (reflections, (4, 2)),
    "qr": (lambda a: (jnp.linalg.qr(a.T), jnp.linalg.qr(a, "complete")), (3, 2)),
    "odd_eigh": (spectrum, (3, 3)),
    "even_eigh": (spectrum, (4, 4)),
    "svd": (lambda a: singular(a, full_matrices=False), (2, 3)),
    "expm": (scipy.expm, (2, 2)),
    "lu_gradient": (gradient(lambda a: lax.linalg.lu(shifted(a))[0]), (2, 2)),
    "gradient": (gradient(lambda a: scipy.lu_solve(scipy.lu_factor(shifted(a)), a)), (2, 2)),
}


def assert_one_kernel(launches, function, *args):
    assert_same(jaxfuse.fuse(function), function, *args)
    assert len(launches) == 1


def left_to_xla(function, *shapes):
    arrays = (jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes)
    report = jaxfuse.explain(function, *arrays)
    return len(report.kernels), {entry.primitive: entry.reason for entry in report.left_to_xla}


BATCHED = {name: (vmap(f), normal(LANES, *shape)) for name, (f, shape) in FUNCTIONS.items()}
LOOPLESS = "stress", "tridiagonal", "reflections", "odd_eigh"


@pytest.mark.parametrize("name", sorted(FUNCTIONS.keys() - set(LOOPLESS)))
def test_values(launches, name):
    assert_one_kernel(launches, *BATCHED[name])


@pytest.mark.parametrize("name", LOOPLESS)
def test_values_on_both_back_ends(backend, launches, name):
    assert_one_kernel(launches, *BATCHED[name])


def least_squares(matrices):
    def step(x, a):
        q, r = jnp.linalg.qr(a + x)
        x = 0.5 * scipy.solve_triangular(r, q.T @ jnp.ones(len(a)))
        keys = lax.sort((x > 0, jnp.round(3 * x), jnp.arange(3)), num_keys=2)
        return x, (jnp.linalg.eigvalsh(jnp.outer(x, x) + a[:3]), keys)

    return vmap(lambda steps: lax.scan(step, jnp.zeros(3), steps))(matrices)


STEPS_OF_MATRICES = normal(LANES, 3, 9, 3)


def test_in_a_loop(backend, launches):
    assert_fuses(launches, least_squares, STEPS_OF_MATRICES)


def test_one_matrix_alone(launches):
    assert_one_kernel(launches, jnp.linalg.slogdet, normal(3, 3))


def test_a_batch_that_is_indexed_by_arange(launches):
    determinants = gradient(lambda a: jnp.linalg.det(shifted(a)))
    assert_one_kernel(launches, determinants, normal(5, 7, 3, 3))


def test_indices_that_only_look_like_a_batch():
    def function(x, i):
        n = jnp.arange(len(x))
        rows = n, n[::-1], n + 1
        return [(x[row, i], x[i, row], x.at[row, i].add(i), x[1:][row, i]) for row in rows]

    assert_same(jaxfuse.fuse(function), function, normal(20, 20), integers(-22, 22, 20))


def test_a_batch_that_is_not_in_front(launches):
    solve = vmap(lambda a, b, w: w @ jnp.linalg.solve(shifted(a), b), (2, 1, None), 1)
    assert_one_kernel(launches, solve, normal(2, 2, LANES), normal(2, LANES), normal(3, 2))


def test_float64_keeps_its_digits(launches):
    """Neither an operand nor the settings in force show that the region is wide."""

    def residuals(a):
        with jax.enable_x64():
            a = definite(a.astype(np.float64))
            _, product, identity = spectrum(a)
            errors = product - a, identity - jnp.linalg.solve(a, a)
            return jnp.stack(errors).astype(np.float32)

    errors = jaxfuse.fuse(vmap(residuals))(normal(LANES, 3, 3))
    assert len(launches) == 1
    assert np.abs(errors).max() < 1e-13


def test_huge_and_tiny_entries(launches):
    def unscaled(a, scale):
        a *= scale
        values = jnp.linalg.qr(a, "r"), jnp.linalg.eigvalsh(a), jnp.linalg.svdvals(a)
        return [x / scale for x in values]

    a, scales = normal(3, 2, 2), np.float32([2.0**-100, 1, 2.0**100])
    got = jaxfuse.fuse(vmap(unscaled))(a, scales)
    expected = jax.jit(unscaled)(a, 1.0)
    assert len(launches) == 1
    for scaled, plain in zip(got, expected, strict=True):
        np.testing.assert_allclose(scaled, plain, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("values", "largest"), [(jnp.linalg.svdvals, 1e16), (jnp.linalg.eigvalsh, 1e32)]
)
def test_small_values_beside_a_huge_one(backend, launches, values, largest):
    matrices = np.float32([[[largest, 0, 0], [0, 2, 1], [0, 1, 2]]] * 3)
    got = np.sort(jaxfuse.fuse(values)(matrices))
    assert len(launches) == 1
    np.testing.assert_allclose(got, [[1, 3, largest]] * 3, rtol=1e-5)


@pytest.mark.parametrize(
    ("values", "shape"), [(jnp.linalg.svdvals, (60, 4)), (jnp.linalg.eigvalsh, (6, 6))]
)
def test_no_power_of_equal_entries_overflows(launches, values, shape):
    function = lambda a: lax.scan(lambda a, _: (-a, values(a)), a, length=2)[1].max(-1)
    got = jaxfuse.fuse(vmap(function))(np.full((3, *shape), 1.99, np.float32))
    assert launches
    np.testing.assert_allclose(got[:, 0], 1.99 * np.sqrt(np.prod(shape)), rtol=1e-5)


def test_singular_matrices(launches):
    def factors(a):
        lu, qr = lax.linalg.lu(a), jnp.linalg.qr(a, "raw")
        solved = lax.linalg.tridiagonal_solve(*a, jnp.ones((3, 1)))
        return lu, qr, jnp.linalg.cholesky(a), singular(a), solved

    zero_column = [[0, 1, 2], [0, 4, 1], [0, 2, 8]]
    matrices = [np.zeros((3, 3)), np.diag([2, 0, -2]), zero_column, np.eye(3)]
    assert_one_kernel(launches, vmap(factors), np.float32(matrices))


def test_a_lane_that_is_not_finite_ends_and_stays_alone(launches):
    a = normal(4, 3, 3)
    a[1, 2, 0], a[2, 1, 1] = np.nan, np.inf
    for values in jaxfuse.fuse(lambda a: (jnp.linalg.eigvalsh(a), jnp.linalg.svdvals(a)))(a):
        assert np.isnan(values[1:3]).all() and np.isfinite(values[::3]).all()
    assert len(launches) == 1


def test_a_path_through_all_lanes_cuts_a_region_in_two(launches):
    def function(a):
        a = definite(a)
        lower = jnp.linalg.cholesky(a + a.mean(0))
        return jnp.linalg.cholesky(definite(lower - lower[::-1])) + a

    assert_same(jaxfuse.fuse(function), function, normal(LANES, 2, 2))
    assert "cholesky" not in left_to_xla(function, (LANES, 2, 2))[1]


def test_effects_keep_their_order():
    seen = []

    def function(a):
        lower, scalar = jnp.linalg.cholesky(definite(a)), np.float32(1)
        io_callback(lambda _: seen.append("first"), None, lower, ordered=True)
        other = io_callback(lambda: seen.append("second") or scalar, scalar, ordered=True)
        return lower + other

    jax.block_until_ready(jaxfuse.fuse(function)(normal(5, 2, 2)))
    jax.effects_barrier()
    assert seen == ["first", "second"]


def test_a_thread_has_a_whole_matrix_in_registers():
    report = jaxfuse.explain(stress, jax.ShapeDtypeStruct((1 << 20, 3, 3), np.float32))
    (kernel,) = report.kernels
    assert not report.left_to_xla and "local" not in str(kernel.plan)
    assert kernel.launch.grid * kernel.launch.block == 1 << 20
    assert "staged stores" in kernel.launch.schedule


def implicit_steps(x, a):
    return lax.fori_loop(0, 9, lambda _, x: jnp.linalg.solve(a, x), x)


def after_an_inner_loop(x, a):
    def step(_, x):
        return jnp.linalg.solve(shifted(lax.fori_loop(0, 19, lambda _, a: jnp.sin(a), a)), x)

    return lax.fori_loop(0, 9, step, x)


@pytest.mark.parametrize("function", [implicit_steps, after_an_inner_loop])
def test_a_matrix_that_no_step_changes_is_factored_whole(backend, launches, function):
    a = shifted(normal(LANES, 3, 3))
    assert_fuses(launches, vmap(function), normal(LANES, 3), a)


def test_a_large_product_stays_out_of_the_region():
    layer = lambda a, w: jnp.linalg.cholesky(a).reshape(-1, 9) @ w
    kernels, left = left_to_xla(layer, (LANES, 3, 3), (9, 512))
    assert (kernels, list(left)) == (1, ["dot_general"])


@pytest.mark.parametrize(
    ("function", "shape", "words"),
    [
        (jnp.linalg.cholesky, (LANES, 17, 17), "up to size 16, and not 17"),
        (jnp.linalg.qr, (LANES, 513, 2), "up to size 512, and not 513"),
        (jnp.linalg.qr, (512, 16), "no faster than XLA's libraries"),
        (lambda a: jnp.linalg.cholesky(a + 0j), (LANES, 2, 2), "has no kernel form"),
    ],
)
def test_what_stays_with_xla(function, shape, words):
    assert any(words in reason for reason in left_to_xla(function, shape)[1].values())
