"""Loops whose problems have a matrix and vectors of two lengths, for a team of threads to share.

An array's dimensions are named by letters, as in `einsum`: `r` and `c` for the rows and columns of
the matrix, and `ab` for any lanes that lead them.
"""

import math

from fuzz.nests import While, any_loop, branched, per_lane, vmapped
from fuzz.scope import NAMES, literal
from jaxfuse.ir.dtypes import F32, I32

MODULUS = 13  # of the state, which also bounds its magnitude
LARGEST_MATRIX = 400  # elements, of one in the state
# Most are no power of two, so that a team has slots past the end.
EXTENTS = (3, 5, 6, 7, 8, 9, 10, 11, 12, 13, 16, 17, 19, 24, 33, 37, 70)
LANES = ((), (1,), (2,), (3,), (5,), (8,), (9,), (2, 3), (1, 3), (3, 3))
STATES = (("rc",), ("rc", "r"), ("rc", "c", ""), ("rc", "r", "c"), ("r",), ("r", "c"), ("c", ""))


def write(scope):
    def inside(scope, lanes, mapped):
        if not mapped:
            return _results(scope, lanes)
        return vmapped(scope, mapped[0], lambda inner: inside(inner, lanes, mapped[1:]))

    # Each dimension of lanes is either a vmap or an axis of the state.
    lanes = scope.rng.choice(LANES)
    vmaps = scope.rng.choice([0, 0, len(lanes), min(len(lanes), 1)])
    return inside(scope, lanes[vmaps:], lanes[:vmaps])


class _Problem:
    """The latest array of each shape in one scope. A move adds to one of them."""

    def __init__(self, scope, lanes, extents, dtype, latest):
        self.scope, self.lanes, self.extents, self.dtype = scope, lanes, extents, dtype
        self.rng, self.latest, self.lane_dims = scope.rng, latest, "ab"[: len(lanes)]

    def within(self, scope, arrays):
        """The same problem in an inner scope, where `arrays` stand for the latest ones."""
        latest = dict(zip(self.latest, arrays, strict=True))
        return _Problem(scope, self.lanes, self.extents, self.dtype, latest)

    def shape(self, dims):
        return tuple(self.extents[d] for d in dims)

    def own(self, dims, span):
        return per_lane(self.scope, (*self.lanes, *self.shape(dims)), self.dtype, span)

    def stream(self, dims):
        loop = self.scope.loop
        shape = (loop.steps, *self.lanes, *self.shape(dims))
        return loop.element(per_lane(loop.outer, shape, self.dtype, (-3, 3)))

    def get(self, dims):
        return self.latest.get(dims) or self.stream(dims)

    def some(self):
        """The dimensions of a vector or of the matrix, and that array."""
        dims = self.rng.choice([dims for dims in self.latest if dims])
        return dims, self.latest[dims]

    def vector(self):
        """The dimension of a vector, best one that depends on the state, and the other one."""
        dim = self.rng.choice([d for d in "rc" if d in self.latest] or "rc")
        return dim, "rc".replace(dim, "")

    def add(self, dims, term):
        terms = [str(x) for x in (self.latest.get(dims), term) if x]
        total = self.scope.wrapped(" + ".join(terms), self.dtype, MODULUS)
        if self.scope.chance(0.2):  # with no zeros, a stray one changes a minimum or a maximum
            total = self.scope.let(f"{self.rng.choice(['1 +', '-1 -'])} jnp.abs({total})", MODULUS)
        self.latest[dims] = total

    def product(self, x, x_dims, y, y_dims, dims):
        """An operand with no more dimensions than it is said to have is the same for all lanes."""
        named = lambda array, own: self.lane_dims * (array.rank > len(own)) + own
        form = f"{named(x, x_dims)},{named(y, y_dims)}->{self.lane_dims}{dims}"
        return self.scope.let(f"jnp.einsum('{form}', {x}, {y}, precision='highest')")

    def weighted(self, x, x_dims, weight_dims, dims):
        """A product with weights, which lanes mostly share."""
        if self.scope.chance(0.25):
            weights = self.own(weight_dims, (-1, 1))
        else:
            weights = self.scope.input(self.shape(weight_dims), self.dtype, (-1, 1))
        operands = self.rng.sample([(x, x_dims), (weights, weight_dims)], 2)
        return self.product(*operands[0], *operands[1], dims)

    def spread(self, x, x_dims, dims):
        """An expression for `x` that broadcasts along the rest of `dims`."""
        return f"{x}[..., {', '.join(':' if d in x_dims else 'None' for d in dims)}]"


