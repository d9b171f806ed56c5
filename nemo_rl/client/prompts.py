"""Making a `Prompt` of messages with images, for a loop that uses the library."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nemo_rl.base.image_sources import read_image
from nemo_rl.batch import Prompt
from nemo_rl.chat.conversation import encode_prompt
from nemo_rl.chat.images import place_images
from nemo_rl.chat.messages import Conversation, read_message
from nemo_rl.chat.tokenizer import Encoder
from nemo_rl.errors import UserError

_ORIGIN = "The prompt"


def make_prompt(encoder: Encoder, messages: Any, images: Any) -> Prompt:
    """`Model.prompt` documents the arguments."""
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    if not isinstance(messages, Sequence) or not messages:
        raise UserError(f"messages takes a text or a list of messages, not {messages!r:.80}.")
    if not isinstance(images, list | tuple):
        images = [] if images is None else [images]
    folder = Path.cwd()
    read = [
        read_message(message, f"{_ORIGIN}'s message {number}", image_folder=folder)
        for number, message in enumerate(messages, start=1)
    ]
    read = place_images(read, [read_image(image, _ORIGIN, folder) for image in images], _ORIGIN)
    encoded = encode_prompt(encoder, Conversation(read), _ORIGIN)
    return Prompt(encoded.ids, encoded.images)
