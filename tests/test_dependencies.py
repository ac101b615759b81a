"""What the package imports is declared, and not left to whatever JAX happens to bring."""

import ast
import re
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parent.parent
FROM_CUDA_EXTRAS = {"cupy", "cuda"}  # CuPy, and the pathfinder that it finds NVRTC with


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        match node:
            case ast.Import(names=names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module=module):
                yield module
            case ast.Call(func=ast.Attribute(attr="import_module"), args=[ast.Constant(module)]):
                yield module


def test_imports_and_dependencies_agree():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    declared = {re.match(r"\w+", requirement)[0] for requirement in project["dependencies"]}
    modules = (module for path in ROOT.glob("jaxfuse/**/*.py") for module in imports_of(path))
    imported = {module.partition(".")[0] for module in modules}
    assert imported - sys.stdlib_module_names - FROM_CUDA_EXTRAS == declared | {"jaxfuse"}
