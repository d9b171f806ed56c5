"""The reference for every numerical test: plain transformers, one sequence at a time.

It imports nothing from nemo_rl.
"""

import math

import torch
from transformers import AutoModelForCausalLM, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper


def load(folder, device="cpu", dtype=torch.float32):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="eager", use_kernels=False)
    return model.to(device).eval()


def logprobs(model, sequence, mask, temperature=1.0, top_k=None, top_p=1.0):
    logits = model(torch.tensor([sequence], device=model.device), use_cache=False).logits[0].float()
    logits = TemperatureLogitsWarper(float(temperature))(None, logits)
    if top_k:
        logits = TopKLogitsWarper(top_k)(None, logits)
    if top_p < 1:
        logits = TopPLogitsWarper(top_p)(None, logits)
    positions = [position for position in range(1, len(sequence)) if mask[position]]
    return logits.log_softmax(-1)[[p - 1 for p in positions], [sequence[p] for p in positions]]


def all_logprobs(model, sequences, masks, **sampling):
    return [logprobs(model, sequence, mask, **sampling) for sequence, mask in zip(sequences, masks, strict=True)]


def grpo_loss(new, old, advantages, reference=None, beta=0.0, low=0.2, high=0.2, per_token=True):
    """Equation 3 of the DeepSeekMath paper, token by token. Each argument has one entry per sequence."""
    sums, counts = [], []
    for index, sequence in enumerate(new):
        total = 0.0
        for position, logprob in enumerate(sequence):
            ratio = torch.exp(logprob - old[index][position].detach())
            advantage = advantages[index]
            total = total - min(ratio * advantage, torch.clamp(ratio, 1 - low, 1 + high) * advantage)
            if beta:
                quotient = torch.exp(reference[index][position].detach() - logprob)
                total = total + beta * (quotient - torch.log(quotient) - 1)
        if len(sequence):
            sums.append(total)
            counts.append(len(sequence))
    if per_token:
        return sum(sums) / sum(counts)
    return sum(total / count for total, count in zip(sums, counts, strict=True)) / len(sums)


def sft_loss(model, sequences, masks):
    return -torch.cat(all_logprobs(model, sequences, masks)).mean()


def balance_loss(model, sequence):
    """Equations 17 to 20 of the DeepSeek-V3 report, for one sequence, as a mean over layers."""
    config = model.config
    layers = model(torch.tensor([sequence], device=model.device), output_router_logits=True).router_logits
    total = 0
    for logits in layers:
        scores = logits.softmax(-1)
        chosen = scores.topk(config.num_experts_per_tok).indices
        for expert in range(scores.shape[1]):
            load = scores.shape[1] * (chosen == expert).sum() / chosen.numel()
            total = total + load * scores[:, expert].mean()
    return total / len(layers)


def add_lora(model, factors, scale):
    """W x becomes W x + scale * B A x in each named linear layer, and only the factors get gradients.

    `factors` maps a layer's name to its (A, B).
    """

    def add_update(layer, inputs, output):
        return output + scale * inputs[0] @ layer.down.T @ layer.up.T

    model.requires_grad_(False)
    for name, (down, up) in factors.items():
        layer = model.get_submodule(name)
        layer.down, layer.up = torch.nn.Parameter(down.clone()), torch.nn.Parameter(up.clone())
        layer.register_forward_hook(add_update)
    return model


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: torch.zeros_like(p) if p.grad is None else p.grad.clone() for name, p in model.named_parameters()}


def error(actual, expected):
    actual, expected = (torch.as_tensor(value).detach().double().cpu() for value in (actual, expected))
    assert actual.shape == expected.shape
    return ((actual - expected).norm() / expected.norm()).item()


def gradient_error(actual, expected):
    """The worst relative error of any tensor. One whose true gradient is zero, such as a key bias, holds
    only rounding, so no tensor is judged against less than a thousandth of the whole gradient."""
    assert actual.keys() == expected.keys()
    floor = 1e-3 * math.hypot(*(gradient.norm().item() for gradient in expected.values()))
    errors = [
        (actual[name].cpu() - gradient.cpu()).norm().item() / max(gradient.norm().item(), floor)
        for name, gradient in expected.items()
    ]
    return math.inf if any(map(math.isnan, errors)) else max(errors)


def attention(query, key, value, sequences, window=None, soft_cap=None, sinks=None, chunk=None):
    """`sequences` lists the rows of each sequence, in order. Tensors are [rows, heads, dim]."""
    group = query.shape[1] // key.shape[1]
    outputs = {}
    for rows in sequences:
        q, k, v = query[rows], key[rows].repeat_interleave(group, 1), value[rows].repeat_interleave(group, 1)
        scores = torch.einsum("qhd,khd->hqk", q, k) / math.sqrt(q.shape[-1])
        if soft_cap:
            scores = soft_cap * torch.tanh(scores / soft_cap)
        distance = torch.arange(len(rows))[:, None] - torch.arange(len(rows))
        hidden = (distance < 0) | (distance >= (window or len(rows)))
        if chunk:
            hidden |= torch.arange(len(rows))[:, None] // chunk != torch.arange(len(rows)) // chunk
        scores = scores.masked_fill(hidden.to(scores.device), -math.inf)
        weights = scores.softmax(-1)
        if sinks is not None:
            weights = scores.exp() / (scores.exp().sum(-1, keepdim=True) + sinks.exp()[:, None, None])
        outputs.update(zip(rows, torch.einsum("hqk,khd->qhd", weights, v), strict=True))
    return torch.stack([outputs[row] for row in range(len(query))])
