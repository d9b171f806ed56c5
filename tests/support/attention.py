"""Compares `attend` with the oracle's attention, on any device."""

import torch

from nemo_rl.nn.attention import attend
from nemo_rl.packing.layout import lay_out
from nemo_rl.packing.plan import FlopsModel, Packed, plan
from tests.support import oracle
from tests.support.batches import groups

VARIANTS = [(None, None), (4, None), (1, None), (None, 1.5), (7, 1.5)]  # pairs of a window and a soft cap
HEADS = 4


def forest(share, prompt=6, completion=5):
    """Pack two groups under one system prompt, with padding, and with shared prefixes if `share`.

    Returns the pack's segments, and the rows of each sequence. Those rows are worked out from the tokens alone, so
    that they do not depend on the code under test.
    """
    batch = groups(count=2, size=3, prompt=prompt, completion=completion, system=5)
    (microbatch,) = plan(batch, Packed(4096, 16, "concatenative", share), FlopsModel()).microbatches
    packed_batch = batch.select(microbatch.sequences)
    inputs = packed_batch.tokens.view(len(packed_batch), -1)[:, :-1].tolist()

    row_of_prefix = {}
    sequences = []
    for index, tokens in enumerate(inputs):
        owner = None if share else index
        prefixes = [(owner, *tokens[: end + 1]) for end in range(len(tokens))]
        sequences.append([row_of_prefix.setdefault(prefix, len(row_of_prefix)) for prefix in prefixes])
    padding = list(range(len(row_of_prefix), microbatch.shape[1]))
    if padding:
        sequences.append(padding)
    return lay_out(packed_batch, microbatch).segments, sequences


def attention_error(
    segments,
    sequences,
    window,
    soft_cap,
    device="cpu",
    dtype=torch.float32,
    kv_heads=2,
    with_sinks=False,
    chunk=None,
    head_dim=32,
    heads=HEADS,
    fused=False,
):
    """The worst relative error of the output and the gradients, against the oracle in float64."""
    torch.manual_seed(0)
    rows = sum(segments.query_lengths)
    tensors = {
        "query": torch.randn(rows, heads, head_dim, device=device),
        "key": torch.randn(rows, kv_heads, head_dim, device=device),
        "value": torch.randn(rows, kv_heads, head_dim, device=device),
    }
    if with_sinks:
        tensors["sinks"] = 2 + torch.randn(heads, device=device)
    inputs = {name: tensor.to(dtype).requires_grad_() for name, tensor in tensors.items()}
    exact_inputs = {name: tensor.detach().double().requires_grad_() for name, tensor in inputs.items()}
    if chunk:
        segments = segments.in_chunks(chunk)

    actual = attend(**inputs, segments=segments.to(torch.device(device)), window=window, soft_cap=soft_cap, fused=fused)
    expected = oracle.attention(**exact_inputs, sequences=sequences, window=window, soft_cap=soft_cap, chunk=chunk)
    output_gradient = torch.randn_like(actual)
    gradients = torch.autograd.grad(actual, list(inputs.values()), output_gradient)
    exact_gradients = torch.autograd.grad(expected, list(exact_inputs.values()), output_gradient.double())

    # The gradients of query, key and value are compared as one tensor: a window of one makes the first two zero.
    errors = [
        oracle.error(actual, expected),
        oracle.error(torch.cat(gradients[:3], 1), torch.cat(exact_gradients[:3], 1)),
    ]
    if with_sinks:
        errors.append(oracle.error(gradients[3], exact_gradients[3]))
    return max(errors)


def documented_flash_kernel(query, key, value, bounds, scale, window_size, soft_cap=None):
    """What variable-length FlashAttention is documented to compute: each segment apart, aligned at the bottom right."""
    query_offsets, key_offsets, max_query_length, max_key_length = bounds
    assert query_offsets.dtype == key_offsets.dtype == torch.int32
    assert (query_offsets[-1], key_offsets[-1]) == (len(query), len(key))
    assert (query_offsets.diff().max(), key_offsets.diff().max()) == (max_query_length, max_key_length)
    assert query_offsets.diff().min() > 0
    assert scale == query.shape[-1] ** -0.5
    keys_to_the_left, keys_to_the_right = window_size
    assert keys_to_the_right == 0
    window = None if keys_to_the_left < 0 else keys_to_the_left + 1

    queries = query.split(query_offsets.diff().tolist())
    keys = key.split(key_offsets.diff().tolist())
    values = value.split(key_offsets.diff().tolist())
    outputs = []
    for q, k, v in zip(queries, keys, values, strict=True):
        prefix_length = len(k) - len(q)
        padded_queries = torch.cat([q.new_zeros(prefix_length, *q.shape[1:]), q])
        output = oracle.attention(padded_queries, k, v, [list(range(len(k)))], window, soft_cap)
        outputs.append(output[prefix_length:])
    return torch.cat(outputs)
