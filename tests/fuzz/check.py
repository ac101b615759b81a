"""Runs programs in plain JAX, on the NumPy path and as kernels, and compares the results."""

import contextlib
import functools
import traceback
from dataclasses import dataclass
from itertools import chain
from unittest import mock

import jax
import numpy as np

import emulator
import jaxfuse
from fuzz import algorithms, ambient, devices
from fuzz.forcing import forced_planning, several_blocks
from fuzz.programs import Program, generate
from jaxfuse.frontend import backends
from jaxfuse.frontend.backends import DeviceBackend
from jaxfuse.ir.dtypes import kind

_QUICK_COMPILE = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}
_QUICK_ON_GPU = {"xla_gpu_autotune_level": 0}


@dataclass
class Trial:
    program: Program
    launches: int = 0
    failure: str | None = None

    @contextlib.contextmanager
    def recording(self):
        """Whatever goes wrong in a program is a finding, and the others still run."""
        try:
            yield
        except Exception:  # noqa: BLE001
            self.failure = traceback.format_exc(limit=-5, chain=False)


def check(seeds, sanitize=False):
    """A finished trial for each seed. `sanitize` has the emulator watch every access."""
    backend = devices.kernel_backend(sanitize)
    trials, runs = [Trial(generate(seed)) for seed in seeds], []
    for trial in trials:
        backend.seed, backend.launches = trial.program.seed, 0
        with trial.recording():
            try:
                runs.append((trial, _compile(trial.program, backend)))
            except jax.errors.JaxRuntimeError:
                if not (emulator.has_gpu() and _xla_refuses_on_gpu(trial.program)):
                    raise
                backend.launches = 0
        trial.launches = backend.launches
    try:
        with backend.running():
            for trial, run in runs:
                with trial.recording(), several_blocks():
                    trial.failure = _verdict(trial.program, *run())
    except emulator.EmulatorError as error:  # some kernel does not compile
        if len(trials) > 1:
            return [trial for seed in seeds for trial in check([seed], sanitize)]
        trials[0].failure = str(error)
    return trials


def _compile(program, backend):
    """A function that gives the results of plain JAX, of the NumPy path and of the kernels."""
    try:
        return _compile_as_written(program, backend)
    except (ValueError, jax.errors.JaxRuntimeError) as error:
        if not (algorithms.occur_in(program.source) and algorithms.is_refusal(error)):
            raise
    # jaxfuse rightly left an algorithm to XLA, which does not have it on this device.
    return _compile_as_written(program.referee, backend)


def _compile_as_written(program, backend):
    def fused(fallback):
        options = {"fallback": fallback, "donate_argnums": program.donated}
        return program.transformed(functools.partial(jaxfuse.fuse, **options))

    def choose(platform, fallback):
        return backend if fallback == "error" else backends.NumpyBackend()

    on_cpu, on_gpu = [_plain(program), fused("numpy")], []
    (on_gpu if emulator.has_gpu() else on_cpu).append(fused("error"))
    odd_printing = not ambient.PRINTING.keys().isdisjoint(program.settings)
    with (
        jax.enable_x64(program.x64),
        ambient.applied(program.settings),
        forced_planning(program.seed),
        _usual_code(backend) if odd_printing else contextlib.nullcontext(),
        mock.patch.object(backends, "choose", choose),
    ):
        calls = [_together(on_cpu, program.inputs, "cpu", _QUICK_COMPILE)]
        calls += [_together(on_gpu, program.inputs, "gpu", _QUICK_ON_GPU)] if on_gpu else []
    return lambda: [results for call in calls for results in call()]


def _xla_refuses_on_gpu(program):
    """Even without jaxfuse, as it does a product of integers with a float result."""
    try:
        with jax.enable_x64(program.x64), ambient.applied(program.settings):
            _together([_plain(program)], program.inputs, "gpu", _QUICK_ON_GPU)
    except jax.errors.JaxRuntimeError:
        return True
    return False


def _plain(program):
    return program.referee.transformed(lambda function: function)


def _usual_code(backend):
    """Forced schedules go around the back end's cache of code, which must be tested too."""
    usual = lambda kernel, *_: DeviceBackend.code(backend, kernel)
    return mock.patch.object(devices, "forced_code", usual)


def _together(functions, inputs, platform, options):
    arrays = jax.device_put(inputs, jax.devices(platform)[0])
    lowered = jax.jit(lambda *args: [function(*args) for function in functions]).lower(*arrays)
    compiled = lowered.compile(options)
    return lambda: [[np.asarray(y) for y in results] for results in compiled(*arrays)]


def _verdict(program, plain, numpy, kernels):
    on_numpy = _against_jax(program, "NumPy", numpy, plain, ["cpu"])
    if emulator.has_gpu():  # what is left to XLA can differ by platform, as odd products do
        return on_numpy or _against_jax(program, "kernels", kernels, plain, ["cpu", "gpu"])
    # XLA does not keep the signs of zeros, so they count only beside the very same XLA code.
    return (
        on_numpy
        or _against_jax(program, "kernels", kernels, plain, ["cpu"])
        or _difference(program, "kernels against NumPy", kernels, numpy, signed_zeros=True)
    )


def _against_jax(program, name, results, plain, platforms):
    """XLA's own fusions have faults too, so each primitive run alone has the last word."""
    referees = chain([plain], (_op_by_op(program, platform) for platform in platforms))
    for expected in referees:
        if not (difference := _difference(program, f"{name} against JAX", results, expected)):
            return None
    return difference


def _op_by_op(program, platform):
    device = jax.devices(platform)[0]
    with jax.enable_x64(program.x64), jax.disable_jit(), jax.default_device(device):
        return [np.asarray(y) for y in _plain(program)(*jax.device_put(program.inputs))]


def _difference(program, pair, results, expected, signed_zeros=False):
    for number, (got, want) in enumerate(zip(results, expected, strict=True)):
        where = f"result {number}, {pair}"
        if (got.shape, got.dtype) != (want.shape, want.dtype):
            return f"{where}: {got.dtype}{got.shape}, not {want.dtype}{want.shape}"
        wrong = ~_agree(got, want, program.differentiated, signed_zeros)
        if wrong.any():
            at = tuple(map(int, np.argwhere(wrong)[0]))
            return f"{where}: {wrong.sum()} of {got.size} differ; {got[at]} for {want[at]} at {at}"
    return None


def _agree(got, want, differentiated, signed_zeros):
    if kind(want.dtype) != "float":
        return np.asarray(got == want)
    with np.errstate(invalid="ignore"):
        got, want = got.astype(np.float64), want.astype(np.float64)
    if differentiated:  # a maximum shares its derivative among ties, which gives thirds
        scale = np.abs(want).max(initial=10, where=np.isfinite(want))
        return np.isclose(got, want, rtol=0, atol=1e-5 * scale, equal_nan=True)
    same = (got == want) & ((np.signbit(got) == np.signbit(want)) | (not signed_zeros))
    return np.asarray(same | (np.isnan(got) & np.isnan(want)))
