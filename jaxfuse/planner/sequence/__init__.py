"""Stage 8: plans packed into launches, in order among the steps that XLA runs."""
