"""Loops over fields of one to three dimensions, for a team of several blocks to share.

All fields of a program have one shape. Any lanes are those of a vmap around the loop.
"""

from fuzz.nests import While, any_loop, branched, per_lane, vmapped
from fuzz.scope import NAMES, literal
from jaxfuse.ir.dtypes import F32, I32

MODULUS = 13  # of the state, which also bounds its magnitude
# For each rank. Odd extents leave the last tile ragged, and short ones are all halo.
EXTENTS = {
    1: (64, 97, 130, 255, 256, 333, 600),
    2: (5, 8, 11, 12, 16, 17, 21, 24, 32, 37),
    3: (4, 5, 6, 7, 8, 9, 12),
}
SHIFTS = (1, 1, 1, -1, -1, -1, 2, -2, 3)
PADDINGS = ("'constant'", "'constant', constant_values=2", "'edge'", "'wrap'", "'reflect'")


def write(scope):
    if scope.chance(0.2):
        return vmapped(scope, scope.rng.choice([2, 3]), _results)
    return _results(scope)


class _Fields:
    """The latest value of each field in one scope. A move adds to one of them, or replaces it."""

    def __init__(self, scope, latest):
        self.scope, self.rng, self.latest = scope, scope.rng, list(latest)
        self.shape, self.dtype = latest[0].shape, latest[0].dtype
        self.rank = len(self.shape)

    def some(self):
        return self.rng.choice(self.latest)

    def axis(self):
        return self.rng.randrange(self.rank)

    def wrapped(self, expression):
        return self.scope.wrapped(expression, self.dtype, MODULUS)

    def change(self, write):
        """Replaces some field `x` by the expression `write(x)`."""
        number = self.rng.randrange(len(self.latest))
        self.latest[number] = self.wrapped(write(self.latest[number]))

    def add(self, term):
        self.change(lambda x: f"{x} + {term}")

    def fixed(self, shape, span=(-2, 2)):
        """Numbers that no step changes, which the lanes may share."""
        if self.scope.chance(0.5):
            return per_lane(self.scope, shape, self.dtype, span)
        return self.scope.input(shape, self.dtype, span)

    def place(self):
        return ", ".join(str(self.rng.randrange(extent)) for extent in self.shape)

    def places(self):
        """Indices of a few elements, which may repeat."""
        count = self.rng.choice([1, 3, 7])
        return ", ".join(str(self.scope.input((count,), I32, (0, n - 1))) for n in self.shape)


def _along(axis, index):
    return ", ".join([":"] * axis + [str(index)])


# ---- The loop ----


def _results(scope):
    rng, differentiated = scope.rng, scope.draft.differentiated
    rank = rng.choice([1, 2, 2, 2, 3])
    shape = tuple(rng.choice(EXTENTS[rank]) for _ in range(rank))
    dtype = rng.choice([F32, F32, F32, scope.widest_float, I32])
    starts = [per_lane(scope, shape, dtype, (-9, 9)) for _ in range(rng.choice([1, 1, 2, 2, 3]))]
    # Derivatives are not wrapped, so they grow with every step.
    steps = rng.choice([2, 3] if differentiated else [2, 3, 4, 5, 7, 9])
    loop, fields = _open(_Fields(scope, starts), steps)
    _step(fields, rng.choice([0, 1] if differentiated else [0, 1, 1, 2, 3]))
    for _ in range(rng.choice([0, 0, 1, 1, 2])):
        loop.stack(_probe(fields))
    if scope.chance(0.15):
        _running_total(fields)
    results = scope.most_of(list(loop.close().values()), 0.85)
    return [_afterwards(scope, y) if y.rank and scope.chance(0.2) else y for y in results]


