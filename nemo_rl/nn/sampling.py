"""The distribution that tokens are sampled from. Engines and the trainer share it, so that their logprobs agree."""

import math
from dataclasses import dataclass, field
from numbers import Integral, Real

import torch
from torch import Tensor

from nemo_rl.errors import UserError

# The logit of a token that is never sampled. It is finite, so that probability times logprob is 0 and not NaN.
_BANNED_LOGIT = -1e30


@dataclass(frozen=True)
class Sampling:
    """The settings that turn a model's logits into the distribution of the next token.

    The temperature applies first, then top-k, then top-p over the tokens that top-k kept. Logprobs are taken from the
    resulting distribution, so the trainer reproduces an engine's logprobs when both are given the same `Sampling`.

    Args:
        temperature: Divides the logits. 0 means greedy decoding, which ignores `top_k` and `top_p`, and reports the
            logprobs of temperature 1.
        top_k: Keep only the `top_k` likeliest tokens. None keeps all tokens.
        top_p: Keep only the smallest set of likeliest tokens whose probabilities add up to at least `top_p`. 1 keeps
            all tokens.

    Raises:
        UserError: If a value is out of range.
    """

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    # Not public. The ids that the engines never sample, which `Model` fills in for a pass.
    banned: tuple[int, ...] = field(default=(), repr=False, kw_only=True)

    def __post_init__(self) -> None:
        if not (_is_number(self.temperature, Real) and 0 <= self.temperature < math.inf):
            raise UserError(f"temperature must be a positive number, or 0 for greedy, not {self.temperature!r}.")
        if not (self.top_k is None or (_is_number(self.top_k, Integral) and self.top_k >= 1)):
            raise UserError(f"top_k must be a whole number from 1, or None to keep all tokens, not {self.top_k!r}.")
        if not (_is_number(self.top_p, Real) and 0 < self.top_p <= 1):
            raise UserError(f"top_p must be above 0 and at most 1, which keeps all tokens, not {self.top_p!r}.")
        # vLLM takes only Python's number types, not numpy's.
        object.__setattr__(self, "temperature", float(self.temperature))
        object.__setattr__(self, "top_k", None if self.top_k is None else int(self.top_k))
        object.__setattr__(self, "top_p", float(self.top_p))

    @property
    def is_greedy(self) -> bool:
        return self.temperature == 0

    @property
    def has_top_k_or_top_p(self) -> bool:
        """Whether the distribution may leave out tokens."""
        return not self.is_greedy and (self.top_k is not None or self.top_p < 1)

    def apply(self, logits: Tensor) -> Tensor:
        """Turn logits [rows, vocabulary] into this distribution's, in float32 with -inf outside top-k and top-p."""
        return self.apply_top_k_top_p(self.apply_temperature(logits))

    def apply_temperature(self, logits: Tensor) -> Tensor:
        """Return the logits in float32, divided by the temperature."""
        return logits.float() if self.temperature in (0, 1) else logits.float() / self.temperature

    def apply_top_k_top_p(self, logits: Tensor) -> Tensor:
        """Set logits outside top-k and top-p to -inf. Ties with the last kept token stay, so no sort order matters."""
        if not self.has_top_k_or_top_p:
            return logits
        if self.top_k is not None and self.top_k < logits.shape[-1]:
            lowest_kept = logits.detach().topk(self.top_k).values[:, -1:]
            logits = logits.masked_fill(logits < lowest_kept, -torch.inf)
        if self.top_p < 1:
            ranked = logits.detach().sort(descending=True).values
            last_kept = (ranked.softmax(-1).cumsum(-1)[:, :-1] < self.top_p).sum(-1, keepdim=True)
            logits = logits.masked_fill(logits < ranked.gather(-1, last_kept), -torch.inf)
        return logits


def ban(logits: Tensor, ids: tuple[int, ...], first_id: int = 0) -> None:
    """Give tokens the probability 0, in place. `logits` is [rows, vocabulary], or the columns from `first_id` on.

    Autograd is not told. It needs no telling, because a logit of probability 0 gets no gradient from a softmax.
    """
    for token in ids:
        if 0 <= token - first_id < logits.shape[1]:
            logits.data[:, token - first_id] = _BANNED_LOGIT


def _is_number(value: object, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)
