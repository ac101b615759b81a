"""Other ways to make a workload fast."""
