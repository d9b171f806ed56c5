"""Next-token logits of a transformers model, for rows that fork, join and finish."""

import inspect
import logging
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from nemo_rl.generation.growing_cache import GrowingLayer, let_grow
from nemo_rl.nn import pretrained
from nemo_rl.nn.experts import group_experts, record_choices

# Relative error of the probe's logprobs; well above what rounding gives.
TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 5e-2}
LEAST_SAVING = 48  # tokens; a second forward costs about as much as these
CACHE_PASSES = 4  # about how often a step reads or writes each byte of the cache

_warn = logging.getLogger(__name__).warning


@dataclass(frozen=True)
class DecoderState:
    tokens: Tensor  # [rows, width], with -1 as padding on the left
    logits: Tensor  # [rows, vocabulary], for the next token
    cache: Any
    experts: Tensor | None  # [rows, width, layers, choices], if they are recorded

    @property
    def size(self) -> int:
        """In bytes."""
        return self.logits.nbytes + sum(own.nbytes for own in _tensors(self.cache))

    def experts_of(self, row: int) -> NDArray[np.int16] | None:
        return None if self.experts is None else self.experts[row][self.tokens[row] >= 0].cpu().numpy()


class Decoder:
    def __init__(self, model: Any, with_experts: bool = False) -> None:
        self._model = model
        group_experts(model)
        self._chosen = record_choices(model) if with_experts else None
        self._arguments = inspect.signature(model.forward).parameters
        self._uses_cache = "cache" in self._arguments
        # Padding would enter a recurrent state, or shift positions that cannot be given. Llama 4 counts its own.
        counts_rows = getattr(model.config.get_text_config(), "attn_temperature_tuning", False)
        self.can_pad = "position_ids" in self._arguments and not (pretrained.is_recurrent(model) or counts_rows)
        self._weight_bytes = sum(parameter.nbytes for parameter in model.parameters())
        self.can_join = self.can_pad and self._agrees_with_plain_forward(joined=True)
        if not self._agrees_with_plain_forward(joined=False):
            self._uses_cache, self.can_pad, self.can_join = False, False, False
            _warn("This model's cache does not reproduce its own forward. Generating without it, which is slow.")

    def start(self, prompts: Sequence[Sequence[int]], least_saving: int = LEAST_SAVING) -> DecoderState:
        """The prompts must be of one length, unless `can_pad`. Rows that open alike compute their opening once."""
        rows = [torch.tensor(prompt) for prompt in prompts]
        tokens = pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left")
        width, saving = _best_opening(tokens)
        tokens = tokens.to(self._model.device)
        if saving < least_saving or not (self.can_pad and self._uses_cache):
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

    def recompute(self, state: DecoderState, rows: list[int]) -> DecoderState:
        """A state of these rows under the model's new weights. It keeps the experts under which they were sampled."""
        tokens, experts = state.tokens[rows], None if state.experts is None else state.experts[rows]
        if state.cache is not None:
            state.cache.layers.clear()  # or both caches would be in memory at once
        fresh = self.start([row[row >= 0].tolist() for row in tokens])
        return fresh if experts is None else replace(fresh, experts=experts[:, -fresh.tokens.shape[1] :])

    def copy_row(self, state: DecoderState, row: int) -> DecoderState:
        """A state of that row alone. `state` stays as it is."""
        # Reordering makes new tensors, so the old ones need no copy.
        cache = deepcopy(state.cache, {id(own): own for own in _tensors(state.cache)})
        cache.reorder_cache(rows := state.tokens.new_tensor([row]))
        experts = None if state.experts is None else state.experts[rows]
        return DecoderState(state.tokens[rows], state.logits[rows], cache, experts)

    def can_shorten(self, state: DecoderState) -> bool:
        """A recurrence has only its last state, and a sliding window only its last keys."""
        return self.can_join and all(layer.keys.shape[2] == state.tokens.shape[1] for layer in state.cache.layers)

    def shorten(self, state: DecoderState, count: int) -> DecoderState:
        """Take back the last `count` tokens, for `resume`. This uses `state` up."""
        if not count:
            return state
        for layer in state.cache.layers:
            layer.keys, layer.values = layer.keys[:, :, :-count], layer.values[:, :, :-count]
            if layer.is_sliding:
                layer.cumulative_length -= count
        experts = None if state.experts is None else state.experts[:, :-count]
        return replace(state, tokens=state.tokens[:, :-count], experts=experts)

    def resume(self, rows: Sequence[DecoderState], tokens: Sequence[Sequence[int]]) -> DecoderState:
        """Add as many tokens to each row. There may be only one, unless `can_join`. This uses them up."""
        state = self.join(*rows) if self.can_join else rows[0]
        extended = torch.cat([state.tokens, state.tokens.new_tensor(tokens)], 1)
        return self._forward(extended, state, torch.arange(len(rows), device=extended.device))

    @cached_property
    def can_resume(self) -> bool:
        """Some caches take only one token at a time."""
        prompts = [[5, 6, 7, 8, 9], [7, 9, 8] if self.can_pad else [7, 9, 8, 6, 6]]

        def logits() -> Tensor:
            state = self.start(prompts)
            resumed = self.resume([self.copy_row(state, 1)], [[5, 9, 7]])
            return torch.cat([self.extend(own, [(0, 6)]).logits for own in (resumed, state)])

        if not (agrees := self._agrees(logits, [[*prompts[1], 5, 9, 7, 6], [*prompts[0], 6]])):
            _warn("This model's cache cannot be continued, so each turn of an episode computes its whole prompt.")
        return agrees

    def is_worth_joining(self, first: DecoderState, second: DecoderState) -> bool:
        """One batch reads the weights once in a step, not twice, but its shorter rows are padded."""
        if not self.can_join:
            return False
        padding = _longest(first, second) * (len(first.tokens) + len(second.tokens))
        padding -= first.tokens.numel() + second.tokens.numel()
        per_token = sum(layer.keys[0, :, 0].nbytes + layer.values[0, :, 0].nbytes for layer in first.cache.layers)
        return CACHE_PASSES * padding * per_token <= self._weight_bytes

    def join(self, *states: DecoderState) -> DecoderState:
        """The rows of all, aligned on the right, without columns that are all padding. This uses them up."""
        width = _longest(*states)
        for layers in zip(*(state.cache.layers for state in states), strict=True):
            if type(ours := layers[0]) not in (DynamicLayer, GrowingLayer, DynamicSlidingWindowLayer):
                raise TypeError(f"cannot join a {type(ours).__name__}")
            kept = min(width, ours.sliding_window - 1) if ours.is_sliding else width
            ours.keys = torch.cat([pad(own.keys, (0, 0, kept - own.keys.shape[2], 0)) for own in layers])
            ours.values = torch.cat([pad(own.values, (0, 0, kept - own.values.shape[2], 0)) for own in layers])
            if ours.is_sliding:
                ours.cumulative_length = width
        tokens = torch.cat([pad(own.tokens, (width - own.tokens.shape[1], 0), value=-1) for own in states])
        recorded = [own.experts for own in states if own.experts is not None]
        experts = [pad(own, (0, 0, 0, 0, width - own.shape[1], 0)) for own in recorded]
        logits = torch.cat([own.logits for own in states])
        return DecoderState(tokens, logits, states[0].cache, torch.cat(experts) if experts else None)

    def _forward(
        self, tokens: Tensor, before: DecoderState | None = None, parents: Tensor | None = None
    ) -> DecoderState:
        """Each row extends that row of `before` which `parents` names. The cache must be in the new order already."""
        cache, cached = (before.cache, before.tokens.shape[1]) if before else (None, 0)
        new = slice(0 if cache is None else cached, None)
        inputs: dict[str, Any] = {"input_ids": tokens[:, new].clamp(min=0), "use_cache": self._uses_cache}
        real = (tokens >= 0).long()
        if self.can_pad:
            inputs["attention_mask"] = real
        # Without these, Bamba counts from 0 whatever its cache holds. The fallback gives none: RoBERTa's are offset.
        if "position_ids" in self._arguments and (self._uses_cache or self.can_pad):
            inputs["position_ids"] = (real.cumsum(1) - 1).clamp(min=0)[:, new]
        if "logits_to_keep" in self._arguments:
            # Given a count, Gemma 4 leaves the other tokens out of its last layers, which then choose no experts.
            inputs["logits_to_keep"] = 1 if self._chosen is None else tokens.new_tensor([-1])
        if self._uses_cache:
            inputs["cache"] = cache
        output = self._model(**inputs)
        cache = output.get("cache") if self._uses_cache else None
        let_grow(cache)
        experts = None
        if self._chosen is not None:
            experts = torch.stack(list(self._chosen.values()), 1).short().unflatten(0, (len(tokens), -1))
            if before and before.experts is not None:
                experts = torch.cat([before.experts[parents], experts[:, cached - tokens.shape[1] :]], 1)
        return DecoderState(tokens, output.logits[:, -1], cache, experts)

    def _agrees_with_plain_forward(self, joined: bool) -> bool:
        """Some caches cannot be padded, reordered or joined, and not all of those say so."""
        prompts = [[5, 6, 7, 8, 9, 5, 6], [7, 9, 8] if self.can_pad else [7, 9, 8, 6, 6, 5, 7], [5, 6, 7, 8, 5, 9, 8]]
        rows = [(1, 5), (0, 7), (1, 7), (2, 6)]

        def logits() -> Tensor:
            state = self.join(*(self.start([own]) for own in prompts)) if joined else self.start(prompts, 1)
            return self.extend(state, rows).logits

        return self._agrees(logits, [[*prompts[parent], token] for parent, token in rows])

    @torch.no_grad()
    def _agrees(self, logits: Callable[[], Tensor], sequences: Sequence[Sequence[int]]) -> bool:
        """Whether `logits` gives those that follow each of the sequences, computed alone and without a cache."""
        plain = [torch.tensor([sequence], device=self._model.device) for sequence in sequences]
        expected = torch.cat([self._model(row, use_cache=False).logits[:, -1] for row in plain]).float().log_softmax(-1)
        try:
            actual = logits().float().log_softmax(-1)
        except Exception:  # each cache fails in its own way
            return False
        return bool((actual - expected).norm() <= TOLERANCE[self._model.dtype] * expected.norm())


def _tensors(cache: Any) -> list[Tensor]:
    members = [own for layer in cache.layers for own in vars(layer).values()]
    members += [item for own in members if isinstance(own, dict) for item in own.values()]
    return [own for own in members if isinstance(own, Tensor)]


def _longest(*states: DecoderState) -> int:
    return max(int((state.tokens >= 0).sum(1).max()) for state in states)


def _best_opening(tokens: Tensor) -> tuple[int, int]:
    """How many leading columns to compute for distinct rows only, and the tokens that this saves."""
    ranked = tokens.unique(dim=0)
    repeats = (ranked[1:] == ranked[:-1]).cummin(1).values.sum(0)  # per column: rows that so far equal the one before
    savings = torch.cat([repeats.new_zeros(1), repeats[:-1]]) * torch.arange(tokens.shape[1])
    return int(savings.argmax()), int(savings.max())
