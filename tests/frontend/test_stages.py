"""What a fused function has of a jitted one: its options, its stages and `clear_cache`."""

import copy
import inspect
from types import SimpleNamespace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfuse
from common import array, import_nnx

pytestmark = pytest.mark.jax_facing

X = np.linspace(0, 1, 8, dtype=np.float32)


def export(function):
    allowed = [jax.export.DisabledSafetyCheck.custom_call("jaxfuse_launch")]
    return jax.export.export(function, disabled_checks=allowed)


def shrink(x, top, negate=False, how="tanh"):
    y = getattr(jnp, how)(x[:top]) * 2
    return {"y": -y if negate else y, "how": how}


def test_plain_arguments_get_the_stages_of_jax(launches):
    fused = jaxfuse.fuse(lambda p, top, x: jnp.exp(p["w"] * x)[:top], static_argnums=1)
    compiled = fused.lower({"w": array(8)}, 3, x=jax.typeof(X)).compile()
    assert isinstance(compiled, jax.stages.Compiled) and launches
    np.testing.assert_allclose(compiled({"w": X}, x=X), np.exp(X * X)[:3], rtol=1e-6)
    exported = export(fused)({"w": X}, 3, x=X)
    np.testing.assert_allclose(exported.call({"w": X}, x=X), np.exp(X * X)[:3], rtol=1e-6)


def test_static_arguments_can_be_repeated_or_left_out(launches):
    fused = jaxfuse.fuse(shrink, static_argnames="top")
    lowered = fused.lower(array(8), 3, True, how="sin")
    compiled = lowered.compile()
    assert launches and "func.func" in lowered.as_text() and compiled.memory_analysis()
    for result in (compiled(X, 3, True, how="sin"), compiled(X, True), compiled(X)):
        assert result["how"] == "sin"
        np.testing.assert_allclose(result["y"], -np.sin(X[:3]) * 2, rtol=1e-6)
    with pytest.raises(TypeError, match="compiled for other arguments: negate differs"):
        compiled(X, 3, False, how="sin")
    shapes = fused.eval_shape(X, 3, True)
    assert (shapes["y"].shape, shapes["how"]) == ((3,), "tanh")


def test_an_equinox_module(launches):
    def make(seed):
        mlp = eqx.nn.MLP(8, 8, 8, 1, activation=jnp.tanh, key=jax.random.key(seed))
        return eqx.nn.Sequential([mlp, eqx.nn.Dropout(0.5, inference=True)])

    fused = jaxfuse.fuse(lambda model, x: jnp.exp(jnp.sin(model(x))))
    compiled = fused.trace(eqx.filter_eval_shape(make, 0), array(8)).lower().compile()
    np.testing.assert_allclose(compiled(make(1), X), jnp.exp(jnp.sin(make(1)(X))), rtol=1e-3)
    assert launches


def test_only_the_compiled_call_changes_and_donates_its_arguments():
    nnx = import_nnx()

    @jaxfuse.fuse(donate_argnums=1)
    def step(total, x, how):
        total[...] += getattr(x, how)()
        return x * 2

    total, x = nnx.Variable(jnp.float32(0)), jnp.array(X)
    compiled = step.lower(total, x, "sum").compile()
    assert total[...] == 0 and not x.is_deleted()
    compiled(total, compiled(total, x))
    assert x.is_deleted() and total[...] == pytest.approx(3 * X.sum())


def test_what_jit_can_trace_stays_an_argument_of_the_compiled_function():
    class Scale(eqx.Module):
        rate: float

    @jaxfuse.fuse(fallback="xla")
    def f(scale, x, negate):
        return jnp.where(negate, -x, x) * scale.rate, True

    like_x = SimpleNamespace(shape=X.shape, dtype=X.dtype)
    compiled = f.lower(Scale(2.0), like_x, True).compile()
    assert isinstance(compiled, jax.stages.Compiled)
    for call in (compiled, export(f)(Scale(2.0), X, True).call):
        y, flag = call(Scale(3.0), X, False)
        np.testing.assert_allclose(y, 3 * X)
        assert flag.dtype == bool


class Settings(eqx.Module):
    negate: bool = True
    top: int = 3


