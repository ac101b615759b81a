"""One call of a user's function, compiled twice: with jaxfuse, and with no trace of it."""

import functools
import re
from collections.abc import Callable
from dataclasses import astuple
from typing import Any

import jax
import numpy as np

from jaxfuse import compat
from jaxfuse.compat import Jaxpr
from jaxfuse.frontend import jaxprs, surprises
from jaxfuse.frontend.custom.source_primitive import with_references
from jaxfuse.frontend.fuse import as_method, fuse, static_arguments, unfused, without_own_jit
from jaxfuse.frontend.primitive import fuse_p

Function = Callable[..., Any]

# Else XLA may skip roundings to 16 bits that the program asks for, and that jaxfuse performs.
AS_WRITTEN = {"xla_allow_excess_precision": False}

_KERNEL_OR_CALLBACK = re.compile(r'custom_call_target="(?:jaxfuse|\w*python\w*callback)')


class Comparison:
    """Both programs take `arrays`, the arrays of the call, and return a dict of arrays by name:
    the result, and the new values of whatever the function changes in its arguments.

    `fun` may be fused, or call fused functions, and is otherwise fused here. Neither program
    donates or changes an argument. `transform` gets such a function and the arrays by name.
    """

    def __init__(
        self,
        fun: Function,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        transform: Callable[[Function, dict[str, Any]], Function] = lambda f, _: f,
        plain_options: dict[str, Any] | None = None,
    ) -> None:
        if not callable(fun):
            raise TypeError(
                f"Expected a function and then its arguments, not {type(fun).__name__}."
            )
        inputs: dict[str, Any] = {"args": args, "kwargs": kwargs}
        # The object of a method, or a callable module, holds arrays like any other argument.
        if method := as_method(fun):
            fun, inputs["self"] = method
        elif jax.tree_util.is_tree_node(type(fun)):
            fun, inputs["self"] = type(fun).__call__, fun
        named = _named_arrays(inputs)
        self.arrays = [jax.numpy.asarray(array) for array in named.values()]
        on_arrays = _OnArrays(inputs)

        def trace(function: Function) -> tuple[Jaxpr, Any]:
            whole = transform(functools.partial(on_arrays, function), dict(zip(named, self.arrays)))
            return jax.make_jaxpr(whole, return_shape=True)(*self.arrays)

        def compile_(jaxpr: Jaxpr, shapes: Any, options: dict[str, Any] | None = None) -> Any:
            def run(*arrays: Any) -> Any:
                outputs = compat.eval_jaxpr(*compat.open_jaxpr(jaxpr), *arrays)
                return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

            with compat.no_rewrite(), surprises.numpy_is_meant():
                return jax.jit(run).lower(*self.arrays).compile(options)

        plain, shapes = trace(unfused(fun))
        given = plain if unfused(fun) is fun else trace(without_own_jit(fun))[0]
        fused = jaxprs.edit_equations(given, fuse_p, _without_donation)
        if fused is given:  # it holds no fused call
            positions, names = astuple(static_arguments(fun))
            fused = trace(fuse(fun, static_argnums=positions, static_argnames=names))[0]
        self.jaxpr, self.fused = fused, compile_(fused, shapes)
        plain = with_references(jaxprs.edit_equations(plain, fuse_p, _as_plain_call))
        self.plain = compile_(plain, shapes, plain_options)

    @functools.cached_property
    def kernels(self) -> int:
        """The kernels that really run: none where jaxfuse is disabled or falls back to XLA."""
        texts = self.fused.as_text(), self.plain.as_text()
        fused, plain = (len(_KERNEL_OR_CALLBACK.findall(text)) for text in texts)
        return fused - plain


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | jax.Ref | np.ndarray | np.generic)


def _is_ref(leaf: Any) -> bool:
    return isinstance(leaf, jax.Ref)


def _named_arrays(trees: dict[str, Any]) -> dict[str, Any]:
    return {
        root + jax.tree_util.keystr(path): leaf[...] if _is_ref(leaf) else leaf
        for root in sorted(trees)
        for path, leaf in jax.tree.leaves_with_path(trees[root])
        if _is_array(leaf)
    }


class _OnArrays:
    """Calls functions on copies of `inputs` that hold other arrays."""

    def __init__(self, inputs: dict[str, Any]) -> None:
        self._leaves, self._treedef = jax.tree.flatten(inputs)
        # The first function decides, since `fuse` also hands back what it was donated.
        self._changed: list[str] | None = None
        if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in self._leaves):
            raise TypeError("The function is run, so it needs arrays and not ShapeDtypeStructs.")

    def __call__(self, fun: Function, *arrays: Any) -> dict[str, Any]:
        supply = iter(arrays)

        def fill(leaf: Any) -> Any:
            if _is_ref(leaf):
                return jax.new_ref(next(supply))
            return next(supply) if _is_array(leaf) else leaf

        own = jax.tree.unflatten(self._treedef, map(fill, self._leaves))
        before = _named_arrays(own)
        owner = [own["self"]] if "self" in own else []
        output = fun(*owner, *own["args"], **own["kwargs"])
        # `fuse` returns a Python number as an array, and the plain function must agree.
        output = jax.tree.map(
            lambda x: jax.numpy.asarray(x) if type(x) in (int, float, complex) else x, output
        )
        after = _named_arrays(own)
        if self._changed is None:
            self._changed = [name for name in after if after[name] is not before.get(name)]
        changes = {f"{name} after the call": after[name] for name in self._changed}
        return _named_arrays({"output": output}) | changes


def _without_donation(eqn: Any) -> Any:
    body = jaxprs.without_donation(eqn.params["call_jaxpr"])
    return eqn.replace(params=eqn.params | {"call_jaxpr": body})


def _as_plain_call(eqn: Any) -> Any:
    return jaxprs.as_call(eqn, eqn.params["call_jaxpr"])
