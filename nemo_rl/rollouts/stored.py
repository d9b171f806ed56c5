"""The buffer of an asynchronous run as two files of a checkpoint: an index in JSON, and the arrays that it names.

The episodes' images are among the arrays, each once, as the bytes of its file. The index names them by their digests.
"""

import json
from collections.abc import Callable
from dataclasses import asdict, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save

from nemo_rl.base.image import Image, ImageInput
from nemo_rl.base.secrets import redacted
from nemo_rl.chat.image_views import replace_images
from nemo_rl.checkpoint.migrations import migrated_episode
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
    images: dict[str, Image] = {}
    prompts = []
    for pending in state.pending:
        prompt: dict[str, Any] = {"position": pending.position, "seed": pending.seed, "version": pending.version}
        if pending.group and _may_be_stored(pending.group):
            prompt["episodes"] = [_episode_as_json(episode, arrays, images) for episode in pending.group.episodes]
        prompts.append(prompt)
    index: dict[str, Any] = {"last_draw": state.last_draw, "prompts": prompts}
    if images:
        index["images"] = {digest: [image.size, image.checksum] for digest, image in images.items()}
        arrays |= {digest: np.frombuffer(image.read(), np.uint8) for digest, image in images.items()}
    (folder / INDEX).write_text(json.dumps(index, default=str))
    (folder / ARRAYS).write_bytes(save(arrays))  # safetensors' own file writer would raise no OSError for a full disk


def read_buffer(folder: Path | None, problem_at: Callable[[int], Problem], with_groups: bool) -> BufferState:
    """The state in a checkpoint's `folder`. Without `with_groups`, every pending prompt is left to be sampled again."""
    if folder is None or not (folder / INDEX).exists():
        return BufferState()
    index = json.loads((folder / INDEX).read_bytes())
    arrays = load_file(folder / ARRAYS)
    images = {
        digest: Image(digest, tuple(size), data=arrays.pop(digest).tobytes(), checksum=checksum)
        for digest, (size, checksum) in index.get("images", {}).items()
    }
    pending = []
    for prompt in index["prompts"]:
        group = None
        if with_groups and prompt.get("episodes"):
            episodes = tuple(_episode_from_json(values, arrays, images) for values in prompt["episodes"])
            group = Group(problem_at(prompt["position"]), prompt["seed"], episodes)
        pending.append(PendingGroup(prompt["position"], prompt["seed"], prompt["version"], group))
    return BufferState(tuple(pending), tuple(index["last_draw"]))


def _episode_as_json(episode: Episode, arrays: _Arrays, images: dict[str, Image]) -> dict[str, Any]:
    """Convert an episode to JSON data. Its arrays and images move into the two dicts, and the data holds their keys."""

    def key_of(image: Image) -> str:
        images.setdefault(image.digest, image)
        return image.digest

    branches = []
    for branch in episode.branches:
        names: dict[str, Any] = {}
        for field, array in vars(branch).items():
            if isinstance(array, np.ndarray):
                names[field] = str(len(arrays))
                arrays[names[field]] = array.copy()  # a view would be written as it lies in memory
        if branch.images:
            names["images"] = [replace_images(vars(image_input), key_of) for image_input in branch.images]
        branches.append(names)
    interaction = episode.interaction and replace_images(vars(episode.interaction), key_of)
    return asdict(replace(episode, branches=(), interaction=None)) | {"branches": branches, "interaction": interaction}


def _episode_from_json(values: dict[str, Any], arrays: _Arrays, images: dict[str, Image]) -> Episode:
    values = migrated_episode(values, arrays)
    branches = tuple(_branch_from_json(names, arrays, images) for names in values["branches"])
    score = Score(**values["score"] | {"failures": ()})
    turn_parts = {name: tuple(rewards) for name, rewards in score.turn_parts.items()}
    score = replace(score, turn_rewards=tuple(score.turn_rewards), turn_parts=turn_parts)
    interaction = None
    if fields := values["interaction"]:
        for message in chain(fields["messages"], [] if isinstance(fields["prompt"], str) else fields["prompt"]):
            if message.get("images"):
                message["images"] = [images[digest] for digest in message["images"]]
        interaction = Interaction(**fields | {"faults": ()})
        interaction = replace(interaction, turn_positions=tuple(interaction.turn_positions))
    turn_lengths = tuple(values["turn_lengths"])
    return replace(
        Episode(**values), branches=branches, turn_lengths=turn_lengths, score=score, interaction=interaction
    )


def _branch_from_json(names: dict[str, Any], arrays: _Arrays, images: dict[str, Image]) -> Branch:
    image_inputs = tuple(
        ImageInput(**fields | {"image": images[fields["image"]], "grid": fields["grid"] and tuple(fields["grid"])})
        for fields in names.get("images", ())
    )
    return Branch(**{field: arrays[name] for field, name in names.items() if field != "images"}, images=image_inputs)


def _may_be_stored(group: Group) -> bool:
    """Whether a group has neither a failure nor a secret, and so may go into a checkpoint.

    A failure's cause may be fixed before the resume. A secret could be read from the stored tokens.
    """
    texts = [
        [episode.text, episode.interaction and episode.interaction.messages, episode.score.details]
        for episode in group.episodes
    ]
    return not any(chain(failures([group]), faults([group]))) and redacted(texts) == texts
