"""Next-token logits of a transformers model, for rows that fork and finish."""

import inspect
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from nemo_rl.nn import pretrained

# Relative error of the probe's logprobs; well above what rounding gives.
TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 5e-2}
LEAST_SAVING = 48  # tokens; a second forward costs about as much as these


@dataclass(frozen=True)
class State:
    tokens: Tensor  # [rows, width], with -1 as padding on the left
    logits: Tensor  # [rows, vocabulary], for the next token
    cache: Any


class Decoder:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._arguments = inspect.signature(model.forward).parameters
        # transformers 5.25 has one name for the cache; 5.17 has several.
        names = ("cache", "past_key_values", "cache_params")
        self._cache_name = next((name for name in names if name in self._arguments), None)
        # Padding would enter a recurrent state, or shift positions that cannot be given.
        self.can_pad = "position_ids" in self._arguments and not pretrained.is_recurrent(model)
        if not self._agrees_with_plain_forward():
            self._cache_name, self.can_pad = None, False
            logging.getLogger(__name__).warning(
                "This model's cache does not reproduce its own forward. Generating without it, which is slow."
            )

    def start(self, prompts: Sequence[Sequence[int]], least_saving: int = LEAST_SAVING) -> State:
        """The prompts must be of one length, unless `can_pad`. Rows that open alike compute their opening once."""
        rows = [torch.tensor(prompt) for prompt in prompts]
        tokens = pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left")
        width, saving = _best_opening(tokens)
        tokens = tokens.to(self._model.device)
        if saving < least_saving or not (self.can_pad and self._cache_name):
            return self._forward(tokens, None, 0)
        openings, owners = tokens[:, :width].unique(dim=0, return_inverse=True)
        cache = self._forward(openings, None, 0).cache
        cache.reorder_cache(owners)
        return self._forward(tokens, cache, width)

    def extend(self, state: State, rows: Sequence[tuple[int, int]]) -> State:
        """Each new row is a row of `state` and a token to add. This uses `state` up."""
        parents, newest = state.tokens.new_tensor(rows).unbind(1)
        if state.cache is not None and [parent for parent, _ in rows] != list(range(len(state.tokens))):
            state.cache.reorder_cache(parents)
        return self._forward(torch.cat([state.tokens[parents], newest[:, None]], 1), state.cache, state.tokens.shape[1])

    def _forward(self, tokens: Tensor, cache: Any, cached: int) -> State:
        """A cache holds the first `cached` columns of `tokens`."""
        new = slice(0 if cache is None else cached, None)
        inputs: dict[str, Any] = {"input_ids": tokens[:, new].clamp(min=0), "use_cache": bool(self._cache_name)}
        if self.can_pad:
            real = (tokens >= 0).long()
            inputs |= {"attention_mask": real, "position_ids": (real.cumsum(1) - 1).clamp(min=0)[:, new]}
        if "logits_to_keep" in self._arguments:
            inputs["logits_to_keep"] = 1
        if self._cache_name:
            inputs[self._cache_name] = cache
        output = self._model(**inputs)
        return State(tokens, output.logits[:, -1], output.get(self._cache_name))

    @torch.no_grad()
    def _agrees_with_plain_forward(self) -> bool:
        """Some caches cannot be padded or reordered, and not all of those say so."""
        prompts = [[5, 6, 7, 8, 9, 5, 6], [7, 9, 8] if self.can_pad else [7, 9, 8, 6, 6, 5, 7], [5, 6, 7, 8, 5, 9, 8]]
        rows = [(1, 5), (0, 7), (1, 7), (2, 6)]
        plain = [torch.tensor([[*prompts[parent], token]], device=self._model.device) for parent, token in rows]
        expected = torch.cat([self._model(row, use_cache=False).logits[:, -1] for row in plain]).float().log_softmax(-1)
        try:
            actual = self.extend(self.start(prompts, least_saving=1), rows).logits.float().log_softmax(-1)
        except Exception:  # each cache fails in its own way
            return False
        return bool((actual - expected).norm() <= TOLERANCE[self._model.dtype] * expected.norm())


def _best_opening(tokens: Tensor) -> tuple[int, int]:
    """How many leading columns to compute for distinct rows only, and the tokens that this saves."""
    ranked = tokens.unique(dim=0)
    repeats = (ranked[1:] == ranked[:-1]).cummin(1).values.sum(0)  # per column: rows that so far equal the one before
    savings = torch.cat([repeats.new_zeros(1), repeats[:-1]]) * torch.arange(tokens.shape[1])
    return int(savings.argmax()), int(savings.max())
