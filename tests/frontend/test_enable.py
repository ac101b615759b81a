"""`enable`: which programs go through jaxfuse, in which threads, and that it leaves no trace."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

import emulator
import jaxfuse
from common import assert_trees_close
from jaxfuse.frontend import enable, host_call, lowering

pytestmark = pytest.mark.jax_facing

X = np.linspace(-1, 1, 64, dtype=np.float32).reshape(8, 8)
TIMEOUT = 60


def chain(x):
    return jnp.tanh(x) * 2 + 1


def new_jit(**options):
    return jax.jit(lambda x: chain(x), **options)


def on():
    return jaxfuse.enable(fallback="numpy")


def assert_close(got, want):
    assert_trees_close(got, want, rtol=1e-5, atol=1e-6)


@pytest.fixture(autouse=True)
def off_afterwards():
    yield
    jaxfuse.enable(False)


@pytest.fixture
def runs_plan(monkeypatch):
    """Says whether a call on the CPU really runs a plan, whatever cache it comes from."""
    ran, run_kernel = [], host_call.run_kernel
    monkeypatch.setattr(host_call, "run_kernel", lambda *a: ran.append(a) or run_kernel(*a))

    def call(function):
        ran.clear()
        with jax.default_device(jax.devices("cpu")[0]):
            assert_close(function(X), np.tanh(X) * 2 + 1)
        return bool(ran)

    return call


@contextmanager
def compilations():
    """Yields the list of JAX's traces, lowerings and compilations within it."""
    events = []

    def note(event, *_, **__):
        events.extend([event] * event.startswith("/jax/core/compile/"))

    jax.monitoring.register_event_duration_secs_listener(note)
    yield events
    jax.monitoring.unregister_event_duration_listener(note)


def in_other_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result(TIMEOUT)


def test_a_function_that_was_called_before_follows_the_switch(runs_plan):
    traces = []
    f = jax.jit(lambda x: traces.append(x) or chain(x))
    assert not runs_plan(f)
    on()
    assert runs_plan(f)
    with compilations() as events:
        jaxfuse.enable(False)
        assert not runs_plan(f)
        with on():
            assert runs_plan(f)
        assert not runs_plan(f)
    assert len(traces) == 1 and not events


def test_a_function_first_called_while_it_is_on_lowers_as_ever_afterwards(runs_plan):
    f = new_jit()
    with on():
        assert runs_plan(f)
    assert not runs_plan(f)
    assert f.lower(X).as_text() == new_jit().lower(X).as_text()


def test_blocks_nest_and_undo_the_calls_within_them(runs_plan):
    f = new_jit()
    with on():
        with jaxfuse.enable(False):
            assert not runs_plan(f)
        assert runs_plan(f)
        jaxfuse.enable(False)
        assert not runs_plan(f)
    on()
    with pytest.raises(KeyError), jaxfuse.enable(False):
        raise KeyError
    assert runs_plan(f)


def test_the_cpu_keeps_its_executables_by_default(runs_plan):
    f = new_jit()
    runs_plan(f)
    with jaxfuse.enable(), compilations() as events:
        assert not runs_plan(f)
    assert not events or emulator.has_gpu()


def test_the_other_ways_to_leave_the_cpu_alone_or_refuse_it(runs_plan, monkeypatch):
    with jaxfuse.enable(fallback="error"), pytest.raises(jaxfuse.JaxfuseError, match="only CUDA"):
        runs_plan(new_jit())
    monkeypatch.setenv("JAXFUSE_DISABLE", "1")
    with on():
        assert not runs_plan(new_jit())


def test_bad_arguments_change_nothing(runs_plan):
    with pytest.raises(TypeError, match="takes True or False"):
        jaxfuse.enable("numpy")
    with pytest.raises(ValueError, match="fallback must be"):
        jaxfuse.enable(fallback="cuda")
    assert not runs_plan(new_jit())


def test_eager_operations_are_neither_planned_nor_compiled_again(monkeypatch):
    one_op = jax.jit(lambda x: (x @ x).reshape(-1) + 1)

    def operations(x):
        noise = jax.random.normal(jax.random.key(0), x.shape)
        return x + 1, jnp.sum(x), jnp.zeros(3), jnp.var(x), jax.nn.silu(x), x[1:], noise, one_op(x)

    operations(jnp.asarray(X))
    monkeypatch.setattr(lowering, "plan_program", None)
    with on(), compilations() as events:
        operations(jnp.asarray(X))
    assert not events


def _eager_scan():
    return lax.scan(lambda mean, x: (mean + 0.1 * (x - mean), mean), X[0], X)


