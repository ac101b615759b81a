"""The records of `explain`, and that they agree with what lowering does."""

import dataclasses
import inspect
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxfuse
from jaxfuse import runtime
from jaxfuse.ir.gpu import Gpu
from jaxfuse.ir.printer import format_kernel
from jaxfuse.report.survey import OUTSIDE

pytestmark = pytest.mark.jax_facing

X = jax.ShapeDtypeStruct((256, 1024), jnp.float32)
W = jax.ShapeDtypeStruct((1024, 1024), jnp.float32)
BYTES = 256 * 1024 * 4


def chain(x):
    return jnp.tanh(x) * x


def recurrent(x, w):
    return lax.fori_loop(0, 3, lambda _, h: jax.nn.standardize(h @ w) + h, x)


def line_of(function, offset):
    return f"test_explain.py:{inspect.getsourcelines(function)[1] + offset} ("


def test_a_chain_is_one_kernel():
    report = jaxfuse.explain(chain, X)
    (kernel,) = report.kernels
    assert report.left_to_xla == ()
    assert kernel.ops == ("tanh", "mul")
    assert kernel.operands == kernel.results == ("float32[256,1024]",)
    assert (kernel.bytes_moved, kernel.bytes_saved) == (2 * BYTES, 3 * BYTES)
    assert kernel.lines == (line_of(chain, 1) + "chain)",)
    assert (kernel.in_place, kernel.inside) == ((), "")
    assert (kernel.launch.vector_width, kernel.launch.index_bits) == (4, 32)
    assert f"__launch_bounds__({kernel.launch.block}" in kernel.source
    assert kernel.name in kernel.source and "tanh" in kernel.plan


def test_records_are_frozen_plain_values():
    report = jaxfuse.explain(recurrent, W, W)
    assert pickle.loads(pickle.dumps(report)) == report
    for record in (report, report.kernels[0], report.kernels[0].launch, report.left_to_xla[0]):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(record, dataclasses.fields(record)[0].name, None)


