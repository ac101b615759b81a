"""Stage 6: from the tasks of one group to a plan."""
