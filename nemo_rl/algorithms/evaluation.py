"""Accuracy and pass@k of a generator."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import batched
from math import comb, isnan, nan
from statistics import fmean

from nemo_rl.algorithms.rollouts import Collector
from nemo_rl.data.problems import Problem
from nemo_rl.errors import UserError
from nemo_rl.nn.sampling import Sampling
from nemo_rl.tracking.timer import Timer

_PROBLEMS_AT_ONCE = 64


@dataclass(frozen=True)
class Evaluation:
    accuracy: float  # the mean reward of greedy completions, as in validation
    pass_at: dict[int, float]
    truncation_rate: float
    failures: int
    first_failure: str | None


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
    first_failure = None
    for number, some in enumerate(batched(problems, _PROBLEMS_AT_ONCE)):
        best = collector.greedy(some)
        greedy += [rollout.score.reward for rollout in best.rollouts]
        sampled = collector.collect(some, samples, sampling, (seed, number), Timer())
        passed += [sum(rollout.score.reward >= 1 for rollout in group) for group in sampled.groups]
        truncated += sum(rollout.completion.truncated for rollout in sampled.rollouts)
        failures += sum(isnan(rollout.score.reward) for rollout in sampled.rollouts)
        first_failure = first_failure or best.first_failure or sampled.first_failure
        report(len(passed))
    if failures == samples * len(problems):
        raise UserError(f"The reward failed for all {failures:,} samples. First failure: {first_failure}.")
    sizes = sorted({*(2**power for power in range(samples.bit_length())), samples})
    return Evaluation(
        fmean([reward for reward in greedy if not isnan(reward)] or [nan]),
        {k: fmean(pass_at_k(samples, count, k) for count in passed) for k in sizes},
        truncated / (samples * len(problems)),
        failures + sum(map(isnan, greedy)),
        first_failure,
    )


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, include one that passed."""
    return 1 - comb(samples - passed, k) / comb(samples, k)
