"""Every example runs, and so does the code in the README and on the pages about the API."""

import os
import re
import runpy
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest

import emulator
from common import import_nnx, slow

ROOT = Path(__file__).parent.parent
EXAMPLES = [
    slow(path) if path.stem in ("diffrax_sweep", "one_line") else path
    for path in sorted((ROOT / "examples").glob("*.py"))
]
LOOP_KERNELS = {
    "custom_cell": 2,
    "one_line": 3,
    "policy_rollouts": 1,
}  # as their docstrings promise

# An example that configures JAX must do so before JAX starts, and must not affect other tests.
NEEDS_OWN_PROCESS = re.compile(r"jax\.config\.update|os\.environ|jax\.distributed|jax\.set_mesh")
PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)  # the checkout, as in pytest


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_example_runs(path, monkeypatch, capsys, launches, untimed):
    text = path.read_text(encoding="utf-8")
    if "import nnx" in text:
        import_nnx()
    if NEEDS_OWN_PROCESS.search(text):
        done = subprocess.run([sys.executable, path], capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr
        assert done.stdout
    else:
        monkeypatch.setattr(sys, "argv", [str(path)])
        with emulator.kernels() if "jaxfuse.enable" in text else nullcontext():
            runpy.run_path(str(path), run_name="__main__")
        assert capsys.readouterr().out and launches
        loops = {kernel.name for kernel in launches if any(plan.loops for plan in kernel.plans)}
        assert len(loops) >= LOOP_KERNELS.get(path.stem, 0)
    if "savefig" in text:
        assert Path(f"{path.stem}.png").stat().st_size


def run_page(page):
    """The names that a page's code defines."""
    path = ROOT / page
    text, names = path.read_text(encoding="utf-8"), {"__name__": "__main__"}
    for block in PYTHON_BLOCK.finditer(text):
        lines_before = "\n" * text.count("\n", 0, block.start(1))  # for the lines in a traceback
        exec(compile(lines_before + block[1], str(path), "exec"), names)
    return names


@pytest.mark.parametrize(
    "page", ["README.md", "docs/api.md", "docs/custom-ops.md", "docs/libraries.md"]
)
def test_code_in_page_runs(page, launches):
    run_page(page)
    assert launches


def test_the_hand_written_kernel_in_its_page_runs():
    assert run_page("docs/source-kernels.md")["cube"](2.0) == 8
