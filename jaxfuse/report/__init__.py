"""`jaxfuse.explain`: what became of a function, as records, as text and as a graph."""
