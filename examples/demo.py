"""A loop and a chain: the plan of each, its parity with plain JAX, and its time.

With an NVIDIA GPU they run as CUDA kernels. Without one, NumPy runs the same plans on small arrays.
"""

import jax
import jax.numpy as jnp

import jaxfuse


@jaxfuse.fuse
def pendulums(angle, pushes):
    """Damped pendulums, each driven by its own column of `pushes`. The whole scan is one kernel."""

    def step(state, push):
        angle, speed = state
        speed += 0.01 * (push - 0.1 * speed - jnp.sin(angle))
        return (angle + 0.01 * speed, speed), None

    (angle, _), _ = jax.lax.scan(step, (angle, jnp.zeros_like(angle)), pushes)
    return angle


@jaxfuse.fuse
def bias_gelu(x, bias):
    """Rows of odd length, which a kernel still reads in 16-byte pieces."""
    return jax.nn.gelu(x + bias)


def show(heading, function, *args):
    print(f"\n==== {heading} ====\n")
    print(jaxfuse.explain(function, *args))
    jaxfuse.testing.assert_parity(function, *args)
    print("\nparity     the results match jax.jit's")
    print(jaxfuse.benchmark(function, *args), flush=True)


def normal(seed, *shape, dtype=jnp.float32):
    return jax.random.normal(jax.random.key(seed), shape, dtype)


if __name__ == "__main__":
    on_gpu = jax.default_backend() == "gpu"
    steps, lanes, rows = (2000, 16384, 16384) if on_gpu else (50, 256, 16)
    show(f"A loop of {steps} steps", pendulums, normal(0, lanes), normal(1, steps, lanes))
    x, bias = normal(2, rows, 4099, dtype=jnp.bfloat16), normal(3, 4099, dtype=jnp.bfloat16)
    show("A chain", bias_gelu, x, bias)
