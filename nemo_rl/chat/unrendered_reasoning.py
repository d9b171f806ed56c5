"""Reasoning that a row has, and that the chat template leaves out of an answer that is to be learned."""

from collections.abc import Collection
from dataclasses import replace

from nemo_rl.chat.config import UnrenderedReasoning
from nemo_rl.chat.messages import Conversation, Message
from nemo_rl.chat.template import MARK, VEIL, Template
from nemo_rl.chat.thinking import CLOSE, OPEN
from nemo_rl.chat.turn_ends import REASONING_FIELDS
from nemo_rl.data.rows import Row, is_flag_or_id
from nemo_rl.data.shapes import ColumnKeys
from nemo_rl.errors import UserError

_CHOICES = f"Set data.unrendered_reasoning=inline to learn it between {OPEN} tags, or drop to learn the answer alone."


def lost_reasoning(template: Template) -> set[int]:
    """The positions of the answers whose reasoning the template leaves out."""
    labelled = {
        index: _labelled(message, f"{MARK}{index}{MARK}")
        for index, message in enumerate(template.messages)
        if message["role"] == "assistant" and _split(message)[0]
    }
    if not labelled:
        return set()
    text = template.render([labelled.get(index, message) for index, message in enumerate(template.messages)])
    found = set(text.split(MARK))
    return {index for index in labelled if str(index) not in found}


def with_reasoning_inline(template: Template, learned: Collection[int], choice: UnrenderedReasoning) -> Template:
    """Write the reasoning that the template leaves out into its answers' text. Raises unless the user chose that."""
    if choice != "inline":
        raise UserError(f"{template.origin} has reasoning that the chat template leaves out. {_CHOICES}")
    lost = lost_reasoning(template)
    messages = [_inlined(message) if index in lost else message for index, message in enumerate(template.messages)]
    inlined = replace(template, messages=messages)
    if lost_reasoning(inlined).intersection(learned):
        raise UserError(
            f"The chat template leaves out the reasoning of {template.origin} even in an answer's text. Set "
            f"data.unrendered_reasoning=drop, or another {template.encoder.section}.tokenizer.chat_template."
        )
    return inlined


def with_reasoning_column(
    conversation: Conversation, row: Row, keys: ColumnKeys, choice: UnrenderedReasoning
) -> tuple[Conversation, str | None]:
    """Give the last answer the reasoning in a column beside it, if the user chose that. Also return that column."""
    *earlier, last = conversation.messages
    names = [name for name in REASONING_FIELDS if not is_flag_or_id(row.get(name))]
    column, reasoning = row.find(*names), row.get(*names)
    if choice == "drop" or not isinstance(reasoning, str) or last["role"] != "assistant":
        return conversation, None
    if _split(last)[0] or any(reasoning.strip() in message["content"] for message in conversation.messages):
        return conversation, None
    if choice == "inline":
        return replace(conversation, messages=[*earlier, last | {"reasoning_content": reasoning}]), column
    if keys.output or keys.allow_unused_columns:
        return conversation, None
    raise UserError(f"{row.origin} has reasoning in the column {column!r}, which is not part of its answer. {_CHOICES}")


def _split(message: Message) -> tuple[str, str]:
    """An answer's reasoning, from a field or from between its tags, and the rest of its text."""
    before, closing, answer = message["content"].replace(VEIL, "").rpartition(CLOSE)
    in_field = next(filter(None, map(message.get, REASONING_FIELDS)), "")
    reasoning = str(in_field).strip() or before.strip().removeprefix(OPEN).strip()
    return reasoning, answer.lstrip() if closing else answer


def _labelled(message: Message, label: str) -> Message:
    fields = {name: f"{message[name]}{label}" for name in REASONING_FIELDS if message.get(name)}
    content = message["content"]
    for closing in (CLOSE, VEIL.join(CLOSE)):
        content = content.replace(closing, label + closing)
    return message | fields | {"content": content}


def _inlined(message: Message) -> Message:
    """The closing tag is veiled, so that a template which cuts answers at it does not find it."""
    reasoning, answer = _split(message)
    plain = {key: value for key, value in message.items() if key not in REASONING_FIELDS}
    return plain | {"content": f"{OPEN}\n{reasoning}\n{VEIL.join(CLOSE)}\n\n{answer}"}
