"""Teaches a small network to swing up a pendulum, by evolution strategies.

The motor is too weak to lift the pendulum, so the policy must learn to rock it. Each member of the
population has weights of its own, and all their rollouts are one kernel. Needs optax.

Usage: python examples/policy_rollouts.py [plot.png]
"""

import sys

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import optax
from jax import lax

import jaxfuse

ON_GPU = jax.default_backend() == "gpu"  # a CPU only has time to check that it runs
PAIRS, STEPS, HIDDEN, GENERATIONS = (512, 200, 32, 400) if ON_GPU else (32, 20, 16, 8)
DT, GRAVITY, MOTOR, SPREAD = 0.05, 10.0, 3.0, 0.05

optimizer = optax.adam(optax.cosine_decay_schedule(0.02, GENERATIONS))


def initial_policy(key):
    shapes = [(3, HIDDEN), (HIDDEN, HIDDEN), (HIDDEN, 1)]
    draw = jax.nn.initializers.lecun_normal()
    return [(draw(k, s), jnp.zeros(s[1])) for k, s in zip(jax.random.split(key, 3), shapes)]


def rollout(policy, start):
    """The return, and the pendulum's height at each step. At an angle of zero it hangs down."""

    def step(state, _):
        angle, speed = state
        x = jnp.array([jnp.cos(angle), jnp.sin(angle), speed / 4])
        for weight, bias in policy:
            x = jnp.tanh(x @ weight + bias)
        speed += DT * (MOTOR * x[0] - GRAVITY * jnp.sin(angle) - 0.1 * speed)
        angle += DT * speed
        return (angle, speed), (-jnp.cos(angle), speed)

    heights, speeds = lax.scan(step, (start, 0.0), length=STEPS)[1]
    rewards = (1 + heights) / (2 + speeds**2)  # for height alone, it would learn to spin
    return rewards.mean(), heights


def try_both_ways(policy, key):
    """A random direction, and the returns along and against it. One start makes it a fair race."""
    noise_key, start_key = jax.random.split(key)
    noise = optax.tree_utils.tree_random_like(noise_key, policy)
    start = jax.random.uniform(start_key, minval=-jnp.pi, maxval=jnp.pi)
    pair = jax.tree.map(lambda p, n: jnp.stack([p + SPREAD * n, p - SPREAD * n]), policy, noise)
    return noise, jax.vmap(rollout, (0, None))(pair, start)[0]


@jaxfuse.fuse
def evolve(policy, state, key):
    noise, returns = jax.vmap(try_both_ways, (None, 0))(policy, jax.random.split(key, PAIRS))
    slopes = (returns[:, 0] - returns[:, 1]) / (2 * SPREAD)
    gradients = jax.tree.map(lambda n: -jnp.tensordot(slopes, n, 1) / PAIRS, noise)  # Adam descends
    updates, state = optimizer.update(gradients, state)
    return optax.apply_updates(policy, updates), state, returns.mean()


def main(path="policy_rollouts.png"):
    policy_key, *generation_keys = jax.random.split(jax.random.key(0), 1 + GENERATIONS)
    policy = untrained = initial_policy(policy_key)
    state, returns = optimizer.init(policy), []
    for key in generation_keys:
        policy, state, mean_return = evolve(policy, state, key)
        returns.append(float(mean_return))

    figure, (curve, swing) = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
    curve.plot(returns)
    curve.set(xlabel="generation", title=f"Mean return of {2 * PAIRS:,} rollouts")
    swing.plot(rollout(untrained, 0.1)[1], color="gray", label="before")
    swing.plot(rollout(policy, 0.1)[1], label="after")
    swing.set(xlabel="time step", ylabel="height", title="A rollout from near the bottom")
    swing.legend()
    figure.savefig(path)
    print(f"The return went from {returns[0]:.2f} to {returns[-1]:.2f}. The plot is in {path}.")
    print(f"\nOne generation:\n{jaxfuse.benchmark(evolve, policy, state, key)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