# ---- The loop ----


def _results(scope, lanes):
    rng, differentiated = scope.rng, scope.draft.differentiated
    state, rows = rng.choice(STATES), rng.choice(EXTENTS)
    fits = lambda columns: rows * columns <= LARGEST_MATRIX * (1 if "rc" in state else 4)
    columns = rng.choice([n for n in (*EXTENTS, *[rows] * 3) if fits(n)])
    # Besides: the features of `xs`, the items of a data set, and second names for square weights.
    extents = {"r": rows, "c": columns, "x": rng.choice([2, 5, 17]), "n": rng.choice([21, 70, 150])}
    extents |= {"R": rows, "C": columns}
    dtype = rng.choice([F32, F32, F32, scope.widest_float, I32])
    problem = _Problem(scope, lanes, extents, dtype, {})
    problem.latest = {dims: problem.own(dims, (-9, 9)) for dims in state}
    # Derivatives are not wrapped, so they grow with every step.
    loop, inner = _open(problem, 2 if differentiated else rng.choice([2, 3, 5, 9]))
    _step(inner, rng.choice([1, 2] if differentiated else [1, 2, 2, 3, 4]))
    for _ in range(rng.choice([0, 1, 1, 1, 2]) if lanes else rng.choice([0, 0, 1])):
        _total(inner)
    for _ in range(rng.choice([0, 1, 1, 2])):
        dims, y = inner.some()
        y = _reduced(inner, dims, y)[1] if scope.chance(0.4) else y
        merged = f"jnp.reshape({y}, {(*y.shape[:-2], -1)}) - 1"
        loop.stack(loop.let(merged, y.bound + 1) if scope.chance(0.2) else y)
    results = scope.most_of(list(loop.close().values()), 0.85)
    return [_afterwards(scope, y) if y.rank and scope.chance(0.25) else y for y in results]


def _open(problem, steps):
    """A loop that carries the latest arrays, and the problem in its body."""
    loop = any_loop(problem.scope, steps, scans=0.5)
    inner = problem.within(loop, [loop.carry(x, MODULUS) for x in problem.latest.values()])
    if isinstance(loop, While):  # each lane of a vmap stops in its own time
        _, x = inner.some()
        tests = [f"jnp.sum({x}) % 4 != 0", f"jnp.argmax({x}) % 4 != 1", f"jnp.any({x} == 5)"]
        loop.stop_unless(tests)
    return loop, inner


def _step(problem, moves):
    loop, carried = problem.scope, dict(problem.latest)
    _mix(problem, moves)
    for dims, state in carried.items():
        loop.update(state, problem.latest[dims])


def _mix(problem, count):
    """Some moves, after which the arrays that they brought in feed back into those that were."""
    rng, before, scope = problem.rng, dict(problem.latest), problem.scope
    moves = [_times_weights, _from_xs, _reduction] * 2
    moves += [_long_sum, _stencil, _convolution, _scatter, _equals_itself]
    if "rc" in before:
        moves += [_outer_product, _times_the_matrix, _times_the_matrix, _transposed, _of_matrices]
    if scope.depth < 4 and not scope.draft.differentiated:
        moves += [_inner_loop] + [_branch] * scope.chance(0.5)
    for _ in range(count):
        rng.choice(moves)(problem)
    for dims in [dims for dims in problem.latest if dims not in before]:
        _feed(problem, dims, rng.choice(list(before)))
    for dims in [dims for dims, x in before.items() if problem.latest[dims] is x]:
        _feed(problem, rng.choice(list(problem.latest)), dims)


