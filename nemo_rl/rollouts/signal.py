"""Whether an algorithm can learn from a group, which depends on what it compares between the group's episodes."""

import math
from dataclasses import replace

from nemo_rl.rollouts.config import Compared
from nemo_rl.rollouts.episode import Group, returns_by_turn
from nemo_rl.rollouts.scores import Score


def compared_values(group: Group, compared: Compared) -> list[list[float]]:
    """The lists within which values are compared. Each has a value for every episode that is not left out."""
    episodes = [episode for episode in group.episodes if not math.isnan(episode.reward)]
    if compared == "turn_returns":
        return returns_by_turn(episodes)
    values = [[episode.reward for episode in episodes]]
    if compared == "functions":
        for name in dict.fromkeys(name for episode in episodes for name in episode.score.parts):
            scores = (episode.score for episode in episodes)
            values.append([score.weights.get(name, 1.0) * (score.parts.get(name) or 0.0) for score in scores])
    return values


def has_signal(group: Group, compared: Compared) -> bool:
    """Whether any of the compared values differ between the group's episodes."""
    return any(len(set(values)) > 1 for values in compared_values(group, compared))


def scored_only_by(group: Group, name: str) -> Group:
    """The group as one reward function has scored it, without the episodes that the function gave no value."""
    episodes = []
    for episode in group.episodes:
        value = episode.score.parts.get(name)
        if value is not None:
            episodes.append(replace(episode, score=Score(value, turn_rewards=episode.score.turn_parts.get(name, ()))))
    return replace(group, episodes=tuple(episodes))
