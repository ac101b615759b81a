"""The dtypes that kernels compute with, and their C types."""

from typing import Literal

import ml_dtypes
import numpy as np

Kind = Literal["bool", "signed", "unsigned", "float", "complex"]

BOOL = np.dtype(np.bool_)
I8, I16, I32, I64 = (np.dtype(f"int{bits}") for bits in (8, 16, 32, 64))
U8, U16, U32, U64 = (np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64))
E4M3, E5M2 = np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float8_e5m2)
BF16 = np.dtype(ml_dtypes.bfloat16)
F16, F32, F64 = (np.dtype(f"float{bits}") for bits in (16, 32, 64))
C64, C128 = np.dtype(np.complex64), np.dtype(np.complex128)

_BY_KIND: dict[Kind, dict[np.dtype, str]] = {
    "bool": {BOOL: "bool"},
    "signed": {I8: "jf::i8", I16: "jf::i16", I32: "jf::i32", I64: "jf::i64"},
    "unsigned": {U8: "jf::u8", U16: "jf::u16", U32: "jf::u32", U64: "jf::u64"},
    "float": {
        E4M3: "jf::e4m3",
        E5M2: "jf::e5m2",
        F16: "jf::f16",
        BF16: "jf::bf16",
        F32: "float",
        F64: "double",
    },
    "complex": {C64: "jf::c64", C128: "jf::c128"},
}
_KINDS = {dtype: kind for kind, names in _BY_KIND.items() for dtype in names}

C_TYPES: dict[np.dtype, str] = {dtype: _BY_KIND[kind][dtype] for dtype, kind in _KINDS.items()}


def kind(dtype: np.dtype) -> Kind:
    """The family of a supported dtype. NumPy's own `dtype.kind` does not know bf16 or fp8."""
    return _KINDS[np.dtype(dtype)]


def of_kind(*kinds: Kind) -> frozenset[np.dtype]:
    """All supported dtypes of the given families."""
    return frozenset(dtype for name in kinds for dtype in _BY_KIND[name])


def is_narrow(dtype: np.dtype) -> bool:
    """Whether this is a float of fewer than 32 bits."""
    return kind(dtype) == "float" and dtype.itemsize < 4


def bits_dtype(dtype: np.dtype) -> np.dtype:
    """The unsigned integer of the same width."""
    return np.dtype(f"u{dtype.itemsize}")


def is_integer(dtype: np.dtype) -> bool:
    return kind(dtype) in ("signed", "unsigned")


def is_exact(dtype: np.dtype) -> bool:
    return kind(dtype) in ("bool", "signed", "unsigned")


def is_inexact(dtype: np.dtype) -> bool:
    return not is_exact(dtype)