def _feed(problem, source, target):
    x = problem.latest[source]
    if source == target:
        problem.add(target, problem.stream(target))
    elif source in target:
        problem.add(target, problem.spread(x, source, target))
    elif target in source:
        problem.add(*_reduced(problem, source, x, target))
    else:
        problem.add(target, problem.weighted(x, source, "rc", target))


def _total(problem):
    """A sum over steps and lanes that never feeds back, as the gradient of weights is."""
    loop, rng, lanes = problem.scope, problem.rng, problem.lane_dims
    h, g = problem.get("r"), problem.get("c")
    outer = lambda dims, g, h=h: (
        f"jnp.einsum('{lanes}r,{lanes}c->{dims}', {h}, {g}, precision='highest')"
    )
    forms = [outer("rc", g)] * 3 + [f"{outer('cr', g)}.T", f"2 * {outer('rc', g)}"]
    forms += [f"{outer('rc', g)} {sign} {outer('rc', f'jnp.flip({g}, -1)')}" for sign in "+-"]
    bias = f"jnp.sum({g}, {tuple(range(len(lanes)))}, {NAMES[problem.dtype]})"
    forms += [bias, f"jnp.concatenate([{outer('rc', g)}, {bias}[None]])"]
    rows, columns = problem.shape("rc")
    weights = lambda *shape: loop.input(shape, problem.dtype, (-1, 1))
    start = f"jnp.zeros({rows, columns}, {NAMES[problem.dtype]})"
    substep = f"lambda t, k: (t + {outer('rc', f'k * {g}', f'{h} - k')}, None)"
    either = rng.choice([bias, outer("rc", g)])
    later = [
        lambda: f"jnp.split({outer('rc', g)}, [2], 1)[{rng.randrange(2)}]",
        lambda: f"jnp.stack([{outer('rc', g)}, {outer('rc', g, f'jnp.flip({h}, -1)')}])",
        lambda: f"{outer('rc', g)} * {weights(rows, columns)}",
        lambda: f"jnp.dot({either}, {weights(columns, 2)}, precision='highest')",
        lambda: f"lax.scan({substep}, {start}, jnp.array([1, -1, 1], {NAMES[problem.dtype]}))[0]",
    ]
    increment = loop.let(rng.choice(later)() if loop.chance(0.4) else rng.choice(forms))
    if loop.chance(0.5):
        init = loop.outer.let(f"jnp.zeros({increment.shape}, {NAMES[problem.dtype]})")
    else:
        init = loop.outer.input(increment.shape, problem.dtype, (-9, 9))
    total = loop.carry(
        init, 9 + max(columns, 4) * MODULUS**2 * loop.steps * math.prod(problem.lanes)
    )
    loop.update(total, loop.let(f"{total} + {increment}"))


def _afterwards(scope, y):
    """Work that may join the loop's kernel, where slots past the end must stay out of it."""
    axis = scope.rng.randrange(y.rank)
    if scope.chance(0.3):
        terms = y.shape[axis]
        y = scope.roomy(y, terms)
        return scope.let(f"jnp.sum({y}, {axis}, {NAMES[y.dtype]})", y.bound * terms)
    forms = [f"jnp.reshape({y}, {(*y.shape[:axis], -1)}) + 1"] * 2
    forms += [
        f"jnp.moveaxis({y}, {axis}, -1) - 1",
        f"jnp.{scope.rng.choice(['min', 'max'])}({y}, {axis})",
    ]
    return scope.let(scope.rng.choice(forms), y.bound + 1)


# ---- Moves ----


