"""From plans and schedules to CUDA text."""
