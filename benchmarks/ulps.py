"""Each float function's worst error against float64, for jaxfuse and for jax.jit, on one GPU.

python -m benchmarks.ulps --out FILE.json     measure
python -m benchmarks.ulps --docs FILE.json    rewrite the table in docs/numerics.md
"""

import argparse
import json
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import lax

from benchmarks.op_calls import Batch, Call, function_calls, true_value, ulp_errors
from jaxfuse import runtime
from jaxfuse.ir.dtypes import BF16, F16, F32

DOCS = Path(__file__).parents[1] / "docs" / "numerics.md"
DTYPES = F32, BF16, F16
_TABLE = re.compile(r"(?<=<!-- ulps:begin -->\n).*(?=<!-- ulps:end -->)", re.DOTALL)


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
