"""The convolution and the recurrences over a forest, against their definitions, token by token in float64."""

from dataclasses import replace

import torch
from torch.nn.functional import normalize, silu

from nemo_rl.nn.recurrent import Recurrences
from nemo_rl.packing.layout import lay_out
from nemo_rl.packing.plan import FlopsModel, Packed, plan
from tests.support import oracle
from tests.support.batches import sequence_rows


def conv(inputs, weight, bias):
    rows = [
        sum(weight[:, -1 - back] * inputs[row - back] for back in range(min(row + 1, 4))) for row in range(len(inputs))
    ]
    return silu(torch.stack(rows) + bias)


def delta_rule(query, key, value, decay, beta):
    """Equation 10 of the Gated DeltaNet paper. Two heads share each key."""
    query, key = (normalize(heads, dim=-1).repeat_interleave(2, 1) for heads in (query, key))
    state, outputs = 0 * torch.einsum("hv,hk->hvk", value[0], key[0]), []
    for q, k, v, a, b in zip(query, key, value, decay.exp()[..., None, None], beta[..., None, None], strict=True):
        state = a * (state - b * state @ torch.einsum("hi,hj->hij", k, k)) + b * torch.einsum("hv,hk->hvk", v, k)
        outputs.append(torch.einsum("hvk,hk->hv", state, q) / q.shape[-1] ** 0.5)
    return torch.stack(outputs)


def mamba2(query, key, value, decay):
    state, outputs = 0, []
    for q, k, v, a in zip(query.repeat_interleave(2, 1), key.repeat_interleave(2, 1), value, decay.exp(), strict=True):
        state = a[:, None, None] * state + torch.einsum("hv,hk->hvk", v, k)
        outputs.append(torch.einsum("hvk,hk->hv", state, q))
    return torch.stack(outputs)


def mamba(query, key, value, step, rates):
    state, outputs = 0, []
    for q, k, v, dt in zip(query, key, value, step, strict=True):
        state = (dt[:, None] * rates).exp() * state + torch.outer(dt * v, k)
        outputs.append(state @ q)
    return torch.stack(outputs)


def _arguments(name, rows):
    """Those with a value for each row, the parameters, and the settings."""
    heads = [torch.randn(rows, count, 16) for count in (1, 1, 2)] + [-0.1 * torch.rand(rows, 2)]
    return {
        "conv": ([torch.randn(rows, 6)], [torch.randn(6, 4), torch.randn(6)], [True]),
        "delta_rule": ([*heads, torch.rand(rows, 2)], [], []),
        "mamba2": (heads, [], []),
        "mamba": ([*torch.randn(2, rows, 4), torch.randn(rows, 6), torch.rand(rows, 6)], [-0.2 * torch.rand(6, 4)], []),
    }[name]


OPERATORS = {function.__name__: function for function in (conv, delta_rule, mamba2, mamba)}


def operator_error(name, batch, kernels, device="cpu", dtype=torch.float32):
    """The worst relative error of the output and of each gradient, with the batch as one pack."""
    torch.manual_seed(0)
    (microbatch,) = plan(batch, Packed(8192, 4), FlopsModel()).microbatches
    layout = lay_out(batch.select(microbatch.sequences), microbatch)
    by_row, parameters, settings = _arguments(name, layout.tokens.numel())
    inputs = [tensor.to(device, dtype, copy=True).requires_grad_() for tensor in by_row + parameters]
    exact = [tensor.detach().cpu().double().requires_grad_() for tensor in inputs]
    actual = getattr(Recurrences(replace(layout.forest, device=torch.device(device)), kernels), name)(
        *inputs, *settings
    )
    outputs = {}
    for rows in sequence_rows(layout.segments):
        sequence_outputs = OPERATORS[name](*(tensor[rows] for tensor in exact[: len(by_row)]), *exact[len(by_row) :])
        outputs.update(zip(rows, sequence_outputs, strict=True))
    expected = torch.stack([outputs[row] for row in range(len(actual))])
    direction = torch.randn_like(actual)
    gradients = (
        torch.autograd.grad(actual, inputs, direction),
        torch.autograd.grad(expected, exact, direction.cpu().double()),
    )
    return max(oracle.error(*pair) for pair in ((actual, expected), *zip(*gradients, strict=True)))
