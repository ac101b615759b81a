"""A fused function under JAX's transformations matches the plain one."""

import random
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify, io_callback
from jax.experimental.jet import jet
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxfuse
from common import assert_trees_close
from jaxfuse import compat
from jaxfuse.frontend import jaxprs
from jaxfuse.frontend.primitive import fuse_p
from jaxfuse.planner.setting import Setting

pytestmark = pytest.mark.jax_facing

X = np.linspace(-0.9, 1.1, 8, dtype=np.float32).reshape(2, 4)
MIX = np.linspace(-0.5, 0.5, 16, dtype=np.float32).reshape(4, 4)


assert_close = partial(assert_trees_close, rtol=2e-4, atol=2e-5)


@jax.custom_jvp
def bent(x):
    return x


bent.defjvp(lambda primals, tangents: (bent(*primals), tangents[0] * jnp.cos(bent(*primals))))


@jax.custom_vjp
def scaled_gradient(x):
    return x


scaled_gradient.defvjp(lambda x: (x, jnp.exp(x)), lambda saved, g: (g * saved,))


def recurrence(a, b):
    step = lambda h, x: (jnp.tanh(h * b[0] + x), h * x)
    return lax.scan(step, b[1], a)[1]


OPERATIONS = [
    lambda a, b: a * b + 0.5,
    lambda a, b: jnp.tanh(a) - b,
    lambda a, b: jnp.where(a > 0.05, jnp.sin(b), a),
    lambda a, b: jax.nn.softplus(a) * lax.stop_gradient(b),
    lambda a, b: jax.nn.softmax(a * b),
    lambda a, b: a - (b * b).mean(0),
    lambda a, b: jnp.sin(a @ MIX) * b,
    lambda a, b: bent(a) * b,
    lambda a, b: jnp.concatenate([jnp.cos(part) for part in jnp.split(a, 2, 1)[::-1]], 1) * b,
    lambda a, b: jax.checkpoint(jnp.sin)(a) * b,
    lambda a, b: lax.cond(a[0, 0] > 0.01, jnp.sin, jnp.cos, b),
    recurrence,
]

TRANSFORMATIONS = {
    "jit": jax.jit,
    "grad": lambda f: jax.grad(lambda x: jnp.sin(f(x)).sum()),
    "jvp": lambda f: lambda x: sum(jax.jvp(f, [x], [jnp.cos(x)])),
    "linearize": lambda f: lambda x: jax.linearize(f, x)[1](x),
    "vmap": lambda f: lambda x: jax.vmap(f, 1)(jnp.stack([x, x / 2], 1)).mean(0),
    "checkpoint": jax.checkpoint,
    "policy": lambda f: jax.checkpoint(f, policy=jax.checkpoint_policies.dots_saveable),
    "scan": lambda f: lambda x: lax.scan(lambda c, _: (f(c) / 2 + f(x), None), x, length=2)[0],
    "cond": lambda f: lambda x: lax.cond(x[0, 0] < 9, f, jnp.negative, x),
}


def random_program(rng):
    steps = [(rng.choice(OPERATIONS), rng.randrange(count)) for count in range(1, 5)]

    def program(x):
        values = [x]
        for operation, other in steps:
            values.append(operation(values[-1], values[other]))
        return values[-1] * values[2]

    return program


@pytest.mark.parametrize("seed", range(10))
def test_random_programs_under_random_transformations(seed, launches):
    rng = random.Random(seed)
    plain = random_program(rng)
    fused = jaxfuse.fuse(plain)
    stack = rng.sample(["grad", *rng.choices([*TRANSFORMATIONS, "fuse"], k=2)], 3)
    for name in stack:
        if name == "fuse":
            fused = jaxfuse.fuse(fused)
        else:
            plain, fused = TRANSFORMATIONS[name](plain), TRANSFORMATIONS[name](fused)
    with jax.enable_checks():
        traced = jax.jit(fused).trace(X)
    assert_close(traced.lower().compile()(X), jax.jit(plain)(X))
    assert launches, stack


