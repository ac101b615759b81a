"""The CUDA of a user's op, for one dtype and one choice of its options."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from jaxfuse.codegen.literals import literal
from jaxfuse.errors import JaxfuseError
from jaxfuse.frontend.custom.includes import line_directive
from jaxfuse.ir.device_code import Headers
from jaxfuse.ir.dtypes import C128, C_TYPES, F32, F64, I32, I64
from jaxfuse.ir.ops import Op
from jaxfuse.runtime.hashing import digest

_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*(?:<.*?>|".*?"|\w+)', re.MULTILINE)
_DEFINE = re.compile(r"^[ \t]*#[ \t]*define[ \t]+(\w+)(?:\\\n|.)*", re.MULTILINE)
_DIRECTIVE_OR_LINE = re.compile(
    r"^([ \t]*#[ \t]*(?:if|el|endif|include|define|undef)(?:\\\n|.)*)|.+", re.MULTILINE
)
_COMMENT_OR_STRING = re.compile(r'/\*.*?\*/|//[^\n]*|("(?:\\.|[^"\\\n])*")', re.DOTALL)


@dataclass(frozen=True)
class OpSource:
    """What the user wrote."""

    name: str
    operands: Sequence[str]
    expression: str
    preamble: str
    headers: Headers

    @property
    def label(self) -> str:
        return "_".join(re.findall("[A-Za-z0-9]+", self.name))[:40] or "op"

    def op(self, dtype: np.dtype, options: Mapping[str, Any], cost: int) -> Op:
        code = self._function(dtype, options)
        # A plan knows an op by its name, so ops that differ in code must differ in name.
        mark = digest(code, self.preamble, self.headers)[:12]
        namespace, arity = f"jaxfuse_op_{mark}", len(self.operands)
        arguments = ", ".join(f"{{{n}}}" for n in range(arity))
        return Op(
            f"{self.label}#{mark}",
            arity,
            frozenset([dtype]),
            cuda=f"jf::convert<{{T}}>({namespace}::jaxfuse_apply({arguments}))",
            header="convert.cuh",
            numpy=_no_numpy_form,
            cost=cost,
            preamble=self._enclosed(code, namespace),
            headers=self.headers,
        )

    def _function(self, dtype: np.dtype, options: Mapping[str, Any]) -> str:
        """A parameter's name gets into the code only if the user's expression holds that word."""
        used = set(re.findall(r"\w+", self.expression))
        parameters = ", ".join(f"T {name}" if name in used else "T" for name in self.operands)
        constants = [
            f"  const auto {name} = {_literal(value, dtype)};"
            for name, value in options.items()
            if name in used
        ]
        preamble = [self._line("preamble"), _INCLUDE.sub("", self.preamble), ""]
        return "\n".join(
            [
                f"using T = {C_TYPES[dtype]};",
                *(preamble if self.preamble else []),
                self._line("parameters"),
                f"JF_INLINE auto jaxfuse_apply({parameters}) {{",
                *constants,
                "  return (",
                self._line("cuda"),
                self.expression,
                "  );",
                "}",
            ]
        )

    def _enclosed(self, code: str, namespace: str) -> str:
        """Keeps the op's names and macros from all other code.

        Headers belong outside a namespace, so the preamble's directives alone come once before it.
        """
        undefine = [f"#undef {macro}" for macro in dict.fromkeys(_DEFINE.findall(self.preamble))]
        directives = _only_directives(self.preamble)
        checks = [_same_macros(name, text, directives) for name, text in self.headers]
        includes = [*checks, self._line("preamble"), directives, *undefine]
        return "\n".join(
            [
                *(includes if _INCLUDE.search(self.preamble) else []),
                f"namespace {namespace} {{",
                code,
                "}",
                *undefine,
                line_directive("generated"),
            ]
        )

    def _line(self, part: str) -> str:
        return line_directive(f"{self.label}.{part}")


def _same_macros(name: str, header: str, directives: str) -> str:
    """Fails to compile where another op of the kernel has set up the same header in another way."""
    words = set(re.findall(r"\w+", header))
    settings = [found[0].split() for found in _DEFINE.finditer(directives) if found[1] in words]
    value = digest(settings)[:8]
    mark, _, file_name = name.partition("_")
    return (
        f"#ifndef JAXFUSE_{mark}\n#define JAXFUSE_{mark} 0x{value}\n"
        f"#elif JAXFUSE_{mark} != 0x{value}\n"
        f'#error "two ops include {file_name} under different macros: make it a template"\n#endif'
    )


def _only_directives(text: str) -> str:
    """All else is blank, so that lines keep their numbers."""
    bare = _COMMENT_OR_STRING.sub(lambda found: found[1] or "\n" * found[0].count("\n"), text)
    return _DIRECTIVE_OR_LINE.sub(lambda found: found[1] or "", bare)


def _literal(value: Any, dtype: np.dtype) -> str:
    """A Python float is weak, as in JAX: it does not make a `float` compute in `double`."""
    if isinstance(value, np.generic | bool):
        return literal(np.asarray(value))
    if isinstance(value, int):
        return literal(np.asarray(value, I32 if -(1 << 31) <= value < 1 << 31 else I64))
    with np.errstate(over="ignore"):
        return literal(np.asarray(value, F64 if dtype in (F64, C128) else F32))


def _no_numpy_form(*operands: np.ndarray) -> NoReturn:
    raise JaxfuseError("A user's op reached NumPy, where its reference should have been planned.")