def test_traffic_counts_only_what_is_read():
    (kernel,) = jaxfuse.explain(lambda x, b: x[:64] + b, X, np.ones(1024, np.float32)).kernels
    assert (kernel.bytes_moved, kernel.bytes_saved) == (2 * BYTES // 4 + 4096, 0)


def test_a_loop_saves_its_state_on_every_step():
    (kernel,) = jaxfuse.explain(
        lambda x: lax.fori_loop(0, 10, lambda _, h: jnp.sin(h), x), X
    ).kernels
    assert kernel.ops[0] == "scan" and "sin" in kernel.ops
    assert kernel.bytes_moved == 2 * BYTES
    assert kernel.bytes_saved // BYTES == 18


def test_a_huge_array_needs_no_memory():
    (kernel,) = jaxfuse.explain(chain, jax.ShapeDtypeStruct((1 << 20, 1 << 14), "float32")).kernels
    assert kernel.launch.index_bits == 64


def test_what_stays_has_a_reason_and_a_line_and_views_have_none():
    def ranks(x):
        return jnp.sort(x.reshape(-1)).reshape(2, -1)

    jax.make_jaxpr(jnp.sort)(jax.ShapeDtypeStruct((X.size,), X.dtype))  # JAX caches this trace
    (left,) = jaxfuse.explain(ranks, X).left_to_xla
    assert (left.primitive, left.reason) == ("sort", "sort has no kernel form")
    assert left.line.startswith(line_of(ranks, 1))


def test_the_line_is_the_users_and_not_a_librarys():
    import optax

    def loss(x):
        return optax.huber_loss(x)

    (kernel,) = jaxfuse.explain(loss, X).kernels
    assert [line.startswith(line_of(loss, 1)) for line in kernel.lines] == [True]


def test_a_refused_loop_names_its_cause_and_its_body_is_planned():
    report = jaxfuse.explain(recurrent, W, W)
    loop, product = report.left_to_xla
    assert loop.primitive == "scan" and f"dot_general at {line_of(recurrent, 1)}" in loop.reason
    assert product.inside == report.kernels[0].inside == f"scan at {loop.line}"


def test_fused_calls_keep_their_boundaries():
    fused = jaxfuse.fuse(chain)
    report = jaxfuse.explain(lambda x: fused(jnp.exp(fused(x))), X)
    assert [kernel.ops for kernel in report.kernels] == [("tanh", "mul")] * 2
    assert [(left.primitive, left.reason) for left in report.left_to_xla] == [("exp", OUTSIDE)]


def fuse(**options):
    return jaxfuse.fuse(lambda x: chain(x), **options)  # a new function, which no cache holds


def in_shard_map(function, **options):
    mesh = Mesh(np.reshape(jax.devices("cpu")[:4], (2, 2)), ("a", "b"))
    rows = PartitionSpec("a")
    return jax.shard_map(function, mesh=mesh, in_specs=rows, out_specs=rows, **options)


# The function, its number of kernels, and how many of them work in place.
PROGRAMS = {
    "fused": (lambda: fuse(), 1, 0),
    "donated to fuse": (lambda: fuse(donate_argnums=0), 1, 1),
    "donated to jit": (lambda: jax.jit(fuse(), donate_argnums=0), 1, 1),
    "donated to an outer jit": (lambda: jax.jit(jax.jit(fuse()), donate_argnums=0), 1, 0),
    "donated in vain": (lambda: jax.jit(lambda x: fuse()(x).sum(), donate_argnums=0), 1, 0),
    "value_and_grad": (lambda: jax.value_and_grad(jaxfuse.fuse(lambda x: chain(x).max())), None, 0),
    "grad with a dead forward pass": (lambda: jax.grad(lambda x: fuse()(x).sum()), 1, 0),
    "vmap": (lambda: jax.vmap(fuse()), 1, 0),
    "checkpoint": (lambda: jax.grad(lambda x: jax.checkpoint(fuse())(x).max()), None, 0),
    "scan": (lambda: lambda x: lax.scan(lambda h, _: (fuse()(h), None), x, length=3)[0], 1, 0),
    "while": (lambda: lambda x: lax.while_loop(jnp.any, fuse(donate_argnums=0), x), 1, 1),
    "cond": (lambda: lambda x: lax.cond(x[0, 0] > 0, fuse(), jaxfuse.fuse(jnp.sin), x), 2, 0),
    "body left to XLA": (lambda: jaxfuse.fuse(lambda x: recurrent(x.T @ x, x.T @ x)), 1, 1),
    "shard_map": (lambda: in_shard_map(fuse()), 1, 0),
    "partly manual": (lambda: in_shard_map(fuse(), axis_names={"a"}), 0, 0),
}


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.filterwarnings("ignore:Some donated buffers")
def test_report_agrees_with_lowering(name, launches):
    make, count, in_place = PROGRAMS[name]
    function = make()
    with jax.default_device(jax.devices("cpu")[0]):
        kernels = jaxfuse.explain(function, X).kernels
        (
            function if name.startswith("donated") and "fuse" not in name else jax.jit(function)
        ).lower(X)
    assert sorted(kernel.plan for kernel in kernels) == sorted(map(format_kernel, launches))
    assert len(kernels) == count or (count is None and len(kernels) > 1)
    assert sum(bool(kernel.in_place) for kernel in kernels) == in_place


def test_a_plain_jit_is_planned_as_if_fused_inside():
    jitted = jax.jit(lambda x, n: x**n, static_argnums=1, donate_argnums=0)
    x = jnp.ones(8)
    (kernel,) = jaxfuse.explain(jitted, x, 3).kernels
    assert (kernel.ops, kernel.in_place) == (("mul",), ((0, 0),))
    assert not x.is_deleted()


def test_source_is_what_the_present_gpu_would_compile(monkeypatch):
    monkeypatch.setattr(runtime, "target", lambda: Gpu(80, 108))
    compiled = []
    compile_all = runtime.compile_all
    monkeypatch.setattr(
        runtime,
        "compile_all",
        lambda codes, arch: compiled.extend(codes) or compile_all(codes, arch),
    )
    monkeypatch.setattr(runtime, "missing", lambda: None)
    report = jaxfuse.explain(fuse(), X)
    assert "sm_80 with 108 multiprocessors" in str(report) and not compiled
    jax.jit(fuse()).trace(X).lower(lowering_platforms=("cuda",))
    (kernel,), code = report.kernels, compiled[0]
    assert (kernel.source, kernel.launch.grid) == (code.source, code.grid[0])


def test_the_title_says_what_the_report_leaves_aside(monkeypatch):
    rows = NamedSharding(Mesh(jax.devices("cpu")[:4], ("a",)), PartitionSpec("a"))
    sharded = jax.ShapeDtypeStruct(X.shape, X.dtype, sharding=rows)
    assert "each device runs its share" in str(jaxfuse.explain(chain, sharded))
    monkeypatch.setenv("JAXFUSE_DISABLE", "1")
    assert "JAXFUSE_DISABLE" in str(jaxfuse.explain(fuse(), X))


def test_keywords_may_have_any_name():
    assert len(jaxfuse.explain(lambda fun: fun + 1, fun=X).kernels) == 1


def test_a_result_in_place_of_a_function_is_an_error():
    with pytest.raises(TypeError, match="expects a function and then its arguments"):
        jaxfuse.explain(np.ones(3))
