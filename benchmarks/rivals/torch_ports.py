"""The chains, trees and rows as a PyTorch user would write them."""

import jax.numpy as jnp
import numpy as np
import torch
from torch.nn import functional
from torch.optim.adamw import adamw

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def bias_gelu(x, bias):
    return functional.gelu(x + bias, approximate="tanh")


def swiglu(x):
    gate, up = x.chunk(2, -1)
    return functional.silu(gate) * up


def mish_residual(x, y):
    return x * torch.tanh(functional.softplus(x)) + 0.5 * y


def channel_affine(x, scale, shift):
    return torch.relu(x * scale[:, None, None] + shift[:, None, None])


def image_normalize(pixels, mean, std):
    return ((pixels.float() / 255 - mean) / std).bfloat16()


def bit_mix(a, b):
    return ((a ^ b) >> 3 | (a & b) << 2) + (a | 17)


def black_scholes(spot, strike, years, rate, vol):
    spread = vol * torch.sqrt(years)
    d1 = (torch.log(spot / strike) + (rate + vol * vol / 2) * years) / spread
    n1, n2 = (0.5 + 0.5 * torch.erf(d * 0.7071067811865476) for d in (d1, d1 - spread))
    discounted = strike * torch.exp(-rate * years)
    return spot * n1 - discounted * n2, discounted * (1 - n2) - spot * (1 - n1)


def rope(x, cos, sin):
    a, b = x.chunk(2, -1)
    cos, sin = cos[:, None, :], sin[:, None, :]
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def haversine(lat1, lon1, lat2, lon2):
    lat1, lon1 = lat1[:, None], lon1[:, None]
    h = torch.sin((lat2 - lat1) / 2) ** 2
    h = h + torch.cos(lat1) * torch.cos(lat2) * torch.sin((lon2 - lon1) / 2) ** 2
    return 12742.0 * torch.asin(torch.sqrt(h.clamp(max=1.0)))


def symmetrize(x, y):
    return torch.tanh(x + y.T)


def quantize_fp8(x, scale):
    return (x.float() * scale).clamp(-448, 448).to(torch.float8_e4m3fn)


def diffusion_step(u):
    p = functional.pad(u, (1, 1, 1, 1))
    neighbours = p[2:, 1:-1] + p[:-2, 1:-1] + p[1:-1, 2:] + p[1:-1, :-2]
    return u + 0.1 * (neighbours - 4 * u) + u * (1 - u * u) * 0.01


def fifty_adamw_steps(params, m, v, grads, step):
    steps_taken = list((step - 1).repeat(len(params)).unbind())
    options = {"lr": 1e-3, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0.01}
    flags = {"fused": True, "amsgrad": False, "maximize": False}
    for _ in range(50):
        adamw(params, grads, m, v, [], steps_taken, **options, **flags)
    return params, m, v


def rms_norm(x, weight):
    h = x.float()
    return (h * torch.rsqrt((h * h).mean(-1, keepdim=True) + 1e-6) * weight).to(x.dtype)


def layer_norm(x, residual, weight, bias):
    return functional.layer_norm((x + residual).float(), weight.shape, weight, bias).to(x.dtype)


def softmax(x):
    return torch.softmax(x.float(), -1).to(x.dtype)


def mean_cross_entropy(logits, labels):
    return functional.cross_entropy(logits.float(), labels.long())


def forward(f):
    return f


def with_vjp(f):
    def both(*args):
        inputs = [x.detach().requires_grad_() for x in args[:-1]]
        out = f(*inputs)
        return out, torch.autograd.grad(out, inputs, args[-1])

    return both


def value_and_grad(f):
    def both(x, *rest):
        x = x.detach().requires_grad_()
        out = f(x, *rest)
        return out, torch.autograd.grad(out, x)

    return both


# Left out: PyTorch has no uint32 arithmetic, compiles no complex ops, and has other random bits.
PORTS = {
    "bias_gelu": (bias_gelu, forward),
    "bias_gelu_odd": (bias_gelu, forward),
    "swiglu": (swiglu, forward),
    "swiglu_vjp": (swiglu, with_vjp),
    "mish_residual": (mish_residual, forward),
    "mish_residual_vjp": (mish_residual, with_vjp),
    "channel_affine": (channel_affine, forward),
    "image_normalize": (image_normalize, forward),
    "bit_mix_u8": (bit_mix, forward),
    "black_scholes": (black_scholes, forward),
    "rope": (rope, forward),
    "haversine": (haversine, forward),
    "symmetrize": (symmetrize, forward),
    "quantize_fp8": (quantize_fp8, forward),
    "diffusion_step": (diffusion_step, forward),
    "adamw_gpt2": (fifty_adamw_steps, forward),
    "adamw_580_leaves": (fifty_adamw_steps, forward),
    "rms_norm": (rms_norm, forward),
    "rms_norm_vjp": (rms_norm, with_vjp),
    "layer_norm": (layer_norm, forward),
    "layer_norm_vjp": (layer_norm, with_vjp),
    "softmax_4k": (softmax, forward),
    "softmax_128k": (softmax, forward),
    "cross_entropy_grad": (mean_cross_entropy, value_and_grad),
}


def reference(name):
    """The port, not compiled."""
    fn, outer = PORTS[name]
    return outer(fn)


def compiled(name):
    """The port's label and its fast form."""
    fn, outer = PORTS[name]
    if fn is fifty_adamw_steps:
        return "torch fused AdamW", fn
    return "torch.compile", outer(torch.compile(fn, dynamic=False, fullgraph=True))


# Arrays cross as bytes, since NumPy and PyTorch share no bfloat16 or fp8 type.
def from_jax(array):
    data = torch.tensor(np.asarray(array).reshape(-1).view(np.uint8), device=DEVICE)
    return data.view(getattr(torch, array.dtype.name)).reshape(array.shape)


def to_jax(tensor):
    data = tensor.detach().contiguous().reshape(-1).view(torch.uint8).cpu().numpy()
    dtype = jnp.dtype(str(tensor.dtype).removeprefix("torch."))
    return jnp.asarray(data.view(dtype).reshape(tensor.shape))


def resample(array, shape):
    values = from_jax(array).reshape(-1)
    count = int(np.prod(shape))
    picks = torch.randint(len(values), (count,), dtype=torch.int32, device=DEVICE)
    return values.index_select(0, picks).reshape(shape)


def synchronize():
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def release_memory():
    synchronize()
    torch.cuda.empty_cache()
