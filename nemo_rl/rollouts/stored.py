"""The outstanding prompts and groups of an asynchronous run, as two files of a checkpoint."""

import json
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file

from nemo_rl.data.problems import Problem
from nemo_rl.rewards.outcomes import Failure, Score
from nemo_rl.rollouts.episode import Branch, Episode, Group, Interaction
from nemo_rl.rollouts.ledger import Outstanding, Ticket

INDEX, ARRAYS = "buffer.json", "buffer.safetensors"


def write_outstanding(outstanding: Outstanding, folder: Path) -> None:
    """A synchronous run has none, and writes nothing."""
    arrays: dict[str, NDArray[Any]] = {}

    def stored(array: NDArray[Any]) -> str:
        arrays[name := str(len(arrays))] = array.copy()  # a view would be written as it lies in memory
        return name

    def episode(own: Episode) -> dict[str, Any]:
        branches = [{k: stored(v) for k, v in vars(branch).items() if v is not None} for branch in own.branches]
        return asdict(replace(own, branches=())) | {"branches": branches}

    prompts = [
        {"position": own.position, "seed": own.seed, "version": own.version}
        | ({"episodes": list(map(episode, own.group.episodes))} if own.group else {})
        for own in outstanding.tickets
    ]
    if prompts:
        (folder / INDEX).write_text(json.dumps({"last_draw": outstanding.last_draw, "prompts": prompts}, default=str))
        save_file(arrays, folder / ARRAYS)


def read_outstanding(folder: Path | None, problem_at: Callable[[int], Problem]) -> Outstanding:
    if folder is None or not (folder / INDEX).exists():
        return Outstanding()
    index, arrays = json.loads((folder / INDEX).read_bytes()), load_file(folder / ARRAYS)

    def episode(values: dict[str, Any]) -> Episode:
        branches = tuple(Branch(**{key: arrays[name] for key, name in own.items()}) for own in values["branches"])
        score = Score(**values["score"] | {"failures": _failures(values["score"]["failures"])})
        talk = values["interaction"] and Interaction(
            **values["interaction"] | {"faults": _failures(values["interaction"]["faults"])}
        )
        return replace(Episode(**values), branches=branches, score=score, interaction=talk)

    def ticket(position: int, seed: int, version: int, episodes: list[dict[str, Any]] | None = None) -> Ticket:
        group = Group(problem_at(position), seed, tuple(map(episode, episodes))) if episodes else None
        return Ticket(position, seed, version, group)

    return Outstanding(tuple(ticket(**own) for own in index["prompts"]), tuple(index["last_draw"]))


def _failures(values: list[dict[str, str]]) -> tuple[Failure, ...]:
    return tuple(Failure(**own) for own in values)
