"""An AdamW update of a whole tree of parameters, in place and in a few launches. Needs optax."""

import jax
import numpy as np
import optax

import jaxfuse

optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))


@jaxfuse.fuse(donate_argnames=("params", "state"))
def update(params, state, grads):
    updates, state = optimizer.update(grads, state, params)
    return optax.apply_updates(params, updates), state


def random_tree(seed, layers=4, width=64):
    random = np.random.default_rng(seed)
    draw = lambda *shape: jax.device_put(random.standard_normal(shape, np.float32))
    return [{"weight": draw(width, width), "bias": draw(width)} for _ in range(layers)]


if __name__ == "__main__":
    params, grads = random_tree(0), random_tree(1)
    state = optimizer.init(params)

    print(jaxfuse.explain(update, params, state, grads))
    jaxfuse.testing.assert_parity(update, params, state, grads)  # donates nothing
    for _ in range(3):
        params, state = update(params, state, grads)  # the old arrays are gone
    count = optax.tree_utils.tree_get(state, "count")
    print(f"\nThe update matches jax.jit's, and ran {count} times.")
