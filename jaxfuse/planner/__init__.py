"""From a jaxpr to kernels and the steps that are left to XLA."""