def _times_weights(problem):
    dim, other = problem.vector()
    x = problem.get(dim)
    if problem.scope.chance(0.3) and problem.extents[dim] <= 37:
        problem.add(dim, problem.weighted(x, dim, dim + dim.upper(), dim.upper()))
    else:
        problem.add(other, problem.weighted(x, dim, problem.rng.choice(["rc", "cr"]), other))


def _from_xs(problem):
    """A product that needs no state, and so may move before the loop."""
    dim, x = problem.rng.choice("rc"), problem.stream("x")
    if problem.scope.chance(0.3):
        x = problem.scope.let(problem.rng.choice([f"2 * {x} - 1", f"jnp.flip({x}, -1)"]))
    problem.add(dim, problem.weighted(x, "x", problem.rng.choice(["x" + dim, dim + "x"]), dim))


def _equals_itself(problem):
    """A product that rounds, against one of its own elements. Only that comparison is exact."""
    scope, (dim, _) = problem.scope, problem.vector()
    x, weights = problem.get(dim), scope.input(problem.shape(dim + "n"), F32, (-9, 9))
    z = scope.let(f"jnp.dot({x}.astype(f32) / 7, {weights}, precision='highest')")
    k = scope.input((), I32, (0, problem.extents["n"] - 1))
    equal = f"({z} == {z}[..., {k}, None]) & (jnp.arange({z.shape[-1]}) == {k})"
    problem.add(dim, f"{x} + jnp.sum({equal}, -1, {NAMES[problem.dtype]}, keepdims=True)")


def _long_sum(problem):
    """Over a data set, as in the gradient of a likelihood."""
    scope, dim = problem.scope, min("rc", key=problem.extents.get)
    data = scope.input(problem.shape("n" + dim), problem.dtype, (-1, 1))
    scores = problem.product(data, "n" + dim, problem.get(dim), dim, "n")
    labels = scope.input(problem.shape("n"), problem.dtype, (-2, 2))
    errors = scope.wrapped(f"{scores} - {labels}", problem.dtype, 5)
    if scope.chance(0.7):
        problem.add(dim, problem.product(errors, "n", data, "n" + dim, dim))
    if dim not in problem.latest or scope.chance(0.5):
        problem.add(*_reduced(problem, "n", errors))


def _outer_product(problem):
    u, v = problem.get("r"), problem.get("c")
    if problem.scope.chance(0.5):
        problem.add("rc", problem.product(u, "r", v, "c", "rc"))
    else:
        problem.add("rc", f"{problem.spread(u, 'r', 'rc')} * {problem.spread(v, 'c', 'rc')}")


def _times_the_matrix(problem):
    dim, other = problem.rng.sample("rc", 2)
    operands = problem.rng.sample([(problem.get(dim), dim), (problem.get("rc"), "rc")], 2)
    problem.add(other, problem.product(*operands[0], *operands[1], other))


def _of_matrices(problem):
    """The matrix times square weights, along its shorter side."""
    dim = min("rc", key=problem.extents.get)
    following = "rc".replace(dim, dim.upper())
    problem.add("rc", problem.weighted(problem.get("rc"), "rc", dim + dim.upper(), following))


def _transposed(problem):
    matrix = problem.get("rc")
    problem.add("rc", f"2 * jnp.reshape(jnp.matrix_transpose({matrix}), {matrix.shape})")


def _stencil(problem):
    rng, (dims, x) = problem.rng, problem.some()

    def shifted(axis):
        shift, extent = rng.choice([1, -1, 2]), x.shape[axis]
        if problem.scope.chance(0.5):
            return f"jnp.roll({x}, {shift}, {axis})"
        widths = [(2, 2) if d == axis else (0, 0) for d in range(x.rank)]
        padded = f"jnp.pad({x}, {widths}, '{rng.choice(['constant', 'edge'])}')"
        return f"lax.slice_in_dim({padded}, {2 + shift}, {2 + shift + extent}, axis={axis})"

    problem.add(dims, " - ".join(map(shifted, [*range(len(problem.lanes), x.rank)] * 2)))


