"""What the transformers engine keeps of an episode's turns, so that the next computes only its new tokens."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from nemo_rl.generation.decoder import LEAST_SAVING, Decoder, DecoderState
from nemo_rl.generation.protocol import Request
from nemo_rl.nn.memory import host_bytes

MEMORY_SHARE = 0.2  # of the device's memory. Past it nothing more is kept, because evicting in turn would miss always
KEPT_PER_EPISODE = 3  # a conversation, and sub-tasks from which it comes back


@dataclass(frozen=True, eq=False)
class _Turn:
    tokens: NDArray[np.int64]
    state: DecoderState  # of one row
    size: int  # in bytes


@dataclass(frozen=True)
class _Hit:
    index: int  # of its prompt
    prompt: NDArray[np.int32]
    turn: _Turn
    new: int  # the tokens at the prompt's end that must be computed


class TurnCache:
    def __init__(self, decoder: Decoder, device: torch.device) -> None:
        total = torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else host_bytes()[0]
        self._decoder, self._room = decoder, int(MEMORY_SHARE * total)
        self._turns: dict[tuple[int, int | None], list[_Turn]] = {}  # by seed and episode, the oldest first

    def keep(self, state: DecoderState, ended: Sequence[tuple[Request, int]]) -> None:
        """These requests have finished, each in that row of `state`."""
        for request, row in ended:
            if request.episode is None or state.cache is None or not self._decoder.can_resume:
                continue
            turns = self._turns.setdefault((request.seed, request.episode), [])
            if len(turns) == KEPT_PER_EPISODE:
                self._room += turns.pop(0).size
            if self._room > 0:
                own = self._decoder.copy_row(state, row)
                turns.append(_Turn(own.tokens[own.tokens >= 0].cpu().numpy(), own, own.size))
                self._room -= own.size

    def release(self, seeds: Collection[int]) -> None:
        for key in [key for key in self._turns if key[0] in seeds]:
            self._room += sum(turn.size for turn in self._turns.pop(key))

    def clear(self) -> None:
        self.release({seed for seed, _ in self._turns})

    def start(self, prompts: Sequence[Sequence[Request]]) -> Iterator[tuple[list[int], DecoderState]]:
        """Compute some prompts, each given as the requests that have it. Yields states, with the prompt of each row."""
        found = [self._take(index, requests) for index, requests in enumerate(prompts)]
        if fresh := [index for index, hit in enumerate(found) if hit is None]:
            yield fresh, self._decoder.start([prompts[index][0].prompt.tolist() for index in fresh])
        hits = sorted(filter(None, found), key=lambda hit: -hit.new)
        while hits:
            # The rows of one forward take as many new tokens each, so some compute a few of theirs again.
            new = hits[0].new
            joins = [number == 0 or self._can_take(hit, new) for number, hit in enumerate(hits)]
            batch, hits = (
                [hit for hit, own in zip(hits, joins, strict=True) if own is wanted] for wanted in (True, False)
            )
            copies = (self._decoder.copy_row(hit.turn.state, 0) for hit in batch)
            surplus = (len(hit.turn.tokens) - len(hit.prompt) + new for hit in batch)
            rows = list(map(self._decoder.shorten, copies, surplus))
            yield (
                [hit.index for hit in batch],
                self._decoder.resume(rows, [hit.prompt[-new:].tolist() for hit in batch]),
            )

    def _can_take(self, hit: _Hit, new: int) -> bool:
        if new == hit.new:
            return self._decoder.can_join
        return new <= hit.new + LEAST_SAVING and new < len(hit.prompt) and self._decoder.can_shorten(hit.turn.state)

    def _take(self, index: int, requests: Sequence[Request]) -> _Hit | None:
        """The kept turn that saves most of their prompt. Turns that the prompt continues are not needed again."""
        prompt, hits = requests[0].prompt, []
        for request in requests:
            turns = self._turns.get((request.seed, request.episode), [])
            for turn in list(turns):
                length = min(len(turn.tokens), len(prompt) - 1)
                shared = int(np.logical_and.accumulate(turn.tokens[:length] == prompt[:length]).sum())
                if is_continued := shared == len(turn.tokens):
                    turns.remove(turn)
                    self._room += turn.size
                is_worth_it = shared >= min(LEAST_SAVING, len(prompt) / 2)  # or else a batched start is faster
                if is_continued or (is_worth_it and self._decoder.can_shorten(turn.state)):
                    hits.append(_Hit(index, prompt, turn, len(prompt) - shared))
        return min(hits, key=lambda hit: hit.new, default=None)
