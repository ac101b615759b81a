"""The NumPy interpreter of plans."""