def _convolution(problem):
    """Along the last dimension, with the one before it as channels if there are few."""
    rng, (dims, x) = problem.rng, problem.some()
    channels = x.shape[-2] if len(dims) == 2 and x.shape[-2] <= 6 else 1
    groups, taps, gap = rng.choice([1, channels]), rng.choice([1, 2, 3, 5]), rng.choice([1, 1, 2])
    weights = problem.scope.input((channels, channels // groups, taps), F32, (-1, 1))
    before = rng.randint(-1, (taps - 1) * gap)
    options = f"[({before}, {(taps - 1) * gap - before})], None, ({gap},), None, {groups}"
    field = f"{x}.reshape(-1, {channels}, {x.shape[-1]}).astype(f32)"
    result = f"lax.conv_general_dilated({field}, {weights}, (1,), {options}, precision='highest')"
    problem.add(dims, f"{result}.reshape({x.shape}).astype({NAMES[problem.dtype]})")


def _scatter(problem):
    """Along a list of neighbours, some of which are out of range."""
    scope, (dims, x) = problem.scope, problem.some()
    rest = ", :" * problem.rng.randrange(len(dims))
    extent = x.shape[-1 - len(rest) // 3]
    shape = problem.rng.choice([(17,), (23,), (3, 6)])
    sources, targets = (scope.input(shape, I32, (0, extent + past)) for past in (-1, 2))
    kind = problem.rng.choice(
        ["add", "subtract"] + ["min", "max"] * (not scope.draft.differentiated)
    )
    mode = problem.rng.choice(["drop", "clip"])
    updates = f"jnp.asarray({x})[..., {sources}{rest}]"
    problem.add(dims, f"jnp.asarray({x}).at[..., {targets}{rest}].{kind}({updates}, mode='{mode}')")


def _reduction(problem):
    problem.add(*_reduced(problem, *problem.some()))


def _reduced(problem, dims, x, kept=None):
    """The dimensions that are left, and a result that a term from past the end would change."""
    scope, rng, name = problem.scope, problem.rng, NAMES[problem.dtype]
    if kept is None:
        kept = rng.choice(["r", "r", "c", "c", ""]) if dims == "rc" else ""
    axes = tuple(n - len(dims) for n, d in enumerate(dims) if d not in kept)
    ramp = f"lax.broadcasted_iota({name}, {x.shape}, {x.rank + axes[-1]})"
    forms = [f"sum({x} + 1", f"sum({x}", f"max({x}", f"min({x}", f"max({x} + {ramp}"]
    forms += [f"max({x} - 20", f"min({x} + 20", f"any({x} == 0", f"all({x} != 0"]
    forms.append(f"prod(jnp.where({x} > 2, {literal(1, x.dtype)}, {literal(-1, x.dtype)})")
    if len(axes) == 1:
        forms += [f"argmax({x} - 20", f"argmin({x}", f"argmax({x} + {ramp}"]
    reduced = f"jnp.{rng.choice(forms)}, {axes if len(axes) > 1 else axes[0]}).astype({name})"
    return kept, scope.let(reduced, (MODULUS + 1) * math.prod(problem.shape(dims)) + 20)


def _inner_loop(problem):
    loop, inner = _open(problem, problem.rng.choice([2, 3]))
    _step(inner, problem.rng.choice([1, 2]))
    problem.latest = dict(zip(problem.latest, loop.close().values(), strict=True))


def _branch(problem):
    def taken(scope, arrays):
        inner = problem.within(scope, arrays)
        _mix(inner, 1)
        return [inner.latest[dims] for dims in problem.latest]

    after = branched(problem.scope, list(problem.latest.values()), taken)
    problem.latest = dict(zip(problem.latest, after, strict=True))
