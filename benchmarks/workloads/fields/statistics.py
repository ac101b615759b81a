"""Statistics, classical machine learning and finance."""

import jax
import jax.numpy as jnp
from jax import lax, nn
from jax.scipy import linalg

from benchmarks.workloads.fields.common import Programs, squared_distances, unit
from benchmarks.workloads.programs.common import dense, exact

PROGRAMS = Programs()


def process_args(n):
    return lambda d, s: (
        (0.1 * d.normal(4), d.normal() / 10),
        d.normal(s(n, 9), 4),
        d.normal(s(n, 9)),
    )


@PROGRAMS.add(process_args(1500), "gaussian_process_grad")
@PROGRAMS.add(process_args(50), "tiny_gaussian_process_grad")
@exact
@jax.value_and_grad
def marginal_likelihood(params, x, y):
    log_scales, log_noise = params
    x = x * jnp.exp(-log_scales)
    kernel = jnp.exp(-0.5 * ((x[:, None] - x) ** 2).sum(-1))
    factor = jnp.linalg.cholesky(kernel + jnp.exp(log_noise) * jnp.eye(len(x)))
    return 0.5 * y @ linalg.cho_solve((factor, True), y) + jnp.log(jnp.diag(factor)).sum()


def cluster_args(d, s):
    """Clusters lie far apart, so that no point is on a border."""
    n, k, width = s((100000, 100, 64), (30, 3, 16))
    centres = 3 * d.normal(k, width)
    return centres[d.ints(k, n)] + d.normal(n, width), centres + 0.5 * d.normal(k, width)


@PROGRAMS.add(cluster_args)
def k_means(x, centres):
    def improve(_, centres):
        members = nn.one_hot(squared_distances(x, centres).argmin(1), len(centres))
        return members.T @ x / jnp.maximum(members.sum(0), 1)[:, None]

    return lax.fori_loop(0, 8, improve, centres)


@PROGRAMS.add(lambda d, s: (d.normal(*s((8000, 1001), (20, 7))), d.normal(s(1001, 7))))
@exact
def principal_component(x, start):
    x = x - x.mean(0)
    direction = lax.fori_loop(0, 30, lambda _, v: unit(x.T @ (x @ v)), unit(start))
    return direction, x - jnp.outer(x @ direction, direction)


def ratings_args(d, s):
    users, items, rank = s((4000, 2000, 16), (9, 7, 3))
    return d.normal(users, items), d.uniform(0, 1, users, items) < 0.2, d.normal(items, rank)


@PROGRAMS.add(ratings_args)
@exact
def alternating_least_squares(ratings, seen, items):
    def fit(ratings, seen, other):
        grams = jnp.einsum("ui,ik,il->ukl", seen, other, other) + jnp.eye(other.shape[1])
        return jnp.linalg.solve(grams, ((seen * ratings) @ other)[..., None])[..., 0]

    users = fit(ratings, seen, items)
    return users, fit(ratings.T, seen.T, users)


def factor_args(d, s):
    m, n, rank = s((3000, 2001, 40), (9, 7, 3))
    return tuple(d.uniform(0.1, 1, *shape) for shape in ((m, n), (m, rank), (rank, n)))


@PROGRAMS.add(factor_args)
def nonnegative_factors(v, w, h):
    def improve(_, factors):
        w, h = factors
        h = h * (w.T @ (v / (w @ h))) / w.sum(0)[:, None]
        return w * ((v / (w @ h)) @ h.T) / h.sum(1), h

    return lax.fori_loop(0, 10, improve, (w, h))


@PROGRAMS.add(lambda d, s: (dense(d, *s((200, 100), (12, 6))), d.normal(s(200, 12))))
@exact
def lasso(a, y):
    def shrink(_, x):
        x = x - 0.2 * a.T @ (a @ x - y)
        return jnp.sign(x) * jnp.maximum(jnp.abs(x) - 0.02, 0)

    return lax.fori_loop(0, 50, shrink, jnp.zeros(a.shape[1]))


@PROGRAMS.add(lambda d, s: (d.normal(*s((500, 12), (20, 3))), d.ints(2, s(500, 20))))
@exact
def logistic_newton(x, y):
    w = jnp.zeros(x.shape[1])
    for _ in range(3):
        p = nn.sigmoid(x @ w)
        w -= jnp.linalg.solve((x.T * (p * (1 - p))) @ x + jnp.eye(len(w)), x.T @ (p - y) + w)
    return w


def survival_args(d, s):
    n, width = s((200000, 50), (20, 4))
    return 0.1 * d.normal(width), d.normal(n, width), d.uniform(0, 9, n), d.uniform(0, 1, n) < 0.7


@PROGRAMS.add(survival_args, "cox_likelihood_grad")
@jax.value_and_grad
def cox_likelihood(beta, x, times, observed):
    order = jnp.argsort(-times)
    risk = (x @ beta)[order]
    return -jnp.sum(observed[order] * (risk - jnp.log(jnp.cumsum(jnp.exp(risk))))) / len(x)


def portfolio_args(days, assets):
    return lambda d, s: (d.normal(s(assets, 5)), d.normal(s(days, 40), s(assets, 5)))


@PROGRAMS.add(portfolio_args(20000, 500), "portfolio_risk")
@PROGRAMS.add(portfolio_args(252, 30), "tiny_portfolio_risk")
def portfolio(logits, returns):
    weights, centred = nn.softmax(logits), returns - returns.mean(0)
    sample = centred.T @ centred / (len(returns) - 1)
    covariance = 0.9 * sample + 0.1 * jnp.diag(jnp.diag(sample))
    volatility = jnp.sqrt(weights @ covariance @ weights)
    worst = jnp.sort(returns @ weights)[: len(returns) // 20]
    return volatility, weights * (covariance @ weights) / volatility, worst[-1], worst.mean()


def sparse_args(d, s):
    nodes, edges = s((200000, 2000000), (12, 50))
    return d.uniform(0.5, 1.5, nodes), d.ints(nodes, edges), jnp.sort(d.ints(nodes, edges))


@PROGRAMS.add(sparse_args)
def page_rank(rank, sources, targets):
    degree = jnp.maximum(jnp.bincount(sources, length=len(rank)), 1)

    def spread(_, rank):
        shares = (rank / degree)[sources]
        return 0.15 + 0.85 * jax.ops.segment_sum(shares, targets, len(rank))

    return lax.fori_loop(0, 10, spread, rank)
