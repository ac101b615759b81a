"""The CUDA forms against the NumPy forms: on the GPU if there is one, and else emulated."""

import numpy as np
import pytest

from benchmarks.op_calls import Batch, Call, function_calls, samples
from common import slow
from jaxfuse import runtime
from jaxfuse.ir.dtypes import BF16, BOOL, C64, E4M3, E5M2, F16, F32, F64, U32, is_narrow, of_kind
from jaxfuse.ir.numpy_exact import make_complex
from jaxfuse.ir.ops import OPS
from ops import cases

CONVERT = OPS["convert_element_type"]
NARROW = [dtype for dtype in cases.DTYPES if is_narrow(dtype)]
# The ops that each architecture does its own way.
BY_ARCHITECTURE = {"add", "sub", "mul", "max", "min", "eq", "lt", "le", "tanh", CONVERT.name}


def check(calls, **options):
    if report := cases.failures(calls, cases.run(calls, **options)):
        pytest.fail(report, pytrace=False)


def edge_calls(*kinds):
    return [call for d in cases.DTYPES if d in of_kind(*kinds) for call in cases.calls(d)]


def architecture_calls():
    return [call for call in edge_calls("float") if call.op.name in BY_ARCHITECTURE]


@pytest.mark.parametrize("kind", ["bool", "signed", "unsigned", "float", "complex"])
def test_edge_values(kind):
    check(edge_calls(kind))


def test_every_op_is_covered():
    assert {call.op for d in cases.DTYPES for call in cases.calls(d)} == set(OPS.values())


def test_no_undefined_behaviour():
    with_bit_tricks = {"nextafter", "reduce_precision", "log1p", "sin", "div", "abs", CONVERT.name}
    floats = [call for call in cases.calls(F32) if call.op.name in with_bit_tricks]
    check([*edge_calls("signed"), *cases.calls(np.dtype(np.uint16)), *floats], sanitize=True)


@pytest.mark.parametrize("arch", [700, 750, 800])
def test_paths_of_older_architectures(arch):
    check(architecture_calls(), arch=arch)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_all_inputs_of_16_bits(dtype):
    x = samples(dtype, 1 << 16)
    y = np.random.default_rng(0).permutation(x)
    check(
        [
            call._replace(operands=(x, y)[: call.op.arity])
            for call in cases.calls(dtype)
            if call.op.arity < 3
        ]
    )


def test_float32_functions_keep_their_tolerance():
    check(function_calls(F32, 1 << 16))


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_integer_orders_of_polygamma_and_zeta(dtype):
    x = samples(F32, 1 << 14)
    x = x[np.isfinite(x) & ((x > 0) | (dtype == F32))].astype(dtype)
    order = np.random.default_rng(0).integers(0, 5, x.size).astype(dtype)
    check([Call(OPS[name], dtype, (order, x)) for name in ("polygamma", "zeta")])


@pytest.mark.parametrize("arch", [750, None])
def test_narrowing_rounds_at_every_tie(arch):
    """Each tie between neighbours of the target, and the floats on either side of it."""
    size, calls = 3 << 15, []
    for target in NARROW:
        codes = np.arange(1 << (8 * target.itemsize - 1)).astype(f"u{target.itemsize}")
        with np.errstate(invalid="ignore"):
            values = codes.view(target).astype(F64)
        values = values[np.isfinite(values)]
        ties = values + np.diff(values, append=2 * values[-1] - values[-2]) / 2
        for source in (F32, F64) if target in (E4M3, E5M2) else (F32,):
            tie = ties.astype(source)
            x = np.resize(
                np.concatenate([np.nextafter(tie, 0), tie, np.nextafter(tie, np.inf)]), size
            )
            x[np.random.default_rng(0).random(size) < 0.5] *= -1
            calls.append(Call(CONVERT, target, (x,)))
    check(calls, arch=arch)


def test_narrow_quotients_round_correctly():
    """All fp8 pairs, and all bf16 significands with normal and with subnormal quotients."""
    high, low = np.divmod(np.arange(1 << 16, dtype=np.uint16), 256)
    pairs = [(high.astype(np.uint8).view(d), low.astype(np.uint8).view(d)) for d in (E4M3, E5M2)]
    for a, b in (0x3F80, 0x3F80), (0, 0x3F80), (0, 0x4080), (0x80, 0x4180), (0x3F00, 0x7E80):
        pairs.append(((a + high).view(BF16), (b + low).view(BF16)))
    check([Call(OPS["div"], a.dtype, (a, b)) for a, b in pairs])


# ---- fast paths ----

QUICK_SIZE = 1 << 16


