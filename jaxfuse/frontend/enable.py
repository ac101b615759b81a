"""`enable`: each program that `jax.jit` compiles becomes one fused call."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NoReturn

from jax.extend.core import jaxprs_in_params

from jaxfuse import compat, settings
from jaxfuse.compat import Jaxpr
from jaxfuse.frontend import backends, jaxprs
from jaxfuse.frontend.gradients.work import Work, work_of
from jaxfuse.frontend.primitive import fuse_p
from jaxfuse.planner.graph import kinds


def enable(on: bool = True, *, fallback: str = "xla") -> AbstractContextManager[None]:
    """Sends what `jax.jit` compiles in this process through jaxfuse, inside libraries too.

    It takes effect at once, also for functions that were called before. As a context manager it
    lasts until the block ends. A thread within such a block follows that block, and any other
    thread follows the latest call or open block of the process.

    Args:
        on: False turns it off. `jax.jit` then runs the executables that it had before.
        fallback: What runs on the CPU: "xla" is plain `jax.jit`; "numpy" interprets the kernels'
            plans, to check results; "error" refuses.
    """
    if not isinstance(on, bool):
        raise TypeError(
            f"jaxfuse.enable takes True or False, not {on!r}. Pass fallback by keyword, and "
            "decorate a function with jaxfuse.fuse."
        )
    settings.check_fallback(fallback)
    return _Switch(_FuseAll(fallback) if on else None)


@dataclass(frozen=True)
class _FuseAll:
    fallback: str

    def wants(self, jaxpr: Jaxpr, platforms: Iterable[str]) -> bool:
        if settings.disabled() or not _can_gain(jaxpr):
            return False
        return self.fallback == "error" or self._has_backend(platforms)

    def apply(self, jaxpr: Jaxpr, platforms: Iterable[str]) -> Jaxpr:
        if not self._has_backend(platforms):
            return jaxpr
        name = compat.function_name(jaxpr)
        return jaxprs.as_one_call(fuse_p, jaxpr, name=name, fallback=self.fallback, nested=None)

    def _has_backend(self, platforms: Iterable[str]) -> bool:
        return any(backends.choose(platform, self.fallback) for platform in platforms)


@compat.cache_while_alive
def _can_gain(jaxpr: Jaxpr) -> bool:
    """XLA is at its best on one operation, also on one of JAX's that has parts, as `mean` has."""
    operations = list(_unfused_operations(jaxpr))
    if any(eqn.primitive.name in kinds.LOOPS for eqn in operations):
        return True
    return len(operations) > 1 and not compat.is_jitted_by_jax(jaxpr)


def _unfused_operations(jaxpr: Jaxpr) -> Iterator[Any]:
    """The loops, and the equations that a kernel could merge, outside fused calls."""
    for eqn in jaxpr.eqns:
        name, bodies = eqn.primitive.name, list(jaxprs_in_params(eqn.params))
        if name in kinds.LOOPS:
            yield eqn
        elif bodies and eqn.primitive is not fuse_p:
            for body in bodies:
                yield from _unfused_operations(body)
        elif not bodies and name not in kinds.MATRIX_PRODUCTS and work_of(eqn) is not Work.VIEW:
            yield eqn


@dataclass(frozen=True, eq=False)
class _Request:
    rewrite: _FuseAll | None
    is_block: bool
    thread: threading.Thread = field(default_factory=threading.current_thread)


_lock = threading.Lock()
_requests: list[_Request] = []  # the last is in force


class _Switch:
    """One call of `enable`. It cannot know whether a `with` will follow, so it acts at once.

    Blocks of several threads end in any order, so each withdraws its own requests. Putting back
    what it found would leave jaxfuse on after two blocks that overlap.
    """

    def __init__(self, rewrite: _FuseAll | None) -> None:
        self._call = _Request(rewrite, is_block=False)
        with _lock:
            match _own_requests():
                case [*_, _Request(is_block=False) as overruled, _Request(is_block=False)]:
                    _requests.remove(overruled)
            # A thread that has ended withdraws nothing, so its call overrules others for good.
            for request in [r for r in _requests if not r.thread.is_alive()][:-1]:
                _requests.remove(request)
            _requests.append(self._call)
            _apply_requests()

    def __enter__(self) -> None:
        with _lock:
            if self._call in _requests:
                _requests.remove(self._call)
            _requests.append(_Request(self._call.rewrite, is_block=True))
            _apply_requests()

    def __call__(self, *_: object) -> NoReturn:
        with self:  # which withdraws the call
            raise TypeError(
                "jaxfuse.enable() is no decorator. Use it in a `with` statement, or decorate the "
                "function with jaxfuse.fuse."
            )

    def __exit__(self, *_: object) -> None:
        with _lock:
            for request in reversed(_own_requests()):
                _requests.remove(request)
                if request.is_block:
                    break
            _apply_requests()


def _own_requests() -> list[_Request]:
    return [request for request in _requests if request.thread is threading.current_thread()]


def _apply_requests() -> None:
    compat.rewrite_in_process(_requests[-1].rewrite if _requests else None)
    own = _own_requests()
    if any(request.is_block for request in own):
        compat.rewrite_in_thread(own[-1].rewrite)
    else:
        compat.follow_process()
