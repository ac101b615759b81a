"""Makes docs/ops.md from the op table. To rewrite it: python tests/ops/op_docs.py"""

from pathlib import Path

from jaxfuse.ir.dtypes import of_kind
from jaxfuse.ir.ops import OPS

PAGE = Path(__file__).parents[2] / "docs" / "ops.md"

INTRODUCTION = """\
# Elementwise ops

<!-- Made from jaxfuse/ir/ops.py by `python tests/ops/op_docs.py`. -->

These are the elementwise operations that a kernel can hold, by the name of their `lax` primitive.
An op on another dtype stays with XLA, and `jaxfuse.explain` says so. `integer_pow`, `polynomial`,
`add_any`, `iota` and `select_n` are expanded into these.

| group | dtypes |
|---|---|
| integer | signed and unsigned, of 8, 16, 32 and 64 bits |
| float | `float8_e4m3fn`, `float8_e5m2`, `float16`, `bfloat16`, `float32`, `float64` |
| complex | `complex64`, `complex128` |

The ulps are the limits that the tests hold: for `float32` from the correctly rounded value, and
for `complex64` in ulps of the larger part. An op with no figure is exact or correctly rounded.
[Numerics](numerics.md) has the rules and the measured errors. The cost is the planner's estimate
of instructions per `float32` element.
"""

TITLES = {
    "convert.cuh": "Casts",
    "arithmetic.cuh": "Arithmetic and comparisons",
    "bitwise.cuh": "Bits",
    "random.cuh": "Random numbers",
    "rounding.cuh": "Rounding",
    "division.cuh": "Division, reciprocal and cube roots",
    "magnitude.cuh": "Magnitude and sign",
    "power.cuh": "Powers and square roots",
    "exponential.cuh": "Exponentials and logarithms",
    "trigonometric.cuh": "Trigonometric and hyperbolic functions",
    "special.cuh": "Error functions",
    "gamma.cuh": "Gamma and zeta functions",
    "bessel.cuh": "Bessel functions",
}
GROUPS = {
    "bool": of_kind("bool"),
    "integer": of_kind("signed", "unsigned"),
    "signed integer": of_kind("signed"),
    "float": of_kind("float"),
    "complex": of_kind("complex"),
}
# Where the last operand's dtypes, which the table holds, would mislead.
OPERANDS = {"reduce_precision": "float", "pow": "float, complex; also an integer exponent"}
NAMES = {
    "round_away": "`round`, ties away from zero",
    "round_even": "`round`, ties to even",
    "select": "`select_n` on a boolean",
    "logaddexp": "`logaddexp`, for `cumlogsumexp`",
    "threefry": "Threefry-2x32, for `jax.random`",
    "bitcast_convert_type": "`bitcast_convert_type`, to the same width",
}


def dtype_names(dtypes):
    names = []
    for name, group in GROUPS.items():
        if group <= dtypes:
            names.append(name)
            dtypes -= group
    return ", ".join([*names, *sorted(f"`{dtype.name}`" for dtype in dtypes)])


def row(op):
    complex_ulps = op.complex_tolerance if op.dtypes & GROUPS["complex"] else 0
    cells = (
        NAMES.get(op.name, f"`{op.name}`"),
        OPERANDS.get(op.name) or dtype_names(op.dtypes),
        op.tolerance or "",
        complex_ulps or "",
        op.cost,
    )
    return "| " + " | ".join(map(str, cells)) + " |\n"


def render():
    sections = {}
    for op in OPS.values():
        sections[op.header] = sections.get(op.header, "") + row(op)
    head = "| op | operands | ulps | complex ulps | cost |\n|---|---|--:|--:|--:|\n"
    return INTRODUCTION + "".join(f"\n## {TITLES[h]}\n\n{head}{r}" for h, r in sections.items())


if __name__ == "__main__":
    PAGE.write_text(render())
