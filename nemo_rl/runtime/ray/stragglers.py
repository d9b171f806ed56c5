"""Finding the first cause of a failure among ranks that wait for each other."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import ray
from ray.exceptions import RayError

from nemo_rl.runtime.ray.host import Whereabouts

ANSWER_SECONDS = 5.0


def ask_whereabouts[K](actors: Mapping[K, Any]) -> dict[K, Whereabouts | RayError | None]:
    """For each rank: where it is, or what it died of, or None if it does not answer."""
    asked = {rank: actor.whereabouts.remote() for rank, actor in actors.items()}
    ready = set(ray.wait(list(asked.values()), num_returns=len(asked), timeout=ANSWER_SECONDS)[0])
    answers: dict[K, Whereabouts | RayError | None] = {}
    for rank, answer in asked.items():
        try:
            answers[rank] = ray.get(answer) if answer in ready else None
        except RayError as error:
            answers[rank] = error
    return answers


def find[K](late: Mapping[K, Whereabouts | None]) -> tuple[K, str]:
    """The rank that the others are most likely waiting for, and what is known of it."""
    places = {rank: own.place for rank, own in late.items() if own}
    for rank in late:
        if rank not in places:
            return rank, "its process does not answer"
    counts = Counter(places.values())

    def innocence(rank: K) -> tuple[bool, int, bool]:
        waits_for_other_side = "weight_sync" in places[rank] or "multiprocessing" in places[rank]
        return waits_for_other_side, counts[places[rank]], "distributed" in places[rank]

    rank = min(late, key=innocence)
    return rank, f"it is {places[rank]}"
