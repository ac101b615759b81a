"""Each float function's worst error against float64, for jaxfuse and for jax.jit, on one GPU.

python -m benchmarks.ulps --out FILE.json     measure
python -m benchmarks.ulps --docs FILE.json    rewrite the table in docs/numerics.md
"""

import argparse
import json
import math
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import ml_dtypes
import numpy as np
from jax import lax

from jaxfuse import runtime
from jaxfuse.codegen.headers import included
from jaxfuse.ir.device_code import DeviceCode
from jaxfuse.ir.dtypes import BF16, C_TYPES, F16, F32, F64
from jaxfuse.ir.ops import OPS, Op

DOCS = Path(__file__).parents[1] / "docs" / "numerics.md"
DTYPES = F32, BF16, F16
FUNCTIONS = [op for op in OPS.values() if op.tolerance or op.name in ("div", "sqrt")]
_TABLE = re.compile(r"(?<=<!-- ulps:begin -->\n).*(?=<!-- ulps:end -->)", re.DOTALL)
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


def _run_kernel(batch: Batch) -> list[np.ndarray]:
    (binary,) = runtime.compile_all([batch.code], runtime.target().arch)
    launch = jax.jit(lambda *arrays: runtime.call(batch.code, binary, arrays, batch.results, {}))
    return batch.split(jax.device_get(launch(*batch.operands)))


def _run_jit(calls: Sequence[Call]) -> list[np.ndarray]:
    def apply_all(operands: list[tuple[jax.Array, ...]]) -> list[jax.Array]:
        functions = (getattr(lax, c.op.name, None) or getattr(jax.numpy, c.op.name) for c in calls)
        return [function(*arrays) for function, arrays in zip(functions, operands)]

    return jax.device_get(jax.jit(apply_all)([call.operands for call in calls]))


def measure(size: int, run: Callable[[Batch], list[np.ndarray]] = _run_kernel) -> dict[str, Any]:
    """{dtype: {function: {route: {"ulps": worst error, "at": its operands}}}}."""

    def measure_dtype(dtype: np.dtype) -> dict[str, Any]:
        calls, rows = function_calls(dtype, size), {}
        for call, ours, theirs in zip(calls, run(Batch(calls)), _run_jit(calls)):
            truth = true_value(call.op, call.operands)
            rows[call.op.name] = {
                route: _worst(ulp_errors(values, truth), call.operands)
                for route, values in (("jaxfuse", ours), ("jit", theirs))
            }
        return rows

    with ThreadPoolExecutor() as pool:
        return {dtype.name: rows for dtype, rows in zip(DTYPES, pool.map(measure_dtype, DTYPES))}


def _worst(errors: np.ndarray, operands: Sequence[np.ndarray]) -> dict[str, Any]:
    """JSON has no infinity, so a wrong NaN is recorded as null."""
    index = errors.argmax()
    ulps = float(errors[index]) if np.isfinite(errors[index]) else None
    return {"ulps": ulps, "at": [repr(float(array[index])) for array in operands]}


def table(report: dict[str, Any]) -> str:
    def cell(ulps: float | None) -> str:
        return "NaN" if ulps is None else f"{ulps:.2f}" if ulps < 1000 else f"{ulps:.0e}"

    errors = report["errors"]
    columns = [(dtype, route) for dtype in errors for route in ("jaxfuse", "jit")]
    lines = [
        f"{report['device']}, jax {report['jax']}; {report['samples']:,} inputs for float32.",
        "",
        "| function | " + " | ".join(f"{dtype} {route}" for dtype, route in columns) + " |",
        "|---|" + "--:|" * len(columns),
    ]
    for name in errors[F32.name]:
        cells = (cell(errors[dtype][name][route]["ulps"]) for dtype, route in columns)
        lines.append(f"| `{name}` | {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def with_table(page: str, report: dict[str, Any]) -> str:
    return _TABLE.sub(lambda _: table(report), page)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    mode = parser.add_mutually_exclusive_group(required=True)
    mode.add_argument("--out", type=Path, help="measure, and write this JSON file")
    mode.add_argument("--docs", type=Path, help="rewrite docs/numerics.md from this JSON file")
    options = parser.parse_args()
    if options.docs:
        DOCS.write_text(with_table(DOCS.read_text(), json.loads(options.docs.read_text())))
        return
    if jax.default_backend() != "gpu":
        parser.error("measuring needs an NVIDIA GPU, and JAX sees none")
    size = 1 << 20
    device = jax.devices()[0].device_kind
    report = {"device": device, "jax": jax.__version__, "samples": size, "errors": measure(size)}
    options.out.parent.mkdir(parents=True, exist_ok=True)
    options.out.write_text(json.dumps(report, indent=1) + "\n")
    print(table(report))


if __name__ == "__main__":
    main()
