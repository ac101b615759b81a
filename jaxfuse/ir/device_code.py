"""CUDA text together with all that is needed to compile and launch it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DeviceCode:
    """One `extern "C" __global__` function and its launch.

    Its parameters are the operands' pointers and then the results', either one by one or
    as a single struct that holds them in that order.
    """

    name: str
    source: str
    headers: tuple[tuple[str, str], ...]  # (include name, text) of all that `source` includes
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared_bytes: int = 0  # dynamic shared memory
    cluster: int = 1  # blocks per cluster along x; the source declares it with __cluster_dims__
