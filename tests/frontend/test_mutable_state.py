"""A change to a mutable argument is carried out or refused, and never dropped."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxfuse
from jaxfuse.frontend.fuse import trace

pytestmark = pytest.mark.jax_facing

X = np.arange(3, dtype=np.float32)


def accumulate(state, x):
    state["inner"]["total"] += x
    state["log"].append(x * 2)
    state.pop("old", None)
    return x + 1


def test_changes_to_containers_are_carried_out_on_every_call():
    inner, log = {"total": X, "name": "a"}, []
    state = {"log": log, "inner": inner, "old": 1}
    fused = jaxfuse.fuse(accumulate)
    for _ in range(2):
        assert_array_equal(fused(state, X), X + 1)
    assert list(state) == ["log", "inner"] and list(inner) == ["total", "name"]
    assert state["inner"] is inner and state["log"] is log
    assert_array_equal(inner["total"], 3 * X)
    assert_array_equal(log, [2 * X, 2 * X])


def test_a_cached_call_still_makes_its_change():
    fused = jaxfuse.fuse(lambda state: state.update(n=state["n"] + 1))
    state = {"n": X}
    for _ in range(4):
        fused(state)
    assert_array_equal(state["n"], X + 4)


def test_changes_are_differentiable():
    def total(x):
        state = {"inner": {"total": x}, "log": []}
        jaxfuse.fuse(accumulate)(state, x)
        return (state["inner"]["total"] + state["log"][0]).sum()

    assert_array_equal(jax.jit(jax.grad(total))(X), [4, 4, 4])


def test_trace_changes_nothing():
    state = {"inner": {"total": X}, "log": []}
    assert len(trace(jaxfuse.fuse(accumulate), [state, X], {}).out_avals) == 3
    assert state["inner"]["total"] is X and state["log"] == []


def test_attributes_of_a_pytree_are_carried_out():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Average:
        value: jax.Array

        @jaxfuse.fuse
        def add(self, x):
            self.value = (self.value + x) / 2

    average = Average(0 * X)
    average.add(X)
    average.add(X)
    assert_array_equal(average.value, 0.75 * X)


def test_a_change_hidden_in_a_pytree_is_refused():
    @jax.tree_util.register_pytree_node_class
    class Stack:
        def __init__(self, items):
            self.items = list(items)

        def tree_flatten(self):
            return tuple(self.items), None

        @classmethod
        def tree_unflatten(cls, _, items):
            return cls(items)

    with pytest.raises(TypeError, match="inside of a custom pytree"):
        jaxfuse.fuse(lambda stack: stack.items.append(1))(Stack([X]))


def test_changing_a_container_passed_twice_is_refused():
    shared = [X]
    with pytest.raises(ValueError, match="hold twice"):
        jaxfuse.fuse(lambda a, b: a.append(b[0]))(shared, shared)


class Filter:
    def __init__(self):
        self.settings, self.last, self.history = {"gain": 2.0}, None, []

    @functools.cached_property
    def offset(self):
        return 1.0

    @jaxfuse.fuse
    def apply(self, x):
        return x * self.settings["gain"] + self.offset

    def remember(self, x):
        self.last = x

    def record(self, x):
        self.history.append(x)


def test_a_static_object_changed_between_calls_is_traced_again():
    model = Filter()
    for gain in (2.0, 5.0, np.float32([1, 2, 3])):
        model.settings["gain"] = gain
        assert_array_equal(model.apply(X), X * gain + 1)


def test_a_numpy_array_changed_in_place_is_seen():
    model = Filter()
    gain = model.settings["gain"] = np.ones(3, np.float32)
    model.apply(X).block_until_ready()
    gain[1] = 7
    assert_array_equal(model.apply(X), X * gain + 1)


@pytest.mark.parametrize(
    ("method", "message"),
    [("remember", "attribute 'last' of a Filter"), ("record", "contents of a list")],
)
def test_changing_a_static_object_is_refused_and_undone(method, message):
    model = Filter()
    with pytest.raises(TypeError, match=message):
        jaxfuse.fuse(getattr(model, method))(X)
    with pytest.raises(TypeError, match="Return the new value"):
        jaxfuse.fuse(getattr(Filter, method), static_argnums=0)(model, X)
    assert model.last is None and model.history == []


def test_a_static_object_may_hold_tracers():
    def loss(gain):
        model = Filter()
        model.settings["gain"] = gain
        return model.apply(X).sum()

    assert [jax.grad(loss)(gain) for gain in (1.0, 2.0)] == [3, 3]
