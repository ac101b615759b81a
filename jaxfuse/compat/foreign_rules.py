"""What the lowering and batching rules of someone else's primitive say about it."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax._src.core import no_axis_name
from jax._src.interpreters.batching import AxisData, batch_jaxpr, broadcast_batcher
from jax._src.interpreters.mlir import _lowerings, _platform_specific_lowerings
from jax._src.random import core as random_core
from jax.extend.core.primitives import random_gamma_p
from jax.interpreters import batching, mlir

from jaxfuse.compat.building import rebind, trace_in_place_of

_LOWER_FUN = mlir.lower_fun(abs).__code__


def lowered_function(eqn: Any, platform: str) -> Callable[..., list[Any]] | None:
    """The JAX function of its operands that an equation lowers through, if there is one."""
    primitive, avals = eqn.primitive, [atom.aval for atom in eqn.invars]
    if primitive is random_gamma_p and not any(avals[1].sharding.spec):
        return partial(_gamma_draws, eqn.params["log_space"])
    entry = _platform_specific_lowerings[platform].get(primitive)
    rule = getattr(entry or _lowerings.get(primitive), "rule", None)
    if getattr(rule, "__code__", None) is _LOWER_FUN:
        closure = inspect.getclosurevars(rule).nonlocals  # type: ignore[arg-type]
        function = partial(closure["fun"], **eqn.params)
        return function if closure["multiple_results"] else lambda *args: [function(*args)]
    if primitive.name == "call_hi_primitive":  # from jax 0.12, `searchsorted` for one
        return partial(primitive.to_lojax, **eqn.params)
    if decomposition := vars(random_core).get(f"_{primitive.name}_decomp"):
        # From jax 0.12, the rules of gamma and poisson pick their function by the types.
        params = {name: value for name, value in eqn.params.items() if name != "out_sharding"}
        sample = decomposition(*avals, eqn.outvars[0].aval, **params)
        return lambda key, parameter: [sample(jax.random.key_data(key), parameter)]
    return None


def _gamma_draws(log_space: bool, key: Any, shapes: Any) -> list[Any]:
    """JAX's own function flattens all keys and draws into one dimension, which hides the lanes."""
    if key.ndim:
        return list(jax.vmap(partial(_gamma_draws, log_space))(key, shapes))
    draw = partial(random_core._gamma_one, log_space=log_space)
    for _ in shapes.shape:
        draw = jax.vmap(draw)
    return [draw(jax.random.split(key, shapes.size).reshape(shapes.shape), shapes)]


def is_elementwise(primitive: Any) -> bool:
    """Whether its batching rule says that each element of the result stands alone."""
    rule = batching.fancy_primitive_batchers.get(primitive)
    return getattr(rule, "func", None) is broadcast_batcher


def ignores_vmap(eqn: Any) -> bool:
    """Whether an equation of one operand has one result for all lanes of a `vmap`."""
    if eqn.primitive not in batching.fancy_primitive_batchers:
        return False
    alone = trace_in_place_of(eqn, lambda x: rebind(eqn, [x]), [eqn.invars[0].aval])
    axis = AxisData(no_axis_name, 2, None, None)
    return not any(batch_jaxpr(alone, axis, [True], False)[1])
