"""A change to a mutable argument is carried out or refused, and never dropped."""

import argparse
import collections
import dataclasses
import functools
import random
import types

import jax
import jax.numpy as jnp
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


@pytest.mark.parametrize("donate", [(), 0])
def test_an_edited_pytree_gets_its_own_list_of_children_too(donate):
    @jax.tree_util.register_pytree_node_class
    class Stack:
        def __init__(self, top, items):
            self.top, self.items = top, list(items)

        def tree_flatten(self):
            return (self.top, *self.items), None

        @classmethod
        def tree_unflatten(cls, _, children):
            return cls(children[0], children[1:])

    def push(stack, keep):
        stack.items += [stack.top] * keep
        stack.top = stack.top + 1

    stack = Stack(jnp.asarray(X), [jnp.asarray(-X)])
    for keep in (True, False):
        jaxfuse.fuse(push, donate_argnums=donate)(stack, keep)
    assert_array_equal([stack.top, *stack.items], [X + 2, -X, X])


@pytest.mark.parametrize("seed", range(20))
def test_any_edit_of_a_list_is_repeated(seed):
    def edit(items):
        rng = random.Random(seed)
        for _ in range(4):
            start = rng.randrange(len(items) + 1)
            pool = [*items, None, "a", X + rng.randrange(9)]
            items[start : start + rng.randrange(3)] = rng.choices(pool, k=rng.randrange(3))

    expected = [X, None, X + 1, None, "a", X + 2]
    items = list(expected)
    edit(expected)
    jaxfuse.fuse(edit, fallback="xla")(items)
    np.testing.assert_equal(jax.device_get(items), expected)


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


def with_custom_jvp(function):
    function = jax.custom_jvp(function)
    function.defjvps(None)
    return function


@pytest.mark.parametrize(
    "around",
    [
        lambda f, x: f(x),
        lambda f, x: jax.jit(f)(x),
        lambda f, x: jax.vmap(f)(x),
        lambda f, x: jax.grad(lambda x: f(x).sum())(x),
        lambda f, x: jax.lax.map(f, x),
        lambda f, x: jax.checkpoint(f)(x),
        lambda f, x: with_custom_jvp(f)(x),
        lambda f, x: jaxfuse.fuse(f)(x),
        lambda f, x: (f(x), 1 / 0),
    ],
    ids=["plain", "jit", "vmap", "grad", "scan", "checkpoint", "custom_jvp", "fuse", "raising"],
)
def test_no_tracer_stays_in_a_static_object(around):
    model = Filter()
    model.history += ["a", "b"]

    def store(model, x):
        model.last, model.new, model.history[0] = {"x": (x,)}, x, x
        model.settings = {"gain": x}
        model.history.append(x)
        return x

    with pytest.raises((TypeError, ZeroDivisionError), match=r"were taken out|by zero"):
        jaxfuse.fuse(lambda model, x: around(functools.partial(store, model), x))(model, X)
    assert vars(model) == {"settings": {"gain": 2.0}, "last": None, "history": ["a", "b"]}


def test_a_change_that_holds_no_tracer_is_refused_and_stays():
    model = Filter()
    with pytest.raises(TypeError, match=r"attribute 'last' of a Filter.*was not undone"):
        jaxfuse.fuse(lambda model: model.remember(1))(model)
    assert model.last == 1


def test_changes_to_the_standard_librarys_holders_are_seen():
    class Table(dict):
        gain = 1

    options, table, mapping = argparse.Namespace(gain=1), Table(), collections.UserDict(gain=1)
    hidden, raw, base = {"gain": 1}, bytearray([1]), np.ones(1, np.float32)
    model = Filter()
    model.parts = table, mapping, types.MappingProxyType(hidden), raw, np.broadcast_to(base, 3)

    @jaxfuse.fuse(fallback="xla")
    def total(x, options, model):
        table, mapping, proxy, raw, view = model.parts
        return x + (options.gain + table.gain + mapping["gain"] + proxy["gain"] + raw[0] + view[0])

    places = [(vars(options), "gain"), (vars(table), "gain"), (mapping, "gain"), (hidden, "gain")]
    for changed, (owner, key) in enumerate([({}, None), *places, (raw, 0), (base, 0)]):
        owner[key] = 2
        assert_array_equal(total(X, options, model), X + 6 + changed)


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState, random.Random])
def test_drawing_from_a_host_generator_is_refused_but_holding_one_is_not(make):
    model = Filter()
    model.generator = make(0)
    assert_array_equal(model.apply(X), 2 * X + 1)
    with pytest.raises(TypeError, match="state of a random generator"):
        jaxfuse.fuse(lambda model, x: x + model.generator.random())(model, X)


@pytest.mark.filterwarnings("ignore:Python iterable")
def test_an_iterator_is_refused():
    with pytest.raises(TypeError, match="would advance only once"):
        jaxfuse.fuse(lambda x, steps: x + next(steps))(X, iter([1, 2]))


def test_changing_a_static_field_of_a_pytree_is_refused():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class State:
        value: jax.Array
        model: Filter = dataclasses.field(metadata={"static": True})

    state = State(X, Filter())
    with pytest.raises(TypeError, match="attribute 'last' of a Filter"):
        jaxfuse.fuse(lambda state: state.model.remember(state.value))(state)
    assert state.model.last is None


@pytest.mark.parametrize("static_argnums", [(), 1])
def test_a_static_object_is_returned_as_itself_and_not_as_an_equal_one(static_argnums):
    options = dataclasses.make_dataclass("Options", ["gain"], unsafe_hash=True)
    fused = jaxfuse.fuse(lambda x, given: (x, given), static_argnums=static_argnums)
    for given in (options(1), options(1)):
        assert fused(X, given)[1] is given


def test_a_static_object_may_hold_tracers():
    def loss(gain):
        model = Filter()
        model.settings["gain"] = gain
        return model.apply(X).sum()

    assert [jax.grad(loss)(gain) for gain in (1.0, 2.0)] == [3, 3]
