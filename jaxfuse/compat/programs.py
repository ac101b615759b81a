"""Lets jaxfuse rewrite the programs that `jax.jit` lowers, and keeps JAX's caches truthful.

The rewrite in force is part of two keys. As an option it is in that of the C++ dispatcher, but not
in that of traces, so no function is traced again. Below the dispatcher it is read once, and then
travels in the lowering's parameters, by which all other caches go. A program that it does not want
keeps its parameters, and so its executable.
"""

import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from functools import cache, partial
from typing import Any, NamedTuple, Protocol

from jax._src import pjit
from jax._src.core import jaxpr_const_args
from jax._src.interpreters import mlir as private_mlir
from jax._src.lib import _jax
from jax._src.xla_bridge import canonicalize_platform
from jax.extend import backend
from jax.interpreters import mlir

from jaxfuse.compat.dispatch import outside_any_trace
from jaxfuse.compat.reading import Jaxpr, open_jaxpr


class Rewrite(Protocol):
    """Equal ones share their executables."""

    def wants(self, jaxpr: Jaxpr, platforms: Iterable[str]) -> bool:
        """Whether `apply` may change it, for any of these. Asked on each call that leaves C++."""

    def apply(self, jaxpr: Jaxpr, platforms: Iterable[str]) -> Jaxpr:
        """A jaxpr of the same type. JAX has settled shardings, layouts, refs and donation."""


class _Choice(NamedTuple):
    rewrite: Rewrite | None
    generation: int  # a new one makes the dispatcher forget what it holds


@dataclass(frozen=True)
class _Rewriting(mlir.LoweringParameters):
    rewrite: Rewrite | None = None


_CONSTANTS_HOISTED_TWICE = (
    "With jax_use_simplified_jaxpr_constants, jaxfuse.enable leaves a program to XLA if it uses a "
    "constant array twice. Upgrade to jax 0.12, or decorate the function with jaxfuse.fuse."
)
_OWN_GENERATION = -1  # of a thread's own choice, which no other thread can change during a call

_choice: Any = _jax.config.Config("jaxfuse", _Choice(None, 0), include_in_jit_key=True)
_lock = threading.Lock()
# These may be in a call for which the dispatcher made its key before the last change.
_overtaken_threads: set[int] = set()


def rewrite_in_process(rewrite: Rewrite | None) -> None:
    """Sets the rewrite of all threads that have none of their own."""
    with _lock:
        before = _choice.get_global()
        if rewrite == before.rewrite:
            return
        _install_hooks()
        _choice.set_global(before._replace(rewrite=rewrite))
        idle = {threading.get_ident()} if outside_any_trace() else set()
        _overtaken_threads.update(sys._current_frames().keys() - idle)


def rewrite_in_thread(rewrite: Rewrite | None) -> None:
    """Gives this thread a rewrite of its own, until it is to `follow_process` again."""
    _choice.set_local(_Choice(rewrite, _OWN_GENERATION))


def follow_process() -> None:
    _choice.set_local(_jax.config.unset)


@contextmanager
def no_rewrite() -> Iterator[None]:
    """Within it this thread's programs are lowered as they are. Other threads see no change."""
    before = _choice.swap_local(_Choice(None, _OWN_GENERATION))
    try:
        yield
    finally:
        _choice.set_local(before)


def _rewrite_in_force() -> Rewrite | None:
    with _lock:
        if (thread := threading.get_ident()) in _overtaken_threads:
            # The dispatcher may file this program under the earlier rewrite.
            _overtaken_threads.remove(thread)
            rewrite, generation = _choice.get_global()
            _choice.set_global(_Choice(rewrite, generation + 1))
        choice: _Choice = _choice.value
        return choice.rewrite


@cache
def _install_hooks() -> None:
    private_mlir.lower_jaxpr_to_module = partial(_lower_module, private_mlir.lower_jaxpr_to_module)
    vars(pjit)["_pjit_lower"] = partial(_lower_program, pjit._pjit_lower)


def _lower_program(lower: Callable[..., Any], jaxpr: Jaxpr, *args: Any, **options: Any) -> Any:
    rewrite, parameters = _rewrite_in_force(), options["lowering_parameters"]
    # What is exported must load where jaxfuse is absent, unless its author asked for kernels.
    if rewrite is not None and not parameters.for_export:
        platforms = options["lowering_platforms"] or backend.backends()
        if rewrite.wants(jaxpr, map(canonicalize_platform, platforms)):
            given = {field.name: getattr(parameters, field.name) for field in fields(parameters)}
            options["lowering_parameters"] = _Rewriting(**given, rewrite=rewrite)
    return lower(jaxpr, *args, **options)


def _lower_module(lower: Callable[..., Any], name: str, jaxpr: Jaxpr, **options: Any) -> Any:
    if rewrite := getattr(options["lowering_parameters"], "rewrite", None):
        rewritten = rewrite.apply(jaxpr, map(canonicalize_platform, options["platforms"]))
        if _hoisted_constants(rewritten) == _hoisted_constants(jaxpr):
            jaxpr = rewritten
        else:
            warnings.warn(_CONSTANTS_HOISTED_TWICE, RuntimeWarning, stacklevel=1)
    return lower(name, jaxpr, **options)


def _hoisted_constants(jaxpr: Jaxpr) -> int:
    """Before jax 0.12 each use of one is an argument of the program, but not within a call."""
    return len(jaxpr_const_args(open_jaxpr(jaxpr)[0]))