def test_custom_rules_hold_at_every_order(launches):
    def fun(x):
        return (jnp.exp(bent(x)) * scaled_gradient(x) * jax.nn.relu(x)).sum()

    def orders(f):
        second = jax.grad(lambda x: (jax.grad(f)(x) ** 2).sum())
        return jax.jit(lambda x: (jax.grad(f)(x), second(x)))(X)

    assert_close(orders(jaxfuse.fuse(fun)), orders(fun))
    assert launches


def test_closed_over_tracers_are_not_cached(launches):
    factor = None
    fused = jaxfuse.fuse(lambda x: jnp.sin(x * factor).sum())

    def loss(value):
        nonlocal factor
        factor = value
        return fused(X)

    for value in (1.0, 2.0):
        assert_close(jax.grad(loss)(value), (np.cos(X * value) * X).sum())
    assert launches


def test_x64(launches):
    fused = jaxfuse.fuse(lambda x: x + 1e-12)
    assert fused(np.ones(2)).dtype == jnp.float32
    with jax.enable_x64():
        np.testing.assert_array_equal(fused(np.ones(2)), [1 + 1e-12] * 2)
    assert launches


def test_effects_happen_once_and_in_order_under_grad(capsys, launches):
    log = []

    def step(_, row):
        return jax.debug.callback(lambda _: log.append("step"), row), row * row

    @jaxfuse.fuse
    def fused(x):
        io_callback(lambda: log.append("first"), None, ordered=True)
        jax.debug.print("printed")
        _, y = lax.scan(step, None, x)
        io_callback(lambda: log.append("last"), None, ordered=True)
        return jnp.sin(y).sum()

    assert_close(jax.jit(jax.grad(fused))(X), 2 * X * np.cos(X * X))
    jax.effects_barrier()
    assert log.count("step") == 2 and [x for x in log if x != "step"] == ["first", "last"]
    assert capsys.readouterr().out == "printed\n"
    assert launches


