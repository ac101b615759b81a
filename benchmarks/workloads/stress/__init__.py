"""Short programs that a language model wrote to find losses, without reading the compiler.

They favour what a kernel generator stumbles over: gathers, all pairs, short or odd axes, and narrow
dtypes. They have no small size, so `--small` leaves them as large as they are.
"""

from benchmarks.workloads.stress import (
    codes,
    geometry,
    learning,
    loops,
    physics,
    signals,
    statistics,
)

STRESS = [
    program
    for module in (statistics, signals, physics, geometry, learning, codes, loops)
    for program in module.PROGRAMS
]
