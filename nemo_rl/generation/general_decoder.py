"""`GeneralDecoder`: decoding with any transformers model's own forward and KV cache.

Its rows are padded on the left to one length. Not every model's cache can be padded, forked and joined, so it first
tests these on a few tokens. `decoder.py` documents its methods.
"""

import inspect
import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from nemo_rl.compat import transformers_cache
from nemo_rl.generation.decoder import FORWARD_OVERHEAD_TOKENS, fault_of
from nemo_rl.generation.prompt_images import FIRST_IMAGE_TOKEN, PromptImages
from nemo_rl.nn import pretrained
from nemo_rl.nn.experts import group_experts, record_choices

CACHE_PASSES = 4  # about how often a decoding step reads or writes each byte of the cache

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PaddedState:
    """A `DecoderState`."""

    tokens: Tensor  # [rows, width], with -1 as padding on the left
    logits: Tensor  # [rows, vocabulary], for the next token
    cache: Any  # transformers' cache, or None for a model that decodes without one
    experts: Tensor | None  # [rows, width, MoE layers, top k], if they are recorded

    @property
    def width(self) -> int:
        return self.tokens.shape[1]

    @property
    def nbytes(self) -> int:
        return self.logits.nbytes + sum(tensor.nbytes for tensor in transformers_cache.tensors(self.cache))

    def tokens_of(self, row: int) -> NDArray[np.int64]:
        return self.tokens[row][self.tokens[row] >= 0].cpu().numpy()

    def experts_of(self, row: int) -> NDArray[np.int16] | None:
        if self.experts is None:
            return None
        return self.experts[row][self.tokens[row] >= 0].cpu().numpy()


