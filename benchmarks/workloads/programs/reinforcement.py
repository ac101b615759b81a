"""Reinforcement learning and evolution. Each returns means, which a flipped choice barely moves."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.workloads.base import f32
from benchmarks.workloads.programs.common import dense, program


def lane_means(tree, axis):
    """Means over lanes of arrays that are first written in full, as their consumer would need."""
    return jax.tree.map(lambda x: x.astype(f32).mean(axis), lax.optimization_barrier(tree))


def actor_critic(actions):
    import flax.linen as nn

    class ActorCritic(nn.Module):
        @nn.compact
        def __call__(self, x):
            trunk = lambda: nn.tanh(nn.Dense(64)(nn.tanh(nn.Dense(64)(x))))
            return nn.Dense(actions)(trunk()), nn.Dense(1)(trunk())[..., 0]

    return ActorCritic()


def rollout(name, env_name, observations, actions):
    def fn(params, key, envs, steps):
        import gymnax

        env, env_params = gymnax.make(env_name)
        n = envs.shape[0]
        key, reset_key = jax.random.split(key)
        obs, state = jax.vmap(env.reset, (0, None))(jax.random.split(reset_key, n), env_params)

        def step(carry, _):
            state, obs, key = carry
            key, action_key, step_key = jax.random.split(key, 3)
            out, value = actor_critic(actions).apply(params, obs)
            action = jax.random.categorical(action_key, out)
            log_prob = jnp.take_along_axis(jax.nn.log_softmax(out), action[:, None], -1)[:, 0]
            keys = jax.random.split(step_key, n)
            new_obs, state, reward, *done, _ = jax.vmap(env.step, (0, 0, 0, None))(
                keys, state, action, env_params
            )
            done = functools.reduce(jnp.logical_or, done)
            return (state, new_obs, key), (done, action, value, reward, log_prob, obs)

        return lane_means(lax.scan(step, (state, obs, key), None, steps.shape[0])[1], 1)

    def make(d, s):
        params = actor_critic(actions).init(d.key(), jnp.zeros(observations))
        return params, d.key(), jnp.zeros(s(4096, 8)), jnp.zeros(s(128, 6))

    return program(name, fn, make, needs=("flax.linen", "gymnax"))


def evolution_strategy(hidden):
    sizes = list(zip((3, *hidden), (*hidden, 1)))

    def fitness(params, start):
        def step(state, _):
            angle, speed = state
            h = jnp.array([jnp.cos(angle), jnp.sin(angle), speed])
            for w, b in params:
                h = jnp.tanh(h @ w + b)
            torque = 2 * h[0]
            cost = (
                ((angle + jnp.pi) % (2 * jnp.pi) - jnp.pi) ** 2 + 0.1 * speed**2 + 0.001 * torque**2
            )
            speed = jnp.clip(speed + (15 * jnp.sin(angle) + 3 * torque) * 0.05, -8, 8)
            return (angle + 0.05 * speed, speed), -cost

        return lax.scan(step, (start, 0.0), None, 200)[1].mean()

    def fn(mean, key, starts):
        leaves, tree = jax.tree.flatten(mean)
        keys = jax.random.split(key, len(leaves))
        noise = tree.unflatten(
            [jax.random.normal(k, starts.shape + x.shape) for k, x in zip(keys, leaves)]
        )
        score = jax.vmap(fitness)(jax.tree.map(lambda m, e: m + 0.05 * e, mean, noise), starts)
        weight = jax.nn.standardize(score) / score.size
        return score.mean(), jax.tree.map(
            lambda m, e: m + 0.01 * jnp.tensordot(weight, e, 1), mean, noise
        )

    def make(d, s):
        mean = [(0.1 * dense(d, *x), jnp.zeros(x[1])) for x in sizes]
        return mean, d.key(), d.uniform(2.5, 3.5, s(8192, 6))

    return program("es_mlp" + "x".join(map(str, hidden)), fn, make)


PROGRAMS = [
    rollout("rollout_cartpole", "CartPole-v1", 4, 2),
    evolution_strategy((32, 32)),
]
