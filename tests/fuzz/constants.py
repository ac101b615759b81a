"""Kernels that differ only in constants that print alike, so that no cache may confuse them."""

from fuzz.nests import Loop
from fuzz.scope import NAMES, literal
from jaxfuse.ir.dtypes import F32, F64


def write(scope):
    """The same lines two or three times, with barriers that give each copy its own kernel."""
    rng = scope.rng
    dtype = F64 if scope.draft.x64 and scope.chance(0.5) else F32
    # NumPy's legacy printing gives 6 digits of a float32, and 12 of a float64.
    level = rng.randrange(100_000, 300_000) * (10**8 if dtype == F64 else 10)
    x = scope.tame(scope.operand((rng.choice([4, 33, 129]),), dtype), 9)
    form = rng.choice([_added, _selected, _padded, _in_table, _all_over_a_table, _in_loop])
    state = rng.getrandbits(32)
    results = []
    for last_digit in rng.sample(range(5), rng.randint(2, 3)):
        rng.seed(state)  # each copy makes the same choices
        x = scope.let(f"lax.optimization_barrier({x})", x.bound)
        y = scope.let(f"lax.optimization_barrier({form(scope, x, level + last_digit)})")
        x = scope.wrapped(y, dtype, 7)
        results.append(x)
    return results


def _added(scope, x, number):
    return f"lax.{scope.rng.choice(['add', 'sub', 'max'])}({x}, {literal(number, x.dtype)})"


def _selected(scope, x, number):
    return f"jnp.where({x} > 1, {x}, {literal(number, x.dtype)})"


def _padded(scope, x, number):
    return f"lax.pad(lax.neg({x}), {literal(number, x.dtype)}, [(1, -1, 0)])"


def _in_table(scope, x, number):
    """In the middle of an array, which short printing leaves out."""
    table = f"np.where(np.arange({x.size}) == {x.size // 2}, {number}, 1)"
    return f"lax.add({x}, {table}.astype({NAMES[x.dtype]}))"


def _all_over_a_table(scope, x, number):
    """Beside NumPy indices, whose mask of negative ones may have one value too."""
    places = f"np.arange({x.size}) - {scope.rng.choice([0, 1, x.size])}"
    return f"lax.add({x}[{places}], np.full({x.size}, {number}, {NAMES[x.dtype]}))"


def _in_loop(scope, x, number):
    loop = Loop(scope, 3, ["scan", "fori"])
    state = loop.carry(x, 9)
    loop.update(state, loop.wrapped(_added(loop, state, number), x.dtype, 7))
    return loop.close()[state]
