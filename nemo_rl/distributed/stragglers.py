"""Finding the first cause of a failure among ranks that wait for each other."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import ray
from ray.exceptions import RayError

ANSWER_SECONDS = 5.0


def ask_whereabouts(actors: Mapping[int, Any]) -> dict[int, str | RayError | None]:
    """For each rank: where it is, or what it died of, or None if it does not answer."""
    asked = {rank: actor.whereabouts.remote() for rank, actor in actors.items()}
    ready, _ = ray.wait(list(asked.values()), num_returns=len(asked), timeout=ANSWER_SECONDS)
    answers: dict[int, str | RayError | None] = {}
    for rank, answer in asked.items():
        try:
            answers[rank] = ray.get(answer) if answer in ready else None
        except RayError as error:
            answers[rank] = error
    return answers


def find(answers: Mapping[int, Any], late: Sequence[int]) -> tuple[int, str]:
    """The late rank that the others are most likely waiting for, and what is known of it."""
    for rank in late:
        if answers[rank] is None:
            return rank, "its process does not answer"
    places = Counter(answers[rank] for rank in late)
    rank = min(late, key=lambda rank: (places[answers[rank]], "distributed" in answers[rank]))
    return rank, f"it is {answers[rank]}"
