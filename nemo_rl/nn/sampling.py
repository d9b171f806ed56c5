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

    @property
    def has_top_k_or_top_p(self) -> bool:
        return self.top_k is not None or self.top_p < 1

    def logprobs(self, logits: Tensor) -> Tensor:
        """Return [rows, vocabulary], with -inf outside top-k and top-p. Greedy decoding reports temperature 1."""
        return self.cut(self.tempered(logits)).log_softmax(-1)

    def tempered(self, logits: Tensor) -> Tensor:
        return logits.float() if self.temperature in (0, 1) else logits.float() / self.temperature

    def cut(self, logits: Tensor) -> Tensor:
        """Set logits outside top-k and top-p to -inf. Ties with the last one kept stay, so no sort order matters."""
        if self.top_k is not None and self.top_k < logits.shape[-1]:
            floor = logits.detach().topk(self.top_k).values[:, -1:]
            logits = logits.masked_fill(logits < floor, -torch.inf)
        if self.top_p < 1:
            ranked = logits.detach().sort(descending=True).values
            last = (ranked.softmax(-1).cumsum(-1)[:, :-1] < self.top_p).sum(-1, keepdim=True)
            logits = logits.masked_fill(logits < ranked.gather(-1, last), -torch.inf)
        return logits