class GeneralDecoder:
    """A `Decoder`. With `with_experts`, states also record the experts that each token was routed to."""

    def __init__(self, model: Any, with_experts: bool = False, images: PromptImages | None = None) -> None:
        self._model = model
        self._images = images
        group_experts(model)
        self._latest_experts = record_choices(model) if with_experts else None
        self._forward_parameters = inspect.signature(model.forward).parameters
        self._uses_cache = "cache" in self._forward_parameters
        self._weight_bytes = sum(parameter.nbytes for parameter in model.parameters())

        # Padding would enter a recurrent state, or shift the positions of a model that takes no position ids. Llama 4
        # scales attention by positions that it counts itself.
        counts_positions = getattr(model.config.get_text_config(), "attn_temperature_tuning", False)
        takes_positions = "position_ids" in self._forward_parameters
        self.can_pad = takes_positions and not (pretrained.is_recurrent(model) or counts_positions)
        self.can_join = self.can_pad and self._cache_works(with_join=True)
        if not self._cache_works(with_join=False):
            self._uses_cache = False
            self.can_pad = False
            self.can_join = False
            _logger.warning(
                "This model's cache does not reproduce its own forward. Generating without it, which is slow."
            )

    def prefill(self, prompts: Sequence[Sequence[int]], least_saving: int = FORWARD_OVERHEAD_TOKENS) -> PaddedState:
        """Common prefixes are computed once, in an extra forward, if that saves at least `least_saving` tokens."""
        rows = [torch.tensor(prompt) for prompt in prompts]
        tokens = pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left")
        prefix_width, saving = _best_prefix_width(tokens)
        tokens = tokens.to(self._model.device)
        if saving < least_saving or not (self.can_pad and self._uses_cache):
            return self._forward(tokens)
        prefixes, parents = tokens[:, :prefix_width].unique(dim=0, return_inverse=True)
        prefix_state = self._forward(prefixes)
        prefix_state.cache.reorder_cache(parents)
        return self._forward(tokens, prefix_state, parents)

    def extend(self, state: PaddedState, rows: Sequence[tuple[int, int]]) -> PaddedState:
        parents, new_tokens = state.tokens.new_tensor(rows).unbind(1)
        keeps_rows = [parent for parent, _ in rows] == list(range(len(state.tokens)))
        if state.cache is not None and not keeps_rows:
            state.cache.reorder_cache(parents)
        return self._forward(torch.cat([state.tokens[parents], new_tokens[:, None]], 1), state, parents)

    def recompute(self, state: PaddedState, rows: list[int]) -> PaddedState:
        if state.cache is not None:
            transformers_cache.free(state.cache)  # or both caches would be in memory at once
        recomputed = self.prefill([row[row >= 0].tolist() for row in state.tokens[rows]])
        if state.experts is None:
            return recomputed
        return replace(recomputed, experts=state.experts[rows][:, -recomputed.width :])

    def copy_row(self, state: PaddedState, row: int) -> PaddedState:
        rows = state.tokens.new_tensor([row])
        return PaddedState(
            tokens=state.tokens[rows],
            logits=state.logits[rows],
            cache=transformers_cache.copy_rows(state.cache, rows),
            experts=None if state.experts is None else state.experts[rows],
        )

    def can_shorten(self, state: PaddedState) -> bool:
        """A recurrence keeps only its last state, and a sliding window only its last keys."""
        return self.can_join and transformers_cache.holds_all_tokens(state.cache, state.width)

    def shorten(self, state: PaddedState, count: int) -> PaddedState:
        if not count:
            return state
        transformers_cache.drop_last_tokens(state.cache, count)
        experts = None if state.experts is None else state.experts[:, :-count]
        return replace(state, tokens=state.tokens[:, :-count], experts=experts)

    def resume(self, states: Sequence[PaddedState], new_tokens: Sequence[Sequence[int]]) -> PaddedState:
        state = self.join(*states) if self.can_join else states[0]
        tokens = torch.cat([state.tokens, state.tokens.new_tensor(new_tokens)], 1)
        return self._forward(tokens, state, torch.arange(len(states), device=tokens.device))

    @cached_property
    def can_resume(self) -> bool:
        """Some caches take only one token at a time."""
        if not self._uses_cache:
            return False
        prompts = [[5, 6, 7, 8, 9], [7, 9, 8] if self.can_pad else [7, 9, 8, 6, 6]]

        def logits() -> Tensor:
            original = self.prefill(prompts)
            resumed = self.resume([self.copy_row(original, 1)], [[5, 9, 7]])
            return torch.cat([self.extend(state, [(0, 6)]).logits for state in (resumed, original)])

        works = not fault_of(self._model, logits, [[*prompts[1], 5, 9, 7, 6], [*prompts[0], 6]])
        if not works:
            _logger.warning(
                "This model's cache cannot be continued, so each turn of an episode computes its whole prompt."
            )
        return works

    def is_worth_joining(self, first: PaddedState, second: PaddedState) -> bool:
        """One batch reads the weights only once a step, but pads more."""
        if not self.can_join:
            return False
        joined_tokens = _longest_row(first, second) * (len(first.tokens) + len(second.tokens))
        added_padding = joined_tokens - first.tokens.numel() - second.tokens.numel()
        return CACHE_PASSES * added_padding * transformers_cache.bytes_per_token(first.cache) <= self._weight_bytes

    def join(self, *states: PaddedState) -> PaddedState:
        """The rows are aligned on the right, and columns that are all padding are dropped."""
        width = _longest_row(*states)
        cache = transformers_cache.join([state.cache for state in states], width)
        tokens = [pad(state.tokens, (width - state.width, 0), value=-1) for state in states]
        experts = [
            pad(state.experts, (0, 0, 0, 0, width - state.experts.shape[1], 0))
            for state in states
            if state.experts is not None
        ]
        return PaddedState(
            tokens=torch.cat(tokens),
            logits=torch.cat([state.logits for state in states]),
            cache=cache,
            experts=torch.cat(experts) if experts else None,
        )

    def release(self) -> None:
        """Each state owns its cache, so nothing is left to free."""

    def notice_moved_weights(self) -> None:
        """The model's forward reads its parameters anew each time."""

    def _forward(
        self, tokens: Tensor, previous: PaddedState | None = None, parents: Tensor | None = None
    ) -> PaddedState:
        """Run the model. Row i of `tokens` extends row `parents[i]` of `previous`, whose cache is already reordered."""
        cache = previous.cache if previous else None
        previous_width = previous.width if previous else 0
        uncached = slice(0 if cache is None else previous_width, None)
        attention_mask = (tokens >= 0).long()

        inputs: dict[str, Any] = {"input_ids": tokens[:, uncached].clamp(min=0), "use_cache": self._uses_cache}
        if self.can_pad:
            inputs["attention_mask"] = attention_mask
        # Without position ids, Bamba counts from 0 whatever its cache holds. A model that decodes without a cache gets
        # no position ids, because RoBERTa's positions start at an offset.
        if "position_ids" in self._forward_parameters and (self._uses_cache or self.can_pad):
            inputs["position_ids"] = (attention_mask.cumsum(1) - 1).clamp(min=0)[:, uncached]
        if "logits_to_keep" in self._forward_parameters:
            # Given a count, Gemma 4 leaves the other tokens out of its last layers, which then choose no experts.
            inputs["logits_to_keep"] = 1 if self._latest_experts is None else tokens.new_tensor([-1])
        if self._uses_cache:
            inputs["cache"] = cache

        with ExitStack() as stack:
            if self._images:
                inputs |= stack.enter_context(self._images.feeding(tokens, uncached))
            output = self._model(**inputs)
        cache = output.get("cache") if self._uses_cache else None
        transformers_cache.grow_in_place(cache)
        experts = None
        if self._latest_experts is not None:
            by_layer = list(self._latest_experts.values())  # each is [rows * input tokens, top k]
            experts = torch.stack(by_layer, 1).short().unflatten(0, (len(tokens), -1))
            if previous and previous.experts is not None:
                new_width = tokens.shape[1] - previous_width
                experts = torch.cat([previous.experts[parents], experts[:, -new_width:]], 1)
        return PaddedState(tokens, output.logits[:, -1], cache, experts)

    def _cache_works(self, with_join: bool) -> bool:
        """Whether the cache gives the right logits after padding, reordering and, if `with_join`, joining.

        A cache that does not support one of these may give wrong logits without raising.
        """
        prompts = [[5, 6, 7, 8, 9, 5, 6], [7, 9, 8] if self.can_pad else [7, 9, 8, 6, 6, 5, 7], [5, 6, 7, 8, 5, 9, 8]]
        rows = [(1, 5), (0, 7), (1, 7), (2, 6)]

        def logits() -> Tensor:
            if with_join:
                state = self.join(*(self.prefill([prompt]) for prompt in prompts))
            else:
                state = self.prefill(prompts, least_saving=1)
            return self.extend(state, rows).logits

        return not fault_of(self._model, logits, [[*prompts[parent], token] for parent, token in rows])


def _longest_row(*states: PaddedState) -> int:
    return max(int((state.tokens >= 0).sum(1).max()) for state in states)


def _best_prefix_width(tokens: Tensor) -> tuple[int, int]:
    """How many leading columns to compute only once for each distinct prefix, and how many tokens that saves."""
    sorted_rows = tokens.unique(dim=0)
    # For each column: how many rows equal the row before them up to and including that column.
    duplicates = (sorted_rows[1:] == sorted_rows[:-1]).cummin(1).values.sum(0)
    savings = torch.cat([duplicates.new_zeros(1), duplicates[:-1]]) * torch.arange(tokens.shape[1])  # by width
    # An image's tokens may attend to its later ones, so no prefix ends inside an image.
    savings[((tokens >= FIRST_IMAGE_TOKEN) & (tokens % FIRST_IMAGE_TOKEN > 0)).any(0)] = 0
    return int(savings.argmax()), int(savings.max())
