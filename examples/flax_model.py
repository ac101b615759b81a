"""Trains a Flax model with one decorator on the whole step. Needs flax and optax.

Matrix products stay with XLA. Norms, activations, the loss and their gradients become kernels, and
the changes that the step makes to the model and the optimizer reach the caller.
"""

import numpy as np
import optax
from flax import nnx

import jaxfuse


class Classifier(nnx.Module):
    def __init__(self, features, width, classes, rngs):
        self.hidden = nnx.Linear(features, width, rngs=rngs)
        self.norm = nnx.LayerNorm(width, rngs=rngs)
        self.head = nnx.Linear(width, classes, rngs=rngs)

    def __call__(self, x):
        return self.head(nnx.gelu(self.norm(self.hidden(x))))


def loss_of(model, x, labels):
    return optax.softmax_cross_entropy_with_integer_labels(model(x), labels).mean()


@jaxfuse.fuse(donate_argnames=("model", "optimizer"))
def train_step(model, optimizer, x, labels):
    loss, grads = nnx.value_and_grad(loss_of)(model, x, labels)
    optimizer.update(model, grads)
    return loss


if __name__ == "__main__":
    x = np.random.default_rng(0).standard_normal((256, 16), np.float32)
    labels = x[:, :4].argmax(1)
    model = Classifier(16, 64, 4, nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(0.02), wrt=nnx.Param)

    print(jaxfuse.explain(train_step, model, optimizer, x, labels))
    losses = [float(train_step(model, optimizer, x, labels)) for _ in range(20)]
    print(f"\nIn {len(losses)} steps the loss went from {losses[0]:.3f} to {losses[-1]:.3f}.")
    assert losses[-1] < losses[0] / 2
