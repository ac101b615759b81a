"""Which arguments are traced, the options, caching, and errors for misuse."""

import dataclasses
import enum
import functools
import gc
import inspect
import math
import sys
import types
import weakref
from decimal import Decimal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxfuse
from jaxfuse.frontend.fuse import trace, unfused

pytestmark = pytest.mark.jax_facing

X = np.arange(4, dtype=np.float32)
SHAPE = jax.ShapeDtypeStruct((4,), jnp.float32)


def scale(x: jax.Array, by: float = 2.0, *, negate: bool = False) -> jax.Array:
    """Scales."""
    return -x * by if negate else x * by


def only_call(fun, *args):
    (eqn,) = jax.make_jaxpr(fun)(*args).eqns
    return eqn


def files_run_by(call):
    files = set()
    sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
    try:
        return call(), files
    finally:
        sys.setprofile(None)


def test_keeps_name_docstring_and_signature():
    fused = jaxfuse.fuse(scale)
    assert (fused.__name__, fused.__doc__, fused.__module__) == ("scale", "Scales.", __name__)
    assert inspect.signature(fused) == inspect.signature(scale)


def test_numbers_are_traced_and_flags_are_static(launches):
    seen = []

    @jaxfuse.fuse
    def fused(x, by, negate):
        seen.append(negate)
        return scale(x, by, negate=negate)

    for by, negate in [(2.0, False), (3.0, False), (4.0, True), (5.0, True)]:
        assert_array_equal(fused(X, by, negate), scale(X, by, negate=negate))
    assert seen == [False, True]
    assert launches


def test_a_flag_is_not_mistaken_for_an_earlier_array():
    fused = jaxfuse.fuse(lambda x, flag: x + (1 if flag is True else 2))
    for flag, added in [(jnp.asarray(True), 2), (np.True_, 2), (True, 1)] * 2:
        assert_array_equal(fused(X, flag), X + added)


def test_pytrees_keywords_and_static_outputs():
    class Mode(enum.IntEnum):
        UP = 1

    @jaxfuse.fuse
    def fused(tree, **named):
        assert tree["mode"] is Mode.UP
        return {"y": tree["act"](tree["x"]) - named["a"] * named["z"], "order": "".join(named)}

    for _ in range(2):
        result = fused({"x": X, "act": jnp.negative, "mode": Mode.UP, "none": None}, z=X, a=2)
        assert result["order"] == "za"
        assert_array_equal(result["y"], -3 * X)


def test_weak_types_are_kept():
    result = jaxfuse.fuse(lambda x, k: (x * k, k + 1))(jnp.ones(2, jnp.bfloat16), 0.5)
    assert result[0].dtype == jnp.bfloat16 and result[1].weak_type


@pytest.mark.parametrize("option", [{"static_argnums": 1}, {"static_argnames": "n"}])
def test_static_arguments_by_position_or_name(option):
    fused = jaxfuse.fuse(**option)(lambda x, n: x[:n] * 2)
    for n in (1, 3, 1):
        assert_array_equal(fused(X, n), X[:n] * 2)
        assert_array_equal(fused(x=X, n=n), X[:n] * 2)


def test_equal_static_values_of_other_types_do_not_share_a_trace():
    fused = jaxfuse.fuse(lambda x, k: x * k, static_argnums=1)
    ints = np.arange(3, dtype=np.int32)
    assert [fused(ints, k).dtype for k in (1, 1.0, 1)] == [jnp.int32, jnp.float32, jnp.int32]


@dataclasses.dataclass(frozen=True)
class Gain:
    value: object


class Metres(float):
    pass


LOOKALIKES = {
    "zeros": (0.0, -0.0),
    "complex zeros": (1 + 0j, complex(1, -0.0)),
    "NumPy zeros": (np.float32(0.0), np.float32(-0.0)),
    "zeros of a subclass": (Metres(0.0), Metres(-0.0)),
    "NaNs": (math.nan, -math.nan, np.uint64(0x7FF8000000000001).view(np.float64).item()),
    "decimals": (Decimal("1.0"), Decimal("1.00")),
    "tuples": ((1,), (1.0,), (True,), (np.int8(1),)),
    "fields": (Gain(2), Gain(2.0), Gain(np.float32(2))),
    "frozen sets": (frozenset([1]), frozenset([1.0])),
    "ranges": (range(0), range(1, 1)),
}


