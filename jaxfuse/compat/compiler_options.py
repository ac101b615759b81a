"""Lets a lowering rule suggest an option for XLA, which only `jax.jit` itself can otherwise give.

The suggestion is an attribute of the module, so it reaches no other program.
"""

import inspect
import os
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from jax._src import compiler
from jax.extend.mlir import ir

_PREFIX = "jaxfuse."


def suggest_option(ctx: Any, name: str, value: int) -> None:
    """The user's `compiler_options` and `XLA_FLAGS` come first."""
    if name not in os.environ.get("XLA_FLAGS", ""):
        _install_hook()
        attribute = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), value)  # type: ignore[attr-defined]
        ctx.module_context.module.operation.attributes[_PREFIX + name] = attribute


@cache
def _install_hook() -> None:
    vars(compiler)["compile_or_get_cached"] = partial(_compile, compiler.compile_or_get_cached)


def _compile(compile_: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    by_name = inspect.signature(compile_).bind(*args, **kwargs).arguments
    attributes, options = by_name["computation"].operation.attributes, by_name["compile_options"]
    named = (attributes[number] for number in range(len(attributes)))
    own = {x.name.removeprefix(_PREFIX): x.attr.value for x in named if x.name.startswith(_PREFIX)}
    if own:
        options.env_option_overrides = [*(own | dict(options.env_option_overrides)).items()]
    return compile_(*args, **kwargs)
