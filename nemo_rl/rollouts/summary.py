"""What is reported of scored groups: metrics, stored samples and failures."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import fmean

import numpy as np

from nemo_rl.errors import UserError
from nemo_rl.rollouts.episode import STOP_REASONS, Episode, Group
from nemo_rl.rollouts.floors import floored
from nemo_rl.rollouts.scores import Failure, storable
from nemo_rl.tracking.samples import Sample


def episodes_of(groups: Iterable[Group]) -> list[Episode]:
    return [episode for group in groups for episode in group.episodes]


def check_any_scored(groups: Sequence[Group]) -> None:
    if all(episode.score.failures for episode in episodes_of(groups)):
        failure, sample = next(failures(groups))
        count = len(episodes_of(groups))
        what = (
            f"The reward failed for all {count:,} completions"
            if sample.messages is None
            else f"All {count:,} episodes failed"
        )
        raise UserError(f"{what}. First failure: {failure.cause} for {sample.row}.")


def failures(groups: Iterable[Group]) -> Iterator[tuple[Failure, Sample]]:
    for number, group in enumerate(groups):
        for episode in group.episodes:
            yield from ((failure, _sample(number, group, episode)) for failure in episode.score.failures)


def faults(groups: Iterable[Group]) -> Iterator[tuple[Failure, Sample]]:
    for number, group in enumerate(groups):
        for episode in group.episodes:
            own = episode.interaction.faults if episode.interaction else ()
            yield from ((fault, _sample(number, group, episode)) for fault in own)


def samples(groups: Iterable[Group], first_number: int = 0) -> Iterator[Sample]:
    return (_sample(n, group, episode) for n, group in enumerate(groups, first_number) for episode in group.episodes)


def training_metrics(groups: Sequence[Group]) -> dict[str, float]:
    episodes = episodes_of(groups)
    logprobs = np.concatenate([[], *(branch.logprobs for episode in episodes for branch in episode.branches)])
    return {
        **_reward_metrics(episodes, "train", [episode.score.reward for episode in episodes]),
        **_episode_metrics(episodes, "train"),
        "train/mean_gen_tokens_per_sample": len(logprobs) / len(episodes),
        "train/truncation_rate": fmean(episode.truncated for episode in episodes),
        "train/approx_entropy": -fmean(logprobs.tolist() or [0]),
        "train/sampled_groups": len(groups),
    }


def validation_metrics(groups: Sequence[Group]) -> dict[str, float]:
    """Each group is one greedy episode, so the floors of failed and unfinished ones come from the whole set."""
    episodes = episodes_of(groups)
    rewards = floored([episode.score.reward for episode in episodes], episodes)
    return {
        **_accuracy_metrics(episodes),
        **_reward_metrics(episodes, "validation", rewards),
        **_episode_metrics(episodes, "validation"),
        "validation/reward_failure_rate": fmean(bool(episode.score.failures) for episode in episodes),
        "validation/avg_length": fmean(len(episode.sampled_tokens) for episode in episodes),
    }


def _accuracy_metrics(episodes: Sequence[Episode]) -> dict[str, float]:
    values = floored([episode.score.first_part for episode in episodes], episodes)
    if not (counted := [value for value in values if not math.isnan(value)]):
        return {}
    return {
        "validation/accuracy": fmean(counted),
        "validation/accuracy_coverage": len(counted) / len(values),
        "validation/accuracy_is_binary": int(set(counted) <= {0, 1}),
    }


def _reward_metrics(episodes: Sequence[Episode], prefix: str, rewards: Sequence[float]) -> dict[str, float]:
    scores = [episode.score for episode in episodes]
    return {
        **_means(f"{prefix}/", [{"reward": reward} for reward in rewards if not math.isnan(reward)]),
        f"{prefix}/reward_failures": sum(bool(score.failures) for score in scores),
        **_means(f"{prefix}/rewards/", [score.parts for score in scores]),
        **_means(f"{prefix}/logged/", [score.metrics for score in scores]),
    }


def _episode_metrics(episodes: Sequence[Episode], prefix: str) -> dict[str, float]:
    if not (interactions := [episode.interaction for episode in episodes if episode.interaction]):
        return {}
    reasons = Counter(episode.stop_reason for episode in episodes)
    return {
        f"{prefix}/turns_per_sample": fmean(own.turns for own in interactions),
        f"{prefix}/branches_per_sample": fmean(len(episode.branches) for episode in episodes),
        f"{prefix}/tool_calls_per_sample": fmean(own.tool_calls for own in interactions),
        f"{prefix}/tool_failures": sum(own.tool_failures for own in interactions),
        **{f"{prefix}/ended_by/{reason}": reasons[reason] / len(episodes) for reason in STOP_REASONS},
    }


def _means(prefix: str, rows: Iterable[Mapping[str, float | None]]) -> dict[str, float]:
    values: dict[str, list[float]] = {}
    for name, value in (item for row in rows for item in row.items()):
        if value is not None:
            values.setdefault(prefix + name, []).append(value)
    return {name: sum(own) / len(own) for name, own in values.items()}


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
        advantage=episode.advantage,
        stop_reason=episode.stop_reason,
        row=problem.row.origin,
        columns={name: storable(value) for name, value in problem.row.columns.items()},
        messages=interaction.messages if interaction else None,
    )
