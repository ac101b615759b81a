"""A Python call as JAX needs it: arrays, static values, and the changes to its arguments."""
