"""Applies ops to flat arrays in one kernel, and measures their errors in ulps."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import ml_dtypes
import numpy as np

from jaxfuse.codegen.headers import included
from jaxfuse.ir.device_code import DeviceCode
from jaxfuse.ir.dtypes import C_TYPES, F64
from jaxfuse.ir.ops import OPS, Op

FUNCTIONS = [op for op in OPS.values() if op.tolerance or op.name in ("div", "sqrt")]
_BLOCK = 128


class Call(NamedTuple):
    """One op applied to flat arrays. `form` stands in for its CUDA template."""

    op: Op
    dtype: np.dtype
    operands: tuple[np.ndarray, ...]
    form: str | None = None


class Batch:
    """Many calls as one kernel. All their operands have the same length."""

    def __init__(self, calls: Sequence[Call], arch: int | None = None) -> None:
        """`arch`, such as 750, selects the code paths of an older GPU."""
        self.calls = calls
        arrays = {id(array): array for call in calls for array in call.operands}
        names = {key: f"in{index}" for index, key in enumerate(arrays)}
        self.operands = list(arrays.values())
        (size,) = {array.size for array in self.operands}

        # The results of one dtype are the rows of one array.
        heights: dict[np.dtype, int] = {}
        self._rows, statements = [], []
        for call in calls:
            row = heights.get(call.dtype, 0)
            heights[call.dtype] = row + 1
            result = list(heights).index(call.dtype)
            self._rows.append((result, row))
            elements = [f"{names[id(array)]}[i]" for array in call.operands]
            value = (call.form or call.op.cuda).format(*elements, T=C_TYPES[call.dtype], ok="ok")
            statements.append(f"  out{result}[{row * size} + i] = {value};")
        self.results = [jax.ShapeDtypeStruct((rows, size), d) for d, rows in heights.items()]

        parameters = [f"const {C_TYPES[a.dtype]}* {names[key]}" for key, a in arrays.items()]
        parameters += [f"{C_TYPES[dtype]}* out{index}" for index, dtype in enumerate(heights)]
        lines = [
            *([f"#define JF_ARCH {arch}"] if arch else []),
            *(f'#include "{header}"' for header in sorted({call.op.header for call in calls})),
            f'extern "C" __global__ void ops({", ".join(parameters)}) {{',
            f"  const int i = blockIdx.x * {_BLOCK} + threadIdx.x;",
            f"  if (i >= {size}) return;",
            *statements,
            "}\n",
        ]
        source = "\n".join(lines)
        grid = math.ceil(size / _BLOCK), 1, 1
        self.code = DeviceCode("ops", source, included(source), grid, (_BLOCK, 1, 1))

    def split(self, results: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Each call's values, out of the kernel's results."""
        return [results[result][row] for result, row in self._rows]


def ulp(size: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The spacing of `dtype` at the given magnitudes."""
    info = ml_dtypes.finfo(dtype)
    _, exponent = np.frexp(np.fmin(np.fmax(size, float(info.smallest_normal)), float(info.max)))
    return np.ldexp(1.0, exponent - 1 - info.nmant)


def ulp_errors(got: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """How far real floats lie from their float64 values, and infinity for a wrong NaN."""
    largest = np.float64(ml_dtypes.finfo(got.dtype).max)
    with np.errstate(all="ignore"):
        # An overflowed value counts as the step after the largest finite one.
        limit = largest + ulp(largest, got.dtype)
        wide = got.astype(F64)
        error = np.abs(np.clip(wide, -limit, limit) - np.clip(truth, -limit, limit))
        error = np.nan_to_num(error / ulp(np.abs(truth), got.dtype), nan=np.inf, posinf=np.inf)
        rounded = truth.astype(got.dtype).astype(F64)
    return np.where((wide == truth) | (np.isnan(wide) & np.isnan(rounded)), 0, error)


def true_value(op: Op, operands: Sequence[np.ndarray]) -> np.ndarray:
    with np.errstate(invalid="ignore"):  # signalling NaNs
        return op.evaluate(F64, *(array.astype(F64) for array in operands))


def samples(dtype: np.dtype, size: int) -> np.ndarray:
    """Every value of a 16-bit dtype, or `size` floats: of any bits, of usual sizes, and near 1."""
    if dtype.itemsize == 2:
        return np.arange(1 << 16, dtype=np.uint16).view(dtype)
    rng, part = np.random.default_rng(0), size // 4
    near_one = rng.choice([-1, 1], part) * (
        1 + rng.normal(size=part) * 2 ** rng.uniform(-24, 0, part)
    )
    usual = rng.normal(size=part) * 2 ** rng.uniform(-8, 8, part)
    values = np.concatenate([near_one, usual, rng.uniform(-4, 4, part)]).astype(dtype)
    return np.concatenate([values, np.frombuffer(rng.bytes(part * dtype.itemsize), dtype)])


def function_calls(dtype: np.dtype, size: int) -> list[Call]:
    x = samples(dtype, size)
    y = np.random.default_rng(1).permutation(x)
    return [Call(op, dtype, (x, y)[: op.arity]) for op in FUNCTIONS]
