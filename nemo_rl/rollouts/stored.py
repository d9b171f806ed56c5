"""The buffer of an asynchronous run as two files of a checkpoint: an index in JSON, and the arrays that it names."""

import json
from collections.abc import Callable
from dataclasses import asdict, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save

from nemo_rl.base.secrets import redacted
from nemo_rl.data.problems import Problem
from nemo_rl.rollouts.buffer import BufferState, PendingGroup
from nemo_rl.rollouts.episode import Branch, Episode, Group, Interaction
from nemo_rl.rollouts.scores import Score
from nemo_rl.rollouts.summary import failures, faults

INDEX = "buffer.json"
ARRAYS = "buffer.safetensors"

type _Arrays = dict[str, NDArray[Any]]


def write_buffer(state: BufferState, folder: Path) -> None:
    """Save the buffer's pending prompts and finished groups in `folder`.

    Writes nothing if no prompt is pending, as in a synchronous run. Unstored groups are resampled after a resume.
    """
    if not state.pending:
        return
    arrays: _Arrays = {}
    prompts = []
    for pending in state.pending:
        prompt: dict[str, Any] = {"position": pending.position, "seed": pending.seed, "version": pending.version}
        if pending.group and _may_be_stored(pending.group):
            prompt["episodes"] = [_episode_as_json(episode, arrays) for episode in pending.group.episodes]
        prompts.append(prompt)
    (folder / INDEX).write_text(json.dumps({"last_draw": state.last_draw, "prompts": prompts}, default=str))
    (folder / ARRAYS).write_bytes(save(arrays))  # safetensors' own file writer would raise no OSError for a full disk


def read_buffer(folder: Path | None, problem_at: Callable[[int], Problem], with_groups: bool) -> BufferState:
    """The state in a checkpoint's `folder`. Without `with_groups`, every pending prompt is left to be sampled again."""
    if folder is None or not (folder / INDEX).exists():
        return BufferState()
    index = json.loads((folder / INDEX).read_bytes())
    arrays = load_file(folder / ARRAYS)
    pending = []
    for prompt in index["prompts"]:
        group = None
        if with_groups and prompt.get("episodes"):
            episodes = tuple(_episode_from_json(values, arrays) for values in prompt["episodes"])
            group = Group(problem_at(prompt["position"]), prompt["seed"], episodes)
        pending.append(PendingGroup(prompt["position"], prompt["seed"], prompt["version"], group))
    return BufferState(tuple(pending), tuple(index["last_draw"]))


def _episode_as_json(episode: Episode, arrays: _Arrays) -> dict[str, Any]:
    """Convert an episode to JSON data. Its branches' arrays move into `arrays`, and the data holds their names."""
    branches = []
    for branch in episode.branches:
        names = {}
        for field, array in vars(branch).items():
            if isinstance(array, np.ndarray):
                names[field] = str(len(arrays))
                arrays[names[field]] = array.copy()  # a view would be written as it lies in memory
        branches.append(names)
    return asdict(replace(episode, branches=())) | {"branches": branches}


def _episode_from_json(values: dict[str, Any], arrays: _Arrays) -> Episode:
    branches = tuple(Branch(**{field: arrays[name] for field, name in names.items()}) for names in values["branches"])
    score = Score(**values["score"] | {"failures": ()})
    interaction = Interaction(**values["interaction"] | {"faults": ()}) if values["interaction"] else None
    return replace(Episode(**values), branches=branches, score=score, interaction=interaction)


def _may_be_stored(group: Group) -> bool:
    """Whether a group has neither a failure nor a secret, and so may go into a checkpoint.

    A failure's cause may be fixed before the resume. A secret could be read from the stored tokens.
    """
    texts = [
        [episode.text, episode.interaction and episode.interaction.messages, episode.score.details]
        for episode in group.episodes
    ]
    return not any(chain(failures([group]), faults([group]))) and redacted(texts) == texts