def _open(outer, steps):
    """A loop that carries the fields, and the fields in its body."""
    loop = any_loop(outer.scope, steps, scans=0.4)
    fields = _Fields(loop, [loop.carry(x, MODULUS) for x in outer.latest])
    if isinstance(loop, While):
        x = fields.some()
        tests = [f"jnp.sum({x}) % 5 != 0", f"jnp.max({x}) > 9", f"{x}[{fields.place()}] % 4 != 1"]
        loop.stop_unless(tests)
    return loop, fields


def _step(fields, others):
    """One stencil and some other moves, in any order."""
    scope, rng, carried = fields.scope, fields.rng, list(fields.latest)
    moves = [*STENCILS, _boundary, _boundary, _boundary, _global_sum, _global_sum]
    moves += [_source, _coefficients, _checkerboard, _far_away]
    if scope.depth < 3 and not scope.draft.differentiated:
        moves += [_inner_loop, _inner_loop, _branch, _noise, _history, _substeps, _running]
    chosen = [rng.choice(STENCILS), *rng.choices(moves, k=others)]
    for move in rng.sample(chosen, len(chosen)):
        move(fields)
    for number, state in enumerate(carried):
        following = fields.latest[number]
        if following is state:  # it takes another's old value, as in leapfrog, or follows one
            other = carried[number - 1]
            following = other if scope.chance(0.5) else fields.wrapped(f"{state} - {fields.some()}")
        scope.update(state, following)


def _probe(fields):
    x, axis, rng = fields.some(), fields.axis(), fields.rng
    forms = [
        lambda: str(x),
        lambda: f"{x}[{fields.place()}]",
        lambda: f"{x}[{_along(axis, rng.randrange(x.shape[axis]))}]",
        lambda: f"{x}[{', '.join(['::2'] * fields.rank)}]",
        lambda: f"jnp.asarray({x})[{fields.places()}]",
        lambda: _reduced(fields, x),
    ]
    return fields.scope.let(rng.choice(forms)(), MODULUS * x.size)


def _running_total(fields):
    """It never feeds back, as an average over time or the gradient of a coefficient."""
    loop, x = fields.scope, fields.some()
    term = loop.let(fields.rng.choice([f"{x} * {fields.some()}", _reduced(fields, x)]))
    start = loop.outer.let(f"jnp.zeros({term.shape}, {NAMES[fields.dtype]})")
    total = loop.carry(start, loop.steps * MODULUS * max(MODULUS, x.size))
    loop.update(total, loop.let(f"{total} + {term}"))


def _afterwards(scope, y):
    """Work that may join the loop's kernel, where halos and ragged ends must stay out of it."""
    axis = scope.rng.randrange(y.rank)
    forms = [f"2 * {y} - 1", f"{y} - jnp.roll({y}, 1, {axis})", f"jnp.min({y}, {axis})"]
    return scope.let(scope.rng.choice(forms), 2 * y.bound + 1)


# ---- Stencils ----


def _offsets(fields):
    """Mostly along one axis, and sometimes diagonal."""
    rng, offsets = fields.rng, []
    for _ in range(rng.choice([1, 2, 2, 3, 4])):
        axes = {fields.axis() for _ in range(rng.choice([1, 1, 2]))}
        offsets.append([rng.choice(SHIFTS) * (axis in axes) for axis in range(fields.rank)])
    return offsets


def _combined(fields, terms):
    return " ".join(f"{fields.rng.choice(['+', '+', '-', '+ 2 *'])} {term}" for term in terms)


def _window(x, starts, shape):
    return f"{x}[{', '.join(f'{start}:{start + n}' for start, n in zip(starts, shape))}]"


def _rolled(fields):
    x, axes = fields.some(), tuple(range(fields.rank))
    fields.add(_combined(fields, (f"jnp.roll({x}, {by}, {axes})" for by in _offsets(fields))))


