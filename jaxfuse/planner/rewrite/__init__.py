"""Stage 3: pure passes, each from a loop and its facts to a new loop and nodes around it."""