@pytest.mark.parametrize("outer", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_refs_are_written_once(outer, launches):
    count = jax.new_ref(0.0)

    @jaxfuse.fuse
    def fused(total, x):
        count[...] += 1
        total[...] += lax.stop_gradient(x)
        scratch = jax.new_ref(x)
        scratch[...] *= x
        return scratch[...].sum()

    total = jax.new_ref(jnp.zeros_like(X))
    assert_close(outer(fused)(total, X), (X * X).sum())
    assert_close(outer(jax.grad(fused, 1))(total, X), 2 * X)
    assert_close((count[...], total[...]), (2, 2 * X))
    assert launches


def test_the_same_ref_twice_is_refused():
    ref, fused = jax.new_ref(X), jaxfuse.fuse(lambda a, b: a[...] + b[...])
    with pytest.raises(ValueError, match=r"same jax\.Ref twice"):
        jax.jit(lambda: fused(ref, ref))()


def test_checkify(launches):
    @jaxfuse.fuse
    def fused(x):
        checkify.check(x[0, 0] > -5, "far too low")
        return jnp.log(x) * 2

    checked = jax.jit(checkify.checkify(fused, checkify.user_checks | checkify.float_checks))
    error, value = checked(X + 2)
    assert error.get() is None
    assert_close(value, np.log(X + 2) * 2)
    assert "nan generated by primitive: log" in checked(X)[0].get()
    assert "far too low" in checked(X - 9)[0].get()
    assert launches


@pytest.mark.parametrize("outer", [lambda f: f, jax.jit, jax.vmap], ids=["eager", "jit", "vmap"])
def test_debug_nans_names_the_operation(outer):
    fused = outer(jaxfuse.fuse(lambda x: jnp.log(x) * 2))
    with jax.debug_nans():
        fused(X + 2)
        with pytest.raises(FloatingPointError, match="encountered in log"):
            fused(X)


def test_compile_time_evaluation():
    def outer(x):
        with jax.ensure_compile_time_eval():
            return x * float(jaxfuse.fuse(lambda k: jnp.sum(k * 2))(np.ones(2)))

    assert_close(jax.jit(outer)(X), 4 * X)


def test_disable_jit_runs_the_python(launches):
    fused = jaxfuse.fuse(lambda x: x * 2 if x[0, 0] < 0 else x)
    with jax.disable_jit():
        assert_close(fused(X), 2 * X)
    assert not launches


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_gradients_under_shard_map(axis_type, check_vma, launches):
    mesh = jax.make_mesh((2,), ("rows",), (axis_type,), devices=jax.devices("cpu")[:2])

    def local(x, w):
        return lax.psum((jnp.tanh(x * w) * x).sum(), "rows")

    def gradients(f):
        mapped = jax.shard_map(f, in_specs=(P("rows"), P()), out_specs=P(), check_vma=check_vma)
        with jax.set_mesh(mesh):
            x = jax.device_put(X, NamedSharding(mesh, P("rows")))
            return jax.jit(jax.value_and_grad(mapped, (0, 1)))(x, X[0])

    assert_close(gradients(jaxfuse.fuse(local)), gradients(local))
    assert launches


def test_eager_shard_map_and_named_vmap(launches):
    mesh = jax.make_mesh((2,), ("rows",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])
    fused = jaxfuse.fuse(lambda x: x * 2 + lax.psum(x, "rows"))
    mapped = jax.shard_map(fused, mesh=mesh, in_specs=P("rows"), out_specs=P("rows"))
    assert_close(mapped(X), X * 2 + X.sum(0))
    assert_close(jax.vmap(fused, axis_name="rows")(X), X * 2 + X.sum(0))
    assert launches


def test_symbolic_shapes_can_be_differentiated():
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 4"), jnp.float32)
    gradient = jax.grad(jaxfuse.fuse(lambda x: jnp.sin(x * x).sum()))
    assert_close(jax.export.export(jax.jit(gradient))(shape).call(X), 2 * X * np.cos(X * X))


def test_a_wrapped_body_keeps_type_signature_and_effects():
    inner = Setting(is_body=True)

    def wrap_body(body, **params):
        return jaxprs.as_one_call(fuse_p, body, nested=inner, **params)

    def fun(ref, x):
        ref[...] += x * MIX[0]
        return x, 1.0

    closed = jax.make_jaxpr(fun)(jax.new_ref(X), X)
    for body in (closed, compat.open_jaxpr(closed)[0]):
        wrapped = wrap_body(body, name="fun", fallback="xla")
        assert type(wrapped) is type(body) and wrapped.effects == body.effects
        assert (wrapped.in_avals, wrapped.out_avals) == (body.in_avals, body.out_avals)
        assert [(e.primitive.name, e.params["nested"]) for e in wrapped.eqns] == [("fuse", inner)]
    ref = jax.new_ref(jnp.zeros_like(X))
    wrapped = wrap_body(closed, name="fun", fallback="xla")
    assert_close(compat.eval_jaxpr(*compat.open_jaxpr(wrapped), ref, X), [X, 1.0])
    assert_close(ref[...], X * MIX[0])


def test_reading_equations():
    def fun(key, x):
        jnp.cos(x)
        return lax.scan(lambda c, row: (c + row * x[0], c), x[1], x)[0] * MIX[0]

    closed = jax.make_jaxpr(fun)(jax.random.key(0), X)
    pruned = compat.dce(closed)
    assert (len(pruned.eqns), pruned.in_avals) == (len(closed.eqns) - 1, closed.in_avals)
    (scan,) = [eqn for eqn in pruned.eqns if eqn.primitive.name == "scan"]
    assert compat.scan_counts(scan.params) == (1, 1)
    line = fun.__code__.co_firstlineno + 2
    assert compat.user_line(scan).startswith(f"test_transformations.py:{line} (")
    assert_close(compat.rebind(closed.eqns[0], [X]), [np.cos(X)])
    names = [compat.key_impl_name(aval.dtype) for aval in closed.in_avals]
    assert names == ["threefry2x32", None]


def test_taylor_series(launches):
    square = jaxfuse.elementwise(cuda="x * x")(lambda x: x * x)
    x = np.linspace(0.5, 2, 4, dtype=np.float32)
    fused = jaxfuse.fuse(lambda x, y: jnp.exp(x) * square(y) + x, donate_argnums=0)
    plain = lambda x, y: jnp.exp(x) * y * y + x
    got, want = (jet(f, (x, x), [(x, -x, x)] * 2) for f in (fused, plain))
    np.testing.assert_allclose(jax.tree.leaves(got), jax.tree.leaves(want), rtol=1e-5)
    assert launches
