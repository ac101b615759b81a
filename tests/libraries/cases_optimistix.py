"""The solvers of optimistix and lineax, as a table. Each case maps (y0, p) to some arrays."""

import jax
import jax.numpy as jnp
import lineax as lx
import optax
import optimistix as optx

TOLERANCES = {"rtol": 1e-5, "atol": 1e-5}
TIMES = jnp.linspace(0, 3, 12)


def system(y, p):
    return y + 0.2 * jnp.sin(y[::-1]) - p[:2]


def residuals(y, p):
    return y[0] * jnp.exp(-y[1] * TIMES) - p[0] * jnp.exp(-p[1] * TIMES)


def bowl(y, p):
    return jnp.sum(p[2:] * (y - p[:2]) ** 2) + 0.1 * jnp.sum((y - p[:2]) ** 4)


def by(method, function, solver, scalar=False, **options):
    def case(y0, p):
        start = y0[0] if scalar else y0
        return method(function, solver, start, p, **{"max_steps": 1000, **options}).value

    return case


def root(solver, **options):
    return by(optx.root_find, system, solver, **options)


def fit(solver, **options):
    return by(optx.least_squares, residuals, solver, **options)


def minimum(solver, **options):
    return by(optx.minimise, bowl, solver, **options)


def gradient(case):
    return lambda y0, p: jax.grad(lambda p: jnp.sum(case(y0, p) ** 2))(p)


def failing(y0, p):
    """Some lanes converge, some run out of steps, and some leave the function's domain."""
    function = lambda y, p: jnp.log(y) + 3 * (p[0] - 0.95)
    solver = optx.Newton(1e-2, 1e-2)
    sol = optx.root_find(function, solver, 1 + 0 * y0[0], p, max_steps=3, throw=False)
    return sol.result._value, sol.stats["num_steps"]


def linear(solver, tags=(), shape=lambda a: a, **options):
    def case(y0, p):
        matrix = shape(3 * jnp.eye(4) + 0.3 * jnp.outer(p, jnp.sin(3 * p)))
        vector = jnp.tile(y0, 3)[: len(matrix)]
        return lx.linear_solve(
            lx.MatrixLinearOperator(matrix, tags), vector, solver, **options
        ).value

    return case


def matrix_free(y0, p):
    apply = lambda v: 3 * v + 0.2 * p * jnp.sum(p * v)
    operator = lx.FunctionLinearOperator(apply, jax.eval_shape(lambda: p), POSITIVE)
    return lx.linear_solve(operator, jnp.tile(y0, 2), lx.CG(**TOLERANCES)).value


def tridiagonal(y0, p):
    operator = lx.TridiagonalLinearOperator(3 + p, p[1:], -p[:-1])
    return lx.linear_solve(operator, jnp.tile(y0, 2)).value


POSITIVE = lx.positive_semidefinite_tag
DEFINITE = {"tags": POSITIVE, "shape": lambda a: a @ a.T}
TALL = {"shape": lambda a: jnp.concatenate([a, a[:2] ** 2])}
BOUNDS = {"scalar": True, "options": {"lower": -1.0, "upper": 4.0}}

CASES = {
    "Newton": root(optx.Newton(**TOLERANCES)),
    "Newton_bounded": root(optx.Newton(**TOLERANCES), options={"lower": 0.0, "upper": 3.0}),
    "Newton_iterative": root(optx.Newton(**TOLERANCES, linear_solver=lx.GMRES(1e-4, 1e-4))),
    "Chord": root(optx.Chord(**TOLERANCES)),
    "BestSoFar": root(optx.BestSoFarRootFinder(optx.Newton(**TOLERANCES))),
    "Bisection": by(
        optx.root_find, lambda y, p: y**3 - p[0], optx.Bisection(**TOLERANCES), **BOUNDS
    ),
    "FixedPointIteration": by(
        optx.fixed_point, lambda y, p: y - system(y, p), optx.FixedPointIteration(**TOLERANCES)
    ),
    "failures": failing,
    **{
        name: fit(getattr(optx, name)(**TOLERANCES))
        for name in ["GaussNewton", "LevenbergMarquardt", "IndirectLevenbergMarquardt", "Dogleg"]
    },
    "reverse_jacobian": fit(optx.LevenbergMarquardt(**TOLERANCES), options={"jac": "bwd"}),
    **{
        name: minimum(getattr(optx, name)(**TOLERANCES))
        for name in ["BFGS", "DFP", "LBFGS", "NonlinearCG", "NelderMead"]
    },
    "BFGS_hessian": minimum(optx.BFGS(**TOLERANCES, use_inverse=False)),
    "GradientDescent": minimum(optx.GradientDescent(0.2, **TOLERANCES)),
    "OptaxMinimiser": minimum(optx.OptaxMinimiser(optax.adam(0.05), **TOLERANCES)),
    "GoldenSearch": by(
        optx.minimise, lambda y, p: (y - p[0]) ** 2, optx.GoldenSearch(**TOLERANCES), **BOUNDS
    ),
    "gradient_of_a_root": gradient(root(optx.Newton(**TOLERANCES))),
    "gradient_of_a_fit": gradient(fit(optx.LevenbergMarquardt(**TOLERANCES))),
    "gradient_of_a_minimum": gradient(minimum(optx.BFGS(**TOLERANCES))),
    "gradient_by_checkpoints": gradient(
        root(optx.Newton(**TOLERANCES), adjoint=optx.RecursiveCheckpointAdjoint())
    ),
    "LU": linear(lx.LU()),
    "QR": linear(lx.QR(), **TALL),
    "SVD": linear(lx.SVD(), **TALL),
    "Cholesky": linear(lx.Cholesky(), **DEFINITE),
    "Triangular": linear(lx.Triangular(), lx.lower_triangular_tag, jnp.tril),
    "Tridiagonal": tridiagonal,
    "CG": linear(lx.CG(**TOLERANCES), **DEFINITE),
    "CG_matrix_free": matrix_free,
    "Normal": linear(lx.Normal(lx.CG(**TOLERANCES)), **TALL),
    "BiCGStab": linear(
        lx.BiCGStab(1e-3, 1e-3), shape=lambda a: a + jnp.diag(jnp.arange(4.0)), throw=False
    ),
    "GMRES": linear(lx.GMRES(**TOLERANCES)),
    "LSMR": linear(lx.LSMR(**TOLERANCES), **TALL),
    "gradient_of_a_solve": gradient(linear(lx.CG(**TOLERANCES), **DEFINITE)),
}
