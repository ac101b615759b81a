"""Small matrices for each lane, factored and multiplied together again, in a loop or outside one.

They hold small whole numbers and are well conditioned, so that rounding makes each result exact.
"""

from fuzz.nests import SCANS, Loop, subject
from jaxfuse.ir.dtypes import F32

_PRODUCT = "jnp.matmul({}, {}, precision='highest')"


def write(scope):
    batch = scope.rng.choice([(), (1,), (3,), (131,), (2, 67), (5, 1, 3)])
    size = scope.rng.choice([1, 2, 3, 3, 4, 5])
    shape = (*batch, size, size)
    if scope.chance(0.3):
        fixed = scope.operand(shape, F32) if scope.chance(0.4) else None  # which is hoisted
        loop = Loop(scope, scope.rng.choice([2, 3]), SCANS)
        state = subject(loop, shape, F32)
        x = _round_trip(loop, fixed or state)
        loop.stack(loop.let(f"{x} + {state}", x.bound + state.bound) if fixed else x)
        return list(loop.close().values())
    results = [scope.operand(shape, F32)]
    for _ in range(scope.rng.choice([1, 2, 2, 3])):
        x = scope.tame(scope.rng.choice(results), 3)
        if batch and scope.chance(0.5):  # a path that leaves a region, and may come back
            mixed = scope.rng.choice(["{0}.max(0)", "{0}[::-1]", "jnp.roll({0}, 1, 0)"])
            x = scope.let(f"{x} - {mixed.format(x)}", 6)
        results.append(_round_trip(scope, x))
    return results[1:]


def _round_trip(scope, x):
    x = scope.tame(x, 3)
    x = scope.let(f"jnp.round({x})", 3)
    form = scope.rng.choice([_solved, _inverted, _definite, _qr, _eigh, _svd, _tridiagonal])
    return scope.let(f"jnp.round({form(scope, x)}) + 0.0", 6)


def _dominant(scope, x):
    """Its large entries are off the diagonal, so elimination has to pivot."""
    size = x.shape[-1]
    order = scope.generator().permutation(size).tolist()
    return scope.let(f"{x} + {4 * size} * np.eye({size}, dtype=np.float32)[{order}]")


def _solved(scope, x):
    matrix = _dominant(scope, x)
    sides = _PRODUCT.format(matrix, f"{x}.mT")
    if scope.chance(0.5):
        return f"jnp.linalg.solve({matrix}, {sides})"
    factors = f"jax.scipy.linalg.lu_factor({matrix}.mT)"
    return f"jax.scipy.linalg.lu_solve({factors}, {sides}, trans=1)"


def _inverted(scope, x):
    matrix = _dominant(scope, x)
    return _PRODUCT.format(f"jnp.linalg.inv({matrix})", _PRODUCT.format(matrix, x))


def _definite(scope, x):
    size = x.shape[-1]
    matrix = scope.let(f"{x} + {x}.mT + {8 * size} * np.eye({size}, dtype=np.float32)")
    factor = f"(jnp.linalg.cholesky({matrix}), True)"
    return f"jax.scipy.linalg.cho_solve({factor}, {_PRODUCT.format(matrix, x)})"


def _block(scope, x):
    """Square, tall or wide. Also gives what pads it to the shape of `x` again."""
    size = x.shape[-1]
    rows, columns = (scope.rng.randint(1, size) for _ in range(2))
    widths = [(0, 0)] * (x.rank - 2) + [(0, size - rows), (0, size - columns)]
    return f"{x}[..., :{rows}, :{columns}]", widths


def _qr(scope, x):
    block, widths = _block(scope, x)
    mode = scope.rng.choice(["reduced", "complete"])
    product = f"(lambda q, r: {_PRODUCT.format('q', 'r')})(*jnp.linalg.qr({block}, '{mode}'))"
    return f"jnp.pad({product}, {widths})"


def _eigh(scope, x):
    product = _PRODUCT.format("v * w[..., None, :]", "v.mT")
    return f"(lambda w, v: {product})(*jnp.linalg.eigh({x} + {x}.mT))"


def _svd(scope, x):
    block, widths = _block(scope, x)
    product = _PRODUCT.format("u * s[..., None, :]", "v")
    return f"jnp.pad((lambda u, s, v: {product})(*jnp.linalg.svd({block}, False)), {widths})"


def _tridiagonal(scope, x):
    """`sides` is the matrix, which has 12 on its diagonal, times `x`."""
    size = x.shape[-1]
    below = scope.let(f"{x}[..., 0] * (np.arange({size}) > 0)")
    above = scope.let(f"{x}[..., -1] * (np.arange({size}) < {size - 1})")
    rolled = (f"{d}[..., None] * jnp.roll({x}, {k}, -2)" for d, k in ((below, 1), (above, -1)))
    sides = f"12 * {x} + {' + '.join(rolled)}"
    return f"lax.linalg.tridiagonal_solve({below}, jnp.full_like({below}, 12), {above}, {sides})"
