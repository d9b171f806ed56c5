"""Accuracy and pass@k of a generator."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import batched
from math import comb, isnan
from statistics import fmean

from nemo_rl.algorithms.rollouts import Collector
from nemo_rl.data.problems import Problem
from nemo_rl.nn.sampling import Sampling
from nemo_rl.tracking.timer import Timer

_PROBLEMS_AT_ONCE = 64


@dataclass(frozen=True)
class Evaluation:
    accuracy: float  # the mean reward of greedy completions, as in validation
    pass_at: dict[int, float]
    truncation_rate: float
    failures: int


def evaluate(
    collector: Collector,
    problems: Sequence[Problem],
    samples: int,
    sampling: Sampling,
    seed: int,
    report: Callable[[int], None],
) -> Evaluation:
    """A sample passes with a reward of at least 1. `report` is told how many problems are done."""
    greedy: list[float] = []
    passed: list[int] = []
    truncated = failures = 0
    for number, some in enumerate(batched(problems, _PROBLEMS_AT_ONCE)):
        greedy += [rollout.score.reward for rollout in collector.greedy(some).rollouts]
        sampled = collector.collect(some, samples, sampling, (seed, number), Timer())
        passed += [sum(rollout.score.reward >= 1 for rollout in group) for group in sampled.groups]
        truncated += sum(rollout.completion.truncated for rollout in sampled.rollouts)
        failures += sum(isnan(rollout.score.reward) for rollout in sampled.rollouts)
        report(len(passed))
    sizes = sorted({*(2**power for power in range(samples.bit_length())), samples})
    return Evaluation(
        fmean(reward for reward in greedy if not isnan(reward)),
        {k: fmean(pass_at_k(samples, count, k) for count in passed) for k in sizes},
        truncated / (samples * len(problems)),
        failures + sum(map(isnan, greedy)),
    )


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, include one that passed."""
    return 1 - comb(samples - passed, k) / comb(samples, k)
