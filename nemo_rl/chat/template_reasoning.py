"""Getting an answer's reasoning through the chat template, so that it is rendered exactly once.

Data holds reasoning between <think> tags or in a field of the message. A template may read either form, write the
tags itself, open the reasoning in its generation prompt, or leave the reasoning out. `conversation.py` calls this
module to find a form that works. For reasoning in text that a model has sampled, see `reasoning.py`.
"""

import re
from collections.abc import Callable, Collection
from dataclasses import replace

from nemo_rl.chat.config import UnrenderedReasoning
from nemo_rl.chat.messages import REASONING_FIELDS, Message
from nemo_rl.chat.template import MARK, WORD_BREAK, Template
from nemo_rl.errors import UserError

OPEN = "<think>"
CLOSE = "</think>"
REASONING_CHOICES = (
    f"Set data.unrendered_reasoning=inline to learn it between {OPEN} tags, or drop to learn the answer alone."
)

# A closing tag in disguise: it renders as `CLOSE`, but a template that cuts answers at `CLOSE` does not find it.
_HIDDEN_CLOSE = WORD_BREAK.join(CLOSE)
_ANY_CLOSE = re.compile(f"{CLOSE}|{_HIDDEN_CLOSE}")
_OPENED_AGAIN = re.compile(r"</?think>\s*<think>")
_OPEN_AT_END = re.compile(r"<think>\s*\Z")


def with_reasoning_once(template: Template) -> tuple[Template, str]:
    """Rewrite the answers so that the template opens their reasoning only once, and keeps it if it can.

    Returns:
        The template with the rewritten messages, and its rendered text.

    Raises:
        UserError: In every form, the template doubles the tags, or loses reasoning that it would otherwise keep.
    """
    text = template.render()
    messages = template.messages
    answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    if not any(_reasoning_of(messages[index]) or OPEN in messages[index]["content"] for index in answers):
        return template, text

    prompt = template.render(messages[: answers[-1]], add_generation_prompt=True) if answers[-1] else ""
    open_tag = _OPEN_AT_END.search(prompt[-100:])
    prompt_opening = open_tag[0] if open_tag else ""

    forms = [
        _rewrite(template, answers, lambda message: _with_opening_tag(message, prompt_opening)),
        _rewrite(template, answers, _with_reasoning_in_fields),
    ]
    if prompt_opening:  # the prompt makes the model reason, even if the template drops an answer's reasoning
        forms.append(_rewrite(template, answers[-1:], lambda message: _with_hidden_close(message, prompt_opening)))

    rendered = [(form, form.render()) for form in forms]
    opened_once = [(form, text) for form, text in rendered if not opens_reasoning_twice(form, text)]
    complete = [(form, text) for form, text in opened_once if not _loses_last_reasoning(form)]
    if complete:
        return complete[0]
    if opened_once and _loses_last_reasoning(template):
        return opened_once[0]
    raise UserError(
        f"The chat template puts tags of its own before the {OPEN} of {template.origin}. Turn its reasoning on "
        f"with {template.encoder.section}.tokenizer.chat_template_kwargs, close the tag, or remove the reasoning."
    )


def opens_reasoning_twice(template: Template, text: str) -> bool:
    """Whether the rendered `text` has a <think> right after another tag more often than the messages do."""
    in_messages = sum(len(_OPENED_AGAIN.findall(message["content"])) for message in template.messages)
    return len(_OPENED_AGAIN.findall(text)) > in_messages


def join_prompt_and_answer(prompt: str, answer_start: str) -> str:
    """Join a generation prompt and the beginning of an answer, dropping the prompt's <think> as both have one."""
    return _OPEN_AT_END.sub("", prompt) + answer_start


def answers_losing_reasoning(template: Template) -> set[int]:
    """Return the indices of the answers whose reasoning the template leaves out."""
    labelled = {
        index: _with_labelled_reasoning(message, f"{MARK}{index}{MARK}")
        for index, message in enumerate(template.messages)
        if message["role"] == "assistant" and split_reasoning(message)[0]
    }
    if not labelled:
        return set()
    text = template.render([labelled.get(index, message) for index, message in enumerate(template.messages)])
    between_marks = set(text.split(MARK))
    return {index for index in labelled if str(index) not in between_marks}


