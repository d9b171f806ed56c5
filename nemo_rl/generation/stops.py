"""A completion as it grows, and when it ends, for every engine."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from transformers import PreTrainedTokenizerBase

from nemo_rl.errors import Diverged
from nemo_rl.generation.protocol import Completion, Request, StopReason


def logits_not_finite(section: str = "policy") -> Diverged:
    return Diverged(f"The model's logits are not finite. If training diverged, lower {section}.optimizer.kwargs.lr.")


def _no_text(tokens: list[int]) -> None:
    return None


@dataclass(frozen=True)
class Stops:
    ids: frozenset[int]
    strings: Sequence[str]
    tokenizer: PreTrainedTokenizerBase
    text_of: Callable[[list[int]], str | None] = field(default=_no_text)  # so that engines decode, and not the driver

    def reason(self, tokens: list[int], more: Sequence[str] = ()) -> StopReason | None:
        """Why the last of these tokens ends the completion, if it does. `more` are further stop strings."""
        if tokens[-1] in self.ids:
            return "stop_token"
        # A token has at least one byte, and the extra one keeps a leading space from being stripped.
        strings = (*self.strings, *more)
        found = any(stop in self.tokenizer.decode(tokens[-len(stop.encode()) - 1 :]) for stop in strings)
        return "stop_string" if found else None


@dataclass
class PartialCompletion:
    request: Request
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)

    def add(self, token: int, logprob: float, version: int, stops: Stops, section: str = "policy") -> Completion | None:
        """Append a token. Returns the whole completion if that token ends it."""
        if math.isnan(logprob):
            raise logits_not_finite(section)
        self.tokens.append(token)
        self.logprobs.append(logprob)
        self.versions.append(version)
        reason = stops.reason(self.tokens, self.request.stop_strings)
        if not reason and len(self.tokens) < self.request.max_new_tokens:
            return None
        tokens, versions = np.array([self.tokens, self.versions], np.int32)
        logprobs = np.array(self.logprobs, np.float32)
        return Completion(tokens, logprobs, versions, reason or "length", text=stops.text_of(self.tokens))
