"""Plans a function without running it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from jaxfuse.codegen.kernel import generate, schedules_of
from jaxfuse.frontend.bodies import map_bodies
from jaxfuse.frontend.fuse import trace
from jaxfuse.ir.printer import format_kernel
from jaxfuse.launch.schedule import Gpu
from jaxfuse.planner.cost import Setting
from jaxfuse.planner.program import plan_program
from jaxfuse.planner.steps import KernelStep, ProgramStep, XlaStep


@dataclass
class KernelReport:
    name: str
    source: str
    plan: str
    launch: list[str]


@dataclass
class Report:
    kernels: list[KernelReport]
    left_to_xla: list[XlaStep]


def steps_of(jaxpr: Any, name: str, setting: Setting) -> Iterator[ProgramStep]:
    for step in plan_program(jaxpr, name, setting).steps:
        yield step
        if isinstance(step, XlaStep):
            inner: list[ProgramStep] = []
            map_bodies(step.node, lambda body, s, into=inner: into.extend(steps_of(body, name, s)))
            yield from inner


def explain(fun: Callable[..., Any], *args: Any, **kwargs: Any) -> Report:
    report = Report([], [])
    for step in steps_of(trace(fun, args, kwargs), getattr(fun, "__name__", "f"), Setting()):
        if isinstance(step, KernelStep):
            schedules = schedules_of(step.kernel, Gpu())
            source = generate(step.kernel, schedules).source
            launch = [schedule.describe() for schedule in schedules]
            report.kernels.append(
                KernelReport(step.kernel.name, source, format_kernel(step.kernel), launch)
            )
        else:
            report.left_to_xla.append(step)
    return report