def with_reasoning_inline(template: Template, learned: Collection[int], choice: UnrenderedReasoning) -> Template:
    """Write the reasoning that the template leaves out into the text of its answers.

    Args:
        template: The chat template, bound to the conversation.
        learned: The indices of the answers that are trained on.
        choice: The value of `data.unrendered_reasoning`.

    Raises:
        UserError: The user has not chosen "inline", or a learned answer still loses its reasoning.
    """
    if choice != "inline":
        raise UserError(f"{template.origin} has reasoning that the chat template leaves out. {REASONING_CHOICES}")
    inlined = _rewrite(template, answers_losing_reasoning(template), _with_reasoning_in_text)
    if answers_losing_reasoning(inlined).intersection(learned):
        raise UserError(
            f"The chat template leaves out the reasoning of {template.origin} even in an answer's text. Set "
            f"data.unrendered_reasoning=drop, or another {template.encoder.section}.tokenizer.chat_template."
        )
    return inlined


def split_reasoning(message: Message) -> tuple[str, str]:
    """Split an answer into its reasoning, from a field or else from between its tags, and the rest of its text."""
    before, closing, answer = message["content"].replace(WORD_BREAK, "").rpartition(CLOSE)
    reasoning = _reasoning_field(message).strip() or before.strip().removeprefix(OPEN).strip()
    return reasoning, answer.lstrip() if closing else answer


def _reasoning_field(message: Message) -> str:
    return next((str(message[name]) for name in REASONING_FIELDS if message.get(name)), "")


def _reasoning_of(message: Message) -> str:
    """Return an answer's reasoning. Unlike `split_reasoning`, prefer a field to the tags even if it is only spaces."""
    return (_reasoning_field(message) or split_reasoning(message)[0]).strip()


def _loses_last_reasoning(template: Template) -> bool:
    """Whether the template leaves out the reasoning of the last message."""
    *earlier, last = template.messages
    if last["role"] != "assistant" or not _reasoning_of(last):
        return False
    return MARK not in template.render([*earlier, _with_labelled_reasoning(last, MARK)])


def _rewrite(template: Template, indices: Collection[int], change: Callable[[Message], Message]) -> Template:
    """Copy the template, with `change` applied to the messages at `indices`."""
    messages = list(template.messages)
    for index in indices:
        messages[index] = change(messages[index])
    return replace(template, messages=messages)


def _with_labelled_reasoning(message: Message, label: str) -> Message:
    """Append `label` to the reasoning, in each field and before each closing tag."""
    fields = {name: f"{message[name]}{label}" for name in REASONING_FIELDS if message.get(name)}
    content = _ANY_CLOSE.sub(lambda closing: label + closing[0], message["content"])
    return message | fields | {"content": content}


def _with_opening_tag(message: Message, opening: str) -> Message:
    """Prepend `opening` to content that has only the closing tag, as after a prompt that opens the reasoning."""
    content = message["content"]
    if CLOSE in content and OPEN not in content:
        return message | {"content": opening + content}
    return message


def _with_reasoning_in_fields(message: Message) -> Message:
    """Move the reasoning out of the content, into every field that a template may read."""
    reasoning = _reasoning_of(message)
    if not reasoning and CLOSE not in message["content"]:
        return message
    answer = message["content"].rpartition(CLOSE)[2].lstrip()
    return message | dict.fromkeys(REASONING_FIELDS, reasoning) | {"content": answer}


def _with_hidden_close(message: Message, opening: str) -> Message:
    """Keep the reasoning in the content as it is written, and hide its closing tag from the template."""
    content = _with_opening_tag(message, opening)["content"]
    reasoning = _reasoning_of(message)
    if CLOSE not in content and reasoning:
        content = f"{opening}{reasoning}\n{CLOSE}\n\n{content}"
    return _without_reasoning_fields(message) | {"content": content.replace(CLOSE, _HIDDEN_CLOSE)}


def _with_reasoning_in_text(message: Message) -> Message:
    """Write the reasoning into the content in the usual layout, with its closing tag hidden from the template."""
    reasoning, answer = split_reasoning(message)
    return _without_reasoning_fields(message) | {"content": f"{OPEN}\n{reasoning}\n{_HIDDEN_CLOSE}\n\n{answer}"}


def _without_reasoning_fields(message: Message) -> Message:
    return {key: value for key, value in message.items() if key not in REASONING_FIELDS}
