"""The three warnings: when each is given, where it points, and that it comes once."""

import warnings
from contextlib import contextmanager
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxfuse

pytestmark = pytest.mark.jax_facing

X = np.linspace(0, 1, 8, dtype=np.float32)


@contextmanager
def warns(*parts):
    """Exactly one warning, which has these parts and blames this file; or none."""
    with warnings.catch_warnings(record=True) as caught, jax.default_device(jax.devices("cpu")[0]):
        warnings.simplefilter("always")
        yield
    ours = [w for w in caught if str(w.message).startswith("jaxfuse:")]
    assert [w.filename for w in ours] == [__file__] * bool(parts)
    assert all(part in str(ours[0].message) for part in parts), ours[0].message


def test_a_changed_container_is_named_and_still_changed():
    @jaxfuse.fuse
    def record(x, untouched, *, log):
        log["seen"].append(x + untouched[0])

    log = {"seen": []}
    with warns("record changes", "argument 'log'.", "change a copy"):
        for _ in range(3):
            record(X, [1.0], log=log)
    assert len(log["seen"]) == 3


def test_changing_a_copy_is_no_surprise():
    def f(state):
        state = dict(state)
        state["x"] += 1
        return state

    with warns():
        np.testing.assert_allclose(jaxfuse.fuse(f)({"x": X})["x"], X + 1)


class Counter:
    def __init__(self):
        self.step, self.rate = 0, 2.0

    def scale(self, x):
        return x * self.rate

    fused_scale = jaxfuse.fuse(scale, fallback="xla")


@jax.tree_util.register_dataclass
@dataclass
class Tree:
    weight: np.ndarray
    step: int = field(default=0, metadata={"static": True})

    def scale(self, x):
        return x * self.weight


@pytest.mark.parametrize("bound", [False, True])
@pytest.mark.parametrize("make", [Counter, lambda: Tree(X)], ids=["static", "pytree"])
def test_a_self_that_keeps_changing(make, bound):
    owner = make()
    fused = jaxfuse.fuse(owner.scale if bound else type(owner).scale, fallback="xla")
    with warns("scale is traced", "because self.step changes", "as an argument"):
        for owner.step in range(6):
            fused(X) if bound else fused(owner, X)


def test_modes_shapes_and_other_instances_are_no_surprise():
    with warns():
        for number in range(4):
            owner = Counter()
            owner.rate = float(number)
            owner.fused_scale(X)
        for size in range(1, 5):
            owner.step = size % 2
            owner.fused_scale(X[:size])


def test_instances_that_share_an_id_one_after_another_are_no_surprise():
    fused = jaxfuse.fuse(Tree.scale, fallback="xla")
    with warns():
        for step in range(16):
            fused(Tree(X, step), X)


def test_a_self_that_changes_by_being_made_anew():
    fused = jaxfuse.fuse(Tree.scale, fallback="xla")
    with warns("scale is traced", "because self.step changes"):
        for step in range(19):
            fused(Tree(X, step), X)


def decay(x, steps):
    return lax.scan(lambda y, _: (jnp.sin(y) * 0.5, None), x, length=steps)[0]


def test_a_long_loop_in_numpy():
    def long(x):
        return decay(x, 600)

    with warns():
        jaxfuse.fuse(lambda x: decay(x, 10))(X)
        jaxfuse.fuse(long, fallback="xla")(X)
        jaxfuse.testing.assert_parity(long, X)
    with warns("long runs in NumPy", 'fallback="xla"'):
        jaxfuse.fuse(long).lower(X)
        jaxfuse.fuse(long).lower(X[:4])


def test_large_arrays_in_numpy():
    with warns("runs in NumPy"):
        jaxfuse.fuse(lambda x: jnp.tanh(x) + 1).lower(jax.ShapeDtypeStruct((1 << 24,), "float32"))
