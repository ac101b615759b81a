"""Trains a layer of leaky integrate-and-fire neurons to fire at given rates.

A spike has no useful derivative, so a surrogate stands in for it. The loop over time is one kernel
forward and one in reverse, although all sequences of the batch share the neurons' parameters.

Usage: python examples/spiking_layer.py [plot.png]
"""

import sys

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from jax import lax

import jaxfuse

STEPS, BATCH, NEURONS = (1000, 64, 512) if jax.default_backend() == "gpu" else (80, 8, 40)
UPDATES, LEARNING_RATE, LEAK = 20, 0.15, 0.9


@jax.custom_jvp
def spike(v):
    return (v > 0).astype(v.dtype)


@spike.defjvp
def surrogate(primals, tangents):
    return spike(primals[0]), tangents[0] / (1 + 5 * jnp.abs(primals[0])) ** 2


def layer(params, currents):
    def step(voltage, current):
        voltage = LEAK * voltage + params["gain"] * current + params["bias"]
        fired = spike(voltage - 1)
        return voltage - fired, fired

    return lax.scan(step, jnp.zeros_like(currents[0]), currents)[1]


def loss(params, currents, targets):
    spikes = layer(params, currents)
    return jnp.sum((spikes.mean(axis=(0, 1)) - targets) ** 2), spikes[:, 0]


@jaxfuse.fuse
def train(params, currents, targets):
    (error, spikes), gradients = jax.value_and_grad(loss, has_aux=True)(params, currents, targets)
    return jax.tree.map(lambda p, g: p - LEARNING_RATE * g, params, gradients), error, spikes


def main(path="spiking_layer.png"):
    currents = jax.device_put(np.random.default_rng(0).random((STEPS, BATCH, NEURONS), np.float32))
    targets = 0.2 + 0.15 * np.sin(np.linspace(0, 2 * np.pi, NEURONS, dtype=np.float32))
    params = {"gain": np.full(NEURONS, 0.3, np.float32), "bias": np.zeros(NEURONS, np.float32)}
    errors = []
    for _ in range(UPDATES):
        params, error, spikes = train(params, currents, targets)
        errors.append(float(error / NEURONS) ** 0.5)

    figure, (curve, raster, rates) = plt.subplots(1, 3, figsize=(13, 4))
    curve.semilogy(errors)
    curve.set(xlabel="update", title="RMS error of the firing rates")
    raster.imshow(np.asarray(spikes).T, cmap="Greys", aspect="auto", origin="lower")
    raster.set(xlabel="time step", ylabel="neuron", title="Spikes of one sequence, trained")
    rates.plot(targets, color="gray", label="target")
    rates.plot(np.mean(np.asarray(spikes), axis=0), ".", label="that sequence")
    rates.set(xlabel="neuron", title="Spikes a step")
    rates.legend()
    figure.savefig(path)
    print(f"The error fell from {errors[0]:.4f} to {errors[-1]:.4f}. The plot is in {path}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
