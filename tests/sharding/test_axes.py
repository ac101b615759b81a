"""Explicit and Auto axes: each device runs the kernel on its shard, and no collective is added."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxfuse
from sharding.meshes import collectives, compare, make_mesh, normal, place, shapes

pytestmark = pytest.mark.jax_facing


def chain(x, b):
    return jnp.tanh(x + b) * x


def norm(x, scale):
    return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-3) * scale


def decay(rate, xs):
    def step(h, x):
        h = jnp.tanh(h * rate + x)
        return h, h

    return lax.scan(step, xs[0], xs)[1]


def pulled_back(f):
    return lambda g, *args: jax.vjp(f, *args)[1](g)


def test_a_chain(kernels, mesh):
    compiled = compare(chain, place(mesh, normal(16, 8), "x"), place(mesh, normal(8)))
    assert shapes(kernels) == {((4, 8), (8,)): 4}
    assert not collectives(compiled)


def test_an_eager_call_with_no_mesh_in_context(kernels):
    for kind in ("Explicit", "Auto"):
        x = place(make_mesh(kind), normal(16, 8), "x")
        y = jaxfuse.fuse(chain)(x, normal(8))
        np.testing.assert_allclose(y, chain(normal(16, 8), normal(8)), atol=1e-5)
        assert y.sharding.is_equivalent_to(x.sharding, 2)
    assert shapes(kernels) == {((4, 8), (8,)): 8}


@pytest.mark.parametrize("kinds", ["Explicit", "Auto", ("Explicit", "Auto")], ids=str)
def test_two_mesh_axes(kernels, kinds):
    mesh = make_mesh(kinds, x=2, y=2)
    with jax.set_mesh(mesh):
        compare(chain, place(mesh, normal(8, 16), "y", "x"), place(mesh, normal(16), "x"))
    assert shapes(kernels) == {((4, 8), (8,)): 4}


def test_one_row_for_each_device(kernels, mesh):
    compare(norm, place(mesh, normal(4, 32), "x"), place(mesh, normal(32)))
    assert shapes(kernels) == {((1, 32), (32,)): 4}


def test_reshapes_and_transposes(kernels, mesh):
    f = lambda x, y: jnp.sin(x.reshape(32, 8)) + y.T
    compare(f, place(mesh, normal(8, 4, 8), "x"), place(mesh, normal(8, 32), None, "x"))
    assert shapes(kernels) == {((2, 4, 8), (8, 8)): 4}


def test_a_gather_from_a_replicated_table(kernels, mesh):
    ids = place(mesh, np.arange(16, dtype=np.int32) * 3 % 10, "x")
    where = jax.P("x") if mesh.explicit_axes else None
    f = lambda table, ids: jnp.sin(table.at[ids].get(out_sharding=where))
    compare(f, place(mesh, normal(10, 8)), ids)
    assert shapes(kernels) == {((4,), (10, 8)): 4}


def test_dropout_and_iota_count_from_the_whole_array(kernels, mesh):
    def f(key, x):
        keep = jax.random.bernoulli(key, 0.5, x.shape)
        return jnp.where(keep, x + jnp.arange(16)[:, None], 0)

    compare(f, jax.random.key(3), place(mesh, np.ones((16, 8), np.int32), "x"))
    assert shapes(kernels) == {((), (2,), (4, 8)): 4}


def test_sharded_keys(kernels, mesh):
    keys = place(mesh, jax.random.split(jax.random.key(1), 8), "x")
    compare(jax.vmap(lambda key: jax.random.fold_in(key, 7)), keys)
    assert shapes(kernels) == {((2, 2),): 4}


def test_the_gradient_of_a_norm_sums_its_columns_on_each_device(kernels, mesh):
    x = place(mesh, normal(2048, 128), "x")
    compiled = compare(pulled_back(norm), x + 1, x, place(mesh, normal(128)))
    assert shapes(kernels) == {((128,), (512, 128), (512, 128)): 4}
    assert collectives(compiled) == {"all-reduce": 1}


def test_a_weight_that_is_sharded_like_the_batch_is_gathered_as_xla_gathers_it(kernels):
    mesh = make_mesh("Auto")
    x, scale = place(mesh, normal(2048, 128), "x"), place(mesh, normal(128), "x")
    layouts = (x.sharding, scale.sharding)
    compiled = compare(pulled_back(norm), x + 1, x, scale, out_shardings=layouts)
    assert shapes(kernels) == {((128,), (512, 128), (512, 128)): 4}
    assert collectives(compiled) == {"all-gather": 1, "all-reduce": 1}


@pytest.mark.parametrize("kind", ["Explicit", "Auto"])
@pytest.mark.parametrize("reduce", [jnp.sum, jnp.max])
def test_a_total_counts_no_replica_twice(kernels, kind, reduce):
    mesh = make_mesh(kind, x=2, y=2)
    with jax.set_mesh(mesh):
        compare(lambda x: reduce(x * x), place(mesh, normal(256, 128), "y"))
    assert shapes(kernels) == {((128, 128),): 4}


@pytest.mark.parametrize(
    "function",
    [jax.nn.softmax, lambda x: jnp.sin(x).sum(1), lambda x: jnp.sin(x).argmax()],
    ids=["softmax", "sum", "argmax"],
)
def test_a_row_across_devices_is_reduced_as_xla_does(kernels, function):
    compare(function, place(make_mesh("Auto"), normal(8, 32), None, "x"))
    assert not kernels.received


def test_a_row_across_explicit_devices(kernels):
    compiled = compare(jax.nn.softmax, place(make_mesh("Explicit"), normal(8, 32), None, "x"))
    assert set(collectives(compiled)) == {"all-reduce"}
    assert not kernels.received


def test_a_shifted_read_gathers_nothing(kernels):
    f = lambda x: jnp.sin(x) - jnp.pad(x[:-1], ((1, 0), (0, 0)))
    mesh = make_mesh("Auto")
    assert "all-gather" not in collectives(compare(f, place(mesh, normal(16, 8), "x")))
    assert not kernels.received
    compare(f, place(mesh, normal(16, 8), None, "x"))
    assert shapes(kernels) == {((16, 2),): 4}


def test_an_optimizer_updates_its_shards_in_place(kernels, mesh):
    axes = {(16, 8): ("x",), (4, 32): (None, "x"), (12,): ()}
    tree = lambda: [place(mesh, normal(*shape), *spec) for shape, spec in axes.items()]
    update = lambda ps, gs: [p - 0.1 * jnp.sign(g) for p, g in zip(ps, gs)]
    compiled = compare(update, tree(), tree())
    assert shapes(kernels) == {((4, 8),) * 4 + ((12,),) * 2: 4}
    assert not collectives(compiled)
    donating = jax.jit(jaxfuse.fuse(update), donate_argnums=0)
    text = donating.lower(tree(), tree()).compile().as_text()
    assert "output_to_operand_aliasing" in text and " copy(" not in text
    for got, want in zip(donating(tree(), tree()), update(tree(), tree())):
        np.testing.assert_allclose(got, want, atol=1e-6)


def test_one_plan_of_a_kernel_goes_to_xla_alone(kernels, mesh):
    f = lambda x, b, y: (chain(x, b), jax.nn.softmax(y))
    x, y = place(mesh, normal(16, 8), "x"), place(mesh, normal(2, 32), None, "x")
    compare(f, x, place(mesh, normal(8)), y)
    assert shapes(kernels) == {((4, 8), (8,)): 4}


def test_a_loop_and_its_gradient(kernels, mesh):
    rate, xs = place(mesh, np.float32(0.5)), place(mesh, normal(6, 32), None, "x")
    compiled = compare(decay, rate, xs)
    assert shapes(kernels) == {((), (6, 8)): 4}
    assert " while(" not in compiled.as_text()
    compiled = compare(decay, xs, rate, xs, around=pulled_back)
    assert " while(" not in compiled.as_text()
    assert not any(32 in shape for operands in shapes(kernels) for shape in operands)


def test_lanes_that_stop_by_themselves_need_no_all_reduce(kernels, mesh):
    halve = jax.vmap(lambda n: lax.while_loop(lambda n: n > 5, lambda n: n // 2, n))
    n = place(mesh, np.arange(16, dtype=np.int32) ** 3, "x")
    assert not collectives(compare(halve, n))
    assert shapes(kernels) == {((4,),): 4}


def test_a_loop_over_sharded_steps(kernels):
    mesh = make_mesh("Auto")
    rate, xs = place(mesh, np.float32(0.5)), place(mesh, normal(8, 8), "x")
    compare(decay, rate, xs)
    gradient = lambda f: jax.jit(pulled_back(f))(xs, rate, xs)
    for got, want in zip(gradient(jaxfuse.fuse(decay)), gradient(decay)):
        np.testing.assert_allclose(got, want, atol=1e-5)
    assert kernels.received


@pytest.mark.parametrize("spec", [("x",), (None, "x")], ids=["steps", "lanes"])
def test_a_loop_whose_sum_has_moved_in_front_of_it(kernels, spec):
    def run(w, xs):
        rates = jnp.tanh(w @ w[0] / 8)
        return lax.scan(lambda h, x: (h * jax.nn.softmax(rates) + x,) * 2, xs[0], xs)[1]

    mesh = make_mesh("Auto")
    args = place(mesh, normal(160, 8)), place(mesh, normal(8, 160), *spec)
    compare(run, *args)
    assert any("loop" in kernel.name for kernel in jaxfuse.explain(run, *args).kernels)
    assert bool(kernels.received) == (spec[0] is None)  # over sharded steps XLA runs it as written


def test_xla_runs_a_loop_whose_moved_work_reads_another_loop(kernels, mesh):
    def run(w, xs):
        w = lax.fori_loop(0, 20, lambda _, w: jnp.sin(w) + 0.1, w)
        step = lambda h, x: (h[:, ::-1] * jnp.sort(jnp.tanh(w))[3] + x,) * 2
        return lax.scan(step, xs[0], xs)[1]

    compare(run, place(mesh, normal(160)), place(mesh, normal(8, 160, 8), None, None, "x"))
    assert set(shapes(kernels)) == {((160,),)}  # only the first loop


def test_uneven_shards_and_a_constraint_inside_a_chain(kernels):
    mesh = make_mesh("Auto")
    rows = lambda x: lax.with_sharding_constraint(x, jax.NamedSharding(mesh, jax.P("x")))
    f = lambda x: jnp.cos(rows(jnp.sin(x))) + jnp.arange(10.0)[:, None]
    compare(f, place(mesh, normal(10, 8)), around=lambda f: lambda x: rows(f(rows(x))).sum(0))
    assert shapes(kernels) == {((), (3, 8)): 4}


def test_a_reshard_cuts_a_chain_only_if_data_moves(kernels):
    mesh = make_mesh("Explicit")
    f = lambda spec: lambda x: jnp.cos(jax.sharding.reshard(jnp.sin(x), spec))
    with jax.set_mesh(mesh):
        compare(f(jax.P("x")), place(mesh, normal(16, 8)))
        assert shapes(kernels) == {((), (16, 8)): 4}
        assert collectives(compare(f(jax.P()), place(mesh, normal(16, 8), "x")))["all-gather"] == 1


def test_a_training_step_with_sharded_weights(kernels, mesh):
    def loss(weights, x):
        where = jax.P("x") if mesh.explicit_axes else None
        hidden = jnp.dot(x, weights["w"], out_sharding=where)
        return jnp.mean(norm(jnp.tanh(hidden), weights["scale"]) ** 2)

    weights = {"w": place(mesh, normal(8, 32), "x"), "scale": place(mesh, normal(32))}
    compare(loss, weights, place(mesh, normal(16, 8), "x"), around=jax.grad, tolerance=1e-4)
    assert any((4, 32) in operands for operands in shapes(kernels))


def test_64_bit_values(kernels, mesh):
    with jax.enable_x64():
        x = place(mesh, np.arange(16) << 40, "x")
        lowered = jaxfuse.fuse(lambda x: x * 3 + jnp.arange(16)).lower(x)
        np.testing.assert_array_equal(lowered.compile()(x), np.asarray(x) * 3 + np.arange(16))
    assert shapes(kernels) == {((), (4,)): 4}


def test_a_small_matrix_for_each_lane(kernels, mesh):
    f = lambda a: jnp.linalg.eigvalsh(a) + lax.linalg.lu(a)[1]
    matrices = place(mesh, normal(16, 2, 2), "x")
    compare(f, matrices)
    compare(f, matrices, around=jax.shard_map(in_specs=jax.P("x"), out_specs=jax.P("x")))
    assert shapes(kernels) == {((4, 2, 2),): 8}


def test_a_matrix_that_is_cut_falls_back(kernels):
    mesh = make_mesh("Auto")
    compare(
        lambda a: jnp.linalg.cholesky(a + 9 * jnp.eye(4)), place(mesh, normal(3, 4, 4), None, "x")
    )
    assert not kernels.received
