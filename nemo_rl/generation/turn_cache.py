"""The transformers engine's KV cache across the turns of an episode, so that a turn computes only its new tokens."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from nemo_rl.generation.decoder import FORWARD_OVERHEAD_TOKENS, Decoder, DecoderState
from nemo_rl.generation.protocol import Request
from nemo_rl.nn.memory import host_bytes

# The cache's share of the device's memory. A full cache keeps no new turns, instead of evicting old ones: episodes
# come back in rotation, so evicting the oldest would make every lookup miss.
MEMORY_SHARE = 0.2
# The most turns that are kept for one episode: enough for its main conversation, and for sub-tasks that interrupt it.
TURNS_PER_EPISODE = 3


@dataclass(frozen=True, eq=False)
class _Turn:
    """The kept decoder state of a finished request."""

    tokens: NDArray[np.int64]  # the tokens that the state has read
    state: DecoderState  # with one row
    nbytes: int


@dataclass(frozen=True)
class _Hit:
    """A kept turn that shares a prefix with a prompt."""

    prompt_index: int
    prompt: NDArray[np.int32]
    turn: _Turn
    new_tokens: int  # how many tokens at the prompt's end must be computed


class TurnCache:
    """Keeps the decoder states of finished turns, and prefills new prompts from them where it can."""

    def __init__(self, decoder: Decoder[Any], device: torch.device) -> None:
        total_bytes = torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else host_bytes()[0]
        self._decoder = decoder
        self._free_bytes = int(MEMORY_SHARE * total_bytes)
        self._turns: dict[tuple[int, int | None], list[_Turn]] = {}  # by (seed, episode), the oldest first

    @property
    def is_empty(self) -> bool:
        return not any(self._turns.values())

    def keep(self, state: DecoderState, finished: Sequence[tuple[Request, int]]) -> None:
        """Keep the finished requests that may have further turns. Each is given with its row in `state`."""
        for request, row in finished:
            if request.episode is None or not self._decoder.can_resume:
                continue
            turns = self._turns.setdefault((request.seed, request.episode), [])
            if len(turns) == TURNS_PER_EPISODE:
                self._free_bytes += turns.pop(0).nbytes
            if self._free_bytes > 0:
                kept = self._decoder.copy_row(state, row)
                turn = _Turn(kept.tokens_of(0), kept, kept.nbytes)
                turns.append(turn)
                self._free_bytes -= turn.nbytes

    def release(self, seeds: Collection[int]) -> None:
        """Drop the turns of these groups."""
        for seed, episode in list(self._turns):
            if seed in seeds:
                self._free_bytes += sum(turn.nbytes for turn in self._turns.pop((seed, episode)))

    def clear(self) -> None:
        self.release({seed for seed, _ in self._turns})

    def prefill(self, requests_by_prompt: Sequence[Sequence[Request]]) -> Iterator[tuple[list[int], DecoderState]]:
        """Prefill some distinct prompts, each given as the requests that have it.

        Yields one or more pairs `(prompt indices, state)`. Row i of the state holds the prompt `prompt indices[i]`.
        """
        lookups = [self._look_up(index, requests) for index, requests in enumerate(requests_by_prompt)]
        misses = [index for index, hit in enumerate(lookups) if hit is None]
        if misses:
            yield misses, self._decoder.prefill([requests_by_prompt[index][0].prompt.tolist() for index in misses])

        hits = sorted((hit for hit in lookups if hit is not None), key=lambda hit: -hit.new_tokens)
        while hits:
            # All rows of a forward take the same number of tokens, so some compute a few cached tokens again.
            width = hits[0].new_tokens
            batch = [hits[0]]
            left_over: list[_Hit] = []
            for hit in hits[1:]:
                if self._fits_forward(hit, width):
                    batch.append(hit)
                else:
                    left_over.append(hit)
            yield [hit.prompt_index for hit in batch], self._resume(batch, width)
            hits = left_over

    def _resume(self, hits: Sequence[_Hit], width: int) -> DecoderState:
        """Compute the last `width` tokens of each hit's prompt, and take the rest from its turn."""
        states = []
        for hit in hits:
            reused_tokens = len(hit.prompt) - width
            state = self._decoder.copy_row(hit.turn.state, 0)
            states.append(self._decoder.shorten(state, len(hit.turn.tokens) - reused_tokens))
        return self._decoder.resume(states, [hit.prompt[-width:].tolist() for hit in hits])

    def _fits_forward(self, hit: _Hit, width: int) -> bool:
        """Whether a hit can and should join a forward that computes `width` tokens in each row."""
        if width == hit.new_tokens:
            return self._decoder.can_join
        is_cheap = width <= hit.new_tokens + FORWARD_OVERHEAD_TOKENS
        return is_cheap and width < len(hit.prompt) and self._decoder.can_shorten(hit.turn.state)

    def _look_up(self, prompt_index: int, requests: Sequence[Request]) -> _Hit | None:
        """Find the kept turn that covers the most of the requests' prompt. Drop any turn that the prompt continues."""
        prompt = requests[0].prompt
        hits = []
        for request in requests:
            turns = self._turns.get((request.seed, request.episode), [])
            for turn in list(turns):
                length = min(len(turn.tokens), len(prompt) - 1)  # the last token is always computed, for its logits
                shared = int(np.logical_and.accumulate(turn.tokens[:length] == prompt[:length]).sum())
                is_continued = shared == len(turn.tokens)
                if is_continued:
                    turns.remove(turn)
                    self._free_bytes += turn.nbytes
                beats_batched_prefill = shared >= min(FORWARD_OVERHEAD_TOKENS, len(prompt) / 2)
                if is_continued or (beats_batched_prefill and self._decoder.can_shorten(turn.state)):
                    hits.append(_Hit(prompt_index, prompt, turn, new_tokens=len(prompt) - shared))
        return min(hits, key=lambda hit: hit.new_tokens, default=None)
