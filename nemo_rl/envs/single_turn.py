"""The smallest environment: one prompt and one completion."""

from collections.abc import Sequence
from dataclasses import dataclass

from transformers import PreTrainedTokenizerBase

from nemo_rl.data.problems import Problem
from nemo_rl.rewards.outcomes import Call
from nemo_rl.rewards.reasoning import left_open
from nemo_rl.rollouts.episode import Episode
from nemo_rl.rollouts.runner import Complete


@dataclass(frozen=True)
class SingleTurn:
    """Implements `Environment`."""

    tokenizer: PreTrainedTokenizerBase
    max_new_tokens: int
    max_length: int
    end_ids: frozenset[int] = frozenset()  # the tokens that end a turn

    async def play(self, problem: Problem, complete: Complete) -> Episode:
        limit = min(self.max_new_tokens, self.max_length - len(problem.tokens))
        completion = await complete(problem.tokens, limit)
        tokens, reason = completion.tokens.tolist(), str(completion.stop_reason)
        if tokens[-1] in self.end_ids:
            tokens, reason = tokens[:-1], "end_of_turn"
        elif reason == "length":
            reason = "max_new_tokens" if limit == self.max_new_tokens else "max_total_sequence_length"
        # Special tokens such as <think> stay. Only padding and the token that ends the turn are left out.
        text = self._decode([token for token in tokens if token != self.tokenizer.pad_token_id])
        return Episode(text=text, stop_reason=reason, max_new_tokens=limit).with_turn(problem.tokens, completion)

    def reward_call(self, problem: Problem, episodes: Sequence[Episode]) -> Call:
        texts, tokens = [episode.text for episode in episodes], [own.sampled_tokens.tolist() for own in episodes]
        opened = left_open(self._decode(problem.tokens.tolist()))
        return Call(problem.prompt, problem.answer, problem.row.columns, texts, tokens, opened=opened)

    def _decode(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens, skip_special_tokens=False))
