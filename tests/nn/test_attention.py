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


@pytest.mark.parametrize("window", [None, 4])
def test_the_installed_torch_accepts_the_call_and_its_backward(monkeypatch, window):
    """Meta tensors go through torch's real operator, short of the kernel."""
    monkeypatch.setattr(attention, "_flash_applies", lambda *_: True)
    monkeypatch.setattr(attention, "_flash_attn_package", lambda: None)
    segments, _ = forest(share=True)
    rows, meta = sum(segments.query_lengths), torch.device("meta")
    inputs = [
        torch.empty(rows, heads, 32, device=meta, dtype=torch.bfloat16, requires_grad=True) for heads in (4, 2, 2)
    ]
    output = attention.attend(*inputs, segments.to(meta), window=window)
    gradients = torch.autograd.grad(output.sum(), inputs)
    assert [gradient.shape for gradient in gradients] == [tensor.shape for tensor in inputs]
