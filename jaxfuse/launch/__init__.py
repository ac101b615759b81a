"""From a plan to a schedule: which thread owns which points."""
