"""From problems to scored groups of completions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from transformers import PreTrainedTokenizerBase

from nemo_rl.data.problems import Problem
from nemo_rl.errors import UserError
from nemo_rl.generation.driver import Generator
from nemo_rl.generation.protocol import Completion, Request
from nemo_rl.nn.sampling import Sampling
from nemo_rl.rewards.functions import Call
from nemo_rl.rewards.pool import Rewards, Score
from nemo_rl.rewards.reasoning import left_open
from nemo_rl.tracking.run import Sample
from nemo_rl.tracking.timer import Timer

_TAIL = 48  # of a prompt's tokens, enough to hold a tag that opens reasoning


@dataclass(frozen=True)
class Rollout:
    problem: Problem
    completion: Completion
    max_new_tokens: int
    text: str
    score: Score


@dataclass(frozen=True)
class Scored:
    groups: list[list[Rollout]]

    @property
    def rollouts(self) -> list[Rollout]:
        return [rollout for group in self.groups for rollout in group]

    @property
    def first_failure(self) -> str | None:
        return next((f"{r.score.failure} for {r.problem.row.origin}" for r in self.rollouts if r.score.failure), None)

    @property
    def all_failed(self) -> bool:
        return all(rollout.score.failure for rollout in self.rollouts)

    def check_any_scored(self) -> None:
        if self.all_failed:
            raise UserError(
                f"The reward failed for all {len(self.rollouts)} completions, so there is nothing to learn from. "
                f"First failure: {self.first_failure}."
            )

    def samples(self) -> list[Sample]:
        return [Sample(n, r.problem.prompt, r.text, r.score.reward) for n, own in enumerate(self.groups) for r in own]

    def training_metrics(self) -> dict[str, float]:
        completions = [rollout.completion for rollout in self.rollouts]
        return {
            "train/reward": self._mean_reward,
            **self._reward_metrics("train"),
            "train/mean_gen_tokens_per_sample": self._mean_length,
            "train/truncation_rate": fmean(completion.truncated for completion in completions),
            "train/approx_entropy": -fmean(p for completion in completions for p in completion.logprobs),
        }

    def validation_metrics(self) -> dict[str, float]:
        return {
            **({} if self.all_failed else {"validation/accuracy": self._mean_reward}),
            "validation/avg_length": self._mean_length,
            **self._reward_metrics("validation"),
        }

    def _reward_metrics(self, prefix: str) -> dict[str, float]:
        parts = [rollout.score.parts for rollout in self.rollouts]
        return {
            f"{prefix}/reward_failures": sum(rollout.score.failure is not None for rollout in self.rollouts),
            **{
                f"{prefix}/rewards/{name}": fmean(own[name] for own in parts if name in own)
                for name in dict.fromkeys(name for own in parts for name in own)
            },
        }

    @property
    def _mean_reward(self) -> float:
        return fmean(rollout.score.reward for rollout in self.rollouts if not math.isnan(rollout.score.reward))

    @property
    def _mean_length(self) -> float:
        return fmean(len(rollout.completion.tokens) for rollout in self.rollouts)


@dataclass(frozen=True)
class Collector:
    generator: Generator
    rewards: Rewards
    tokenizer: PreTrainedTokenizerBase
    max_new_tokens: int
    max_length: int
    end_ids: frozenset[int] = frozenset()  # the tokens that end a turn

    def greedy(self, problems: Sequence[Problem]) -> Scored:
        return self.collect(problems, 1, Sampling(temperature=0), (0,), Timer())

    def collect(
        self, problems: Sequence[Problem], samples: int, sampling: Sampling, seed: Sequence[int], timer: Timer
    ) -> Scored:
        """One group per entry of `problems`, also where two are the same. Each is scored as soon as it finishes."""
        seeds = np.random.default_rng(seed).integers(2**62, size=len(problems)).tolist()
        requests = [
            Request(problem.tokens, samples, min(self.max_new_tokens, self.max_length - len(problem.tokens)), own)
            for problem, own in zip(problems, seeds, strict=True)
        ]
        finished = {}
        with timer("generation"):
            for index, completions in self.generator.generate(requests, sampling):
                problem, tokens = problems[index], [completion.tokens for completion in completions]
                texts, opened = list(map(self._text, tokens)), left_open(self._decode(problem.tokens[-_TAIL:]))
                call = Call(problem.prompt, problem.answer, problem.row.columns, texts, tokens, seeds[index], opened)
                finished[index] = completions, texts, self.rewards.submit(call)

        groups = []
        with timer("reward_calculation"):
            for index, (problem, request) in enumerate(zip(problems, requests, strict=True)):
                completions, texts, scores = finished[index]
                members = zip(completions, texts, scores(), strict=True)
                groups.append([Rollout(problem, c, request.max_new_tokens, text, score) for c, text, score in members])
        return Scored(groups)

    def _text(self, tokens: list[int]) -> str:
        """Special tokens such as <think> stay. Only padding and the token that ends the turn are left out."""
        own = tokens[:-1] if tokens[-1] in self.end_ids else tokens
        return self._decode([token for token in own if token != self.tokenizer.pad_token_id])

    def _decode(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens, skip_special_tokens=False))
