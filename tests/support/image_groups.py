"""Hand-built groups with images."""

import numpy as np

from nemo_rl.base.image import Image, ImageInput
from nemo_rl.chat.images import IMAGE_MARK
from nemo_rl.data.problems import Problem
from nemo_rl.data.rows import Row
from nemo_rl.generation.protocol import Completion
from nemo_rl.rollouts.episode import Episode, Group, Interaction
from nemo_rl.rollouts.scores import Score
from tests.support.image_programs import png

PLACEHOLDER = 9


def image(colour, size=(512, 384)):
    return Image.from_bytes(png(colour, size), "test")


def message(role, *parts):
    """A message in the project's form, from texts and images."""
    content = "".join(part if isinstance(part, str) else IMAGE_MARK for part in parts)
    images = [part for part in parts if isinstance(part, Image)]
    return {"role": role, "content": content} | ({"images": images} if images else {})


def inputs(*images):
    return tuple(ImageInput(each, PLACEHOLDER, placeholders=2, patches=8, grid=(1, 2, 4)) for each in images)


def completion(*tokens):
    return Completion(
        np.int32(tokens), -np.ones(len(tokens), np.float32), np.zeros(len(tokens), np.int32), "stop_token"
    )


def problem(shown):
    prompt = [message("user", shown, "What is it?")]
    tokens = np.int32([1, PLACEHOLDER, PLACEHOLDER, 2])
    return Problem(prompt, tokens, "red", Row({"image": shown, "id": 7}, "rows.jsonl, line 1"), images=inputs(shown))


def group(shown, from_tool=None, size=2):
    """A group whose prompt has the image `shown`. With `from_tool`, its episodes have a tool's image too."""
    asked = problem(shown)
    episode = Episode(text="red", score=Score(1.0)).with_turn(asked.tokens, completion(3), asked.images)
    if from_tool:
        prompt = np.int32([*asked.tokens, 3, PLACEHOLDER, PLACEHOLDER])
        episode = episode.with_turn(prompt, completion(4), inputs(shown, from_tool))
        later = [message("assistant", "zoom"), message("tool", "Here: ", from_tool), message("assistant", "red")]
        interaction = Interaction(asked.prompt, asked.prompt + later, opening=1, turns=2)
        episode = Episode(**vars(episode) | {"interaction": interaction})
    return Group(asked, 0, (episode,) * size)
