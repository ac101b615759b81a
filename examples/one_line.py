"""Times NumPyro's `MCMC.run` and a Flax training loop, without and with `jaxfuse.enable()`.

Neither knows of jaxfuse. Needs numpyro, flax and optax. On a CPU `enable` leaves programs to XLA,
so there the sizes are small. A first run also pays for what JAX sets up once, so the last runs are
compared, without their time to compile.
"""

import time

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
from numpyro.infer import MCMC, NUTS

import jaxfuse

ON_GPU = jax.default_backend() == "gpu"
CHAINS, DRAWS = (1024, 150) if ON_GPU else (4, 5)
BATCH, LENGTH, WIDTH, STEPS = (128, 256, 64, 100) if ON_GPU else (8, 6, 8, 5)

EFFECTS = np.array([28, 8, -3, 7, -1, 1, 18, 12], np.float32)
ERRORS = np.array([15, 10, 16, 11, 9, 11, 10, 18], np.float32)


def eight_schools():
    mean = numpyro.sample("mean", dist.Normal(0, 5))
    spread = numpyro.sample("spread", dist.HalfCauchy(5))
    with numpyro.plate("schools", 8):
        offset = numpyro.sample("offset", dist.Normal(0, 1))
        numpyro.sample("effect", dist.Normal(mean + spread * offset, ERRORS), obs=EFFECTS)


def sample():
    mcmc = MCMC(
        NUTS(eight_schools),
        num_warmup=DRAWS,
        num_samples=DRAWS,
        num_chains=CHAINS,
        chain_method="vectorized",
        progress_bar=False,
    )
    mcmc.run(jax.random.key(0))
    return f"mean effect {mcmc.get_samples()['mean'].mean():.2f}"


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, sequences):
        states = nn.RNN(nn.OptimizedLSTMCell(WIDTH))(sequences)
        return nn.Dense(4)(states.mean(axis=1))


model, optimizer = Classifier(), optax.adam(6e-4)


@jax.jit
def next_batch(step):
    """Noisy sequences, in which the feature that the label names is slightly raised."""
    for_labels, for_noise = jax.random.split(jax.random.key(step))
    labels = jax.random.randint(for_labels, (BATCH,), 0, 4)
    noise = jax.random.normal(for_noise, (BATCH, LENGTH, 16))
    return noise + 0.3 * jax.nn.one_hot(labels, 16)[:, None], labels


@jax.jit
def train_step(params, state, sequences, labels):
    def loss_of(params):
        logits = model.apply(params, sequences)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    loss, grads = jax.value_and_grad(loss_of)(params)
    updates, state = optimizer.update(grads, state)
    return optax.apply_updates(params, updates), state, loss


initialize = jax.jit(model.init)


def train():
    params = initialize(jax.random.key(0), jnp.zeros((BATCH, LENGTH, 16)))
    state = optimizer.init(params)
    for step in range(STEPS):
        params, state, loss = train_step(params, state, *next_batch(step))
    return f"last loss {loss:.3f}"


def timed(label, job):
    """The seconds that a job takes, less those in which JAX traces, lowers and compiles."""
    spans = []

    def note(event, start, end, **_):
        if event.startswith("/jax/core/compile/"):
            spans.append((start, end))

    jax.monitoring.register_event_time_span_listener(note)
    start = time.time()
    result = job()
    total = time.time() - start
    jax.monitoring.unregister_event_time_span_listener(note)

    compiling = reached = 0
    for start, end in sorted(spans):  # they nest
        compiling += max(0, end - max(start, reached))
        reached = max(reached, end)
    print(f"  {label}{total - compiling:8.3f} s, and {compiling:5.1f} s to compile; {result}")
    return total - compiling


def compare(title, job, plain_runs):
    print(title)
    with jaxfuse.enable():  # the one line
        fused = [timed(f"jaxfuse, run {n}", job) for n in (1, 2)]
    plain = [timed(f"jax.jit, run {n + 1}", job) for n in range(plain_runs)]
    print(f"  {plain[-1] / fused[-1]:.1f}x as fast" if ON_GPU else "  With no GPU, XLA ran both.")


if __name__ == "__main__":
    # NumPyro compiles its loop anew for each run, so a second one would be no warmer.
    compare(f"NumPyro: {CHAINS} NUTS chains, {DRAWS} warm-up steps and {DRAWS} draws", sample, 1)
    compare(f"Flax: {STEPS} steps of an LSTM({WIDTH}) on {BATCH} sequences of {LENGTH}", train, 2)
