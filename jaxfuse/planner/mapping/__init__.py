"""Stages 4 and 5: the ways to put a loop on the GPU, as data, and their ranking against XLA."""
