"""A differential fuzzer: random programs must agree in plain JAX, in NumPy and in kernels.

Run it from tests/ with `python -m fuzz --count 1000`. A seed decides the program, its inputs, the
planner's limits and the schedules, so `--start SEED --count 1` repeats a failure.

Two seeds in three give a chain of ordinary moves. The others are built around one of the forms in
`families.py`, and `--family NAME` runs only those of one.
"""
