"""A fused training step on a batch that is sharded over all devices.

Each device runs the kernels on its own rows, and the program has the collectives that plain
`jax.jit` gives it. With no GPU, four CPU devices stand in.
"""

import jax
import jax.numpy as jnp
import numpy as np

import jaxfuse

jax.config.update("jax_num_cpu_devices", 4)


def loss(params, x):
    normed = x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + 1e-6)
    return jnp.mean((jax.nn.gelu(normed * params["scale"] + params["bias"]) - x) ** 2)


def step(params, x):
    value, gradients = jax.value_and_grad(loss)(params, x)
    return value, jax.tree.map(lambda p, g: p - 20 * g, params, gradients)


def main():
    devices = jax.device_count()
    batch = np.random.default_rng(0).standard_normal((64 * devices, 128), np.float32)
    with jax.set_mesh(jax.make_mesh((devices,), ("data",))):
        x = jax.device_put(batch, jax.P("data"))
        params = {"scale": jnp.ones(128), "bias": jnp.zeros(128)}
        fused, plain = jaxfuse.fuse(step), jax.jit(step)
        for number in range(3):
            expected, _ = jax.block_until_ready(plain(params, x))
            value, params = fused(params, x)
            np.testing.assert_allclose(value, expected, rtol=1e-4)
            print(f"step {number} on {devices} devices: loss {value:.4f}")


if __name__ == "__main__":
    main()