@pytest.mark.parametrize("values", LOOKALIKES.values(), ids=LOOKALIKES)
def test_static_values_that_are_equal_or_print_alike_get_a_program_each(values):
    def which(x, given):
        return x + next(n for n, value in enumerate(values) if value is given)

    fused, x = jaxfuse.fuse(which, static_argnums=1, fallback="xla"), jnp.asarray(X)
    for _ in range(2):  # the second round meets the dispatcher's shortcuts
        assert [int(fused(x, value)[0]) for value in values] == list(range(len(values)))


def test_equal_static_nans_share_a_trace():
    traces = []
    fused = jaxfuse.fuse(lambda x, k: traces.append(k) or x, static_argnums=1, fallback="xla")
    for _ in range(2):
        fused(X, np.float32("nan"))
    assert len(traces) == 1


def test_the_keys_and_shapes_in_a_static_object_count():
    holder = types.SimpleNamespace(array=np.ones(4, np.float32))
    fused = jaxfuse.fuse(
        lambda holder: holder.array.astype(int) * min(holder.table), fallback="xla"
    )
    for key in (1, 1.0):
        holder.table = {key: None}
        assert fused(holder).dtype == jnp.result_type(key)
    holder.array.resize((2, 2), refcheck=False)
    assert fused(holder).shape == (2, 2)


def test_methods_partials_and_callable_objects():
    class Layer:
        gain = 3.0

        @jaxfuse.fuse
        def forward(self, x):
            return x * self.gain

        def __call__(self, x):
            return x + self.gain

    layer = Layer()
    assert_array_equal(layer.forward(X), 3 * X)
    assert_array_equal(jaxfuse.fuse(layer)(X), X + 3)
    assert_array_equal(jaxfuse.fuse(layer.__call__)(X), X + 3)
    assert_array_equal(jaxfuse.fuse(functools.partial(scale, by=4.0))(X), 4 * X)
    assert_array_equal(jaxfuse.fuse(jax.jit(scale))(X), 2 * X)
    assert_array_equal(jaxfuse.fuse(jnp.add)(X, X), 2 * X)
    assert unfused(layer.forward).__self__ is layer
    assert unfused(layer.forward).__func__ is Layer.forward.__wrapped__


def test_a_repeated_call_runs_no_python():
    @dataclasses.dataclass(frozen=True)
    class Config:
        name: str

    fused = jaxfuse.fuse(
        lambda tree, config, gain, *, z, a: tree[config.name] * gain + z - a,
        static_argnames=("config", "gain"),
        fallback="xla",
    )
    x, config = jnp.asarray(X), Config("x")
    fused({"x": x}, config, 2.0, z=1.0, a=x)
    result, files = files_run_by(lambda: fused({"x": x}, config, 2.0, z=5.0, a=x))
    assert_array_equal(result, X + 5)
    assert not [file for file in files if "jaxfuse/frontend" in file]


def test_a_repeated_call_with_a_flag_or_a_plain_self_stays_out_of_jit():
    class Layer:
        @jaxfuse.fuse(fallback="xla")
        def apply(self, x, act, *, negate, by):
            return act(scale(x, by * self.gain, negate=negate))

    layer, x = Layer(), jnp.asarray(X)
    for is_repeat, by in [(False, 2.0), (True, 3.0)]:
        for layer.gain, negate in [(1.0, False), (1.0, True), (5.0, True)]:
            call = functools.partial(layer.apply, x, jnp.positive, negate=negate, by=by)
            result, files = files_run_by(call)
            assert_array_equal(result, scale(X, by * layer.gain, negate=negate))
            assert any(file.endswith("pjit.py") for file in files) != is_repeat


def test_the_order_of_keywords_is_that_of_each_call():
    fused = jaxfuse.fuse(lambda **parts: jnp.stack(list(parts.values())), fallback="xla")
    for _ in range(2):
        assert_array_equal(fused(b=1, a=2), [1, 2])
        assert_array_equal(fused(a=2, b=1), [2, 1])


def test_one_trace_serves_every_transformation():
    traces = []
    fused = jaxfuse.fuse(lambda x: traces.append(x) or (x * x).sum())
    fused(X)
    jax.make_jaxpr(jax.grad(fused))(X)
    jax.make_jaxpr(jax.vmap(fused))(X[None])
    assert len(traces) == 1


def test_eager_transformations_compile_once(launches):
    fused = jaxfuse.fuse(lambda x: jnp.sin(x) * x)
    jax.vjp(fused, X)[1](X)
    jax.vmap(fused)(X)
    count = len(launches)
    jax.vjp(fused, X)[1](X)
    jax.vmap(fused)(X)
    assert len(launches) == count > 0


