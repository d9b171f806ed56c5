"""The attention function against the oracle, on any device."""

import torch

from nemo_rl.nn.attention import attend
from nemo_rl.packing.layout import lay_out
from nemo_rl.packing.plan import FlopsModel, Packed, plan
from tests.support import oracle
from tests.support.batches import groups

VARIANTS = [(None, None), (4, None), (1, None), (None, 1.5), (7, 1.5)]  # window, soft cap


def forest(share, prompt=6, completion=5):
    """Segments of two groups under a system prompt, with padding; and each sequence's rows, found from
    the tokens alone."""
    batch = groups(count=2, size=3, prompt=prompt, completion=completion, system=5)
    (microbatch,) = plan(batch, Packed(4096, 16, "concatenative", share), FlopsModel()).microbatches
    part = batch.select(microbatch.sequences)
    rows, sequences = {}, []
    for index, tokens in enumerate(part.tokens.view(len(part), -1)[:, :-1].tolist()):
        histories = [(None if share else index, *tokens[: end + 1]) for end in range(len(tokens))]
        sequences.append([rows.setdefault(history, len(rows)) for history in histories])
    padding = list(range(len(rows), microbatch.shape[1]))
    return lay_out(part, microbatch).segments, sequences + [padding] * bool(padding)


def attention_error(
    segments, sequences, window, soft_cap, device="cpu", dtype=torch.float32, kv_heads=2, with_sinks=False, chunk=None
):
    """The worst relative error of the output and the gradients."""
    torch.manual_seed(0)
    rows = sum(segments.query_lengths)
    inputs = [
        torch.randn(rows, heads, 32, device=device).to(dtype).requires_grad_() for heads in (4, kv_heads, kv_heads)
    ]
    sinks = [(2 + torch.randn(4, device=device)).to(dtype).requires_grad_()] * with_sinks
    exact_sinks = [tensor.detach().double().requires_grad_() for tensor in sinks]
    segments = segments.in_chunks(chunk) if chunk else segments
    exact = [tensor.detach().double().requires_grad_() for tensor in inputs]
    actual = attend(*inputs, segments.to(torch.device(device)), None, window, soft_cap, None, *sinks)
    expected = oracle.attention(*exact, sequences, window, soft_cap, *exact_sinks, chunk=chunk)
    direction = torch.randn_like(actual)
    ours, true = (
        torch.autograd.grad(output, tensors, direction.to(output.dtype))
        for output, tensors in ((actual, inputs + sinks), (expected, exact + exact_sinks))
    )
    # Concatenated, because a window of one leaves queries and keys with no gradient at all.
    pairs = (actual, expected), (torch.cat(ours[:3], 1), torch.cat(true[:3], 1)), *zip(ours[3:], true[3:], strict=True)
    return max(oracle.error(*pair) for pair in pairs)
