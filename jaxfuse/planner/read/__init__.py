"""Stage 1: from a jaxpr to a graph, in which each node is fusible or says why it is not."""