def test_a_dropped_function_is_freed():
    def fun(x):
        return x * x

    fused, alive = jaxfuse.fuse(fun), weakref.ref(fun)
    fused(X)
    jax.vjp(fused, X)
    del fun, fused
    gc.collect()
    assert alive() is None


def test_fallback_comes_from_the_option_then_the_environment(monkeypatch):
    assert only_call(jaxfuse.fuse(scale), X).params["fallback"] == "numpy"
    monkeypatch.setenv("JAXFUSE_FALLBACK", "xla")
    assert only_call(jaxfuse.fuse(scale), X).params["fallback"] == "xla"
    assert only_call(jaxfuse.fuse(scale, fallback="numpy"), X).params["fallback"] == "numpy"


def test_disabled_runs_plain_jax_by_the_same_rules(monkeypatch, launches):
    monkeypatch.setenv("JAXFUSE_DISABLE", "1")
    assert_array_equal(jaxfuse.fuse(scale)(X, negate=True), -2 * X)
    assert only_call(jaxfuse.fuse(scale), X).primitive.name == "mul"
    assert not launches


def test_unfused_sees_through_fuse_only():
    fused = jaxfuse.fuse(scale)
    jitted = jax.jit(fused)
    assert (unfused(fused), unfused(scale), unfused(jitted)) == (scale, scale, jitted)


@pytest.mark.parametrize(
    ("wrap", "primitive"), [(jaxfuse.fuse, "fuse"), (jax.jit, "jit")], ids=["fuse", "jit"]
)
def test_trace_takes_shapes_and_the_functions_own_static_arguments(wrap, primitive):
    jaxpr = trace(wrap(lambda x, n: x[:n], static_argnames="n"), [SHAPE], {"n": 3})
    assert [eqn.primitive.name for eqn in jaxpr.eqns] == [primitive]
    assert [aval.shape for aval in (*jaxpr.in_avals, *jaxpr.out_avals)] == [(4,), (3,)]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"fallback": "cuda"}, ValueError, "fallback must be"),
        ({"static_argnums": 2}, ValueError, "scale takes 2 positional arguments"),
        ({"static_argnums": "by"}, TypeError, "static_argnums must be one int"),
        ({"donate_argnames": "y"}, ValueError, "It takes: x, by, negate"),
        ({"donate_argnums": 1, "static_argnames": "by"}, ValueError, "by cannot be both"),
    ],
)
def test_wrong_options(options, error, message):
    with pytest.raises(error, match=message):
        jaxfuse.fuse(scale, **options)


@pytest.mark.filterwarnings("ignore:Python iterable")
def test_wrong_arguments():
    with pytest.raises(TypeError, match="expects a function, not ndarray"):
        jaxfuse.fuse(X)
    with pytest.raises(TypeError, match=r"Argument by\['k'\] cannot become a JAX array"):
        jaxfuse.fuse(scale)(X, {"k": np.array(["text"])})
    with pytest.raises(OverflowError, match="Argument by"):
        jaxfuse.fuse(scale)(X, 2**70)
    with pytest.raises(ValueError, match="hashable"):
        jaxfuse.fuse(scale, static_argnums=1)(X, [1])
    with pytest.raises(ValueError, match="Make it static there too"):
        jax.jit(jaxfuse.fuse(scale, static_argnums=1))(X, 1)
    with pytest.raises(TypeError, match="Argument x of scale is a ShapeDtypeStruct, which is not"):
        jaxfuse.fuse(scale)(SHAPE)
    with pytest.raises(TypeError, match="returns a generator"):
        jaxfuse.fuse(lambda x: (part for part in x))(X)


def test_branching_on_a_traced_value_names_the_argument_and_the_cure():
    def clip(x, limit):
        return x if limit > 0 else -x

    with pytest.raises(jax.errors.TracerBoolConversionError, match="argument limit") as caught:
        jaxfuse.fuse(clip)(X, 1)
    assert "function clip" in str(caught.value)
    assert any("static_argnames" in note for note in caught.value.__notes__)


def test_returning_arrays_in_a_plain_object():
    @dataclasses.dataclass
    class Box:
        value: jax.Array

    with pytest.raises(TypeError, match="returns a Box that holds traced arrays"):
        jaxfuse.fuse(lambda x: Box(x + 1))(X)
