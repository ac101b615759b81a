"""Keeps an exported program running on a GPU that cannot hold its cooperative kernels.

Such a program also has the fused call as it was written, and asks the launcher which of the two to
run. It is the whole call and not the kernel alone that has a stand-in, because a loop whose sums
were moved out of it has results that no loop of XLA's has.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import jax
from jax import lax

from jaxfuse import compat
from jaxfuse.compat import Jaxpr
from jaxfuse.frontend.backends import DeviceBackend
from jaxfuse.frontend.kernel_call import on_plain_arrays
from jaxfuse.frontend.sharding import Devices


def run_where_it_fits(
    run: Callable[..., Sequence[Any]], written: Jaxpr, devices: Devices, *args: Any
) -> Sequence[Any]:
    """`run(*args)`, which calls kernels on `devices`, or else the jaxpr as it was `written`."""
    backend = devices.backend
    assert isinstance(backend, DeviceBackend)
    jax.make_jaxpr(run)(*args)  # only this tells which kernels the shards get
    codes = dict.fromkeys(map(backend.code, devices.called))
    answers = [backend.fits(code) for code in codes if code.is_cooperative]
    if not answers:
        return run(*args)

    def with_kernels() -> list[Any]:
        # The planner sees through casts of weak types and varying axes, which `cond` compares.
        return on_plain_arrays(lambda *results: results, run(*args), written.out_avals)

    def as_written() -> list[Any]:
        return list(compat.eval_jaxpr(*compat.open_jaxpr(written), *args))

    results: list[Any] = lax.cond(reduce(lax.bitwise_and, answers), with_kernels, as_written)
    return results
