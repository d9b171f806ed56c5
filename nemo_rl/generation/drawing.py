"""Drawing tokens from their probabilities, given uniform random numbers."""

import torch
from torch import Tensor
from torch.nn.functional import pad

# A token is found in two searches: for its block of this many tokens, and within that block. One cumulative sum over
# the whole vocabulary would take longer than the softmax, because it must be in float64 and is sequential.
BLOCK = 256


def draw_tokens(probabilities: Tensor, rows: Tensor, uniforms: Tensor) -> Tensor:
    """Draw one token for each uniform number, by inverting the cumulative distribution of its row.

    A token of probability 0 is never drawn. A row of NaN gives an arbitrary token.

    Args:
        probabilities: [distributions, vocabulary].
        rows: [draws], the distribution of each draw.
        uniforms: [draws], in float64, from 0 up to but not including 1.
    """
    vocabulary = probabilities.shape[1]
    if vocabulary % BLOCK:
        probabilities = pad(probabilities, (0, -vocabulary % BLOCK))
    by_block = probabilities.unflatten(1, (-1, BLOCK))
    blocks, within_blocks = _invert(by_block.sum(-1)[rows], uniforms)
    places, _ = _invert(by_block[rows, blocks], within_blocks)
    return (blocks * BLOCK + places).clamp_(max=vocabulary - 1)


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
