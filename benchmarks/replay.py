"""Dumps the plans and CUDA of the benchmark programs, and shows what a change does to them.

    python -m benchmarks.replay dump FOLDER [filter ...]
    python -m benchmarks.replay diff OLD [--against NEW] [filter ...]

OLD and NEW are commits, or folders that `dump` has written. NEW is the working tree by default.
Both sides plan the working tree's programs, for an H100. No GPU is needed.
"""

import argparse
import difflib
import hashlib
import io
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import jaxfuse
from benchmarks import workloads
from jaxfuse import runtime
from jaxfuse.codegen.headers import included
from jaxfuse.ir.device_code import DeviceCode

ROOT = Path(__file__).parents[1]
ARCH = 90
# The files of a program, from the planner's decisions down to the machine's.
PARTS = ("xla", "plan", "cu", "cubin")
# An editable install would put the working tree in front of the commit.
_FROM_THE_PATH = """
import sys
sys.meta_path[:] = [f for f in sys.meta_path if "editable" not in type(f).__module__]
from benchmarks.replay import main
main()
"""


def dump(selected, folder, compiled=False):
    """Writes `PROGRAM.PART` for each program, with its kernels in order."""
    folder.mkdir(parents=True, exist_ok=True)
    for workload in selected:
        fused = jaxfuse.fuse(workload.fn, donate_argnums=workload.donate)
        report = jaxfuse.explain(workload.outer(fused), *workload.shapes())
        parts = {
            "xla": [f"{left.primitive}: {left.reason}" for left in report.left_to_xla],
            "plan": [f"{kernel.plan}\n{kernel.launch}" for kernel in report.kernels],
            "cu": [kernel.source for kernel in report.kernels],
        }
        if compiled:
            parts["cubin"] = machine_code(report.kernels)
        for part, texts in parts.items():
            path = folder / f"{workload.name}.{part}"
            path.write_text("".join(f"{text}\n" for text in texts), encoding="utf-8")


def machine_code(kernels):
    """A digest of each. Where these agree, a difference in the CUDA cannot change the speed."""
    codes = [
        DeviceCode(k.name, k.source, included(k.source), (1, 1, 1), (1, 1, 1)) for k in kernels
    ]
    return [
        f"{binary.name}: {len(binary.cubin)} bytes, {hashlib.sha256(binary.cubin).hexdigest()}"
        for binary in runtime.compile_all(codes, ARCH)
    ]


def dump_of(side, options, scratch):
    """The folder with the dump of a commit, or with None of the working tree."""
    if side and Path(side).is_dir():
        return Path(side)
    tree, folder = ROOT, Path(tempfile.mkdtemp(dir=scratch))
    if side:
        tree = Path(tempfile.mkdtemp(dir=scratch))
        archive = subprocess.run(
            ["git", "archive", side, "jaxfuse"], cwd=ROOT, stdout=subprocess.PIPE
        )
        if archive.returncode:
            raise SystemExit(f"{side} is neither a folder nor a commit")
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
            files.extractall(tree, filter="data")
    command = [sys.executable, "-c", _FROM_THE_PATH, "dump", folder, *options.filter]
    path = os.pathsep.join(map(str, [tree, ROOT]))
    flags = ["--compiled"] * options.compiled
    subprocess.run([*command, *flags], cwd=tree, env=os.environ | {"PYTHONPATH": path}, check=True)
    return folder


def differences(old, new, names):
    """For each program that differs, the unified diff of each part that does."""
    found = {}
    for name in names:
        for part in PARTS:
            paths = [folder / f"{name}.{part}" for folder in (old, new)]
            if all(path.exists() for path in paths):
                lines = [path.read_text(encoding="utf-8").splitlines(True) for path in paths]
                labels = f"old/{name}.{part}", f"new/{name}.{part}"
                if patch := "".join(difflib.unified_diff(*lines, *labels)):
                    found.setdefault(name, {})[part] = patch
            elif part != "cubin":
                raise SystemExit(f"{old} and {new} do not both hold {name}.{part}")
    return found


def main(argv=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("action", choices=["dump", "diff"])
    parser.add_argument("where", metavar="FOLDER or OLD")
    parser.add_argument("filter", nargs="*", help="as for benchmarks.run; all by default")
    parser.add_argument("--against", metavar="NEW")
    parser.add_argument("--compiled", action="store_true", help="also compare the machine code")
    parser.add_argument("--show", nargs="*", choices=PARTS, default=(), help="print these diffs")
    options = parser.parse_intermixed_args(argv)
    try:
        selected = workloads.select(options.filter or ["all"])
    except ValueError as error:
        parser.error(str(error))
    if options.action == "dump":
        os.environ["JAXFUSE_CUDA_ARCH"] = str(ARCH)
        dump(selected, Path(options.where), options.compiled)
        return 0
    with tempfile.TemporaryDirectory() as scratch:
        old, new = (dump_of(side, options, scratch) for side in (options.where, options.against))
        found = differences(old, new, [workload.name for workload in selected])
    for name, patches in found.items():
        print(f"{name}: {', '.join(patches)}")
        print(*(patches.get(part, "") for part in options.show), sep="", end="")
    print(f"{len(found)} of {len(selected)} programs differ")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
