"""What is reported of scored groups: their metrics, their failures, and the samples that a run stores and shows."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import fmean

import numpy as np

from nemo_rl.base.failure import Failure
from nemo_rl.errors import UserError
from nemo_rl.rollouts.episode import STOP_REASONS, Episode, Group, episodes_of, floored
from nemo_rl.rollouts.scores import storable
from nemo_rl.tracking.samples import Sample


def check_any_scored(groups: Sequence[Group]) -> None:
    """Raise if every episode of these groups has failed."""
    episodes = episodes_of(groups)
    if all(episode.score.failures for episode in episodes):
        failure, sample = next(failures(groups))
        if sample.messages is None:
            what = f"The reward failed for all {len(episodes):,} completions"
        else:
            what = f"All {len(episodes):,} episodes failed"
        raise UserError(f"{what}. First failure: {failure.cause} for {sample.row}.")


def failures(groups: Iterable[Group]) -> Iterator[tuple[Failure, Sample]]:
    """Each failure that has cost an episode its reward, with that episode."""
    for number, group in enumerate(groups):
        for episode in group.episodes:
            for failure in episode.score.failures:
                yield failure, _sample(number, group, episode)


def faults(groups: Iterable[Group]) -> Iterator[tuple[Failure, Sample]]:
    """Each error of the user's code that an episode went on from, such as a tool that raised, with that episode."""
    for number, group in enumerate(groups):
        for episode in group.episodes:
            for fault in episode.interaction.faults if episode.interaction else ():
                yield fault, _sample(number, group, episode)


def samples(groups: Iterable[Group], first_number: int = 0) -> Iterator[Sample]:
    """Each episode in the form that is stored. The groups are numbered from `first_number`."""
    for number, group in enumerate(groups, first_number):
        for episode in group.episodes:
            yield _sample(number, group, episode)


def training_metrics(groups: Sequence[Group]) -> dict[str, float]:
    episodes = episodes_of(groups)
    logprobs = np.concatenate([[], *(branch.logprobs for episode in episodes for branch in episode.branches)])
    return {
        **_reward_metrics(episodes, "train", [episode.reward for episode in episodes]),
        **_interaction_metrics(episodes, "train"),
        "train/mean_gen_tokens_per_sample": len(logprobs) / len(episodes),
        "train/truncation_rate": fmean(episode.truncated for episode in episodes),
        "train/approx_entropy": -fmean(logprobs.tolist() or [0]),
        "train/sampled_groups": len(groups),
    }


def validation_metrics(groups: Sequence[Group]) -> dict[str, float]:
    """Return the `validation/` metrics of these groups.

    Each group is one greedy episode, so failed and unfinished ones are floored against the whole set.
    """
    episodes = episodes_of(groups)
    rewards = floored([episode.reward for episode in episodes], episodes)
    return {
        **_accuracy_metrics(episodes),
        **_reward_metrics(episodes, "validation", rewards),
        **_interaction_metrics(episodes, "validation"),
        "validation/reward_failure_rate": fmean(bool(episode.score.failures) for episode in episodes),
        "validation/avg_length": fmean(len(episode.sampled_tokens) for episode in episodes),
    }


def _accuracy_metrics(episodes: Sequence[Episode]) -> dict[str, float]:
    """Accuracy is the mean of the first reward function, over the episodes that it applies to."""
    values = floored([episode.score.first_part for episode in episodes], episodes)
    applicable = [value for value in values if not math.isnan(value)]
    if not applicable:
        return {}
    return {
        "validation/accuracy": fmean(applicable),
        "validation/accuracy_coverage": len(applicable) / len(values),
        "validation/accuracy_is_binary": int(set(applicable) <= {0, 1}),
    }


def _reward_metrics(episodes: Sequence[Episode], prefix: str, rewards: Sequence[float]) -> dict[str, float]:
    scores = [episode.score for episode in episodes]
    return {
        **_means(f"{prefix}/", [{"reward": reward} for reward in rewards if not math.isnan(reward)]),
        f"{prefix}/reward_failures": sum(bool(score.failures) for score in scores),
        **_means(f"{prefix}/rewards/", [score.parts for score in scores]),
        **_means(f"{prefix}/logged/", [score.metrics for score in scores]),
    }


def _interaction_metrics(episodes: Sequence[Episode], prefix: str) -> dict[str, float]:
    """Return the metrics of turns and tool calls. Single-turn episodes have none."""
    interactions = [episode.interaction for episode in episodes if episode.interaction]
    if not interactions:
        return {}
    stop_reasons = Counter(episode.stop_reason for episode in episodes)
    return {
        f"{prefix}/turns_per_sample": fmean(interaction.turns for interaction in interactions),
        f"{prefix}/branches_per_sample": fmean(len(episode.branches) for episode in episodes),
        f"{prefix}/tool_calls_per_sample": fmean(interaction.tool_calls for interaction in interactions),
        f"{prefix}/tool_failures": sum(interaction.tool_failures for interaction in interactions),
        **{f"{prefix}/ended_by/{reason}": stop_reasons[reason] / len(episodes) for reason in STOP_REASONS},
    }


def _means(prefix: str, rows: Iterable[Mapping[str, float | None]]) -> dict[str, float]:
    """For each name, the mean over the rows that have a value for it."""
    values_by_name = defaultdict[str, list[float]](list)
    for row in rows:
        for name, value in row.items():
            if value is not None:
                values_by_name[prefix + name].append(value)
    return {name: sum(values) / len(values) for name, values in values_by_name.items()}


def _sample(number: int, group: Group, episode: Episode) -> Sample:
    problem, score, interaction = group.problem, episode.score, episode.interaction
    return Sample(
        group=number,
        prompt=interaction.prompt if interaction else problem.prompt,
        completion=episode.text,
        reward=score.reward,
        rewards=score.parts,
        details=score.details,
        failure="; ".join(failure.cause for failure in score.failures) or None,
        length_penalty=episode.length_penalty,
        advantage=_mean_advantage(episode),
        stop_reason=episode.stop_reason,
        row=problem.row.origin,
        columns={name: storable(value) for name, value in problem.row.columns.items()},
        messages=interaction.messages if interaction else None,
    )


def _mean_advantage(episode: Episode) -> float | None:
    """Average an episode's advantage over its tokens. None if it has no advantage, or is not trained on."""
    if episode.advantage is None or episode.is_masked or not np.size(episode.advantage):
        return None
    return float(np.mean(episode.advantage))
