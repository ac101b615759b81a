"""Trains a cell that cuDNN lacks, a layer-normalised minimal gated unit, to echo a noisy signal.

The loop over time, with its matrix products and its norms, is one kernel forward and one in
reverse. Needs optax.

Usage: python examples/custom_cell.py [plot.png]
"""

import sys

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import optax
from jax import lax

import jaxfuse

ON_GPU = jax.default_backend() == "gpu"
STEPS, DELAY, BATCH, UNITS, UPDATES = (200, 10, 64, 64, 400) if ON_GPU else (6, 2, 16, 16, 6)
NOISE = 0.1

optimizer = optax.chain(
    optax.clip_by_global_norm(1.0), optax.adam(optax.cosine_decay_schedule(0.01, UPDATES))
)


@jax.jit
def initial_params(key):
    keys = jax.random.split(key, 2)
    inputs = jax.random.normal(keys[0], (2, UNITS))
    weights = jax.random.normal(keys[1], (2, UNITS, UNITS)) / UNITS**0.5
    gate, draft = ({"input": u, "state": w, "bias": 0 * u} for u, w in zip(inputs, weights))
    return {"gate": gate, "draft": draft, "readout": jnp.zeros(UNITS)}


def normalised(layer, x, state):
    return jax.nn.standardize(x * layer["input"] + state @ layer["state"]) + layer["bias"]


def predict(params, signal):
    def cell(state, x):
        gate = jax.nn.sigmoid(normalised(params["gate"], x, state))
        draft = jnp.tanh(normalised(params["draft"], x, gate * state))
        state += gate * (draft - state)
        return state, state

    return lax.scan(cell, jnp.zeros(UNITS), signal)[1] @ params["readout"]


def signal_and_echo(key):
    """Four random waves with noise, and the same waves without it, DELAY steps late."""
    wave_key, noise_key = jax.random.split(key)
    pitch, phase = jax.random.uniform(wave_key, (2, 4, 1))
    angles = 0.5 * pitch * jnp.arange(STEPS) + 2 * jnp.pi * phase
    waves = jnp.sin(angles).sum(axis=0) / 2
    echo = jnp.pad(waves[:-DELAY], (DELAY, 0))
    return waves + NOISE * jax.random.normal(noise_key, (STEPS,)), echo


def loss(params, signals, echoes):
    return jnp.mean((jax.vmap(predict, (None, 0))(params, signals) - echoes) ** 2)


@jaxfuse.fuse
def train(params, state, key):
    batch = jax.vmap(signal_and_echo)(jax.random.split(key, BATCH))
    error, gradients = jax.value_and_grad(loss)(params, *batch)
    updates, state = optimizer.update(gradients, state)
    return optax.apply_updates(params, updates), state, error


def main(path="custom_cell.png"):
    params_key, test_key, *batch_keys = jax.random.split(jax.random.key(0), 2 + UPDATES)
    params = initial_params(params_key)
    state, errors = optimizer.init(params), []
    for key in batch_keys:
        params, state, error = train(params, state, key)
        errors.append(float(error))
    signal, echo = jax.jit(signal_and_echo)(test_key)

    figure, (curve, sample) = plt.subplots(1, 2, figsize=(13, 4), width_ratios=(1, 2))
    curve.semilogy(errors)
    curve.set(xlabel="update", title="Mean squared error")
    sample.plot(signal, color="silver", label="input")
    sample.plot(echo, color="black", label="target")
    sample.plot(predict(params, signal), ".", color="C1", label="prediction")
    sample.set(xlabel="time step", title=f"A new signal, and its echo {DELAY} steps later")
    sample.legend()
    figure.savefig(path)
    print(f"The error fell from {errors[0]:.4f} to {errors[-1]:.4f}. The plot is in {path}.")
    print(f"\nOne training step:\n{jaxfuse.benchmark(train, params, state, test_key)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
