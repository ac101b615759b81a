"""Where an equation comes from: the line that wrote it, and the `vmap`s around it."""

import inspect
import os
import re
import sys
from collections.abc import Iterator
from typing import Any

import jax
from jax._src.source_info_util import is_user_filename, user_frames
from jax.extend import source_info_util

from jaxfuse.compat.reading import Jaxpr, cache_while_alive, open_jaxpr

_INSTALLED = re.compile(r".*[/\\](?:site|dist)-packages[/\\]")  # what is under it is a library
_JAX = os.path.dirname(jax.__file__) + os.sep
_ONE_PRIMITIVE = "jax._src.dispatch"  # which jits each primitive that is bound outside a trace
_CONTROL_FLOW = os.path.join("jax", "_src", "lax", "control_flow", "")
(_VMAP,) = source_info_util.NameStack().transform("vmap").stack

# So that an equation's line is the user's, and never one of ours.
source_info_util.register_exclusion(os.path.dirname(os.path.dirname(__file__)) + os.sep)


def user_line(eqn: Any) -> str:
    """Where the user wrote an equation, as `file.py:12 (function)`, or "" if that is unknown.

    For one of a library's, it is the line that called the library, and failing that the library's.
    """
    frames = user_frames(eqn.source_info.traceback)
    own = next((frame for frame in frames if not _INSTALLED.match(frame.file_name)), None)
    return _line(own, os.path.basename(own.file_name)) if own else library_line(eqn)


def library_line(eqn: Any) -> str:
    """Where an installed package other than JAX wrote an equation, or "" if none did."""
    frame = next(user_frames(eqn.source_info.traceback), None)
    root = frame and _INSTALLED.match(frame.file_name)
    return _line(frame, frame.file_name[root.end() :]) if frame and root else ""


def _line(frame: Any, file_name: str) -> str:
    return f"{file_name}:{frame.start_line} ({frame.function_name})"


def is_users_loop(eqn: Any) -> bool:
    """Whether the user's own code called `scan` or its like, and not a function that holds one."""
    called = ""
    for file_name in _files(eqn):
        if is_user_filename(file_name):
            return _CONTROL_FLOW in called and not _INSTALLED.match(file_name)
        called = called if file_name.endswith("traceback_util.py") else file_name
    return False


def called_from(eqn: Any, caller: Any) -> Any:
    """JAX ends a traceback where a jaxpr begins. If that is before the user's code, it goes on."""
    own, outer = eqn.source_info.traceback, caller.source_info.traceback
    users = filter(is_user_filename, _files(eqn))
    if outer is None or not all(map(_INSTALLED.match, users)):
        return eqn
    return eqn.replace(source_info=eqn.source_info.replace(traceback=own + outer if own else outer))


def _files(eqn: Any) -> Iterator[str]:
    """Of an equation's traceback, from the innermost frame."""
    traceback = eqn.source_info.traceback
    return (code.co_filename for code in (traceback.raw_frames()[0] if traceback else ()))


def function_name(jaxpr: Jaxpr) -> str:
    return str(open_jaxpr(jaxpr)[0].debug_info.func_name)


def function_source(jaxpr: Jaxpr) -> str:
    """The name, file and line of the function that was traced."""
    return str(open_jaxpr(jaxpr)[0].debug_info.func_src_info)


def is_jitted_by_jax(jaxpr: Jaxpr) -> bool:
    """Whether a program is one that JAX runs for an eager operation, such as `jnp.mean(x)`.

    `jax.jit(jax.nn.softmax)` is not: in its module that function is still a plain one. Nor is
    what `pmap` jits, which is a closure around the user's function.
    """
    file_name = open_jaxpr(jaxpr)[0].debug_info.func_filename or ""
    if not file_name.startswith(_JAX):
        return False
    module = "jax." + file_name.removeprefix(_JAX).removesuffix(".py").replace(os.sep, ".")
    function = getattr(sys.modules.get(module), function_name(jaxpr), None)
    return module == _ONE_PRIMITIVE or not (function is None or inspect.isfunction(function))


def vmaps_around(eqn: Any) -> int:
    """How many `vmap`s made an equation, within its own jaxpr."""
    return int(eqn.source_info.name_stack.stack.count(_VMAP))


def under_vmaps(eqn: Any, count: int) -> Any:
    """The equation, as made by so many more."""
    names = source_info_util.NameStack((_VMAP,) * count) + eqn.source_info.name_stack
    return eqn.replace(source_info=eqn.source_info.replace(name_stack=names)) if count else eqn


@cache_while_alive  # the caches of JAX go by a jaxpr's identity
def all_under_vmaps(jaxpr: Jaxpr, count: int) -> Jaxpr:
    body, _ = open_jaxpr(jaxpr)
    marked = body.replace(eqns=[under_vmaps(eqn, count) for eqn in body.eqns])
    return marked if body is jaxpr else jaxpr.replace(jaxpr=marked)
