"""Plans a function without running it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax

from jaxfuse import compat, runtime, settings
from jaxfuse.compat import Jaxpr
from jaxfuse.frontend import jaxprs
from jaxfuse.frontend.calls.options import name_of
from jaxfuse.frontend.fuse import trace
from jaxfuse.frontend.primitive import fuse_p
from jaxfuse.ir.gpu import H100
from jaxfuse.planner.setting import Setting
from jaxfuse.report import drawing, text
from jaxfuse.report.kernels import Describer
from jaxfuse.report.records import Entry, KernelReport, LeftToXla
from jaxfuse.report.survey import Flow, Survey


@dataclass(frozen=True, repr=False)
class Report:
    """What jaxfuse makes of one call on a GPU. Print it, or let a notebook draw it."""

    kernels: tuple[KernelReport, ...]  # in the order of the program
    left_to_xla: tuple[LeftToXla, ...]  # likewise, less the views that cost nothing
    _title: str = field(compare=False)
    _entries: tuple[Entry, ...] = field(compare=False)

    def to_dot(self) -> str:
        """The program as Graphviz text: kernels are boxes, and all that XLA runs is grey."""
        return drawing.to_dot(self._title, self._entries)

    def __repr__(self) -> str:
        return text.summary(self._title, self.kernels, self.left_to_xla)

    def _repr_mimebundle_(self, include: Any = None, exclude: Any = None) -> dict[str, str]:
        picture = (
            drawing.to_svg(self.to_dot()) if len(self._entries) <= drawing.MOST_ENTRIES else None
        )
        return {"text/plain": str(self)} | ({"image/svg+xml": picture} if picture else {})


def explain(fun: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Says which kernels `fun(*args, **kwargs)` becomes on a GPU, and why the rest stays with XLA.

    Nothing is compiled, run, donated or changed, so no GPU is needed, and a `ShapeDtypeStruct` can
    stand for any array. If `fun` is or calls fused functions, each such call is planned by itself,
    as under one `jax.jit` around `fun`. Any other function is planned as if it were fused.
    """
    if not callable(fun):
        raise TypeError(
            f"jaxfuse.explain expects a function and then its arguments, not {type(fun).__name__}."
        )
    with jax.disable_jit(False):
        jaxpr, arguments = _program(fun, trace(fun, args, kwargs))
    gpu = runtime.target() or H100
    survey = Survey(Describer(gpu))
    if jaxprs.holds(jaxpr, fuse_p):
        survey.outside(jaxpr, arguments)
    else:
        jaxpr, consts = compat.separate_consts(jaxpr)  # as a fused call does
        survey.fused(jaxpr, name_of(fun), Setting(), [*[Flow()] * len(consts), *arguments])

    title = f"{name_of(fun)}, for sm_{gpu.arch} with {gpu.multiprocessors} multiprocessors"
    if any(map(_is_sharded, jax.tree.leaves((args, kwargs)))):
        title += " (outside shard_map, of whole arrays: each device runs its share)"
    if settings.disabled():
        title += " (were JAXFUSE_DISABLE not set)"
    elif runtime.target() and (problem := runtime.missing()):
        title += f" (but here all of it runs in XLA. {problem})"
    records = [entry.record for entry in survey.entries]
    return Report(
        tuple(record for record in records if isinstance(record, KernelReport)),
        tuple(record for record in records if isinstance(record, LeftToXla)),
        title,
        tuple(survey.entries),
    )


def _program(fun: Callable[..., Any], traced: Jaxpr) -> tuple[Jaxpr, list[Flow]]:
    """What `jit` would lower, which lacks all dead code, and its arguments."""
    jaxpr = compat.dce(traced)
    if not isinstance(fun, jax.stages.Wrapped) or [e.primitive.name for e in jaxpr.eqns] != ["jit"]:
        return jaxpr, [Flow()] * len(jaxpr.in_avals)
    params = jaxpr.eqns[0].params
    body = params["jaxpr"]
    # JAX takes up a donation only if a result has as many elements.
    sizes = {getattr(aval, "size", None) for aval in body.out_avals}
    offers = zip(params["donated_invars"], body.in_avals, strict=True)
    return body, [Flow(donated=offered and aval.size in sizes) for offered, aval in offers]


def _is_sharded(leaf: Any) -> bool:
    sharding = None if isinstance(leaf, compat.Tracer) else getattr(leaf, "sharding", None)
    return isinstance(sharding, jax.sharding.Sharding) and not sharding.is_fully_replicated
