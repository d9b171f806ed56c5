"""The images of a scored group: dropping them to save memory, and showing them to an algorithm's code."""

from dataclasses import replace
from typing import Any, cast

from nemo_rl.base.image import Image
from nemo_rl.chat.image_views import DecodingColumns, find_images, replace_images
from nemo_rl.chat.images import images_of
from nemo_rl.data.problems import Problem
from nemo_rl.rollouts.episode import Branch, Episode, Group


def prompt_images(problem: Problem, episode: Episode) -> list[Image]:
    """The images that the model was shown before its first turn."""
    if interaction := episode.interaction:
        return images_of(interaction.messages[: interaction.opening])
    return [image_input.image for image_input in problem.images]


def images_in(group: Group) -> list[Image]:
    """The images that the group's stored samples show."""
    dialogues = [vars(episode.interaction) for episode in group.episodes if episode.interaction]
    return find_images([group.problem.prompt, group.problem.row.columns, dialogues])


def for_reports(group: Group) -> Group:
    """Keep only what metrics and stored samples need of a group. The result cannot be trained on.

    An image keeps its digest and its size, so write its thumbnail first. The input tokens go too, because an image
    may have thousands of placeholders.
    """
    problem = group.problem
    problem = replace(
        _with_columns(problem, replace_images(problem.row.columns, _without_bytes)),
        prompt=replace_images(problem.prompt, _without_bytes),
        tokens=problem.tokens[:0].copy(),
        conversation=None,
        images=tuple(replace(each, image=_without_bytes(each.image)) for each in problem.images),
    )
    return replace(group, problem=problem, episodes=tuple(map(_episode_for_reports, group.episodes)))


def for_algorithms(group: Group) -> Group:
    """Make `group.problem.row.columns` give Pillow images. They are decoded only if they are read."""
    columns = group.problem.row.columns
    if not find_images(columns):
        return group
    return replace(group, problem=_with_columns(group.problem, cast(dict[str, Any], DecodingColumns(columns))))


def as_prepared(problem: Problem) -> Problem:
    """Undo `for_algorithms`, for a problem that an algorithm hands back to be played."""
    columns = problem.row.columns
    return _with_columns(problem, columns.data) if isinstance(columns, DecodingColumns) else problem


def _with_columns(problem: Problem, columns: dict[str, Any]) -> Problem:
    return replace(problem, row=replace(problem.row, columns=columns))


def _episode_for_reports(episode: Episode) -> Episode:
    branches = tuple(
        Branch(branch.tokens[branch.sampled], branch.sampled[branch.sampled], branch.logprobs, branch.versions)
        for branch in episode.branches
    )
    interaction = episode.interaction
    if interaction:
        prompt, messages = replace_images([interaction.prompt, interaction.messages], _without_bytes)
        interaction = replace(interaction, prompt=prompt, messages=messages)
    return replace(episode, branches=branches, interaction=interaction)


def _without_bytes(image: Image) -> Image:
    return replace(image, data=None)
