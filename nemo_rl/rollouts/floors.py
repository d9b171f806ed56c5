"""What failed and unfinished episodes score.

The policy learns whatever scores best. So nothing that it can cause, such as text on which the reward raises or an
episode that never ends, may score above an honest wrong answer.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from nemo_rl.rollouts.episode import Episode


def with_floors(episodes: Sequence[Episode]) -> list[Episode]:
    """The episodes of one group, with `floored` applied to their rewards."""
    rewards = floored([episode.score.reward for episode in episodes], episodes)
    return [
        replace(episode, score=replace(episode.score, reward=reward))
        for episode, reward in zip(episodes, rewards, strict=True)
    ]


def floored(values: Sequence[float], episodes: Sequence[Episode]) -> list[float]:
    """Lower the values of the failed and the unfinished among episodes that are compared with each other.

    An unfinished episode gets at most the value of the worst finished one. A failed one gets 0 or the lowest value of
    the others, whichever is lower. NaN marks an episode that is left out, and stays.
    """
    result = list(values)
    counted = [index for index, value in enumerate(values) if not math.isnan(value)]
    failed = [index for index in counted if episodes[index].score.failures]
    scored = [index for index in counted if not episodes[index].score.failures]

    worst_finished = min((values[index] for index in scored if not episodes[index].is_unfinished), default=math.inf)
    for index in scored:
        if episodes[index].is_unfinished:
            result[index] = min(values[index], worst_finished)

    lowest = min([0.0, *(result[index] for index in scored)])
    for index in failed:
        result[index] = lowest
    return result
