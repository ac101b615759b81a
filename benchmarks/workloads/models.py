"""The two whole-model workloads: one training step each, with the whole loss under `fuse`."""

from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from benchmarks.workloads.base import Workload, bf16, f32


class Transformer(nn.Module):
    layers: int
    width: int
    heads: int
    vocab: int
    gelu: Callable

    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(self.vocab, self.width, dtype=bf16)
        x = embed(tokens) + nn.Embed(tokens.shape[1], self.width, dtype=bf16)(
            jnp.arange(tokens.shape[1])
        )
        mask = nn.make_causal_mask(tokens, dtype=bool)
        for _ in range(self.layers):
            x += nn.MultiHeadDotProductAttention(self.heads, dtype=bf16)(
                nn.LayerNorm(dtype=bf16)(x), mask=mask
            )
            hidden = self.gelu(nn.Dense(4 * self.width, dtype=bf16)(nn.LayerNorm(dtype=bf16)(x)))
            x += nn.Dense(self.width, dtype=bf16)(hidden)
        return embed.attend(nn.LayerNorm(dtype=bf16)(x))


class ResNet(nn.Module):
    widths: tuple[int, ...]
    relu: Callable

    @nn.compact
    def __call__(self, x):
        def conv(x, width, size, stride=1):
            x = nn.Conv(width, (size, size), stride, use_bias=False, dtype=bf16)(x)
            return nn.BatchNorm(use_running_average=False, dtype=bf16)(x)

        x = self.relu(conv(x, self.widths[0], 4, 4))
        for width in self.widths:
            stride = 1 if width == x.shape[-1] else 2
            skip = x if stride == 1 else conv(x, width, 1, stride)
            x = self.relu(skip + conv(self.relu(conv(x, width, 3, stride)), width, 3))
        return nn.Dense(1000, dtype=bf16)(x.mean((1, 2)))


def models(small: bool = False, decorate: Callable = lambda f: f) -> list[Workload]:
    """Both workloads, with `decorate` applied to their activation functions."""
    gelu, relu = decorate(nn.gelu), decorate(nn.relu)
    gpt = Transformer(1, 8, 2, 51, gelu) if small else Transformer(6, 768, 12, 50257, gelu)
    resnet = ResNet((4, 8) if small else (64, 64, 128, 128, 256, 256, 512, 512), relu)

    def mean_loss(logits, labels):
        return optax.softmax_cross_entropy_with_integer_labels(logits.astype(f32), labels).mean()

    def gpt_loss(variables, tokens):
        return mean_loss(gpt.apply(variables, tokens), jnp.roll(tokens, -1, 1))

    def gpt_args(draw, _):
        tokens = draw.ints(gpt.vocab, *((2, 6) if small else (8, 1024)))
        return jax.jit(gpt.init)(draw.key(), tokens), tokens

    def resnet_loss(params, stats, images, labels):
        logits, state = resnet.apply(
            {"params": params, "batch_stats": stats}, images, mutable="batch_stats"
        )
        return mean_loss(logits, labels), state

    def resnet_args(draw, _):
        images = draw.normal(*((4, 16, 16, 3) if small else (256, 224, 224, 3)), dtype=bf16)
        variables = jax.jit(resnet.init)(draw.key(), images)
        return variables["params"], variables["batch_stats"], images, draw.ints(1000, len(images))

    return [
        Workload("transformer", "model", gpt_loss, gpt_args, jax.value_and_grad),
        Workload(
            "resnet",
            "model",
            resnet_loss,
            resnet_args,
            lambda f: jax.value_and_grad(f, has_aux=True),
        ),
    ]