def near_ties(rng):
    """Quotients as close to a rounding tie as 24-bit operands can make them."""
    b = rng.integers(1 << 23, 1 << 24, QUICK_SIZE) | 1
    b[:64] = (1 << 24) - 1 - 2 * (np.arange(64) // 8)  # the hardest reciprocals
    inverse = b.copy()
    for _ in range(4):
        inverse = inverse * (2 - b * inverse) % (1 << 25)
    tie = inverse * rng.choice([-3, -1, 1, 3], QUICK_SIZE) % (1 << 25)  # tie * b = +-1 or +-3
    return ((tie * b + 3) >> 25).astype(F32), b.astype(F32)


def fast_cases():
    """(op name, operands, whether all of them must stay on the fast path)."""
    rng = np.random.default_rng(0)

    def any_bits():
        return np.frombuffer(rng.bytes(4 * QUICK_SIZE), F32)

    def usual():
        return (rng.normal(size=QUICK_SIZE) * 2 ** rng.uniform(-20, 12, QUICK_SIZE)).astype(F32)

    def with_zeros():
        return usual() * (rng.random(QUICK_SIZE) < 0.7)

    def scaled(x, low, high):
        with np.errstate(all="ignore"):
            return np.ldexp(x, rng.integers(low, high, QUICK_SIZE))

    a, b = near_ties(rng)
    pairs = [np.resize(x, QUICK_SIZE) for x in np.meshgrid(*[cases.edge_values(F32)] * 2)]
    squared_ties = ((rng.integers(1 << 23, 1 << 24, QUICK_SIZE) + 0.5) ** 2).astype(F32)
    yield "div", (with_zeros(), usual()), True
    yield "div", (np.exp(rng.uniform(-69, 0, QUICK_SIZE)).astype(F32), 1 + np.abs(usual())), True
    yield "div", (a, b), True
    yield "div", (scaled(a, -135, -115), scaled(b, -40, 10)), False
    yield "div", (scaled(a, -150, 105), scaled(b, -150, 105)), False
    yield "div", (any_bits(), any_bits()), False
    yield "div", pairs, False
    yield "div", (make_complex(usual(), usual()), make_complex(usual(), with_zeros())), True
    yield "div", [make_complex(any_bits(), any_bits()) for _ in range(2)], False
    yield (
        "div",
        [np.resize(z, QUICK_SIZE) for z in np.meshgrid(*[cases.edge_values(C64)] * 2)],
        False,
    )
    yield (
        "sqrt",
        (np.where(rng.random(QUICK_SIZE) < 0.1, F32.type(-0.0), np.abs(with_zeros())),),
        True,
    )
    yield "sqrt", (scaled(squared_ties, -180, 80),), False
    yield (
        "sqrt",
        ((0x3F800000 - QUICK_SIZE // 2 + np.arange(QUICK_SIZE)).astype(U32).view(F32),),
        True,
    )
    for name in "sqrt", "sin", "cos", "digamma":
        yield name, (any_bits(),), False
        yield name, pairs[:1], False
    for name in "sin", "cos":
        yield name, (with_zeros(),), True
        yield name, ((np.arange(QUICK_SIZE) * np.pi / 2).astype(F32),), True
    yield "digamma", (np.abs(with_zeros()),), True
    for name in "sin", "cos", "digamma":
        yield name, (samples(BF16, QUICK_SIZE),), False
        yield name, (samples(F16, QUICK_SIZE),), False


def fast_calls(op, operands):
    """The plain form, the fast path, and whether that left `ok` true."""
    dtype = operands[0].dtype
    return [
        Call(op, dtype, operands),
        Call(op, dtype, operands, f"[&] {{{{ bool ok = true; return {op.fast_path}; }}}}()"),
        Call(op, BOOL, operands, f"[&] {{{{ bool ok = true; {op.fast_path}; return ok; }}}}()"),
    ]


def test_fast_paths_give_the_same_bits():
    table = [(fast_calls(OPS[name], tuple(x)), usual) for name, x, usual in fast_cases()]
    covered = {(calls[0].op, calls[0].dtype) for calls, _ in table}
    assert covered == {(op, dtype) for op in OPS.values() for dtype in op.fast_dtypes}

    results, report = cases.run([call for calls, _ in table for call in calls]), ""
    for index, ((call, *_), usual) in enumerate(table):
        plain, fast, ok = results[3 * index : 3 * index + 3]
        report += cases.failures([call], [plain])
        if text := cases.describe(call, fast, plain, 1.0 * (ok & ~cases.identical(fast, plain))):
            report += f"fast {text}"
        if text := cases.describe(call, ok, ~ok, 1.0 * (usual & ~ok)):
            report += f"left the fast path: {text}"
    if report:
        pytest.fail(report, pytrace=False)


# ---- NVRTC ----


@pytest.mark.parametrize("arch", [75, slow(80), 90])
def test_nvrtc_compiles(arch):
    """Every form for the newest architecture, and those that differ for the others."""
    if arch < 90:
        calls = [call for call in architecture_calls() if call.dtype in (*NARROW, F32, BOOL)]
    else:
        calls = [call for dtype in cases.DTYPES for call in cases.calls(dtype)]
    (binary,) = runtime.compile_all([Batch(calls).code], arch)
    assert binary.cubin.startswith(b"\x7fELF")
