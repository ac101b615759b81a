"""The last stage: plans packed into launches, in order among the steps that XLA runs."""
