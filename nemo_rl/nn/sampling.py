"""The distribution that tokens are drawn from. Generator and trainer both take it from here."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Sampling:
    """Temperature first, then top-k, then top-p over what top-k left. Temperature 0 is greedy."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    with_entropy: bool = False  # scores are then [labels, 2]: the logprob, and the entropy at that position

    @property
    def cuts(self) -> bool:
        return self.top_k is not None or self.top_p < 1

    def logprobs(self, logits: Tensor) -> Tensor:
        """[rows, vocabulary], with -inf outside the cut. Greedy decoding reports temperature 1."""
        return self._cut(self.tempered(logits)).log_softmax(-1)

    def score(self, logits: Tensor, rows: Tensor, labels: Tensor) -> Tensor:
        """The logprob of each label at its row of `logits`.

        Rounding or an update can push a sampled token out of the cut. It is then counted in, and so
        stays finite.
        """
        logits = self.tempered(logits)
        kept = self._cut(logits)
        if kept is logits:
            logprobs = logits.log_softmax(-1)[rows, labels]
        else:
            chosen, total = logits[rows, labels], kept.logsumexp(-1)[rows]
            outside = kept.detach()[rows, labels].isneginf()
            logprobs = chosen - torch.where(outside, torch.logaddexp(total, chosen), total)
        return torch.stack([logprobs, entropy(kept)[rows]], 1) if self.with_entropy else logprobs

    def tempered(self, logits: Tensor) -> Tensor:
        return logits.float() if self.temperature in (0, 1) else logits.float() / self.temperature

    def _cut(self, logits: Tensor) -> Tensor:
        """Tokens that tie with the last one kept are kept too, so the cut depends on no sort order."""
        if self.top_k is not None and self.top_k < logits.shape[-1]:
            floor = logits.detach().topk(self.top_k).values[:, -1:]
            logits = logits.masked_fill(logits < floor, -torch.inf)
        if self.top_p < 1:
            ranked = logits.detach().sort(descending=True).values
            last = (ranked.softmax(-1).cumsum(-1)[:, :-1] < self.top_p).sum(-1, keepdim=True)
            logits = logits.masked_fill(logits < ranked.gather(-1, last), -torch.inf)
        return logits


def entropy(logits: Tensor) -> Tensor:
    """Of the softmax over the last axis, which may hold -inf."""
    logprobs = logits.log_softmax(-1)
    return -(logprobs.exp() * logprobs.masked_fill(logprobs.isneginf(), 0)).sum(-1)
