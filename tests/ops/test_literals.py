"""Literals and the search for headers."""

import numpy as np
import pytest

from benchmarks.op_calls import Call
from jaxfuse.codegen.headers import included
from jaxfuse.codegen.literals import literal
from jaxfuse.ir.dtypes import BF16, C_TYPES
from jaxfuse.ir.ops import OPS
from ops import cases


def test_literals_have_the_exact_type_and_bits():
    calls, values = [], []
    index = np.zeros(1, np.int32)
    for dtype in cases.DTYPES:
        for value in cases.edge_values(dtype):
            text = literal(value).replace("{", "{{").replace("}", "}}")
            form = f"jf::is_same<decltype({text}), {C_TYPES[dtype]}> ? {text} : {{T}}()"
            calls.append(Call(OPS["convert_element_type"], dtype, (index,), form))
            values.append(value)
    results = cases.run(calls)
    assert [literal(v) for v, got in zip(values, results) if got.tobytes() != v.tobytes()] == []


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (np.float32(0.1), "0.1f"),
        (np.array(-0.0), "-0.0"),
        (np.float32(1e-8), "1.0e-08f"),
        (np.int32(-(2**31)), "(-2147483647 - 1)"),
        (np.uint32(0x85EBCA6B), "0x85ebca6bu"),
        (np.uint8(3), "jf::u8(3)"),
        (np.array(0.5, BF16), "jf::bf16{0x3f00 /* 0.5 */}"),
    ],
)
def test_literals_are_readable(value, text):
    assert literal(value) == text


def test_headers_are_found_transitively():
    found = dict(included('#include "bitwise.cuh"\n#include "mine.cuh"\n// #include "special.cuh"'))
    assert list(found) == ["bitwise.cuh", "intrinsics.cuh", "types.cuh"]
    assert "JF_INLINE" in found["types.cuh"]
    assert included("") == ()