def _padded(fields):
    offsets = _offsets(fields)
    reach = [max(abs(by[axis]) for by in offsets) for axis in range(fields.rank)]
    widths, mode = [(n, n) for n in reach], fields.rng.choice(PADDINGS)
    padded = fields.scope.let(f"jnp.pad({fields.some()}, {widths}, {mode})")
    starts = ([n + shift for n, shift in zip(reach, by)] for by in offsets)
    fields.add(_combined(fields, (_window(padded, start, fields.shape) for start in starts)))


def _interior(fields):
    """The border keeps its values."""
    x, rng = fields.some(), fields.rng
    reach = [rng.choice([1, 1, 2]) if n > 4 else 1 for n in fields.shape]
    inner = [n - 2 * r for n, r in zip(fields.shape, reach)]
    starts = [[rng.randint(0, 2 * r) for r in reach] for _ in range(rng.choice([2, 3, 4]))]
    value = _combined(fields, (_window(x, start, inner) for start in starts))
    update = f"{_window('.at', reach, inner)}.{rng.choice(['set', 'add'])}({value})"
    fields.change(lambda y: f"jnp.asarray({y}){update}")


def _strided(fields):
    """Every second or third layer gets its neighbour's values."""
    rng, axis = fields.rng, fields.axis()
    stride, start = rng.choice([2, 2, 3]), rng.choice([1, 2])
    own, before = (_along(axis, x) for x in (f"{start}::{stride}", f"{start - 1}:-1:{stride}"))
    update, other = rng.choice(["set", "add"]), fields.some()
    fields.change(lambda x: f"jnp.asarray({x}).at[{own}].{update}({other}[{before}])")


def _staggered(fields):
    """Fluxes live between the cells, so there is one fewer of them."""
    x, axis = fields.some(), fields.axis()
    flux = fields.wrapped(f"3 * jnp.diff({x}, axis={axis}) + 1")
    widths = [(1, 1) if d == axis else (0, 0) for d in range(fields.rank)]
    fields.add(f"jnp.diff(jnp.pad({flux}, {widths}), axis={axis})")


def _concatenated(fields):
    """A shift that brings in the other end, the same end again, or another field's."""
    x, axis = fields.some(), fields.axis()
    end = (
        f"{fields.rng.choice([x, fields.some()])}[{_along(axis, fields.rng.choice([':1', '-1:']))}]"
    )
    rest = f"{x}[{_along(axis, fields.rng.choice(['1:', ':-1']))}]"
    fields.add(f"jnp.concatenate([{', '.join(fields.rng.sample([end, rest], 2))}], {axis})")


def _upwind(fields):
    x, axis = fields.some(), fields.axis()
    wind = fields.some() if fields.scope.chance(0.5) else fields.fixed(fields.shape)
    fields.add(f"jnp.where({wind} > 0, jnp.roll({x}, 1, {axis}), jnp.roll({x}, -1, {axis}))")


STENCILS = (_rolled, _rolled, _rolled, _padded, _padded, _interior, _interior)
STENCILS += (_staggered, _strided, _concatenated, _upwind)


# ---- Other moves ----


def _boundary(fields):
    """A face gets a constant, given values, or those of the next layer or the far side."""
    rng, axis = fields.rng, fields.axis()
    face, inside = rng.choice([(0, 1), (-1, -2), (0, -2), (-1, 1)])
    values = [
        lambda x: literal(rng.randint(0, 3), fields.dtype),
        lambda x: fields.fixed(fields.shape[:axis] + fields.shape[axis + 1 :]),
        *[lambda x: f"{x}[{_along(axis, inside)}]"] * 2,
    ]
    fields.change(
        lambda x: f"jnp.asarray({x}).at[{_along(axis, face)}].set({rng.choice(values)(x)})"
    )


def _source(fields):
    shape = fields.rng.choice([(), (), fields.shape])
    value = fields.scope.loop.stream(shape, fields.dtype, (-3, 3))
    if shape:
        fields.add(value)
    else:
        where = fields.place() if fields.scope.chance(0.7) else fields.places()
        fields.change(lambda x: f"jnp.asarray({x}).at[{where}].add({value})")


