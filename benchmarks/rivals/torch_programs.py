"""The programs for which PyTorch has a ready-made routine, called as its users call it.

A port takes the program's JAX arguments and packs them once. It gives the call to time, and a
function that lays out the call's results as the program's.
"""

import numpy as np
import torch
from torch.nn import functional

from benchmarks.rivals.torch_ports import DEVICE, from_jax, release_memory, synchronize, to_jax

__all__ = ["PORTS", "checked_results", "release_memory", "synchronize", "to_jax"]

LSTM_GATES = "ifgo"  # in the order in which PyTorch stacks them


def lstm_forward(params, x):
    lstm, x = _lstm(params).eval(), from_jax(x)

    def call():
        with torch.no_grad():
            return lstm(x)[0]

    return call, lambda outputs: outputs


def lstm_grad(params, x):
    lstm, x = _lstm(params), from_jax(x)
    weights = lstm.weight_ih_l0, lstm.weight_hh_l0, lstm.bias_hh_l0

    def call():
        loss = ((lstm(x)[0] - 0.5) ** 2).mean()
        return loss, *torch.autograd.grad(loss, weights)

    def unpack(results):
        loss, *grads = results
        cell = {}
        for gate, of_input, of_hidden, bias in zip(LSTM_GATES, *(g.chunk(4) for g in grads)):
            cell[f"i{gate}"] = {"kernel": of_input.T}
            cell[f"h{gate}"] = {"kernel": of_hidden.T, "bias": bias}
        return loss, cell

    return call, unpack


def _lstm(params):
    cell = params["params"]["cell"]

    def stacked(side, part):
        return np.concatenate([np.asarray(cell[side + gate][part]).T for gate in LSTM_GATES])

    bias = stacked("h", "bias")  # Flax has one bias where PyTorch has two
    kernels = stacked("i", "kernel"), stacked("h", "kernel")
    return _recurrent(torch.nn.LSTM, *kernels, np.zeros_like(bias), bias)


def gru_classifier_grad(model, x, y):
    cell, x, y = model.cell, from_jax(x), from_jax(y)
    # Of PyTorch's three biases on the hidden state, Equinox has only the last.
    bias_hh = np.pad(cell.bias_n, (2 * cell.hidden_size, 0))
    gru = _recurrent(torch.nn.GRU, cell.weight_ih, cell.weight_hh, cell.bias, bias_hh)
    head = _loaded(torch.nn.Linear(cell.hidden_size, 1), model.head.weight, model.head.bias)
    weights = *gru.parameters(), *head.parameters()

    def call():
        last_state = gru(x)[1][0]
        loss = functional.binary_cross_entropy_with_logits(head(last_state).squeeze(1), y)
        return loss, *torch.autograd.grad(loss, weights)

    def unpack(results):
        *others, of_bias_hh, of_head_weight, of_head_bias = results
        return *others, of_bias_hh.chunk(3)[-1], of_head_weight, of_head_bias

    return call, unpack


def _recurrent(layer, weight_ih, weight_hh, bias_ih, bias_hh):
    module = layer(weight_ih.shape[1], weight_hh.shape[1], batch_first=True)
    module = _loaded(module, weight_ih, weight_hh, bias_ih, bias_hh)
    module.flatten_parameters()
    return module


def _loaded(module, *arrays):
    module.load_state_dict(dict(zip(module.state_dict(), map(from_jax, arrays), strict=True)))
    return module.to(DEVICE)


def ctc_grad(logits, logit_pad, labels, label_pad):
    logits, labels = from_jax(logits).requires_grad_(), from_jax(labels).long()
    # PyTorch reads the lengths on the host, so on the device they would make each call wait.
    lengths = [torch.tensor((np.asarray(pad) == 0).sum(1)) for pad in (logit_pad, label_pad)]

    def call():
        log_probs = logits.log_softmax(-1).transpose(0, 1)
        # Its own "mean" would also divide each loss by the length of its labels.
        loss = functional.ctc_loss(log_probs, labels, *lengths, reduction="none").mean()
        return loss, *torch.autograd.grad(loss, logits)

    return call, lambda results: results


PORTS = {
    **{f"linen_lstm{hidden}_fwd": ("cuDNN", lstm_forward) for hidden in (32, 64, 128, 256)},
    **{f"linen_lstm{hidden}_grad": ("cuDNN", lstm_grad) for hidden in (64, 128)},
    "eqx_gru64_grad": ("cuDNN", gru_classifier_grad),
    "optax_ctc_grad": ("torch CTC", ctc_grad),
}


def checked_results(port, args):
    """The results to check. TF32 is off for these, as its rounding alone nears the tolerance."""
    call, unpack = port(*args)
    default = torch.backends.cudnn.allow_tf32
    torch.backends.cudnn.allow_tf32 = False
    try:
        return unpack(call())
    finally:
        torch.backends.cudnn.allow_tf32 = default
