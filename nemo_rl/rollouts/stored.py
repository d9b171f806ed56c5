"""The outstanding prompts and groups of an asynchronous run, as two files of a checkpoint."""

import json
from collections.abc import Callable
from dataclasses import asdict, replace
from itertools import chain
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from safetensors.numpy import load_file, save

from nemo_rl.base.secrets import redacted
from nemo_rl.data.problems import Problem
from nemo_rl.rollouts.episode import Branch, Episode, Group, Interaction
from nemo_rl.rollouts.scheduler import BufferState, PendingGroup
from nemo_rl.rollouts.scores import Score
from nemo_rl.rollouts.summary import failures, faults

INDEX, ARRAYS = "buffer.json", "buffer.safetensors"


def write_outstanding(outstanding: BufferState, folder: Path) -> None:
    """A synchronous run has none. A group that may not be stored is sampled again after a resume."""
    arrays: dict[str, NDArray[Any]] = {}

    def stored(array: NDArray[Any]) -> str:
        arrays[name := str(len(arrays))] = array.copy()  # a view would be written as it lies in memory
        return name

    def episode(own: Episode) -> dict[str, Any]:
        branches = [{k: stored(v) for k, v in vars(branch).items() if v is not None} for branch in own.branches]
        return asdict(replace(own, branches=())) | {"branches": branches}

    prompts = [
        {"position": own.position, "seed": own.seed, "version": own.version}
        | ({"episodes": list(map(episode, own.group.episodes))} if own.group and _may_be_stored(own.group) else {})
        for own in outstanding.tickets
    ]
    if prompts:
        (folder / INDEX).write_text(json.dumps({"last_draw": outstanding.last_draw, "prompts": prompts}, default=str))
        (folder / ARRAYS).write_bytes(save(arrays))  # safetensors' own writer would raise no OSError


def read_outstanding(folder: Path | None, problem_at: Callable[[int], Problem], with_groups: bool) -> BufferState:
    if folder is None or not (folder / INDEX).exists():
        return BufferState()
    index, arrays = json.loads((folder / INDEX).read_bytes()), load_file(folder / ARRAYS)

    def episode(values: dict[str, Any]) -> Episode:
        branches = tuple(Branch(**{key: arrays[name] for key, name in own.items()}) for own in values["branches"])
        score = Score(**values["score"] | {"failures": ()})
        talk = values["interaction"] and Interaction(**values["interaction"] | {"faults": ()})
        return replace(Episode(**values), branches=branches, score=score, interaction=talk)

    def ticket(position: int, seed: int, version: int, episodes: list[dict[str, Any]] | None = None) -> PendingGroup:
        group = Group(problem_at(position), seed, tuple(map(episode, episodes))) if episodes and with_groups else None
        return PendingGroup(position, seed, version, group)

    return BufferState(tuple(ticket(**own) for own in index["prompts"]), tuple(index["last_draw"]))


def _may_be_stored(group: Group) -> bool:
    """Not with a failure, whose cause may be mended by then; nor with a secret, which its tokens would give away."""
    texts = [
        [episode.text, episode.interaction and episode.interaction.messages, episode.score.details]
        for episode in group.episodes
    ]
    return not any(chain(failures([group]), faults([group]))) and redacted(texts) == texts
