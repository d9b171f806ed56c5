"""The default environment: one prompt and one completion. Multi-turn environments use it to sample each turn."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from nemo_rl.chat.reasoning import unclosed_reasoning_tag
from nemo_rl.data.problems import Problem
from nemo_rl.generation.protocol import Completion
from nemo_rl.rollouts.episode import LENGTH_LIMITS, Episode
from nemo_rl.rollouts.group_images import prompt_images
from nemo_rl.rollouts.runner import ScoreCall, TokenCompleter
from nemo_rl.rollouts.scores import Call, Score


@dataclass(frozen=True)
class Turn:
    """One completion of the model, with its text and the reason why it ended."""

    completion: Completion
    body: list[int]  # the completion's tokens, without the end-of-turn token
    text: str
    stop_reason: str
    limit: int  # the most tokens that the run's limits allowed the turn

    @property
    def is_cut_off(self) -> bool:
        """Whether a length limit has ended the turn: one of the run's, or an agent's `max_tokens`."""
        return self.stop_reason in ("length", *LENGTH_LIMITS)


@dataclass(frozen=True)
class SingleTurn:
    """Implements the `Environment` protocol for episodes of one turn."""

    tokenizer: PreTrainedTokenizerBase
    max_new_tokens: int
    max_length: int  # of prompt and completion together, in tokens
    end_ids: frozenset[int] = frozenset()  # the tokens that end a turn
    max_episodes = None  # any number of episodes may run at once

    async def play(self, problem: Problem, complete: TokenCompleter) -> Episode:
        """Sample one completion of the problem's prompt."""
        turn = await self.sample_turn(problem.tokens, partial(complete, images=problem.images))
        episode = Episode(
            text=turn.text, is_text_cut_off=turn.is_cut_off, stop_reason=turn.stop_reason, max_new_tokens=turn.limit
        )
        return episode.with_turn(problem.tokens, turn.completion, problem.images)

    async def score(self, problem: Problem, episodes: Sequence[Episode], rewards: ScoreCall) -> list[Score]:
        """Score the completions of one group with the reward functions."""
        call = Call(
            prompt=problem.prompt,
            answer=problem.answer,
            columns=problem.row.columns,
            texts=[episode.text for episode in episodes],
            tokens=[episode.sampled_tokens.tolist() for episode in episodes],
            opened=unclosed_reasoning_tag(self.decode(problem.tokens.tolist())),
            cut_off=[episode.is_text_cut_off for episode in episodes],
            prompt_images=[prompt_images(problem, episode) for episode in episodes],
        )
        return await rewards(call)

    async def sample_turn(
        self,
        prompt: NDArray[np.int32],
        complete: Callable[[NDArray[np.int32], int], Awaitable[Completion]],
        max_tokens: int | None = None,
    ) -> Turn:
        """Sample a completion within the run's length limits, and within `max_tokens` if that is given."""
        limit = min(self.max_new_tokens, self.max_length - len(prompt))
        completion = await complete(prompt, min(limit, max_tokens or limit))
        body = completion.tokens.tolist()
        stop_reason = str(completion.stop_reason)
        if body[-1] in self.end_ids:
            body.pop()
            stop_reason = "end_of_turn"
        elif stop_reason == "length" and len(body) == limit:  # name the config key of the limit
            stop_reason = "max_new_tokens" if limit == self.max_new_tokens else "max_total_sequence_length"
        text = self.text_of(completion.tokens.tolist()) if completion.text is None else completion.text
        return Turn(completion=completion, body=body, text=text, stop_reason=stop_reason, limit=limit)

    def text_of(self, tokens: list[int]) -> str:
        """Decode a completion as rewards see it: without padding and end-of-turn token, but with tags like <think>."""
        body = tokens[:-1] if tokens[-1] in self.end_ids else tokens
        return self.decode(self.without_padding(body))

    def without_padding(self, tokens: list[int]) -> list[int]:
        padding = self.tokenizer.pad_token_id
        return [token for token in tokens if token != padding]

    def decode(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens, skip_special_tokens=False))
