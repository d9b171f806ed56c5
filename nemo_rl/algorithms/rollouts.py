"""From problems to scored groups of completions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from nemo_rl.batch import Batch
from nemo_rl.data.problems import Problem
from nemo_rl.envs.rewards import Attempt, Reward
from nemo_rl.errors import UserError
from nemo_rl.generation.protocol import Completion, Generator, Request
from nemo_rl.nn.sampling import Sampling
from nemo_rl.tracking.run import Sample
from nemo_rl.tracking.timer import Timer


@dataclass(frozen=True)
class Rollout:
    group: int
    problem: Problem
    completion: Completion
    text: str
    reward: float  # NaN if scoring failed


@dataclass(frozen=True)
class Scored:
    rollouts: list[Rollout]
    first_failure: str | None

    def batch(self) -> Batch:
        rollouts = self.rollouts
        return (
            Batch.from_sequences(
                [r.problem.tokens + r.completion.tokens for r in rollouts],
                [[False] * len(r.problem.tokens) + [True] * len(r.completion.tokens) for r in rollouts],
            )
            .with_targets(generation_logprobs=torch.tensor([p for r in rollouts for p in r.completion.logprobs]))
            .with_sequences(
                group=torch.tensor([r.group for r in rollouts]),
                reward=torch.tensor([r.reward for r in rollouts]),
                policy_version=torch.tensor([r.completion.policy_version for r in rollouts]),
            )
        )

    def samples(self) -> list[Sample]:
        return [Sample(r.group, r.problem.prompt, r.text, r.reward) for r in self.rollouts]

    def training_metrics(self) -> dict[str, float]:
        completions = [rollout.completion for rollout in self.rollouts]
        return {
            "train/reward": self._mean_reward,
            "train/reward_failures": self._failures,
            "train/mean_gen_tokens_per_sample": self._mean_length,
            "train/truncation_rate": fmean(completion.truncated for completion in completions),
            "train/approx_entropy": -fmean(p for completion in completions for p in completion.logprobs),
        }

    def validation_metrics(self) -> dict[str, float]:
        return {
            "validation/accuracy": self._mean_reward,
            "validation/avg_length": self._mean_length,
            "validation/reward_failures": self._failures,
        }

    @property
    def _mean_reward(self) -> float:
        return fmean(rollout.reward for rollout in self.rollouts if not math.isnan(rollout.reward))

    @property
    def _failures(self) -> int:
        return sum(math.isnan(rollout.reward) for rollout in self.rollouts)

    @property
    def _mean_length(self) -> float:
        return fmean(len(rollout.completion.tokens) for rollout in self.rollouts)


@dataclass(frozen=True)
class Collector:
    generator: Generator
    reward: Reward
    tokenizer: PreTrainedTokenizerBase
    max_new_tokens: int
    max_length: int

    def greedy(self, problems: Sequence[Problem]) -> Scored:
        return self.collect(problems, 1, Sampling(temperature=0), (0,), Timer())

    def collect(
        self, problems: Sequence[Problem], samples: int, sampling: Sampling, seed: Sequence[int], timer: Timer
    ) -> Scored:
        """One group per entry of `problems`, also where two are the same."""
        seeds = np.random.default_rng(seed).integers(2**62, size=len(problems)).tolist()
        requests = [
            Request(problem.tokens, samples, min(self.max_new_tokens, self.max_length - len(problem.tokens)), own)
            for problem, own in zip(problems, seeds, strict=True)
        ]
        with timer("generation"):
            groups = self.generator.generate(requests, sampling)
        sampled = [(group, completion) for group, members in enumerate(groups) for completion in members]

        with timer("reward_calculation"):
            attempts = [
                Attempt(problems[group], str(self.tokenizer.decode(c.tokens, skip_special_tokens=True)), c.tokens)
                for group, c in sampled
            ]
            scores = self.reward(attempts)
        if all(map(math.isnan, scores.rewards)):
            raise UserError(
                f"The reward failed for all {len(attempts)} completions, so there is nothing to learn from. "
                f"First failure: {scores.first_failure}."
            )
        rollouts = [
            Rollout(group, attempt.problem, completion, attempt.text, reward)
            for (group, completion), attempt, reward in zip(sampled, attempts, scores.rewards, strict=True)
        ]
        return Scored(rollouts, scores.first_failure)
