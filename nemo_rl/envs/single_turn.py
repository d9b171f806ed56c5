"""The smallest environment: one prompt and one completion."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from nemo_rl.chat.reasoning import left_open
from nemo_rl.data.problems import Problem
from nemo_rl.generation.protocol import Completion
from nemo_rl.rollouts.episode import LENGTH_LIMITS, Episode
from nemo_rl.rollouts.runner import ScoreCall, TokenCompleter
from nemo_rl.rollouts.scores import Call, Score


@dataclass(frozen=True)
class Turn:
    completion: Completion
    body: list[int]  # its tokens, without the one that ends the turn
    text: str
    stop_reason: str
    limit: int  # the most tokens that the run allowed it

    @property
    def is_cut_off(self) -> bool:
        """Whether a length limit has ended it: the run's, or the caller's."""
        return self.stop_reason in ("length", *LENGTH_LIMITS)


@dataclass(frozen=True)
class SingleTurn:
    """Implements `Environment`."""

    tokenizer: PreTrainedTokenizerBase
    max_new_tokens: int
    max_length: int
    end_ids: frozenset[int] = frozenset()  # the tokens that end a turn
    max_episodes = None

    async def play(self, problem: Problem, complete: TokenCompleter) -> Episode:
        turn = await self.take(problem.tokens, complete)
        episode = Episode(
            text=turn.text, is_text_cut_off=turn.is_cut_off, stop_reason=turn.stop_reason, max_new_tokens=turn.limit
        )
        return episode.with_turn(problem.tokens, turn.completion)

    async def score(self, problem: Problem, episodes: Sequence[Episode], rewards: ScoreCall) -> list[Score]:
        call = Call(
            prompt=problem.prompt,
            answer=problem.answer,
            columns=problem.row.columns,
            texts=[episode.text for episode in episodes],
            tokens=[episode.sampled_tokens.tolist() for episode in episodes],
            opened=left_open(self.decode(problem.tokens.tolist())),
            cut_off=[episode.is_text_cut_off for episode in episodes],
        )
        return await rewards(call)

    async def take(
        self,
        prompt: NDArray[np.int32],
        complete: Callable[[NDArray[np.int32], int], Awaitable[Completion]],
        max_tokens: int | None = None,
    ) -> Turn:
        """`max_tokens` is a limit of the caller's own."""
        limit = min(self.max_new_tokens, self.max_length - len(prompt))
        completion = await complete(prompt, min(limit, max_tokens or limit))
        tokens, reason = completion.tokens.tolist(), str(completion.stop_reason)
        if tokens[-1] in self.end_ids:
            tokens, reason = tokens[:-1], "end_of_turn"
        elif reason == "length" and len(tokens) == limit:
            reason = "max_new_tokens" if limit == self.max_new_tokens else "max_total_sequence_length"
        text = self.text_of(completion.tokens.tolist()) if completion.text is None else completion.text
        return Turn(completion, tokens, text, reason, limit)

    def text_of(self, tokens: list[int]) -> str:
        return self.decode(self.unpadded(tokens[:-1] if tokens[-1] in self.end_ids else tokens))

    def unpadded(self, tokens: list[int]) -> list[int]:
        """Other special tokens, such as <think>, are part of a completion's text."""
        padding = self.tokenizer.pad_token_id
        return [token for token in tokens if token != padding]

    def decode(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens, skip_special_tokens=False))