def _eager_fori():
    return lax.fori_loop(0, 5, lambda _, x: jnp.sin(x) + 1, X)


def _recurrence(w):
    return lax.scan(lambda h, x: (jnp.tanh(h * w + x),) * 2, X[0], X)[1].sum()


def _with_ref():
    ref = jax.new_ref(jnp.ones((8, 8)))
    jax.jit(lambda x: ref.__setitem__(..., chain(x) * ref[...]))(X)
    return ref[...]


def _closed_over():
    table = jnp.asarray(X) + 1
    return jax.jit(lambda x, unused: (chain(x) * table + X, x, 1.0))(X, X)


PROGRAMS = {
    "eager scan": _eager_scan,
    "eager fori_loop": _eager_fori,
    "JAX's function, jitted by the user": lambda: jax.jit(jax.nn.softmax)(X),
    "grad inside": lambda: jax.jit(jax.grad(_recurrence))(X[1]),
    "grad outside": lambda: jax.grad(jax.jit(_recurrence))(X[1]),
    "vmap outside": lambda: jax.vmap(new_jit())(X),
    "ahead of time": lambda: new_jit().lower(X).compile()(X),
    "ref": _with_ref,
    "constants": _closed_over,
    "around a fused call": lambda: jax.jit(lambda x: chain(jaxfuse.fuse(chain)(x)))(X),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_results_agree(name, backend, launches):
    want = PROGRAMS[name]()
    launches.clear()
    with on():
        assert_close(PROGRAMS[name](), want)
    assert launches


def test_a_donated_argument_is_written_in_place(backend, launches):
    x = jnp.array(X)
    with on():
        assert_close(new_jit(donate_argnums=0)(x), chain(X))
    (kernel,) = launches
    assert x.is_deleted() and kernel.aliases


def test_ordered_effects_run_once_and_in_order(backend, launches):
    seen = []

    def f(x):
        for step in range(2):
            x = chain(x)
            io_callback(lambda _, step=step: seen.append(step), None, x, ordered=True)
        return x

    with on():
        assert_close(jax.jit(f)(X), chain(chain(X)))
    jax.effects_barrier()
    assert seen == [0, 1] and launches


def test_a_fused_function_keeps_its_own_fallback(runs_plan):
    with on():
        assert not runs_plan(jaxfuse.fuse(chain, fallback="xla"))
    with jaxfuse.enable():
        assert runs_plan(jaxfuse.fuse(chain))


def test_an_export_holds_no_kernels(launches):
    with emulator.kernels(), on():
        exported = jax.export.export(new_jit())(X)
        assert_close(exported.call(X), chain(X))
    assert not launches


def test_the_baseline_of_a_comparison_stays_plain(launches, untimed):
    with on():
        jaxfuse.testing.assert_parity(chain, X)
        assert jaxfuse.benchmark(chain, X).kernels == 1
    assert len(launches) == 2


def test_other_threads_follow_unless_they_have_a_block(runs_plan):
    f = new_jit()

    def in_own_block():
        with jaxfuse.enable(False):
            in_other_thread(on)
            return runs_plan(f)

    with on():
        assert in_other_thread(runs_plan, f)
    assert not in_other_thread(runs_plan, f)
    assert not in_other_thread(in_own_block)


def test_the_calls_of_threads_that_have_ended_do_not_pile_up(runs_plan):
    for _ in range(20):
        in_other_thread(on)
    with jaxfuse.enable(False):
        assert len(enable._requests) <= 3
    assert runs_plan(new_jit())


def test_overlapping_blocks_end_with_it_off(runs_plan):
    f = new_jit()
    with ThreadPoolExecutor(1) as other:
        with on():
            block = other.submit(on).result()
            other.submit(block.__enter__).result()
        assert other.submit(runs_plan, f).result()
        other.submit(block.__exit__, None, None, None).result()
        assert not runs_plan(f) and not other.submit(runs_plan, f).result()


def test_a_call_that_the_switch_overtakes_leaves_nothing_in_the_caches(runs_plan):
    tracing, switched = threading.Event(), threading.Event()

    @jax.jit
    def f(x):
        tracing.set()
        assert switched.wait(TIMEOUT)
        return chain(x)

    with ThreadPoolExecutor(1) as other:
        overtaken = other.submit(runs_plan, f)
        assert tracing.wait(TIMEOUT)
        with on():
            switched.set()
            assert overtaken.result(TIMEOUT)
        assert not other.submit(runs_plan, f).result() and not runs_plan(f)


def test_as_a_decorator_it_raises_and_stays_off(runs_plan):
    with pytest.raises(TypeError, match="no decorator"):
        on()(chain)
    assert not runs_plan(new_jit())
