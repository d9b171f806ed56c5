from itertools import pairwise

import pytest
import torch

from nemo_rl.nn import attention
from tests.support import oracle
from tests.support.attention import VARIANTS, attention_error, forest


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


def documented_kernel(query, key, value, query_offsets, key_offsets, max_query, max_key, scale, reach, cap=None):
    """What varlen FlashAttention is documented to compute: each segment apart, aligned bottom-right."""
    assert query_offsets.dtype == key_offsets.dtype == torch.int32
    assert (query_offsets[-1], key_offsets[-1]) == (len(query), len(key))
    assert (query_offsets.diff().max(), key_offsets.diff().max()) == (max_query, max_key)
    assert query_offsets.diff().min() > 0
    assert (scale, reach[1]) == (query.shape[-1] ** -0.5, 0)
    outputs = []
    for (q0, q1), (k0, k1) in zip(pairwise(query_offsets), pairwise(key_offsets), strict=True):
        padded = torch.cat([query.new_zeros(k1 - k0 - (q1 - q0), *query.shape[1:]), query[q0:q1]])
        window = None if reach[0] < 0 else reach[0] + 1
        outputs.append(
            oracle.attention(padded, key[k0:k1], value[k0:k1], [list(range(k1 - k0))], window, cap)[q0 - q1 :]
        )
    return torch.cat(outputs)


@pytest.mark.parametrize("share", [True, False])
@pytest.mark.parametrize("window", [None, 4])
@pytest.mark.parametrize("kernel", ["torch", "torch without GQA", "flash-attn"])
def test_the_arguments_of_the_cuda_kernels_describe_the_right_attention(monkeypatch, share, window, kernel):
    calls = []

    def varlen_attn(*arguments, scale, window_size, enable_gqa=False):
        calls.append(kernel)
        assert enable_gqa or arguments[0].shape[1] == arguments[1].shape[1]
        return documented_kernel(*arguments, scale, window_size)

    def flash_attn_varlen_func(*arguments, softmax_scale, causal, window_size, softcap):
        calls.append(kernel)
        assert causal
        return documented_kernel(*arguments, softmax_scale, window_size, softcap)

    is_package = kernel == "flash-attn"
    monkeypatch.setattr(attention, "_flash_applies", lambda *_: True)
    monkeypatch.setattr(attention, "_VARLEN_HAS_GQA", kernel == "torch")
    monkeypatch.setattr(attention, "varlen_attn", None if is_package else varlen_attn)
    monkeypatch.setattr(attention, "_flash_attn_package", lambda: flash_attn_varlen_func if is_package else None)
    assert attention_error(*forest(share), window, 1.5 if is_package else None) < 1e-5
    assert calls == [kernel]


def flash_scores(query, key, query_offsets, key_offsets, scale, reach):
    """[heads, queries, keys], for all segments at once."""
    rows, columns = torch.arange(len(query))[:, None], torch.arange(len(key))
    own = torch.bucketize(rows, query_offsets[1:], right=True)
    behind = rows + (key_offsets - query_offsets)[own + 1] - columns
    visible = (behind >= 0) & (columns >= key_offsets[own]) & (behind <= (reach[0] if reach[0] >= 0 else len(key)))
    return (scale * torch.einsum("qhd,khd->hqk", query, key)).masked_fill(~visible, -torch.inf)


@pytest.mark.parametrize("share", [True, False])
@pytest.mark.parametrize("window", [None, 4])
def test_sinks_are_right_under_the_formulas_of_flash_attention(monkeypatch, share, window):
    """Algorithm 2 of the FlashAttention-2 paper rebuilds the softmax from the output and the log-sum-exp."""

    def forward(query, key, value, *bounds, return_aux, scale, window_size):
        scores = flash_scores(query, key, *bounds[:2], scale, window_size)
        return torch.einsum("hqk,khd->qhd", scores.softmax(-1), value), scores.logsumexp(-1)

    def backward(gradient, query, key, value, output, totals, *rest):
        query_offsets, key_offsets, _, _, is_causal, _, scale, reach = rest
        assert is_causal == (window is None)
        shares = (flash_scores(query, key, query_offsets, key_offsets, scale, reach) - totals[..., None]).exp()
        of_shares = torch.einsum("qhd,khd->hqk", gradient, value)
        of_scores = scale * shares * (of_shares - (gradient * output).sum(-1).T[..., None])
        of_query, of_key = torch.einsum("hqk,khd->qhd", of_scores, key), torch.einsum("hqk,qhd->khd", of_scores, query)
        return of_query, of_key, torch.einsum("hqk,qhd->khd", shares, gradient)

    monkeypatch.setattr(attention, "_flash_applies", lambda *_: True)
    monkeypatch.setattr(attention, "_VARLEN_HAS_GQA", False)
    monkeypatch.setattr(attention, "varlen_attn", forward)
    monkeypatch.setattr(torch.ops.torch_attn, "_varlen_attn_backward", backward)
    assert attention_error(*forest(share), window, None, with_sinks=True) < 1e-5


@pytest.mark.parametrize("with_sinks", [False, True])
@pytest.mark.parametrize("window", [None, 4])
def test_the_installed_torch_accepts_the_call_and_its_backward(monkeypatch, window, with_sinks):
    """Meta tensors go through torch's real operator, short of the kernel."""
    monkeypatch.setattr(attention, "_flash_applies", lambda *_: True)
    monkeypatch.setattr(attention, "_flash_attn_package", lambda: None)
    segments, _ = forest(share=True)
    rows, meta = sum(segments.query_lengths), torch.device("meta")
    inputs = [
        torch.empty(rows, heads, 32, device=meta, dtype=torch.bfloat16, requires_grad=True) for heads in (4, 2, 2)
    ]
    inputs += [torch.empty(4, device=meta, dtype=torch.bfloat16, requires_grad=True)] * with_sinks
    output = attention.attend(*inputs[:3], segments.to(meta), None, window, None, None, *inputs[3:])
    gradients = torch.autograd.grad(output.sum(), inputs)
    assert [gradient.shape for gradient in gradients] == [tensor.shape for tensor in inputs]
