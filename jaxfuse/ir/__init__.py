"""Plans: what a kernel computes, with nothing about how it meets the hardware."""
