"""JAX's options: reading those in force, and setting them for one thread."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeAlias

import jax
from jax._src.config import NumpyDtypePromotion, trace_context_names

Config: TypeAlias = tuple[tuple[str, Any], ...]
"""Values of some of JAX's options, by name."""

_OPTIONS: dict[str, Any] = jax.config._value_holders

# These say where and when a trace runs, and not what it computes.
_PLACEMENT = (
    "check_vma", "eager_constant_folding", "jax_default_device", "jax_disable_jit",
    "jax_no_execution",
)  # fmt: skip
_TRACE_OPTIONS = tuple(
    name for name in trace_context_names() if name in _OPTIONS and name not in _PLACEMENT
)
STAGED: Config = (("eager_constant_folding", False),)
# Options by which users make their own code stricter or more exact, at their defaults.
_DEFAULTS: Config = (
    *STAGED,
    ("jax_allow_f16_reductions", True),
    ("jax_auto_pcast", True),
    ("jax_check_static_indices", False),
    ("jax_debug_key_reuse", False),
    ("jax_default_matmul_precision", None),
    ("jax_disable_jit", False),
    ("jax_error_checking_behavior_divide", "ignore"),
    ("jax_error_checking_behavior_nan", "ignore"),
    ("jax_error_checking_behavior_oob", "ignore"),
    ("jax_numpy_dtype_promotion", NumpyDtypePromotion.STANDARD),
    ("jax_numpy_rank_promotion", "allow"),
)


def current_config() -> Config:
    """All that a trace made now would depend on, for a user's function that is traced later."""
    return tuple((name, _OPTIONS[name].value) for name in _TRACE_OPTIONS)


@contextmanager
def configured(values: Config) -> Iterator[None]:
    """Gives options these values in this thread."""
    before = [(_OPTIONS[name], _OPTIONS[name].swap_local(value)) for name, value in values]
    try:
        yield
    finally:
        for option, value in reversed(before):
            option.set_local(value)


def own_config(*, x64: bool = True) -> AbstractContextManager[None]:
    """The context for tracing jaxfuse's own code, which no setting of the user's may change.

    With `x64` no dtype is narrowed, but the code must name each one, or it gets a wide default.
    """
    return configured((*_DEFAULTS, ("jax_enable_x64", x64)))


def stage_constants() -> AbstractContextManager[None]:
    """A context that stages operations on constants, even under `ensure_compile_time_eval`."""
    return configured(STAGED)


def flag(name: str) -> bool:
    """A flag of `jax.config`, whose types declare none before jax 0.11."""
    return bool(getattr(jax.config, name))


def jit_disabled() -> bool:
    """Whether `jax.disable_jit` is in force."""
    return flag("jax_disable_jit")
