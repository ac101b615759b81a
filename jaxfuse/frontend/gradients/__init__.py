"""The two halves of a fused call under `grad`, and what the first saves for the second."""
