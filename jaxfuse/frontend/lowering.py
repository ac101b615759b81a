"""Lowers a fused call: plans its jaxpr, then traces the program of kernels and XLA's steps."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any

import jax
from jax.interpreters import mlir

from jaxfuse import compat
from jaxfuse.compat import Jaxpr
from jaxfuse.errors import JaxfuseError
from jaxfuse.frontend import backends, jaxprs, sharding, surprises
from jaxfuse.frontend.bodies import map_bodies
from jaxfuse.frontend.custom.elementwise_primitive import with_references
from jaxfuse.frontend.exported import run_where_it_fits
from jaxfuse.frontend.gradients.rejoin import ForwardPasses
from jaxfuse.frontend.primitive import fuse_p
from jaxfuse.frontend.sharding.devices import read
from jaxfuse.planner.program import plan_program
from jaxfuse.planner.sequence.steps import KernelStep, Program
from jaxfuse.planner.setting import Setting

_weighs_profit = ContextVar("weighs_profit", default=True)


@contextmanager
def regardless_of_profit() -> Iterator[None]:
    """What is lowered here also gets the kernels that would not pay at its sizes."""
    token = _weighs_profit.set(False)
    try:
        yield
    finally:
        _weighs_profit.reset(token)


def _lower(platform: str, ctx: Any, *args: Any, call_jaxpr: Jaxpr, **params: Any) -> Any:
    passes = compat.for_module(ctx, ForwardPasses)
    jaxpr, operands = passes.joined(call_jaxpr, args)
    if jaxpr is not call_jaxpr:
        ctx = ctx.replace(avals_in=jaxpr.in_avals)
    results = _lower_call(platform, ctx, *operands, call_jaxpr=jaxpr, **params)
    passes.note(jaxpr, operands, results)
    return results


def _lower_call(
    platform: str,
    ctx: Any,
    *args: Any,
    call_jaxpr: Jaxpr,
    name: str,
    fallback: str,
    nested: Setting | None,
) -> Any:
    backend = backends.choose(platform, fallback)
    module = ctx.module_context
    portable = module.lowering_parameters.for_export or len(module.platforms) > 1
    if backend is None or (portable and isinstance(backend, backends.NumpyBackend)):
        run_plainly = partial(compat.eval_jaxpr, *compat.open_jaxpr(call_jaxpr))
        return mlir.lower_fun(run_plainly)(ctx, *args)
    if isinstance(backend, backends.NumpyBackend):
        call_jaxpr = with_references(call_jaxpr)
    setting = (nested or Setting()).donating(compat.donated_operands(args))
    devices = sharding.devices_of(ctx, call_jaxpr, backend)
    target = replace(devices.target(), platform=platform, weighs_profit=_weighs_profit.get())
    program = plan_program(call_jaxpr, name, setting, target)
    if platform == "cuda" and program.kernels and not portable:
        # By default XLA makes a CUDA graph of five launches or more. A program that now has fewer
        # would get them one by one, which takes the host longer than the graph did.
        compat.suggest_option(ctx, "xla_gpu_graph_min_graph_size", 2)
    run = partial(_run, program, devices, {"name": name, "fallback": fallback})
    if module.lowering_parameters.for_export and fallback != "error":
        run = partial(run_where_it_fits, run, call_jaxpr, devices)
    callbacks_before = len(module.host_callbacks)
    results = mlir.lower_fun(run)(ctx, *args)
    calls_host = len(module.host_callbacks) > callbacks_before  # also from a loop that XLA runs
    if isinstance(backend, backends.NumpyBackend) and nested is None and calls_host:
        surprises.note_numpy_path(name, call_jaxpr)
    return results


def _origin(program: Program, message: str) -> str:
    """The user's lines behind the kernel that an error names."""
    steps = [s for s in program.steps if isinstance(s, KernelStep) and s.kernel.name in message]
    lines = dict.fromkeys(node.line for step in steps for node in step.nodes if node.line)
    return f"\nThe kernel comes from {', '.join(list(lines)[:5])}." if lines else ""


def _run(
    program: Program, devices: sharding.Devices, params: dict[str, str], *args: Any
) -> Sequence[Any]:
    graph = program.graph
    arrays = dict(zip(graph.inputs, args, strict=True)) | graph.constants

    def fused(body: Jaxpr, setting: Setting) -> Jaxpr:
        return jaxprs.as_one_call(fuse_p, body, nested=setting, **params)

    for step in program.steps:
        if isinstance(step, KernelStep):
            with jax.named_scope(step.kernel.name):
                arrays.update(devices.call(step, arrays))
            continue
        results = [read(var, arrays) for var in step.operands]
        if step.node.kind != "duplicate":
            results = compat.rebind(step.node.eqn, results, **map_bodies(step.node, fused))
        arrays.update(zip(step.results, results, strict=True))
    try:
        devices.warm_up()
    except JaxfuseError as error:
        raise JaxfuseError(f"{error}{_origin(program, str(error))}") from None
    return [read(var, arrays) for var in graph.outputs]


compat.define_lowering(fuse_p, _lower)