def _coefficients(fields):
    """One for each cell, or for each layer, or for all."""
    shape = tuple(n if fields.scope.chance(0.7) else 1 for n in fields.shape)
    fields.add(f"{fields.fixed(shape)} * {fields.some()}")


def _checkerboard(fields):
    colour = f"jnp.indices({fields.shape}, i32).sum(0) + {fields.scope.loop.counter}"
    other = f"jnp.roll({fields.some()}, 1, {fields.axis()})"
    fields.change(lambda x: f"jnp.where(({colour}) % 2 == 0, {x} + {other}, {x})")


def _noise(fields):
    key = f"jax.random.fold_in(jax.random.key(7), {fields.scope.loop.counter})"
    fields.add(f"(jax.random.bits({key}, {fields.shape}, u32) % 5).astype({NAMES[fields.dtype]})")


def _reduced(fields, x, options=""):
    """A result that a halo's element, or one from past the end, would change."""
    forms = [f"sum({x} + 1", f"sum({x}", f"sum(jnp.abs({x})", f"max({x} - 20", f"min({x} + 20"]
    forms += [f"sum({x} > 3", f"any({x} == 12"]
    return f"jnp.{fields.rng.choice(forms)}{options}).astype({NAMES[fields.dtype]})"


def _global_sum(fields):
    """Over everything, or along one axis."""
    options = f", {fields.axis()}, keepdims=True" if fields.scope.chance(0.25) else ""
    fields.add(fields.wrapped(_reduced(fields, fields.some(), options)))


def _far_away(fields):
    """No halo holds what these read."""
    x, axis = fields.some(), fields.axis()
    extent = fields.shape[axis]
    forms = [
        lambda: f"jnp.flip({x}, {axis})",
        lambda: f"jnp.roll({x}, {extent // 2}, {axis})",
        lambda: f"{x}[{fields.place()}]",
        lambda: f"jnp.take({x}, {fields.scope.input((extent,), I32, (0, extent - 1))}, {axis})",
    ]
    fields.add(fields.rng.choice(forms)())


def _inner_loop(fields):
    loop, inner = _open(fields, fields.rng.choice([2, 3, 4]))
    _step(inner, fields.rng.choice([0, 1]))
    fields.latest = list(loop.close().values())


def _history(fields):
    """A long array that each step writes a probe to, and may read back."""
    loop, x = fields.scope.loop, fields.some()
    if loop is not fields.scope:
        return
    start = loop.outer.let(f"jnp.ones(40, {NAMES[fields.dtype]})", 1)
    history = loop.carry(start, MODULUS)
    probe = fields.rng.choice([f"{x}[{fields.place()}]", _reduced(fields, x)])
    update = fields.rng.choice(["set", "max"])
    new = f"jnp.asarray({history}).at[{loop.counter} + 1].{update}({fields.wrapped(probe)})"
    loop.update(history, loop.let(new, MODULUS))
    if loop.chance(0.5):
        fields.add(f"jnp.asarray({history})[{loop.counter}]")


def _substeps(fields):
    """An inner scan stacks a field, and the step picks one of its states."""
    step = f"lambda x, _: (lax.rem(2 * x + 1, {literal(MODULUS, fields.dtype)}), x)"
    fields.add(f"lax.scan({step}, {fields.some()}, length=18)[1][{fields.scope.loop.counter} % 18]")


def _running(fields):
    function, reverse = fields.rng.choice(["cumsum", "cummax", "cummin"]), fields.scope.chance(0.5)
    fields.add(fields.wrapped(f"lax.{function}({fields.some()}, {fields.axis()}, {reverse})"))


def _branch(fields):
    def taken(scope, arrays):
        inner = _Fields(scope, arrays)
        fields.rng.choice([*STENCILS, _boundary, _global_sum])(inner)
        return inner.latest

    fields.latest = branched(fields.scope, fields.latest, taken)
