"""Drawing tokens from logits, by inverting their cumulative distribution at uniform random numbers."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from nemo_rl.nn.kernels.native import library

# A token is found in two searches: for its block of this many tokens, and within that block. One cumulative sum over
# the whole vocabulary would take longer than the softmax, because it must be in float64 and is sequential.
BLOCK = 256


type Draws = tuple[list[int], list[float]]  # the tokens, and their logprobs


def draw_in_torch(logits: Tensor, rows: list[int], uniforms: list[float]) -> Draws:
    """Draw one token for each uniform number. A token of probability 0 is never drawn.

    One NaN among a row's logits gives an arbitrary token, with a logprob of NaN.

    Args:
        logits: [distributions, vocabulary], in float32.
        rows: The distribution of each draw.
        uniforms: A number for each draw, from 0 up to but not including 1.
    """
    chosen_rows = torch.tensor(rows, device=logits.device)
    probabilities = logits.softmax(-1)
    vocabulary = probabilities.shape[1]
    if vocabulary % BLOCK:
        probabilities = pad(probabilities, (0, -vocabulary % BLOCK))
    by_block = probabilities.unflatten(1, (-1, BLOCK))
    blocks, within_blocks = _invert(by_block.sum(-1)[chosen_rows], logits.new_tensor(uniforms, dtype=torch.float64))
    places, _ = _invert(by_block[chosen_rows, blocks], within_blocks)
    tokens = (blocks * BLOCK + places).clamp_(max=vocabulary - 1)
    return tokens.tolist(), probabilities[chosen_rows, tokens].log().tolist()


def draw_natively(logits: Tensor, rows: list[int], uniforms: list[float]) -> Draws:
    """`draw_in_torch` on a CPU, as one kernel that writes no probabilities to memory."""
    library.require_shapes(len(rows) == len(uniforms) and 0 <= min(rows) <= max(rows) < len(logits), logits)
    tokens = torch.empty(len(rows), dtype=torch.int64)
    logprobs = logits.new_empty(len(rows))
    inputs = logits.contiguous(), torch.tensor(rows), uniforms
    library.call("draw_tokens", tokens, logprobs, *inputs, len(rows), logits.shape[1])
    return tokens.tolist(), logprobs.tolist()


def likeliest(logits: Tensor, rows: list[int]) -> Draws:
    """Greedy decoding's tokens, in place of a draw."""
    tokens = logits.argmax(-1, keepdim=True)
    return tokens[rows, 0].tolist(), logits.log_softmax(-1).gather(1, tokens)[rows, 0].tolist()


def _invert(weights: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """Lay each row of weights along the interval from 0 to 1, and find the weight that its uniform number falls in.

    Returns that weight's index, and how far into the weight the number lies, which is a uniform number again.
    """
    bounds = pad(weights.cumsum(-1, dtype=torch.float64), (1, 0))
    targets = uniforms.clamp(max=1 - 2**-50)[:, None] * bounds[:, -1:]  # below the total, even after rounding
    indices = (torch.searchsorted(bounds, targets, right=True) - 1).clamp_(0, weights.shape[1] - 1)
    lower = bounds.gather(1, indices)
    upper = bounds.gather(1, indices + 1)
    return indices[:, 0], ((targets - lower) / (upper - lower))[:, 0]