@pytest.mark.parametrize(
    "f",
    [
        lambda s, x: -x if s.negate else x,
        lambda s, x: x[: s.top],
        lambda s, x: jnp.sum(x, keepdims=s.negate),
        lambda s, x: jax.jit(lambda x, top: x[:top], static_argnums=1)(x, s.top),
        lambda s, x: x * s.top.bit_length(),
    ],
    ids=["branch", "slice", "option", "static argument", "method"],
)
def test_a_setting_that_jit_cannot_trace_is_static(f):
    compiled = jaxfuse.fuse(f, fallback="xla").lower(Settings(), X).compile()
    np.testing.assert_allclose(compiled(Settings(), X), f(Settings(), X), rtol=1e-6)


def test_the_stages_of_jax_change_no_argument_and_say_so():
    @jaxfuse.fuse
    def double(state):
        state["x"] *= 2
        return state

    state = {"x": X}
    with pytest.warns(UserWarning, match="double changes its arguments, but"):
        compiled = double.lower(state).compile()
    for call in (compiled, export(double)(state).call):
        np.testing.assert_allclose(call(state)["x"], 2 * X)
        assert state["x"] is X


def test_lowering_leaves_no_tracer_in_the_object_of_a_method():
    nnx = import_nnx()
    norm = nnx.BatchNorm(1, momentum=0.0, rngs=nnx.Rngs(0))
    compiled = jaxfuse.fuse(norm, fallback="xla").lower(X[:, None]).compile()
    assert norm.mean[0] == 0
    compiled(X[:, None])
    assert norm.mean[0] == pytest.approx(X.mean())


def test_the_signature_is_the_functions():
    assert inspect.getfullargspec(jaxfuse.fuse(shrink)) == inspect.getfullargspec(shrink)


def test_lowering_a_bound_method_reads_its_object_anew():
    class Scale:
        def __call__(self, x):
            return x * self.rate

    scale = Scale()
    fused = jaxfuse.fuse(scale, fallback="xla")
    for scale.rate in (2.0, 3.0):
        np.testing.assert_allclose(fused.lower(X).compile()(X), X * scale.rate)


def test_a_wrapper_does_not_inherit_the_stages():
    gradient = jax.jit(jax.grad(jaxfuse.fuse(lambda x: (x * x).sum())))
    np.testing.assert_allclose(gradient.lower(X).compile()(X), 2 * X)


def test_clear_cache_forgets_one_function():
    scales, traces = [2.0], []
    fused = jaxfuse.fuse(lambda x, flag=None: x * scales[0], fallback="xla")
    other = jaxfuse.fuse(lambda x: traces.append(x) or x)
    calls = fused, lambda x: fused(x, True), lambda x: fused.lower(x).compile()(x)
    for scales[0] in (2.0, 3.0):
        for call in (*calls, *calls):
            np.testing.assert_allclose(call(X), X * scales[0])
        other(X)
        fused.clear_cache()
    assert len(traces) == 1


def test_a_copy_keeps_the_options():
    fused = jaxfuse.fuse(shrink, static_argnames="top")
    assert copy.deepcopy(fused) is fused and copy.copy(fused)(X, 2)["y"].shape == (2,)


@pytest.mark.parametrize("keep_unused", [False, True])
@pytest.mark.parametrize("flag", [None, True])
def test_keep_unused(keep_unused, flag):
    fused = jaxfuse.fuse(lambda x, unused, flag: x + 1, keep_unused=keep_unused)
    (main,) = (line for line in fused.lower(X, X, flag).as_text().splitlines() if "@main" in line)
    assert ("%arg1" in main) == keep_unused


def test_compiler_options_reach_xla_and_stay_out_of_the_tools():
    f = lambda x, flag=None: jnp.tanh(x) + 1
    unknown = jaxfuse.fuse(f, compiler_options={"xla_no_such_option": True})
    for call in (unknown, lambda x: unknown(x, True), lambda x: unknown.lower(x).compile()):
        with pytest.raises(jax.errors.JaxRuntimeError, match="xla_no_such_option"):
            call(X)
    known = jaxfuse.fuse(f, compiler_options={"xla_embed_ir_in_executable": True})
    np.testing.assert_allclose(known(X), f(X), rtol=1e-6)
    assert len(jaxfuse.explain(known, X).kernels) == 1
    jaxfuse.testing.assert_parity(known, X)


def test_an_inlined_function_is_still_fused(launches):
    fused = jaxfuse.fuse(lambda x: jnp.tanh(x) + 1, inline=True)
    assert [eqn.primitive.name for eqn in jax.make_jaxpr(fused)(X).eqns] == ["fuse"]
    np.testing.assert_allclose(fused(X), np.tanh(X) + 1, rtol=1e-6)
    assert launches
