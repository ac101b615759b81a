"""Constants as exact C expressions."""

import numpy as np

from jaxfuse.ir.dtypes import C_TYPES, F32, bits_dtype, is_narrow, kind

_INTEGER_SUFFIXES = {"int32": "", "uint32": "u", "int64": "ll", "uint64": "ull"}


def literal(value: np.generic | np.ndarray) -> str:
    """A C expression with the type and the very bits of a scalar."""
    scalar = np.asarray(value).reshape(())
    match kind(scalar.dtype):
        case "bool":
            return "true" if scalar else "false"
        case "signed" | "unsigned":
            return _integer(int(scalar), scalar.dtype)
        case "float":
            return _float(scalar)
        case "complex":
            return f"{C_TYPES[scalar.dtype]}({_float(scalar.real)}, {_float(scalar.imag)})"


def _integer(value: int, dtype: np.dtype) -> str:
    suffix = _INTEGER_SUFFIXES.get(dtype.name)
    if suffix is None:
        return f"{C_TYPES[dtype]}({value})"
    if value < 0 and value == np.iinfo(dtype).min:  # C negates the digits, which do not fit
        return f"({value + 1}{suffix} - 1)"
    if kind(dtype) == "unsigned" and value > 0xFFFF:  # masks and hash constants
        return f"{value:#x}{suffix}"
    return f"{value}{suffix}"


def _float(scalar: np.ndarray) -> str:
    dtype = scalar.dtype
    unsigned = bits_dtype(dtype)
    bits = int(scalar.view(unsigned))
    if is_narrow(dtype):
        return f"{C_TYPES[dtype]}{{{bits:#x} /* {float(scalar)} */}}"
    if not np.isfinite(scalar):
        pattern = f"{bits:#x}{_INTEGER_SUFFIXES[unsigned.name]}"
        return f"jf::bit_cast<{C_TYPES[dtype]}>({pattern} /* {float(scalar)} */)"
    # The shortest digits that round back, whatever NumPy's print options are.
    number = dtype.type(scalar)
    if number == 0 or 1e-4 <= abs(number) < 1e7:
        digits = np.format_float_positional(number, unique=True, trim="0")
    else:
        digits = np.format_float_scientific(number, unique=True, trim="0")
    return digits + ("f" if dtype == F32 else "")
