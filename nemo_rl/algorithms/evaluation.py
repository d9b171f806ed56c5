"""Accuracy and pass@k of a model."""

from collections.abc import Sequence
from functools import partial
from itertools import batched
from math import comb, isnan, nan
from statistics import fmean

from nemo_rl.algorithms.config import GRPOConfig
from nemo_rl.base.streams import say
from nemo_rl.config import GRPOJob
from nemo_rl.data.problems import Problem
from nemo_rl.nn.sampling import Sampling
from nemo_rl.rollouts import summary
from nemo_rl.rollouts.episode import Group
from nemo_rl.rollouts.floors import floored
from nemo_rl.rollouts.runner import Runner
from nemo_rl.run.caller import PythonInputs
from nemo_rl.run.evaluating import launch_evaluation
from nemo_rl.tracking.logger import RunLogger
from nemo_rl.tracking.timer import Timer

_PROBLEMS_AT_ONCE = 64


def run(job: GRPOJob, caller: PythonInputs) -> dict[str, float]:
    return launch_evaluation(job, caller, partial(evaluate, job.grpo))


def evaluate(
    config: GRPOConfig, runner: Runner, problems: Sequence[Problem], sampling: Sampling, run: RunLogger
) -> dict[str, float]:
    """Sample and store every completion, and print and return the metrics."""
    size, greedy, sampled = config.num_generations_per_prompt, list[Group](), list[Group]()
    # No step of training has this key, so an environment that draws its tasks draws other ones here.
    key = (config.seed, 0, 1)
    for some in batched(problems, _PROBLEMS_AT_ONCE):
        first = len(greedy)
        best, drawn = runner.greedy(some, first), runner.collect(some, key, size, sampling, Timer(), first)
        for name, groups in {"greedy": best, "sampled": drawn}.items():
            run.store(0, summary.samples(groups, first), decoding=name)
        greedy += best
        sampled += drawn
        say(f"  {len(greedy):,}/{len(problems):,}")
    summary.check_any_scored(sampled)

    episodes, passes = summary.episodes_of(sampled), pass_rates(sampled, size)
    metrics = summary.validation_metrics(greedy) | {f"validation/{name}": value for name, value in passes.items()}
    metrics["validation/reward_failures"] += sum(bool(episode.score.failures) for episode in episodes)
    metrics["validation/reward_failure_rate"] = metrics["validation/reward_failures"] / (len(greedy) + len(episodes))
    metrics["validation/truncation_rate"] = fmean(episode.truncated for episode in episodes)
    run.log(0, metrics)

    accuracy, reward = metrics.get("validation/accuracy", nan), metrics.get("validation/reward", nan)
    say(f"accuracy  {accuracy:.4f}  (the first reward function's mean over greedy completions)")
    if reward != accuracy:
        say(f"reward    {reward:.4f}  (the weighted sum of all functions)")
    for name, value in passes.items():
        say(f"{name:9} {value:.4f}")
    say(
        f"pass@k is from {size} samples a problem at temperature {sampling.temperature:g}. "
        f"{metrics['validation/truncation_rate']:.0%} of them were cut off, and "
        f"{metrics['validation/reward_failures']:,} rewards failed."
    )
    return metrics


def pass_rates(groups: Sequence[Group], size: int) -> dict[str, float]:
    """pass@k over the problems that the first reward function applies to. A sample passes if it gets 1 or more."""
    passed = []
    for group in groups:
        values = floored([episode.score.first_part for episode in group.episodes], group.episodes)
        if not all(map(isnan, values)):
            passed.append(sum(value >= 1 for value in values))
    sizes = sorted({*(2**power for power in range(size.bit_length())), size}) if passed else []
    return {f"pass@{k}": fmean(pass_at_k(size, count, k) for count in passed) for k in sizes}


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, include one that passed."""
    return 1 - comb(samples - passed, k) / comb(samples, k)
