"""An op written in CUDA, which joins a loop's kernel and has a derivative like any built-in op."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxfuse

SOFT_CLIP = """
__device__ T soft_clip(T x, T limit) {
  const T ratio = x / limit;
  return x / sqrt(1 + ratio * ratio);
}
"""


@jaxfuse.elementwise(cuda="soft_clip(gain * x, limit)", preamble=SOFT_CLIP)
def saturate(x, gain, *, limit=1.0):
    """This reference gives the derivative, and runs wherever no kernel does."""
    return gain * x / jnp.sqrt(1 + (gain * x / limit) ** 2)


@jaxfuse.fuse
def overdrive(signal, gain):
    """A low-pass filter that saturates, with time along the first axis of `signal`."""

    def step(level, sample):
        level += 0.2 * (saturate(sample - level, gain, limit=0.5) - 0.1 * level)
        return level, level

    return jax.lax.scan(step, jnp.zeros_like(signal[0]), signal)[1]


if __name__ == "__main__":
    signal = np.random.default_rng(0).standard_normal((40, 128), np.float32)
    gain = np.linspace(0.5, 4, 128, dtype=np.float32)

    print(jaxfuse.explain(overdrive, signal, gain))
    # On a GPU this holds the CUDA against the reference.
    jaxfuse.testing.assert_parity(overdrive, signal, gain, grad=True)
    print("\nValues and gradients match plain JAX.")
