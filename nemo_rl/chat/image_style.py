"""Finding how a chat template takes images, by rendering small conversations with it.

Templates differ in three ways. Some take a message's content only as a list of parts. Some write a marker for an image
part in a user's message, but not in a tool's result or a system message. And some know nothing of images. Where a
template would lose an image, the project writes the marker into the message's text.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from nemo_rl.chat.images import IMAGE_MARK, with_parts
from nemo_rl.chat.messages import Message, Messages
from nemo_rl.chat.turn_ends import conversation_with_result, render_or_nothing, takes_only_parts, with_text_as_part

_BEFORE = "zqBefore"
_AFTER = "zqAfter"
_IMAGE_PART = {"type": "image"}
_CONTENT = [{"type": "text", "text": _BEFORE}, _IMAGE_PART, {"type": "text", "text": _AFTER}]


@dataclass(frozen=True)
class ImageStyle:
    """How one chat template is given a conversation that has images."""

    template: str | None  # its source. None means the tokenizer's
    only_parts: bool  # it takes no text as content
    roles_with_parts: frozenset[str]  # in whose messages it writes a marker for an image part
    marker_text: str  # what stands for an image in the text of other messages

    @classmethod
    def of(cls, tokenizer: Any, template: str | None, options: Mapping[str, Any], marker: str, framed: str) -> Self:
        """Probe a template.

        Args:
            tokenizer: Renders the template.
            template: The template's source, or None for the tokenizer's.
            options: The run's keyword arguments for the template.
            marker: The token that the processor expands.
            framed: The marker with the tokens that the model expects around it, for a template that does not tell.
        """
        options = {**options, "chat_template": template}
        only_parts = takes_only_parts(tokenizer, options)

        def render(messages: Messages, tools: Any = None) -> str:
            messages = list(map(with_text_as_part, messages)) if only_parts else messages
            return render_or_nothing(tokenizer, messages, tools, options)

        question = {"role": "user", "content": "zqQuestion"}
        texts = {"user": render([{"role": "user", "content": _CONTENT}])}
        for role in ("system", "developer"):
            texts[role] = render([{"role": role, "content": _CONTENT}, question])
        for role in ("tool", "ipython"):
            texts[role] = render(*conversation_with_result({"role": role, "content": _CONTENT}))
        roles = {role for role, text in texts.items() if text.count(marker) == 1 and _BEFORE in text and _AFTER in text}

        between_texts = texts["user"].partition(_BEFORE)[2].partition(_AFTER)[0]
        return cls(template, only_parts, frozenset(roles), between_texts if marker in between_texts else framed)

    def for_template(self, message: Message) -> Message:
        """Copy a message, with its content in the form that this template takes."""
        if message.get("images") and message["role"] in self.roles_with_parts:
            return with_parts(message, lambda image: _IMAGE_PART)
        fields = {name: value for name, value in message.items() if name != "images"}
        message = fields | {"content": message["content"].replace(IMAGE_MARK, self.marker_text)}
        return with_text_as_part(message) if self.only_parts else message
