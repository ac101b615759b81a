"""The parts of a jaxpr, and what kind an equation is."""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any, TypeAlias, TypeVar

import jax
import jaxlib.version
from jax._src.sharding_impls import UnspecifiedValue
from jax._src.util import weakref_lru_cache
from jax.extend import core

Jaxpr: TypeAlias = Any  # open or closed, which are one class from jax 0.11
Function = TypeVar("Function", bound=Callable[..., Any])

BEFORE_0_11 = jax.__version_info__ < (0, 11)

# Whether a scan saves once, and not in each step, a residual computed from its constants alone.
SCAN_HOISTS_RESIDUALS = jax.__version_info__ < (0, 12, 2)

# Whether XLA computes `(x * 0.1) * 3` as `x * (0.1 * 3)`.
XLA_JOINS_FACTORS = jax.__version_info__ < (0, 12)

# Whether the FFI's record stage is the one that the launcher knows. It changes with each release,
# and from 0.12 takes kernels only from a registry whose header jaxlib does not ship.
HAS_RECORD_STAGE = jaxlib.version.__version_info__ == (0, 11, 2)

DropVar = core.DropVar
abstractify = jax.api_util.shaped_abstractify


def cache_while_alive(function: Function) -> Function:
    """Caches by arguments and JAX's configuration, for as long as the first argument lives."""
    cached: Any = weakref_lru_cache(function)
    return cached


def open_jaxpr(jaxpr: Jaxpr) -> tuple[Jaxpr, list[Any]]:
    """The equations of a closed or open jaxpr, and the values of its `constvars`."""
    return getattr(jaxpr, "jaxpr", jaxpr), list(getattr(jaxpr, "consts", ()))


def scan_counts(params: dict[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are the carry."""
    if BEFORE_0_11:
        return params["num_consts"], params["num_carry"]
    consts, carry, _ = params["ft_in"].unpack()
    return len(consts), len(carry)


def primitive_name(eqn: Any) -> str:
    """The name of an equation's primitive, also where jax 0.12 wraps it for a backward pass."""
    return str(getattr(eqn.primitive, "prim", eqn.primitive).name)


def is_foreign(eqn: Any) -> bool:
    """Whether its primitive is neither JAX's nor jaxfuse's, whatever it is called."""
    return getattr(eqn.primitive, "prim", eqn.primitive) not in _own_primitives()


@cache
def _own_primitives() -> frozenset[Any]:
    modules = [m for name, m in list(sys.modules.items()) if name.startswith(("jax.", "jaxfuse."))]
    items = (item for module in modules for item in list(vars(module).values()))
    return frozenset(item for item in items if issubclass(type(item), core.Primitive))


def is_plain_jit(eqn: Any) -> bool:
    """Whether an equation is a `jit` that says nothing about shardings, layouts or the compiler."""
    params = eqn.params
    return (
        primitive_name(eqn) == "jit"
        and all(isinstance(s, UnspecifiedValue) for s in params["in_shardings"])
        and all(isinstance(s, UnspecifiedValue) for s in params["out_shardings"])
        and all(layout is None for layout in (*params["in_layouts"], *params["out_layouts"]))
        and not params["compiler_options_kvs"]
    )


def is_offloaded(eqn: Any) -> bool:
    """Whether an equation is under `compute_on`, which from jax 0.12 is a call of its own."""
    return getattr(eqn.ctx, "compute_type", None) is not None


def key_impl_name(dtype: Any) -> str | None:
    """The generator behind a key dtype, such as "threefry2x32"; None for any other dtype."""
    return dtype._impl.name if jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key) else None
