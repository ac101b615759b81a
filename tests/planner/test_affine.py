"""The algebra of indices, against Python's integers at every point of small domains."""

import itertools
import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jaxfuse.ir.affine import (
    Affine,
    Axis,
    Division,
    Quotient,
    along,
    bounds_checks,
    flatten,
    reshaped,
    unflatten,
)

AXES = I, J, K = Axis(3), Axis(8), Axis(5)  # noqa: E741
GRID = dict(zip(AXES, np.indices([axis.extent for axis in AXES])))
NUMBERS = st.sampled_from([-8, -3, -1, 0, 1, 2, 3, 4, 5, 8, 12, 16, 40])
DIVISORS = st.sampled_from([1, 2, 3, 4, 6, 8, 16, 24])


def evaluate(affine, grid=GRID):
    total = np.full_like(next(iter(grid.values())), affine.offset)
    for atom, coefficient in affine.terms.items():
        if isinstance(atom, Division):
            operand = evaluate(atom.operand, grid)
            assert operand.min() >= 0, "kernels divide as unsigned"
            total += coefficient * divmod(operand, atom.divisor)[not isinstance(atom, Quotient)]
        else:
            total += coefficient * grid[atom]
    return total


def _combine(a, b, scale, shift):
    return tuple(x * scale + y + shift for x, y in zip(a, b))


def _divide(a, divisor, part):
    return tuple(divmod(x, divisor)[part] for x in a)


# Pairs of an expression and the values that it must have.
EXPRESSIONS = st.recursive(
    st.sampled_from([(along(axis), GRID[axis]) for axis in AXES]),
    lambda inner: (
        st.builds(_combine, inner, inner, NUMBERS, NUMBERS)
        | st.builds(_divide, inner, DIVISORS, st.integers(0, 1))
    ),
    max_leaves=6,
)


@given(EXPRESSIONS)
def test_values_bounds_and_alignment(pair):
    affine, values = pair
    for form in (affine, affine.recombined()):
        np.testing.assert_array_equal(evaluate(form), values)
        assert form.lo <= values.min() and values.max() <= form.hi
        assert not ((values - form.offset) % (form.alignment or 1)).any()


@given(EXPRESSIONS, EXPRESSIONS)
def test_substitution_composes(outer, inner):
    replacement = divmod(inner[0], J.extent)[1]
    composed = outer[0].substitute(lambda atom: replacement if atom is J else along(atom))
    expected = evaluate(outer[0], GRID | {J: inner[1] % J.extent})
    np.testing.assert_array_equal(evaluate(composed), expected)


@given(EXPRESSIONS, st.integers(1, 30))
def test_bounds_checks_hold_exactly_inside(pair, extent):
    affine, values = pair
    holds = np.ones(values.shape, bool)
    for check in bounds_checks([affine], [extent]):
        holds &= evaluate(check) >= 0
    np.testing.assert_array_equal(holds, (values >= 0) & (values < extent))


def test_reshapes_agree_with_numpy_and_cancel():
    position, shape = tuple(map(along, AXES)), [axis.extent for axis in AXES]
    offset = flatten(position, shape)
    for factors in itertools.product([1, 2, 3, 4, 5, 6, 10], repeat=2):
        if math.prod(shape) % math.prod(factors) == 0:
            other = (factors[0], math.prod(shape) // math.prod(factors), factors[1])
            moved = reshaped(position, shape, other)
            expected = np.unravel_index(evaluate(offset), other)
            np.testing.assert_array_equal([evaluate(c) for c in moved], expected)
            assert flatten(moved, other) == offset, other


def test_neighbouring_points_share_one_division():
    group = along(Axis(1 << 20)) * 8
    rows = {unflatten(group + k, (2048, 4096))[0] for k in range(8)}
    assert len(rows) == 1


def test_equal_terms_make_equal_keys():
    a, b = along(I) * 2 + along(J) + 1, 1 - (-along(J) - along(I) * 2)
    assert a == b and hash(a) == hash(b)
    assert a - b == Affine(0)
    assert along(Axis(3)) != along(I)
