"""Fuse chains, loops and row reductions of JAX programs into single CUDA kernels."""
