"""The graph of whole-array operations, which every stage hands to the next."""
