"""`source_kernel`: a hand-written CUDA kernel as a JAX function."""

import inspect
import operator
import os
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxfuse import compat
from jaxfuse.frontend.calls.objects import can_look_inside, is_hashable
from jaxfuse.frontend.calls.snapshot import Snapshot
from jaxfuse.frontend.custom import source_primitive
from jaxfuse.frontend.custom.includes import read_source, with_headers
from jaxfuse.frontend.custom.references import as_operand
from jaxfuse.frontend.custom.source_template import SourceTemplate
from jaxfuse.ir.device_code import DeviceCode
from jaxfuse.runtime import limits

_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


def source_kernel(
    source: str | os.PathLike[str], name: str, *, reference: Callable[..., Any] | None = None
) -> "SourceKernel":
    """Makes a JAX function of the `extern "C" __global__` function `name` in `source`.

    Nothing checks that the kernel stays inside its arrays, that it writes every element of its
    results, or that it agrees with `reference`.

    Args:
        source: CUDA text, or the `Path` of a file that holds it. The kernel takes a pointer for
            each operand and then for each result, all row-major. `${NAME}` is filled from a
            call's `template`, and `${in0.rank}`, `${in0.shape[1]}`, `${out0.strides}`,
            `${out0.size}` or `${in1.type}` from its arrays.
        name: the kernel's name in `source`.
        reference: a JAX function of the operands with the same results. It runs where the
            kernel cannot, and gives derivatives and `vmap`. Its further parameters
            receive the template entries of the same name.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError(f"A kernel's name must be a C identifier, not {name!r}.")
    if reference is not None and not callable(reference):
        raise TypeError(f"reference must be a function, not a {type(reference).__name__}.")
    if isinstance(source, os.PathLike):
        path = Path(source)
        template = SourceTemplate(path.name, *with_headers(read_source(path), path.parent))
        return SourceKernel(template, name, reference)
    if not isinstance(source, str):
        raise TypeError(f"source must be CUDA text or a Path, not a {type(source).__name__}.")
    if re.fullmatch(r"[^\n;{]+\.cuh?", source):
        raise ValueError(f"A str is taken as CUDA text. To read a file, pass Path({source!r}).")
    return SourceKernel(
        SourceTemplate(f"{name}.cu", *with_headers(source, Path())), name, reference
    )


class SourceKernel:
    """What `source_kernel` returns."""

    def __init__(
        self, source: SourceTemplate, name: str, reference: Callable[..., Any] | None
    ) -> None:
        self._source = source
        self._name = name
        self._parameters = _parameters_of(reference)
        # Calls are cached by their reference. An object may lack a hash, or equal another.
        if reference is not None and (can_look_inside(reference) or not is_hashable(reference)):
            reference = partial(reference)
        self._reference = reference

    def __repr__(self) -> str:
        return f"<jaxfuse.source_kernel {self._name}>"

    def __call__(
        self,
        *arrays: ArrayLike,
        out: Any,
        grid: int | Sequence[int],
        block: int | Sequence[int],
        shared_bytes: int = 0,
        aliases: Mapping[int, int] | None = None,
        template: Mapping[str, Any] | None = None,
    ) -> Any:
        """Runs the kernel, and returns arrays in the structure of `out`.

        Args:
            arrays: the operands.
            out: a `jax.ShapeDtypeStruct` for each result, alone or in a pytree.
            grid: blocks along x, or along up to three axes.
            block: threads of a block along x, or along up to three axes.
            shared_bytes: dynamic shared memory of a block.
            aliases: operand index to result index. The result starts with the operand's values,
                and both pointers are the same. XLA copies an operand that is still needed.
            template: a bool, int, float, dtype or piece of CUDA text for each placeholder.
        """
        operands = [
            as_operand(x, f"Operand {n} of kernel {self._name}") for n, x in enumerate(arrays)
        ]
        leaves, structure = jax.tree.flatten(out)
        if not leaves:
            raise ValueError(f"Kernel {self._name}: `out` must describe at least one result.")
        inputs = [self._array_type(operand) for operand in operands]
        results = tuple(self._array_type(leaf) for leaf in leaves)
        values = self._mapping("template", template)
        code = DeviceCode(
            self._name,
            self._source.fill(values, inputs, results),
            self._source.headers,
            self._extent("grid", grid),
            self._extent("block", block),
            self._count("shared_bytes", shared_bytes),
        )
        pairs = self._aliases(self._mapping("aliases", aliases), inputs, results)
        if not any(result.size for result in results):  # a grid computed from them is empty too
            return jax.tree.unflatten(structure, [jnp.zeros(r.shape, r.dtype) for r in results])
        limits.check_launch(code)
        options = self._options(values, len(operands))
        key, config = Snapshot([options]).key, compat.current_config()
        call = source_primitive.SourceCall(
            code, results, pairs, self._reference, options, key, config
        )
        return jax.tree.unflatten(structure, source_primitive.run(call, operands))

    def _options(self, template: Mapping[str, Any], operands: int) -> tuple[tuple[str, Any], ...]:
        """The entries of the template that the reference has a parameter for."""
        positional = [p for p in self._parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        taken = {p.name for p in positional[:operands]}
        names = {p.name for p in self._parameters if p.kind in _NAMED}
        takes_all = any(p.kind is p.VAR_KEYWORD for p in self._parameters)
        return tuple(
            (name, value)
            for name, value in template.items()
            if name not in taken and (takes_all or name in names)
        )

    def _array_type(self, array: Any) -> jax.ShapeDtypeStruct:
        if not (hasattr(array, "shape") and hasattr(array, "dtype")):
            raise TypeError(
                f"Kernel {self._name}: `out` must hold jax.ShapeDtypeStructs, not {array!r}."
            )
        if not all(isinstance(size, int | np.integer) for size in array.shape):
            raise ValueError(f"Kernel {self._name} needs static shapes, not {array.shape}.")
        if jax.dtypes.canonicalize_dtype(array.dtype, allow_extended_dtype=True) != array.dtype:
            raise ValueError(f"Kernel {self._name}: a {array.dtype} array needs jax_enable_x64.")
        return jax.ShapeDtypeStruct(tuple(map(int, array.shape)), array.dtype)

    def _mapping(self, option: str, value: Any) -> Mapping[Any, Any]:
        if value is not None and not isinstance(value, Mapping):
            raise TypeError(f"Kernel {self._name}: {option} must be a dict, not {value!r}.")
        return value or {}

    def _count(self, option: str, value: Any) -> int:
        if not isinstance(value, int | np.integer) or isinstance(value, bool):
            raise TypeError(f"Kernel {self._name}: {option} takes static ints, not {value!r}.")
        if value < 0:
            raise ValueError(f"Kernel {self._name}: {option} cannot be negative, as {value} is.")
        return operator.index(value)

    def _extent(self, option: str, value: Any) -> tuple[int, int, int]:
        sizes = tuple(value) if isinstance(value, tuple | list) else (value,)
        if not 1 <= len(sizes) <= 3:
            raise ValueError(f"Kernel {self._name}: {option} has one to three axes, not {value}.")
        x, y, z = (self._count(option, size) for size in (*sizes, 1, 1)[:3])
        return x, y, z

    def _aliases(
        self,
        aliases: Mapping[int, int],
        operands: Sequence[jax.ShapeDtypeStruct],
        results: Sequence[jax.ShapeDtypeStruct],
    ) -> tuple[tuple[int, int], ...]:
        pairs = [(self._count("aliases", i), self._count("aliases", j)) for i, j in aliases.items()]
        for operand, result in pairs:
            where = f"Kernel {self._name}: alias {operand}: {result}"
            if operand >= len(operands) or result >= len(results):
                raise ValueError(
                    f"{where} is out of range for {len(operands)} operand(s) "
                    f"and {len(results)} result(s)."
                )
            if operands[operand] != results[result]:
                raise ValueError(
                    f"{where} joins arrays of different types, "
                    f"{operands[operand]} and {results[result]}."
                )
        if len(set(aliases.values())) < len(pairs):
            raise ValueError(f"Kernel {self._name}: two operands alias one result in {aliases}.")
        return tuple(sorted(pairs))


def _parameters_of(reference: Callable[..., Any] | None) -> list[inspect.Parameter]:
    try:
        return [] if reference is None else list(inspect.signature(reference).parameters.values())
    except ValueError:  # a built-in with no signature
        return []
