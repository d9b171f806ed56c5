"""The chunked head against whole logits, on any device."""

import torch

from nemo_rl.nn.head import Head
from nemo_rl.nn.kernels.table import PLAIN
from nemo_rl.nn.outputs import OutputSpec
from nemo_rl.nn.sampling import Sampling
from tests.support import oracle


def head_error(rows, vocabulary, device="cpu", dtype=torch.float32, kernels=PLAIN):
    """The worst relative error of the logprobs and the three gradients. Rows have no, one or many targets."""
    torch.manual_seed(0)
    tensors = torch.randn(rows, 64), torch.randn(vocabulary, 64) / 4, torch.randn(vocabulary)
    hidden, weight, bias = inputs = [tensor.to(device, dtype).requires_grad_() for tensor in tensors]
    sources, labels = torch.randint(rows, (rows,)), torch.randint(vocabulary, (rows,))
    head = Head(weight, bias, scale=0.5, soft_cap=4.0, kernels=kernels)
    actual = head.outputs(hidden, sources, labels[:, None], OutputSpec(Sampling(0.7)))["logprobs"]

    exact = [tensor.detach().double().requires_grad_() for tensor in inputs]
    logits = 4.0 * torch.tanh(0.5 * (exact[0] @ exact[1].T + exact[2]) / 4.0)
    expected = (logits / 0.7).log_softmax(-1)[sources, labels]
    direction = torch.randn_like(actual)
    gradients = torch.autograd.grad(actual, inputs, direction), torch.autograd.grad(expected, exact, direction.double())
    return max(oracle.error(actual, expected), *map(oracle.error, *gradients))
