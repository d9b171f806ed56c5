"""Rendering one conversation with the chat template, and refusing it if the template loses any part of it.

Templates are never parsed to learn what they do. Callers render a conversation again with marks or labels in its
messages, and look for those in the text.
"""

import json
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any, Self

from nemo_rl.chat.image_style import ImageStyle
from nemo_rl.chat.images import check_marks, images_of
from nemo_rl.chat.messages import Conversation, Message, Messages, Tools
from nemo_rl.chat.tokenizer import TOKEN_BREAK, Encoder, escape_special_tokens
from nemo_rl.chat.turn_ends import with_text_as_part
from nemo_rl.errors import UserError, first_line

# Unicode reserves both code points for a program's internal use, so no valid text has them.
# `MARK` is inserted into a message, to find where that place in the message ends up in the rendered text.
MARK = "\ufdd0"
# `WORD_BREAK` goes between the letters of a word, to hide the word from the template. `Template.render` removes it.
WORD_BREAK = "\ufdd2"
# A message with this key gets the key's value before and after the placeholders of each of its images.
AROUND_IMAGES = MARK + "around images"


class TemplateError(UserError):
    """The chat template fails on a conversation, or loses a part of it."""

    problem: str  # the error message without its remedy, for a caller that has a better remedy


@dataclass(frozen=True)
class Template:
    """The chat template, bound to a conversation whose text cannot turn into special tokens. Make one with `of`."""

    encoder: Encoder
    origin: str  # where the conversation is from, for error messages
    messages: Messages
    tools: Tools | None
    options: dict[str, Any]
    image_style: ImageStyle | None = None  # if the conversation has images

    @classmethod
    def of(cls, encoder: Encoder, conversation: Conversation, origin: str) -> Self:
        """Bind the encoder's template to a conversation, and escape the special tokens that its text spells."""
        for message in conversation.messages:
            for reserved in (MARK, TOKEN_BREAK, WORD_BREAK):
                if reserved in message["content"]:
                    raise UserError(f"{origin} has U+{ord(reserved):X}, which is no character of Unicode. Remove it.")
        check_marks(conversation.messages, origin)
        messages = [
            escape_special_tokens(message, encoder.tokens_to_escape(message["role"]))
            for message in conversation.messages
        ]
        tools = escape_special_tokens(conversation.tools, encoder.tokens_to_escape("system"))
        options = {**encoder.options, **encoder.escape_placeholders(conversation.options)}
        image_style = encoder.image_style(origin, has_tools=bool(tools)) if images_of(messages) else None
        template = cls(encoder, origin, messages, tools, options, image_style)
        if any("tool_calls" in message for message in messages):
            try:
                template.render()
            except UserError:  # DeepSeek's templates want arguments as text
                messages = [_with_changed_calls(message, _arguments_as_text) for message in messages]
                return replace(template, messages=messages)
        return template

    def render(self, messages: Messages | None = None, **options: bool) -> str:
        """Render the conversation, or other `messages` with its tools. `options` go to `apply_chat_template`."""
        if messages is None:
            messages = self.messages
        given = messages
        settings: dict[str, Any] = {"tokenize": False, **self.options, **options}
        if self.image_style:
            given = list(map(self.image_style.for_template, messages))
            settings["chat_template"] = self.image_style.template
        elif self.encoder.takes_only_parts:
            given = list(map(with_text_as_part, messages))
        try:
            text = self.encoder.tokenizer.apply_chat_template(given, self.tools, **settings)
        except Exception as error:  # a template is a program, and can raise anything
            raise self.error(f"The chat template fails on {self.origin} ({first_line(error)}).") from error
        # A template that writes arguments with Python's repr has turned each `TOKEN_BREAK` into an escape sequence.
        printed_break = ascii(TOKEN_BREAK).strip("'")
        text = text.replace(WORD_BREAK, "").replace(printed_break, TOKEN_BREAK)
        return self._expand_images(text, messages) if self.image_style else text

    def _expand_images(self, text: str, messages: Messages) -> str:
        """Replace the marker that the template has written for each image by that image's placeholders."""
        processor = self.encoder.processor_for(self.origin)
        images = [(image, message) for message in messages for image in message.get("images", ())]
        first_text, *later_texts = text.split(processor.marker)
        if len(later_texts) != len(images):
            raise self.error(
                f"The chat template writes {len(later_texts)} of the {len(images)} images of {self.origin}."
            )
        pieces = [first_text]
        for (image, message), later_text in zip(images, later_texts, strict=True):
            around = message.get(AROUND_IMAGES, "")
            pieces += [around, processor.expansion(image, self.origin), around, later_text]
        return "".join(pieces)

    def check_whole(self, text: str, learned: Collection[int] = ()) -> None:
        """Raise `TemplateError` if the template leaves out a tool, a call or a message.

        Args:
            text: The rendered conversation.
            learned: The indices of the answers that are trained on. Other answers may lose the text beside a call,
                since templates drop reasoning on purpose, and some count that text as reasoning.
        """
        for tool in self.tools or []:
            name = str(tool.get("function", tool).get("name", ""))
            if name not in text:
                raise self.error(f"The chat template leaves out the tool {name} of {self.origin}.")

        # A name or a message may be in the text for another reason, so each gets a unique label to look for.
        descriptions: dict[str, str] = {}  # by label

        def new_label(description: str) -> str:
            label = f"zq{len(descriptions)}qz"
            descriptions[label] = description
            return label

        def label_call(function: dict[str, Any]) -> dict[str, Any]:
            name = function["name"] + new_label("a tool call")
            label = new_label(f"the arguments of a call to {function['name']}")
            arguments = function["arguments"]
            return {"name": name, "arguments": arguments + label if isinstance(arguments, str) else {label: label}}

        labelled = [_with_changed_calls(message, label_call) for message in self.messages]
        for index, message in enumerate(labelled):
            has_calls = "tool_calls" in message
            if visible_text(message) and (index in learned or not has_calls):
                description = "the text beside a tool call" if has_calls else f"a message of the {message['role']}"
                labelled[index] = message | {"content": message["content"] + new_label(description)}

        rendered_labels = {f"zq{part.partition('qz')[0]}qz" for part in self.render(labelled).split("zq")[1:]}
        for label, description in descriptions.items():
            if label not in rendered_labels:
                raise self.error(f"The chat template leaves out {description} of {self.origin}.")

    def error(self, problem: str) -> TemplateError:
        """Make an error from a sentence on what the template does wrong, followed by the usual remedy."""
        key = f"{self.encoder.section}.tokenizer.chat_template"
        error = TemplateError(f"{problem} Change the row, data.system_prompt or {key}.")
        error.problem = problem
        return error


def visible_text(message: Message) -> str:
    """Return a message's content without the assistant's reasoning, and without whitespace around it."""
    content: str = message["content"]
    if message["role"] == "assistant":
        content = content.rpartition("</think>")[2]
    return content.strip()


def _arguments_as_text(function: dict[str, Any]) -> dict[str, Any]:
    return {"arguments": json.dumps(function["arguments"], ensure_ascii=False, default=str)}


def _with_changed_calls(message: Message, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Message:
    """Copy a message, updating the `function` of each tool call with the keys that `change` returns for it."""
    calls = [call | {"function": call["function"] | change(call["function"])} for call in message.get("tool_calls", ())]
    return message | {"tool_calls": calls} if calls else message
