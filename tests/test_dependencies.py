"""What the package imports is declared, and its own parts import only those below them."""

import ast
import re
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
FROM_CUDA_EXTRAS = {"cupy", "cuda"}  # CuPy, and the pathfinder that it finds NVRTC with
LAYERS = {
    "jaxfuse": "errors compat settings ir reference launch codegen runtime planner frontend report "
    "comparison timing testing __init__ __main__",
    "jaxfuse.planner": "limits refusal setting graph rules read analyse rewrite mapping chunks "
    "listing loops regions assemble partition sequence program",
}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        match node:
            case ast.Import(names=names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module=module, names=names):
                yield from (f"{module}.{alias.name}" for alias in names)
            case ast.Call(func=ast.Attribute(attr="import_module"), args=[ast.Constant(module)]):
                yield module


def test_imports_and_dependencies_agree():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    declared = {re.match(r"\w+", requirement)[0] for requirement in project["dependencies"]}
    modules = (module for path in ROOT.glob("jaxfuse/**/*.py") for module in imports_of(path))
    imported = {module.partition(".")[0] for module in modules}
    assert imported - sys.stdlib_module_names - FROM_CUDA_EXTRAS == declared | {"jaxfuse"}


@pytest.mark.parametrize("package", LAYERS)
def test_imports_run_one_way(package):
    layers, folder = LAYERS[package].split(), ROOT.joinpath(*package.split("."))
    for path in folder.glob("**/*.py"):
        own = path.relative_to(folder).parts[0].removesuffix(".py")
        inside = (name for name in imports_of(path) if name.startswith(f"{package}."))
        for used in {name.removeprefix(f"{package}.").partition(".")[0] for name in inside}:
            assert layers.index(used) <= layers.index(own), f"{path} imports {used}"
