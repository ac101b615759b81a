"""Loops whose state has 10 to 300 values a lane that read each other, as in a PDE or an RNN."""

import itertools

from fuzz.nests import Loop, branched, per_lane, with_lanes
from fuzz.scope import NAMES, grow, literal
from jaxfuse.ir.dtypes import F32, I32

MODULUS = 13  # of the state
WIDEST_MATRIX = 130


def write(scope):
    return with_lanes(scope, scope.rng.choice([2, 3, 5, 9]), _coupled_loop)


def _coupled_loop(scope, lanes):
    rng, differentiated = scope.rng, scope.draft.differentiated
    # Derivatives are not wrapped, so they grow with every step.
    loop = Loop(scope, 2 if differentiated else rng.choice([2, 3, 5, 9, 19]))
    width = rng.choice([10, 12, 16, 24, 32, 33, 64, 100, 128, 130, 256, 300])
    dtype = rng.choice([F32, F32, F32, scope.widest_float, I32])
    states = [
        loop.carry(per_lane(scope, (*lanes, width), dtype, (-9, 9)), MODULUS)
        for _ in range(rng.choice([1, 1, 2]))
    ]
    latest = list(states)
    for which in range(len(states)):
        for _ in range(1 if differentiated else rng.choice([1, 1, 2, 3]) // len(states) or 1):
            mix = lambda inner, arrays, which=which: [_mixed(inner, arrays[0], latest[which - 1])]
            own = [latest[which]]
            (latest[which],) = branched(loop, own, mix) if scope.chance(0.08) else mix(loop, own)
        loop.update(states[which], latest[which])
    if scope.chance(0.5):
        y = latest[-1]
        summaries = [y, y, f"jnp.max({y}, -1)", f"{y}[..., {width // 2}]", f"{y}[..., ::3]"]
        loop.stack(loop.let(str(rng.choice(summaries)), MODULUS))
    if scope.chance(0.15) and not differentiated:
        loop.arrays = latest[-1:]
        grow(loop, 1)
        loop.stack(loop.arrays[-1])
    return list(loop.close().values())


def _mixed(scope, own, other):
    """The next value of `own`, each element of which reads other elements of `other`."""
    mixers = [_rolled, _rolled, _stencil, _stencil, _on_a_grid, _permuted, _reduced, _scanned]
    mixers += [_times_a_matrix] * 3 + [_best_path] * (other.shape[-1] <= 33)
    mixers += [_softmax] * 2 * (other.kind == "float")
    terms = [own, scope.rng.choice(mixers)(scope, other)]
    if scope.chance(0.4):
        terms.append(scope.loop.stream(own.shape[scope.rng.choice([0, -1]) :], own.dtype, (-3, 3)))
    return scope.wrapped(" + ".join(map(str, terms)), own.dtype, MODULUS)


def _rolled(scope, x):
    shift = scope.rng.choice([1, -1, 2, -5, x.shape[-1] // 2, scope.loop.counter])
    return scope.let(f"jnp.roll({x}, {shift}, -1)")


def _stencil(scope, x):
    reach, width = scope.rng.choice([1, 1, 2, 4]), x.shape[-1]
    if scope.chance(0.3):  # the ends stay as they are
        inside = f"{x}[..., {2 * reach}:] - {x}[..., :-{2 * reach}]"
        return scope.let(f"jnp.asarray({x}).at[..., {reach}:-{reach}].set({inside})")
    mode = scope.rng.choice(["constant", "edge", "wrap", "reflect"])
    padded = scope.let(f"jnp.pad({x}, {[(0, 0)] * (x.rank - 1) + [(reach, reach)]}, '{mode}')")
    return scope.let(f"{padded}[..., :{width}] - 2 * {x} + {padded}[..., {2 * reach}:]")


def _on_a_grid(scope, x):
    width = x.shape[-1]
    rows = scope.rng.choice([n for n in range(2, width) if width % n == 0])
    grid = scope.let(f"jnp.reshape({x}, {(*x.shape[:-1], rows, width // rows)})")
    forms = [f"jnp.roll({grid}, 1, -1) - jnp.roll({grid}, -1, -2)", f"{grid}.mT"]
    forms.append(f"{grid} - jnp.max({grid}, {scope.rng.choice([-1, -2])}, keepdims=True)")
    return scope.let(f"jnp.reshape({scope.rng.choice(forms)}, {x.shape})")


def _permuted(scope, x):
    width = x.shape[-1]
    if scope.chance(0.3):
        return scope.let(f"jnp.flip({x}, -1)")
    if scope.chance(0.3):
        own = f"{scope.cast(x, I32)} % {width}"
        return scope.let(f"jnp.take_along_axis({x}, {own}, -1, mode='clip')")
    table = scope.input((width,), I32, (0, width - 1))
    return scope.let(f"jnp.take({x}, {table}, -1, mode='clip')")


def _reduced(scope, x):
    op = scope.rng.choice(["sum", "sum", "max", "min", "argmax"])
    return scope.let(f"jnp.{op}({x}, -1, keepdims=True).astype({NAMES[x.dtype]})")


def _scanned(scope, x):
    op = scope.rng.choice(["cumsum"] + ["cummax"] * (not scope.draft.differentiated))
    return scope.let(f"lax.{op}({x}, {x.rank - 1}, reverse={scope.chance(0.3)})")


def _times_a_matrix(scope, x):
    """By a square matrix, or by two with a narrow layer between them."""
    width = x.shape[-1]
    extents = [width, width]
    if width > WIDEST_MATRIX or scope.chance(0.3):
        extents.insert(1, scope.rng.choice([1, 4, 16]))
    for shape in itertools.pairwise(extents):
        if width <= 33 and scope.chance(0.3):
            weights = per_lane(scope, shape, x.dtype, (-1, 1))
        else:
            weights = scope.input(shape, x.dtype, (-1, 1))
        product = f"jnp.matmul({x}, {weights}, precision='highest')"
        x = scope.wrapped(product, x.dtype, MODULUS)
    return x


def _best_path(scope, x):
    costs = scope.input((x.shape[-1],) * 2, x.dtype, (-9, 9))
    return scope.let(f"jnp.max({x}[..., None] + {costs}, -2)")


def _softmax(scope, x):
    """So sharp that it gives 0 or 1 / ties, of which 64.5 times is never near a whole number."""
    shares = f"jax.nn.softmax({x} * {literal(1024, x.dtype)})"
    return scope.let(f"jnp.floor({shares} * {literal(64.5, x.dtype)})")
