"""Fills the placeholders of a user's CUDA text."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxfuse.frontend.custom.includes import line_directive
from jaxfuse.ir.device_code import Headers

_PLACEHOLDER = re.compile(r"\$\{([^{}\n]*)\}")
_QUERY = re.compile(r"(in|out)([0-9]+)\.(\w+)(?:\[(-?[0-9]+)\])?")
_C_TYPES = {
    "bool": "bool",
    "int8": "signed char",
    "int16": "short",
    "int32": "int",
    "int64": "long long",
    "uint8": "unsigned char",
    "uint16": "unsigned short",
    "uint32": "unsigned int",
    "uint64": "unsigned long long",
    "float8_e4m3fn": "__nv_fp8_e4m3",
    "float8_e5m2": "__nv_fp8_e5m2",
    "float16": "__half",
    "bfloat16": "__nv_bfloat16",
    "float32": "float",
    "float64": "double",
    "complex64": "float2",
    "complex128": "double2",
}

Arrays = Sequence[jax.ShapeDtypeStruct]


class _BadPlaceholder(Exception):
    """What is wrong with a placeholder; the caller adds where it stands."""


@dataclass(frozen=True)
class SourceTemplate:
    """A kernel's text as the user wrote it."""

    file_name: str
    text: str
    headers: Headers = ()

    def fill(self, values: Mapping[str, Any], operands: Arrays, results: Arrays) -> str:
        """The text with every `${...}` replaced, and the user's line numbers kept."""
        used = {name.strip() for name in _PLACEHOLDER.findall(self.text)}
        if unknown := [name for name in values if name not in used]:
            known = ", ".join(sorted(filter(str.isidentifier, used))) or "none"
            raise ValueError(
                f"{self.file_name} has no placeholder for template entry {unknown[0]!r}. "
                f"Its placeholders are: {known}."
            )

        def replacement(placeholder: re.Match[str]) -> str:
            name = placeholder[1].strip()
            if name in values:
                return _literal(values[name])
            if query := _QUERY.fullmatch(name):
                return _answer(query, operands if query[1] == "in" else results)
            raise _BadPlaceholder("has no value: pass one in template={...}")

        lines = [line_directive(self.file_name)]
        for number, line in enumerate(self.text.split("\n"), 1):
            for placeholder in reversed(list(_PLACEHOLDER.finditer(line))):
                try:
                    value = replacement(placeholder)
                except _BadPlaceholder as problem:
                    place = f"{self.file_name}, line {number}"
                    raise ValueError(f"{place}: placeholder {placeholder[0]} {problem}.") from None
                line = line[: placeholder.start()] + value + line[placeholder.end() :]
            lines.append(f"{line}\n#line {number + 1}" if "\n" in line else line)
        return "\n".join(lines)


def _answer(query: re.Match[str], arrays: Arrays) -> str:
    """The value of `${in0.shape[1]}` and its kin."""
    side, position, field, axis = query.groups()
    if int(position) >= len(arrays):
        kind = "operand(s)" if side == "in" else "result(s)"
        raise _BadPlaceholder(f"is out of range: the call has {len(arrays)} {kind}")
    array = arrays[int(position)]
    shape = array.shape
    per_axis = {"shape": shape, "strides": [math.prod(shape[i + 1 :]) for i in range(len(shape))]}
    if field in per_axis and axis is None:
        return "{" + ", ".join(map(str, per_axis[field])) + "}"
    if field in per_axis:
        if not -len(shape) <= int(axis) < len(shape):
            raise _BadPlaceholder(f"is out of range: the array has rank {len(shape)}")
        return str(per_axis[field][int(axis)])
    if axis is None and field in ("rank", "size"):
        return str(len(shape) if field == "rank" else math.prod(shape))
    if axis is None and field == "type":
        return _c_type(array.dtype)
    raise _BadPlaceholder("is unknown: an array has rank, size, type, shape and strides")


def _literal(value: Any) -> str:
    match value:
        case str():
            return value
        case bool() | np.bool_():
            return "true" if value else "false"
        case int() | np.integer():
            return _signed(f"{int(value)}ull" if value >= 2**63 else str(int(value)))
        case np.floating() if value.itemsize < 8:
            return f"float({_literal(float(value))})"
        case float() if math.isfinite(value):
            return _signed(repr(float(value)))
        case float():
            return f"__longlong_as_double({np.float64(value).view(np.int64)}ll)"
        case np.dtype():
            return _c_type(value)
        case type() if issubclass(value, np.generic) or hasattr(value, "dtype"):
            return _c_type(np.dtype(value))
    raise _BadPlaceholder(
        f"needs a bool, int, float, dtype or str, not a {type(value).__name__}. "
        "Pass arrays and traced values as operands"
    )


def _signed(number: str) -> str:
    """Keeps `x-${n}` from becoming `x--1`."""
    return f"({number})" if number.startswith("-") else number


def _c_type(dtype: Any) -> str:
    if str(dtype) not in _C_TYPES:
        raise _BadPlaceholder(f"has dtype {dtype}, for which CUDA has no type")
    return _C_TYPES[str(dtype)]
