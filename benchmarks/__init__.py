"""Checks and times jaxfuse beside `jax.jit`. Start with `python -m benchmarks.run --help`."""
