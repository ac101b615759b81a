"""Programs from many fields, in plain JAX and with no target.

XLA is already good at most of them, so they guard the promise of "never slower".
"""

from benchmarks.workloads.fields import images, networks, science, statistics

FIELDS = [*networks.PROGRAMS, *statistics.PROGRAMS, *science.PROGRAMS, *images.PROGRAMS]
