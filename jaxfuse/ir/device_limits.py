"""What differs between GPUs and their drivers, and bounds what a kernel may ask for."""

from collections.abc import Iterable
from typing import NamedTuple

LARGEST_CLUSTER = 8  # blocks, on any GPU that has clusters
MOST_POINTERS = 4095  # in a kernel's parameters, which take at most 32,764 bytes
FEW_POINTERS = 512  # and 4 KB before CUDA 12.1 with its driver 530

# By compute capability: the shared memory that a block may opt in to, and the threads and blocks
# that a multiprocessor holds.
_MULTIPROCESSORS = {
    70: (96, 2048, 32),
    75: (64, 1024, 16),
    80: (163, 2048, 32),
    86: (99, 1536, 16),
    87: (163, 1536, 16),
    89: (99, 1536, 24),
    90: (227, 2048, 32),
    100: (227, 2048, 32),
    120: (99, 1536, 24),
}
_LEAST_MULTIPROCESSOR = (64, 1024, 16)
SHARED_KIB = {arch: kib for arch, (kib, _, _) in _MULTIPROCESSORS.items()}


class DeviceLimits(NamedTuple):
    """In each, more allows more."""

    shared_bytes: int  # of one block
    resident_threads: int  # on one multiprocessor
    resident_blocks: int
    largest_cluster: int  # blocks
    pointers: int  # in a kernel's parameters
    cooperative_launch: bool


def usual_limits(arch: int) -> DeviceLimits:
    """Those of a whole GPU with a recent driver, for when there is none to ask."""
    kib, threads, blocks = _MULTIPROCESSORS.get(arch, _LEAST_MULTIPROCESSOR)
    cluster = LARGEST_CLUSTER if arch >= 90 else 1
    return DeviceLimits(kib << 10, threads, blocks, cluster, MOST_POINTERS, cooperative_launch=True)


def common_limits(several: Iterable[DeviceLimits]) -> DeviceLimits:
    """Those of a kernel that must run on each of several devices."""
    return DeviceLimits._make(map(min, zip(*several)))
