"""The command line: `python -m jaxfuse doctor` and `python -m jaxfuse cache [--clear]`."""

import argparse
import sys
from collections.abc import Sequence

from jaxfuse.runtime import disk_cache, doctor


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit status."""
    parser = argparse.ArgumentParser(prog="python -m jaxfuse")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("doctor", help="check all that kernels need, and run one")
    cache = commands.add_parser("cache", help="show the cache of compiled kernels")
    cache.add_argument("--clear", action="store_true", help="delete the files that jaxfuse wrote")
    arguments = parser.parse_args(argv)
    if arguments.command == "doctor":
        return _doctor()
    try:
        return _clear_cache() if arguments.clear else _show_cache()
    except ValueError as error:  # a wrong JAXFUSE_CACHE_DIR
        parser.error(str(error))


def _doctor() -> int:
    healthy = True
    for finding in doctor.examine():
        print(
            f"{'ok' if finding.ok else 'PROBLEM':8}{finding.subject:10}{finding.text}", flush=True
        )
        healthy &= finding.ok
    return 0 if healthy else 1


def _show_cache() -> int:
    limit = disk_cache.MAX_BYTES >> 20
    print(f"{disk_cache.folder()}: {_summary(disk_cache.entries())} (limit {limit} MiB)")
    return 0


def _clear_cache() -> int:
    before = disk_cache.entries()
    disk_cache.trim(0)
    left = disk_cache.entries()
    deleted = list(set(before) - set(left))
    print(f"{disk_cache.folder()}: deleted {_summary(deleted)}")
    if left:
        print(f"Could not delete {_summary(left)}. Check the folder's permissions.")
    return 1 if left else 0


def _summary(entries: Sequence[disk_cache.Entry]) -> str:
    return f"{len(entries)} kernel(s), {sum(entry.size for entry in entries) / 2**20:.2f} MiB"


if __name__ == "__main__":
    sys.exit(main())
