"""Which arrays reach memory, which share a plan, and which stay with XLA."""
