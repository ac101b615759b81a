"""Hand-written kernels: templates, errors, references and transformations."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec

import jaxfuse
from common import needs_nvrtc
from jaxfuse import runtime
from jaxfuse.errors import JaxfuseError
from jaxfuse.frontend.custom.source_template import SourceTemplate

pytestmark = pytest.mark.jax_facing

POWER = """extern "C" __global__ void power(const ${in0.type}* x, ${out0.type}* y) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= ${in0.size}) return;
  ${out0.type} product = 1;
  for (int k = 0; k < ${n}; ++k) product *= x[i];
  y[i] = product;
}"""
WITH_SHARED = POWER.replace(
    "y[i] = product;",
    "__shared__ float s[10000]; s[i] = product; __syncthreads(); y[i] = s[i / 2];",
)
X = np.arange(12, dtype=np.float32).reshape(4, 3)


def cube(x, source=POWER, reference=lambda x, *, n: x**n, **changes):
    kernel = jaxfuse.source_kernel(source, "power", reference=reference)
    out = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return kernel(x, **{"out": out, "grid": 1, "block": 32, "template": {"n": 3}, **changes})


@pytest.fixture
def lower(monkeypatch):
    """The module that `cube` lowers to for an H100."""
    monkeypatch.setenv("JAXFUSE_CUDA_ARCH", "90")

    def lower(function=cube, **changes):
        traced = jax.jit(lambda x: function(x, **changes)).trace(X)
        return traced.lower(lowering_platforms=("cuda",)).as_text()

    return lower


def test_values_eagerly_and_under_jit():
    np.testing.assert_array_equal(cube(X), X**3)
    np.testing.assert_array_equal(jax.jit(cube)(X.astype(np.int32)), X**3)
    with jax.disable_jit():
        np.testing.assert_array_equal(cube(X), X**3)


def test_results_take_the_structure_of_out():
    result = cube(X, out={"y": jax.ShapeDtypeStruct(X.shape, X.dtype)})
    np.testing.assert_array_equal(result["y"], X**3)


def test_empty_results_launch_nothing():
    assert cube(X[:0], reference=None, grid=0).shape == (0, 3)


def test_derivatives_and_vmap_come_from_the_reference():
    total = lambda x: cube(x).sum()
    np.testing.assert_array_equal(jax.jit(jax.grad(total))(X), 3 * X**2)
    np.testing.assert_array_equal(jax.jit(jax.hessian(total))(X[1]), np.diag(6 * X[1]))
    np.testing.assert_array_equal(jax.jit(jax.vmap(cube, 1, 1))(X), X**3)


@pytest.mark.parametrize(
    "reference", [lambda x, n: x**n, lambda x, n=1: x**n, lambda x, **template: x ** template["n"]]
)
def test_the_reference_gets_the_template_however_it_asks(reference):
    gradient = jax.grad(lambda x: cube(x, reference=reference).sum())
    np.testing.assert_array_equal(gradient(X), 3 * X**2)


def test_template_values_with_the_same_text_reach_the_reference_as_they_are():
    def reference(x, *, n):
        return x + (type(n) is int)

    with jax.default_device(jax.devices("cpu")[0]):
        results = [cube(X, reference=reference, template={"n": n}) for n in (3, np.int8(3))]
    np.testing.assert_array_equal(results, [X + 1, X])


def test_references_that_are_equal_but_differ_stay_apart():
    @dataclasses.dataclass(frozen=True)
    class Signed:
        sign: float

        def __call__(self, x):
            return jnp.copysign(x, self.sign)

    with jax.default_device(jax.devices("cpu")[0]):
        np.testing.assert_array_equal([cube(X, reference=Signed(s)) for s in (0.0, -0.0)], [X, -X])


def test_print_options_do_not_reach_the_text():
    template, values = SourceTemplate("k.cu", "${a} ${b}"), (np.float32(1000001), np.float64(1 / 3))
    with np.printoptions(legacy="1.13", precision=2):
        text = template.fill(dict(zip("ab", values)), [], [])
    assert text.endswith("float(1000001.0) 0.3333333333333333")


def test_a_reference_needs_no_hash_and_out_no_python_ints():
    class Cube(list):
        def __call__(self, x):
            return x.ravel() ** 3

    out = jax.ShapeDtypeStruct((np.prod(X.shape),), X.dtype)
    np.testing.assert_array_equal(cube(X, reference=Cube(), out=out), X.ravel() ** 3)


def test_a_linear_kernel_transposes():
    same = lambda x: cube(x, reference=lambda x: x, template={"n": 1})
    np.testing.assert_array_equal(jax.linear_transpose(same, X)(X + 1), [X + 1])


def test_a_gradient_on_explicit_axes():
    mesh = jax.make_mesh((2,), ("x",), devices=jax.devices("cpu")[:2])
    with jax.set_mesh(mesh):
        x = jax.device_put(X, jax.NamedSharding(mesh, PartitionSpec("x")))
        np.testing.assert_array_equal(jax.jit(jax.grad(lambda x: cube(x).sum()))(x), 3 * X**2)


@needs_nvrtc
def test_integer_results_need_no_derivative(lower):
    picks = lambda x: cube(x, reference=None, out=jax.ShapeDtypeStruct(X.shape, np.int32))
    assert "@jaxfuse_launch" in lower(jax.grad(lambda x: x.ravel()[picks(x)].sum()))


def test_shard_map():
    cpus, spec = jax.devices("cpu")[:2], PartitionSpec("x")
    mesh = jax.sharding.Mesh(cpus, ("x",))
    sharded = jax.shard_map(cube, mesh=mesh, in_specs=spec, out_specs=spec)
    np.testing.assert_array_equal(sharded(X), X**3)
    np.testing.assert_array_equal(jax.jit(jax.grad(lambda x: sharded(x).sum()))(X), 3 * X**2)


def test_what_needs_a_reference_says_so(monkeypatch):
    with jax.default_device(jax.devices("cpu")[0]):
        with pytest.raises(JaxfuseError, match=r"power needs an NVIDIA GPU\. To run elsewhere"):
            cube(X, reference=None)
        with pytest.raises(JaxfuseError, match="power cannot be differentiated"):
            jax.grad(lambda x: cube(x, reference=None).sum())(X)
        with pytest.raises(ValueError, match=r"returns float32\[3\], but `out` is float32\[4, 3\]"):
            cube(X, reference=lambda x: x[0])
        monkeypatch.setenv("JAXFUSE_FALLBACK", "error")
        with pytest.raises(JaxfuseError, match="rules out its reference"):
            cube(X, reference=lambda x: x)


@needs_nvrtc
def test_cuda_gets_the_kernel_with_its_launch_and_aliases(lower):
    module = lower(aliases={0: 0}, grid=(2, 3), shared_bytes=100_000)
    for part in ("@jaxfuse_launch", "grid = dense<[2, 3, 1]>", "shared_bytes = 100000"):
        assert part in module
    assert "operand_index = 0" in module


@needs_nvrtc
def test_vmap_without_a_reference_launches_in_a_loop(lower):
    module = lower(jax.vmap(lambda x: cube(x, reference=None), 1))
    assert "stablehlo.while" in module
    assert module.count("@jaxfuse_launch") == 1


def test_a_missing_part_falls_back_to_the_reference(lower, monkeypatch):
    monkeypatch.setattr(runtime, "missing", lambda: "Install it.")
    with pytest.warns(UserWarning, match="Install it"):
        assert "@jaxfuse_launch" not in lower(reference=lambda x: x)
    with pytest.raises(JaxfuseError, match=r"has no reference\. Install it"):
        lower(reference=None)


@needs_nvrtc
@pytest.mark.parametrize("as_text", [False, True])
def test_headers_are_keyed_by_content(lower, tmp_path, monkeypatch, as_text):
    monkeypatch.chdir(tmp_path if as_text else "/")
    path, modules = tmp_path / "power.cu", set()
    path.write_text('#include "n.cuh"\n' + POWER.replace("${n}", "N"))
    for n in (2, 3):
        (tmp_path / "n.cuh").write_text(f"#define N {n}")
        module = lower(source=path.read_text() if as_text else path, template={})
        modules.add(re.search(r'hash = "\w+"', module)[0])
    assert len(modules) == 2


@needs_nvrtc
def test_files_as_people_write_them(lower, tmp_path):
    (tmp_path / "deep").mkdir()
    (tmp_path / "n.cuh").write_bytes(b"#pragma once\n// \xb5s\nconstexpr int N = 3;")
    (tmp_path / "deep" / "m.cuh").write_text('#include "../n.cuh"')
    text = '#include "n.cuh"\n#include "deep/m.cuh"\n' + POWER.replace("${n}", "N")
    (tmp_path / "power.cu").write_text(text, encoding="utf-8-sig")
    assert "@jaxfuse_launch" in lower(source=tmp_path / "power.cu", template={})


@needs_nvrtc
def test_cooperative_groups_compile(lower):
    assert "@jaxfuse_launch" in lower(source="#include <cooperative_groups.h>\n" + POWER)


@needs_nvrtc
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"source": POWER.replace("y[i]", "z[i]"), "template": {"n": "1 +\n2"}}, "power.cu(6): er"),
        ({"source": POWER.replace('extern "C" ', "")}, 'no `extern "C" __global__` function'),
        ({"source": POWER.replace("* y)", "* y, int m)")}, "parameter 3 is not a pointer"),
        ({"source": POWER.replace("* y)", "* y, double m)")}, "parameter 3 is not a pointer"),
        ({"source": POWER.replace("* y)", "* y, int* z)")}, "takes 3 pointer(s), but is called"),
        ({"shared_bytes": 300_000}, "a block on sm_90 can have 232448"),
        ({"source": WITH_SHARED, "shared_bytes": 200_000}, "asks for 240000 bytes of shared"),
        (
            {"source": POWER.replace("void", "void __launch_bounds__(16)")},
            "__launch_bounds__ of 16",
        ),
    ],
)
def test_errors_at_compile_time(lower, changes, message):
    with pytest.raises(JaxfuseError, match=re.escape(message)):
        lower(**changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"template": {}}, "power.cu, line 5: placeholder ${n} has no value"),
        ({"template": {"n": 1, "m": 2}}, "no placeholder for template entry 'm'"),
        ({"template": {"n": [1]}}, "needs a bool, int, float, dtype or str, not a list"),
        ({"source": POWER + "${in1.rank}"}, "the call has 1 operand(s)"),
        ({"source": POWER + "${in0.shape[2]}"}, "the array has rank 2"),
        ({"source": POWER + "${in0.ndim}"}, "an array has rank, size, type"),
        ({"source": "power.cu"}, "pass Path('power.cu')"),
        ({"block": (64, 32)}, "has 2048 threads"),
        ({"grid": (1, 70_000)}, "grid (1, 70000, 1) must be from"),
        ({"grid": 0}, "grid (0, 1, 1) must be from"),
        ({"grid": 1.5}, "grid takes static ints"),
        ({"grid": (1, 1, 1, 1)}, "one to three axes"),
        ({"shared_bytes": -1}, "cannot be negative"),
        ({"aliases": {1: 0}}, "alias 1: 0 is out of range"),
        ({"aliases": {0: 0}, "out": X[0]}, "joins arrays of different types"),
        ({"out": (4, 3)}, "must hold jax.ShapeDtypeStructs"),
        ({"out": X.astype(np.float64)}, "needs jax_enable_x64"),
    ],
)
def test_errors_at_the_call(changes, message):
    with pytest.raises((ValueError, TypeError, JaxfuseError), match=re.escape(message)):
        cube(X, **changes)


def test_placeholders():
    text = "${in0.rank} ${in0.shape} ${out0.strides} ${in0.shape[-1]} ${ a } ${b} ${c} ${d} {{1}}"
    values = {"a": -1, "b": 0.5, "c": True, "d": jnp.bfloat16}
    filled = SourceTemplate("k.cu", text).fill(values, [X], [np.zeros((2, 3, 4))])
    assert filled.split("\n")[1] == "2 {4, 3} {12, 4, 1} 3 (-1) 0.5 true __nv_bfloat16 {{1}}"


@pytest.mark.gpu
def test_the_kernel_itself_runs():
    own = lambda x: cube(x, reference=None, aliases={0: 0})
    np.testing.assert_array_equal(own(X), X**3)
    np.testing.assert_array_equal(jax.jit(jax.vmap(own))(X), X**3)


@pytest.mark.gpu
def test_assert_parity_compares_a_kernel_with_its_reference():
    jaxfuse.testing.assert_parity(cube, X, grad=True)
    with pytest.raises(AssertionError, match="10 of 12 elements differ"):
        jaxfuse.testing.assert_parity(lambda x: cube(x, reference=lambda x: x * x), X)
