"""Every op on the edge values of every dtype, and the means to compare two sets of results."""

import functools

import ml_dtypes
import numpy as np

from benchmarks.op_calls import Batch, Call, true_value, ulp, ulp_errors
from emulator import run_code
from jaxfuse.ir import dtypes
from jaxfuse.ir.dtypes import BOOL, C_TYPES, F64, I32, bits_dtype, is_narrow, kind
from jaxfuse.ir.numpy_exact import make_complex
from jaxfuse.ir.ops import OPS

DTYPES = list(C_TYPES)
SIZE = 4096
PREDICATES = {"eq", "ne", "lt", "le", "gt", "ge", "is_finite"}


def edge_values(dtype):
    """At most 60 values, so that all their pairs fit into SIZE."""
    match kind(dtype):
        case "bool":
            return np.array([False, True])
        case "signed" | "unsigned":
            info = np.iinfo(dtype)
            sizes = [1, 2, 3, 7, 9, 20, 100, 127, 255, 465, 65520, info.max // 3, 2**24 + 1]
            sizes += [info.bits - 1, info.bits, info.bits + 1, info.max, info.min, 2**32]
            values = [0, *sizes, *(-size for size in sizes)]
            return np.array([v % 2**info.bits for v in values], bits_dtype(dtype)).view(dtype)
        case "float":
            info = ml_dtypes.finfo(dtype)
            sizes = [0, info.smallest_subnormal, info.smallest_normal, info.max, np.inf, 1e-20]
            sizes += [1e-3, 0.1, 0.5, 1 - float(info.epsneg), 1, 1 + float(info.eps), 1.5, 2, 2.5]
            sizes += [3, 41, 88.5, 100, 255.5, 464, 465, 61440, 65520, 2e5, 2**31, 2**32, 2.0**63]
            values = np.array([float(size) for size in sizes])
            with np.errstate(all="ignore"):
                return np.concatenate([values, -values, [np.nan]]).astype(dtype)
        case "complex":
            parts = np.array([0.0, -0.0, 1, -2.5, np.inf, np.nan], part_dtype(dtype))
            info = np.finfo(dtype)
            extremes = [info.max / 4 * (1 - 1j), info.tiny * (8 + 5j), 1e30 + 1e-30j, -np.inf + 2j]
            extremes += [0.6 + 0.8j, 1 + 1e-5j, 89 + 0.8j, -100 + 1j, 1 - 100j, 3 + 3j]
            grid = make_complex(*np.meshgrid(parts, parts)).ravel()
            return np.concatenate([grid, np.array(extremes, dtype)])


def part_dtype(dtype):
    return np.empty(0, dtype).real.dtype


def _random(rng, dtype, size):
    if kind(dtype) == "complex":
        return (rng.normal(0, 2, size) + 1j * rng.normal(0, 2, size)).astype(dtype)
    if kind(dtype) == "float":
        return (rng.normal(size=size) * 2 ** rng.uniform(-3, 4, size)).astype(dtype)
    if dtype == BOOL:
        return rng.random(size) < 0.5
    return np.frombuffer(rng.bytes(size * dtype.itemsize), dtype)


@functools.cache
def calls(dtype):
    """Each op whose first number has `dtype`: on all pairs of edge values, then on random ones."""
    rng, edges = np.random.default_rng(0), edge_values(dtype)
    columns = np.repeat(edges, edges.size), np.tile(edges, edges.size)
    columns += (rng.permutation(columns[0]),)
    x, y, z = (np.concatenate([c, _random(rng, dtype, SIZE - c.size)]) for c in columns)
    found = []
    for op in OPS.values():
        results, operands = [dtype], (x, y, z)[: op.arity]
        if op.name == "reduce_precision":
            if kind(dtype) == "float":
                for widths in (5, 10), (8, 7), (4, 2), (2, 0), (11, 52):
                    constants = (np.full(SIZE, width, I32) for width in widths)
                    found.append(Call(op, dtype, (x, *constants)))
            continue
        if op.name == "pow":
            if kind(dtype) not in ("float", "complex"):
                continue
            found.append(Call(op, dtype, (x, rng.integers(-4, 5, SIZE, I32))))
        if dtype not in op.dtypes:
            continue
        if op.name == "convert_element_type":
            results = DTYPES
        elif op.name == "bitcast_convert_type":
            results = [d for d in DTYPES if d in op.dtypes and d.itemsize == dtype.itemsize]
        elif op.name in PREDICATES:
            results = [BOOL]
        elif op.name in ("real", "imag", "abs"):
            results = [part_dtype(dtype)]
        elif op.name in ("complex", "conj"):
            results = [np.result_type(dtype, dtypes.C64)]
        elif op.name == "select":
            operands = _random(rng, BOOL, SIZE), x, y
        found += [Call(op, result, operands) for result in results]
    return found


def run(calls, arch=None, sanitize=False):
    """The CUDA form's values of each call."""
    batch = Batch(calls, arch)
    return batch.split(run_code(batch.code, batch.operands, batch.results, sanitize=sanitize))


def tolerance(call):
    if kind(call.operands[0].dtype) == "complex":
        return call.op.complex_tolerance
    return min(call.op.tolerance, 1) if is_narrow(call.dtype) else call.op.tolerance


def identical(got, want):
    """Equal bits, except that all NaNs are alike."""
    if kind(got.dtype) == "complex":
        return identical(got.real, want.real) & identical(got.imag, want.imag)
    same = got.view(bits_dtype(got.dtype)) == want.view(bits_dtype(want.dtype))
    with np.errstate(invalid="ignore"):
        return same | ((got != got) & (want != want))


def complex_errors(got, want):
    """In ulps of the larger part. Values that are not finite need only agree on that."""
    with np.errstate(all="ignore"):
        size = np.maximum(np.abs(want.real), np.abs(want.imag)).astype(F64)
        distance = np.abs(got.astype(dtypes.C128) - want) / ulp(size, part_dtype(got.dtype))
    both = np.isfinite(got) & np.isfinite(want)
    return np.where(both, distance, np.where(np.isfinite(got) == np.isfinite(want), 0, np.inf))


def excess(call, got):
    """Each result's distance from the NumPy form in ulps where that is too much, else 0."""
    want, limit = call.op.evaluate(call.dtype, *call.operands), tolerance(call)
    if not limit:
        return want, np.where(identical(got, want), 0, np.inf)
    if kind(call.operands[0].dtype) == "complex":
        errors = complex_errors(got, want)
    elif call.dtype == F64:  # the reference has no digits to spare, and errs as much itself
        errors, limit = ulp_errors(got, want), 2 * limit + 1
    else:
        operands = [OPS["convert_element_type"].evaluate(call.dtype, x) for x in call.operands]
        errors = ulp_errors(got, true_value(call.op, operands))
        limit += 0 if is_narrow(call.dtype) else 0.5  # the correctly rounded value's own error
    with np.errstate(all="ignore"):
        errors = errors / conditioning(call, want)
        if kind(call.dtype) == "float":
            errors[(got == 0) & (want == 0) & ~identical(got, want)] = np.inf
    return want, np.where(errors > limit, errors, 0)


def conditioning(call, want):
    """How many times the usual error is inherent in the cases where digits cancel."""
    x = call.operands[0]
    if call.op.name in ("lgamma", "digamma", "polygamma"):
        # For negative x it is a difference of larger terms, which are computed in f32 or f64.
        x = call.operands[-1].astype(F64)
        eps = float(ml_dtypes.finfo(call.dtype).eps)
        spare = call.op.tolerance * 2.0**-23 / eps if is_narrow(call.dtype) else 1
        if call.op.name == "lgamma":
            terms = np.where((x < 0) & (x > -23), 8, 0)
        else:
            is_digamma = call.op.name == "digamma" or call.operands[0] == 0
            terms = np.where((x < 0) & is_digamma, 1 + np.log1p(-x), 0)
        return np.fmax(1, terms * spare / np.abs(want.astype(F64)))
    if call.op.name == "logaddexp":
        # The logarithm has the rounding of the operands' gap, and can cancel a negative operand.
        a, b = (x.astype(F64) for x in call.operands)
        terms = (1 + np.abs(a - b)) * np.log1p(np.exp(-np.abs(a - b)))
        spare = call.op.tolerance * 2.0**-23 / float(ml_dtypes.finfo(call.dtype).eps)
        terms *= spare if is_narrow(call.dtype) else 1
        return np.fmax(1, terms / np.abs(want.astype(F64)))
    if call.op.name == "pow" and kind(call.dtype) == "complex":  # computed in f64
        spare = 2.0**-52 / float(np.finfo(call.dtype).eps)
        return np.fmax(1, spare * np.abs(call.operands[1] * np.log(x.astype(dtypes.C128))))
    return 1


def describe(call, got, want, errors):
    """One paragraph on a call with any nonzero error: how many, and the worst operands."""
    if not errors.any():
        return ""
    signature = ", ".join(array.dtype.name for array in call.operands)
    text = f"{call.op.name}({signature}) -> {call.dtype.name}: {np.count_nonzero(errors)} wrong\n"
    examples = {}
    for i in np.argsort(-errors, kind="stable")[: min(200, np.count_nonzero(errors))]:
        operands = ", ".join(str(array[i]) for array in call.operands)
        examples[operands] = f"  at {operands}: {got[i]!s}, not {want[i]!s} ({errors[i]:.3g})\n"
    return text + "".join(list(examples.values())[:4])


def failures(calls, results):
    """A report of all the calls whose results are off, so that one run shows every fault."""
    return "".join(describe(c, got, *excess(c, got)) for c, got in zip(calls, results, strict=True))
