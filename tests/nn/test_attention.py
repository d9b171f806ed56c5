"""Packed attention against the oracle. On a CPU, stand-ins take the place of the FlashAttention kernels."""

import pytest
import torch

from nemo_rl.compat import torch_varlen
from nemo_rl.nn import attention, flash
from tests.support import oracle
from tests.support.attention import VARIANTS, attention_error, documented_flash_kernel, forest


@pytest.mark.parametrize("block", [3, 512])
@pytest.mark.parametrize("share", [True, False])
@pytest.mark.parametrize(("window", "soft_cap"), VARIANTS)
def test_attention_matches_the_oracle(monkeypatch, block, share, window, soft_cap):
    monkeypatch.setattr(attention, "QUERY_BLOCK", block)
    assert attention_error(*forest(share), window, soft_cap) < 1e-5


@pytest.mark.parametrize("share", [True, False])
@pytest.mark.parametrize(("window", "soft_cap"), VARIANTS)
def test_sinks_match_the_oracle(monkeypatch, share, window, soft_cap):
    monkeypatch.setattr(attention, "QUERY_BLOCK", 3)
    assert attention_error(*forest(share), window, soft_cap, with_sinks=True) < 1e-5


@pytest.mark.parametrize("share", [True, False])
@pytest.mark.parametrize("chunk", [1, 4, 5, 11, 99])  # the prefixes end after 5 and 11 tokens
def test_chunks_match_the_oracle(share, chunk):
    assert attention_error(*forest(share), None, None, chunk=chunk) < 1e-5


@pytest.fixture
def flash_on_any_device(monkeypatch):
    monkeypatch.setattr(flash, "supports", lambda *_, **__: True)
    monkeypatch.setattr(flash, "package_kernel", lambda: None)


@pytest.mark.usefixtures("flash_on_any_device")
@pytest.mark.parametrize("share", [True, False])
@pytest.mark.parametrize("window", [None, 4])
@pytest.mark.parametrize("kernel", ["torch", "torch without GQA", "flash-attn"])
def test_the_arguments_of_the_cuda_kernels_describe_the_right_attention(monkeypatch, share, window, kernel):
    calls = []

    def varlen_attn(query, key, value, *bounds, scale, window_size, return_aux, enable_gqa=False):
        calls.append("torch" if enable_gqa else "torch without GQA")
        assert enable_gqa or query.shape[1] == key.shape[1]
        return documented_flash_kernel(query, key, value, bounds, scale, window_size), None

    def flash_attn_varlen_func(query, key, value, *bounds, softmax_scale, causal, window_size, softcap):
        calls.append("flash-attn")
        assert causal
        return documented_flash_kernel(query, key, value, bounds, softmax_scale, window_size, softcap)

    monkeypatch.setattr(torch_varlen, "varlen_attn", varlen_attn)
    monkeypatch.setattr(torch_varlen, "HAS_GQA", kernel == "torch")
    soft_cap = None
    if kernel == "flash-attn":
        monkeypatch.setattr(flash, "package_kernel", lambda: flash_attn_varlen_func)
        soft_cap = 1.5
    assert attention_error(*forest(share), window, soft_cap) < 1e-5
    assert calls == [kernel]


def test_narrower_values_reach_flash_attention_in_its_one_head_size(monkeypatch):
    def kernel(query, key, value, *args, **kwargs):
        widths.append(value.shape[-1])
        return attention.sdpa_attention(query, key, value, *args, **kwargs)

    widths, (segments, sequences) = [], forest(share=True)
    monkeypatch.setattr(flash, "supports", lambda query, value, *_, **__: query.shape[-1] == value.shape[-1])
    monkeypatch.setattr(flash, "flash_attention", kernel)
    inputs = [torch.randn(sum(segments.query_lengths), 4, width) for width in (24, 24, 16)]
    assert oracle.error(attention.attend(*inputs, segments), oracle.attention(*inputs, sequences)) < 1e-5
    assert widths == [24]


def flash_scores(query, key, query_offsets, key_offsets, scale, window_size):
    """The masked scores of all segments at once, as [heads, queries, keys]."""
    rows = torch.arange(len(query))[:, None]
    columns = torch.arange(len(key))
    segment = torch.bucketize(rows, query_offsets[1:], right=True)
    distance = rows + (key_offsets - query_offsets)[segment + 1] - columns
    max_distance = window_size[0] if window_size[0] >= 0 else len(key)
    visible = (distance >= 0) & (distance <= max_distance) & (columns >= key_offsets[segment])
    return (scale * torch.einsum("qhd,khd->hqk", query, key)).masked_fill(~visible, -torch.inf)


@pytest.mark.usefixtures("flash_on_any_device")
@pytest.mark.parametrize("share", [True, False])
@pytest.mark.parametrize("window", [None, 4])
def test_sinks_are_right_under_the_formulas_of_flash_attention(monkeypatch, share, window):
    """Algorithm 2 of the FlashAttention-2 paper rebuilds the softmax from the output and the log-sum-exp."""

    def forward(query, key, value, *bounds, scale, window_size, **_):
        scores = flash_scores(query, key, *bounds[:2], scale, window_size)
        return torch.einsum("hqk,khd->qhd", scores.softmax(-1), value), scores.logsumexp(-1)

    def backward(output_gradient, query, key, value, output, logsumexp, *settings):
        query_offsets, key_offsets, _, _, is_causal, _, scale, window_size = settings
        assert is_causal == (window is None)
        scores = flash_scores(query, key, query_offsets, key_offsets, scale, window_size)
        probabilities = (scores - logsumexp[..., None]).exp()
        probability_gradient = torch.einsum("qhd,khd->hqk", output_gradient, value)
        gradient_dot_output = (output_gradient * output).sum(-1).T[..., None]
        score_gradient = scale * probabilities * (probability_gradient - gradient_dot_output)
        query_gradient = torch.einsum("hqk,khd->qhd", score_gradient, key)
        key_gradient = torch.einsum("hqk,qhd->khd", score_gradient, query)
        value_gradient = torch.einsum("hqk,qhd->khd", probabilities, output_gradient)
        return query_gradient, key_gradient, value_gradient

    monkeypatch.setattr(torch_varlen, "HAS_GQA", False)
    monkeypatch.setattr(torch_varlen, "varlen_attn", forward)
    monkeypatch.setattr(torch.ops.torch_attn, "_varlen_attn_backward", backward)
    assert attention_error(*forest(share), window, None, with_sinks=True) < 1e-5


@pytest.mark.usefixtures("flash_on_any_device")
@pytest.mark.parametrize("with_sinks", [False, True])
@pytest.mark.parametrize("window", [None, 4])
def test_the_installed_torch_accepts_the_call_and_its_backward(window, with_sinks):
    """Meta tensors go through torch's real operator, short of the kernel."""
    segments, _ = forest(share=True)
    rows = sum(segments.query_lengths)
    shapes = {"query": (rows, 4, 32), "key": (rows, 2, 32), "value": (rows, 2, 32)}
    if with_sinks:
        shapes["sinks"] = (4,)
    meta = torch.device("meta")
    inputs = {
        name: torch.empty(shape, device=meta, dtype=torch.bfloat16, requires_grad=True)
        for name, shape in shapes.items()
    }
    output = attention.attend(**inputs, segments=segments.to(meta), window=window)
    gradients = torch.autograd.grad(output.sum(), list(inputs.values()))
    assert [gradient.shape for gradient in gradients] == list(shapes.values())
