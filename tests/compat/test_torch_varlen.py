"""These fail when torch changes what `compat/torch_varlen.py` relies on."""

import torch

from nemo_rl.compat import torch_varlen


def test_the_private_backward_takes_its_arguments_in_the_order_that_we_pass_them():
    schema = torch.ops.torch_attn._varlen_attn_backward.default._schema
    expected = "grad_out query key value out lse cu_seq_q cu_seq_k max_q max_k is_causal rng_state scale window_size"
    assert [argument.name for argument in schema.arguments][:14] == expected.split()
    assert all(argument.has_default_value() for argument in schema.arguments[14:])


def test_key_heads_are_repeated_only_for_an_old_torch():
    assert torch_varlen.HAS_GQA or torch.__version__ < "2.14"


def test_forward_takes_shared_key_heads_and_returns_the_log_sum_exp_by_head():
    query = torch.empty(10, 4, 32, device="meta", dtype=torch.bfloat16)
    key = torch.empty(10, 2, 32, device="meta", dtype=torch.bfloat16)
    key = torch_varlen.with_supported_heads(key, query_heads=4)
    offsets = torch.empty(2, device="meta", dtype=torch.int32)
    bounds = torch_varlen.Bounds(offsets, offsets, 10, 10)
    output, logsumexp = torch_varlen.varlen_forward(query, key, key, bounds, 1.0, torch_varlen.CAUSAL)
    assert output.shape == (10, 4, 32)
    assert logsumexp.shape == (4, 10)
