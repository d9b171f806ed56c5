"""Next-token logits of a transformers model, for rows that fork, join and finish."""

import inspect
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from nemo_rl.nn import pretrained
from nemo_rl.nn.experts import group_experts, record_choices

# Relative error of the probe's logprobs; well above what rounding gives.
TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 5e-2}
LEAST_SAVING = 48  # tokens; a second forward costs about as much as these
CACHE_PASSES = 4  # about how often a step reads or writes each byte of the cache


@dataclass(frozen=True)
class DecoderState:
    tokens: Tensor  # [rows, width], with -1 as padding on the left
    logits: Tensor  # [rows, vocabulary], for the next token
    cache: Any
    experts: Tensor | None  # [rows, width, layers, choices], if they are recorded

    def experts_of(self, row: int) -> NDArray[np.int16] | None:
        return None if self.experts is None else self.experts[row][self.tokens[row] >= 0].cpu().numpy()


class Decoder:
    def __init__(self, model: Any, with_experts: bool = False) -> None:
        self._model = model
        group_experts(model)
        self._chosen = record_choices(model) if with_experts else None
        self._arguments = inspect.signature(model.forward).parameters
        # transformers 5.25 has one name for the cache; 5.17 has several.
        names = ("cache", "past_key_values", "cache_params")
        self._cache_name = next((name for name in names if name in self._arguments), None)
        # Padding would enter a recurrent state, or shift positions that cannot be given. Llama 4 counts its own.
        counts_rows = getattr(model.config.get_text_config(), "attn_temperature_tuning", False)
        self.can_pad = "position_ids" in self._arguments and not (pretrained.is_recurrent(model) or counts_rows)
        self._weight_bytes = sum(parameter.nbytes for parameter in model.parameters())
        self._can_join = self.can_pad and self._agrees_with_plain_forward(joined=True)
        if not self._agrees_with_plain_forward(joined=False):
            self._cache_name, self.can_pad, self._can_join = None, False, False
            logging.getLogger(__name__).warning(
                "This model's cache does not reproduce its own forward. Generating without it, which is slow."
            )

    def start(self, prompts: Sequence[Sequence[int]], least_saving: int = LEAST_SAVING) -> DecoderState:
        """The prompts must be of one length, unless `can_pad`. Rows that open alike compute their opening once."""
        rows = [torch.tensor(prompt) for prompt in prompts]
        tokens = pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left")
        width, saving = _best_opening(tokens)
        tokens = tokens.to(self._model.device)
        if saving < least_saving or not (self.can_pad and self._cache_name):
            return self._forward(tokens)
        openings, owners = tokens[:, :width].unique(dim=0, return_inverse=True)
        opened = self._forward(openings)
        opened.cache.reorder_cache(owners)
        return self._forward(tokens, opened, owners)

    def extend(self, state: DecoderState, rows: Sequence[tuple[int, int]]) -> DecoderState:
        """Each new row is a row of `state` and a token to add. This uses `state` up."""
        parents, newest = state.tokens.new_tensor(rows).unbind(1)
        if state.cache is not None and [parent for parent, _ in rows] != list(range(len(state.tokens))):
            state.cache.reorder_cache(parents)
        return self._forward(torch.cat([state.tokens[parents], newest[:, None]], 1), state, parents)

    def is_worth_joining(self, first: DecoderState, second: DecoderState) -> bool:
        """One batch reads the weights once in a step, not twice, but its shorter rows are padded."""
        if not self._can_join:
            return False
        padding = _longest(first, second) * (len(first.tokens) + len(second.tokens))
        padding -= first.tokens.numel() + second.tokens.numel()
        per_token = sum(layer.keys[0, :, 0].nbytes + layer.values[0, :, 0].nbytes for layer in first.cache.layers)
        return CACHE_PASSES * padding * per_token <= self._weight_bytes

    def join(self, first: DecoderState, second: DecoderState) -> DecoderState:
        """The rows of both, aligned on the right, without columns that are all padding. This uses both up."""
        width = _longest(first, second)
        for ours, theirs in zip(first.cache.layers, second.cache.layers, strict=True):
            if type(ours) not in (DynamicLayer, DynamicSlidingWindowLayer):
                raise TypeError(f"cannot join a {type(ours).__name__}")
            kept = min(width, ours.sliding_window - 1) if ours.is_sliding else width
            ours.keys = torch.cat([pad(own, (0, 0, kept - own.shape[2], 0)) for own in (ours.keys, theirs.keys)])
            ours.values = torch.cat([pad(own, (0, 0, kept - own.shape[2], 0)) for own in (ours.values, theirs.values)])
            if ours.is_sliding:
                ours.cumulative_length = width
        tokens = torch.cat([pad(own, (width - own.shape[1], 0), value=-1) for own in (first.tokens, second.tokens)])
        experts = [
            pad(own, (0, 0, 0, 0, width - own.shape[1], 0))
            for own in (first.experts, second.experts)
            if own is not None
        ]
        logits = torch.cat([first.logits, second.logits])
        return DecoderState(tokens, logits, first.cache, torch.cat(experts) if experts else None)

    def _forward(
        self, tokens: Tensor, before: DecoderState | None = None, parents: Tensor | None = None
    ) -> DecoderState:
        """Each row extends that row of `before` which `parents` names. The cache must be in the new order already."""
        cache, cached = (before.cache, before.tokens.shape[1]) if before else (None, 0)
        new = slice(0 if cache is None else cached, None)
        inputs: dict[str, Any] = {"input_ids": tokens[:, new].clamp(min=0), "use_cache": bool(self._cache_name)}
        real = (tokens >= 0).long()
        if self.can_pad:
            inputs["attention_mask"] = real
        if "position_ids" in self._arguments:  # without them, Bamba counts from 0 whatever its cache holds
            inputs["position_ids"] = (real.cumsum(1) - 1).clamp(min=0)[:, new]
        if "logits_to_keep" in self._arguments:
            # Given a count, Gemma 4 leaves the other tokens out of its last layers, which then choose no experts.
            inputs["logits_to_keep"] = 1 if self._chosen is None else tokens.new_tensor([-1])
        if self._cache_name:
            inputs[self._cache_name] = cache
        output = self._model(**inputs)
        experts = None
        if self._chosen is not None:
            experts = torch.stack(list(self._chosen.values()), 1).short().unflatten(0, (len(tokens), -1))
            if before and before.experts is not None:
                experts = torch.cat([before.experts[parents], experts[:, cached - tokens.shape[1] :]], 1)
        return DecoderState(tokens, output.logits[:, -1], output.get(self._cache_name), experts)

    @torch.no_grad()
    def _agrees_with_plain_forward(self, joined: bool) -> bool:
        """Some caches cannot be padded, reordered or joined, and not all of those say so."""
        prompts = [[5, 6, 7, 8, 9, 5, 6], [7, 9, 8] if self.can_pad else [7, 9, 8, 6, 6, 5, 7], [5, 6, 7, 8, 5, 9, 8]]
        rows = [(1, 5), (0, 7), (1, 7), (2, 6)]
        plain = [torch.tensor([[*prompts[parent], token]], device=self._model.device) for parent, token in rows]
        expected = torch.cat([self._model(row, use_cache=False).logits[:, -1] for row in plain]).float().log_softmax(-1)
        try:
            if joined:
                state = self.join(self.join(self.start(prompts[:1]), self.start(prompts[1:2])), self.start(prompts[2:]))
            else:
                state = self.start(prompts, least_saving=1)
            actual = self.extend(state, rows).logits.float().log_softmax(-1)
        except Exception:  # each cache fails in its own way
            return False
        return bool((actual - expected).norm() <= TOLERANCE[self._model.dtype] * expected.norm())


def _longest(*states: DecoderState) -> int:
    return max(int((state.tokens >= 0).sum(1).max()) for state in states)


def _best_opening(tokens: Tensor) -> tuple[int, int]:
    """How many leading columns to compute for distinct rows only, and the tokens that this saves."""
    ranked = tokens.unique(dim=0)
    repeats = (ranked[1:] == ranked[:-1]).cummin(1).values.sum(0)  # per column: rows that so far equal the one before
    savings = torch.cat([repeats.new_zeros(1), repeats[:-1]]) * torch.arange(tokens.shape[1])
    return int(savings.argmax()), int(savings.max())
