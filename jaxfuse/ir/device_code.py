"""CUDA text together with all that is needed to compile and launch it."""

from dataclasses import dataclass

Headers = tuple[tuple[str, str], ...]
"""The name that each is included by, and its text."""


@dataclass(frozen=True)
class DeviceCode:
    """One `extern "C" __global__` function and its launch.

    Its parameters are the operands' pointers and then the results', either one by one or
    as a single struct that holds them in that order.
    """

    name: str
    source: str
    headers: Headers  # all that `source` includes
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared_bytes: int = 0  # dynamic shared memory
    cluster: int = 1  # blocks per cluster along x; the source declares it with __cluster_dims__
    scratch_bytes: int = 0  # of one more result, after the others, which only the kernel uses
    has_user_code: bool = True  # which may want any part of CUDA, such as textures
    team_blocks: int = 1  # consecutive blocks that wait for each other through global memory
    barrier_bytes: int = 0  # at the start of the scratch, which must be zero at the launch

    @property
    def is_cooperative(self) -> bool:
        """Whether all its blocks must be on the GPU at once."""
        return self.barrier_bytes > 0
