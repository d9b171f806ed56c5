"""What is reported of scored groups: their failures, and the samples that a run stores and shows."""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from nemo_rl.base.failure import Failure
from nemo_rl.chat.image_views import find_images, prompt_with_images, replace_images
from nemo_rl.errors import UserError
from nemo_rl.rollouts.episode import Episode, Group, episodes_of
from nemo_rl.rollouts.group_images import prompt_images
from nemo_rl.rollouts.scores import storable
from nemo_rl.tracking.samples import Sample
from nemo_rl.tracking.thumbnails import as_stored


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


def _sample(number: int, group: Group, episode: Episode) -> Sample:
    problem, score, interaction = group.problem, episode.score, episode.interaction
    prompt = prompt_with_images(interaction.prompt if interaction else problem.prompt, prompt_images(problem, episode))
    messages = interaction.messages if interaction else None
    columns = problem.row.columns
    images = find_images([prompt, messages, columns])
    if images:
        prompt, messages, columns = replace_images([prompt, messages, columns], as_stored, as_part=as_stored)
    return Sample(
        group=number,
        prompt=prompt,
        completion=episode.text,
        reward=score.reward,
        rewards=score.parts,
        details=score.details,
        failure="; ".join(failure.cause for failure in score.failures) or None,
        length_penalty=episode.length_penalty,
        advantage=_mean_advantage(episode),
        stop_reason=episode.stop_reason,
        row=problem.row.origin,
        columns={name: storable(value) for name, value in columns.items()},
        messages=messages,
        turn_rewards=None if math.isnan(score.reward) else episode.turn_rewards.tolist(),
        turn_advantages=_turn_advantages(episode),
        dataset=problem.dataset,
        images=tuple(images),
    )


def _mean_advantage(episode: Episode) -> float | None:
    """Average an episode's advantage over its tokens. None if it has no advantage, or is not trained on."""
    if episode.advantage is None or episode.is_masked or not np.size(episode.advantage):
        return None
    return float(np.mean(episode.advantage))


def _turn_advantages(episode: Episode) -> list[float] | None:
    """Average an episode's advantage over the tokens of each turn. None where `_mean_advantage` is."""
    if _mean_advantage(episode) is None:
        return None
    advantage = np.asarray(episode.advantage, np.float64)
    if not advantage.ndim:
        return [advantage.item()] * len(episode.turn_lengths)
    return [of_turn.mean().item() for of_turn in np.split(advantage, np.cumsum(episode.turn_lengths)[:-1])]
