"""Long plans get few points for each thread, so that NVRTC has a bounded amount of code."""

import jax
import jax.numpy as jnp
import pytest

from jaxfuse.codegen.kernel import generate
from jaxfuse.ir.code_size import code_key, least_code_size
from jaxfuse.ir.gpu import H100
from jaxfuse.launch.budget import kernel_size
from jaxfuse.launch.choose import choose_schedules
from launch.test_legality import kernels_of

BUDGET = H100.tuning.code_budget
POWERS = 40
MOST_CALLS = BUDGET // 70  # of pow, which is about 70 instructions


def spec(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))


def powers(x, count=POWERS, exponent=1.25):
    for k in range(count):
        x = x**exponent + k
    return x


def centre(x, axis=-1):
    return x - x.max(axis, keepdims=True)


def with_column_sums(x):
    centred = centre(powers(x, 12))
    return centred, centred.sum(0)


def source_of(kernel):
    return generate(kernel, choose_schedules(kernel, H100)).source


CASES = {
    "flat": (powers, spec(1 << 26, dtype="bfloat16")),
    "tiles": (lambda x: powers(x.T), spec(4096, 4096)),
    "short rows": (lambda x: centre(powers(x)), spec(1 << 20, 24)),
    "rows in a block": (lambda x: centre(powers(x)), spec(4096, 4096)),
    "rows in a cluster": (lambda x: centre(powers(x)), spec(4096, 50257)),
    "a split row": (lambda x: powers(x).sum(), spec(1 << 26)),
    "columns": (lambda x: powers(x).max(0), spec(512, 1 << 16, dtype="bfloat16")),
    "held columns": (lambda x: centre(powers(x), 0), spec(128, 1 << 16)),
    "rows and columns": (with_column_sums, spec(1 << 14, 4096, dtype="bfloat16")),
}


@pytest.mark.parametrize("name", CASES)
def test_a_long_chain_is_written_for_few_points(name):
    calls = [source_of(kernel).count("jf::pow(") for kernel in kernels_of(*CASES[name])]
    assert POWERS <= max(calls) <= MOST_CALLS


def test_a_row_goes_to_more_threads_before_it_is_streamed():
    def row_of(count):
        (kernel,) = kernels_of(lambda x: centre(powers(x, count)), spec(4096, 4096))
        return choose_schedules(kernel, H100)[0].row

    short, longer, longest = row_of(1), row_of(10), row_of(POWERS)
    assert short.threads < longer.threads and not longer.repeats
    assert longest.repeats


def test_the_size_of_a_function_follows_its_dtype():
    def size(dtype):
        with jax.enable_x64(True):
            (kernel,) = kernels_of(lambda x: jnp.log(jnp.log(x)), spec(1024, dtype=dtype))
        return least_code_size(kernel.plans[0], H100)

    assert size("float32") < size("float64") < size("complex64")


def test_each_sweep_of_a_streamed_row_counts():
    def size(sweeps, length):
        def function(x):
            for _ in range(sweeps):
                x = centre(jnp.exp(x))
            return x

        (kernel,) = kernels_of(function, spec(256, length))
        return least_code_size(kernel.plans[0], H100)

    assert size(20, 256) < 2 * size(10, 256)
    assert size(20, 1 << 19) > 3 * size(10, 1 << 19)


def test_different_plans_of_a_launch_share_the_budget():
    def function(*xs):
        return [powers(x, 4, exponent=1.25 + n) for n, x in enumerate(xs)]

    kernels = kernels_of(function, *[spec(1 << 22)] * 16)
    assert 0 < len(kernels) < 16
    assert all(source_of(kernel).count("jf::pow(") <= MOST_CALLS for kernel in kernels)


def test_plans_that_share_their_code_count_once():
    leaves = [spec(4096 + n, 1024) for n in range(16)]
    (kernel,) = kernels_of(lambda *xs: [powers(x, 4) for x in xs], *leaves)
    schedules = choose_schedules(kernel, H100)
    assert len(set(map(code_key, kernel.plans))) == source_of(kernel).count("void part") == 1
    assert kernel_size(kernel.plans, schedules) == kernel_size(kernel.plans[:1], schedules[:1])
    assert all(schedule.lanes.width == 4 for schedule in schedules)
