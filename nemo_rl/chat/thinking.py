"""Giving an answer's reasoning to a template in the form that it renders once.

Rows hold reasoning between <think> tags or in a field. A template may read either, add tags of its own, or open the
reasoning in its generation prompt.
"""

import re
from collections.abc import Callable
from dataclasses import replace

from nemo_rl.chat.messages import Message
from nemo_rl.chat.template import MARK, VEIL, Template
from nemo_rl.chat.turn_ends import REASONING_FIELDS
from nemo_rl.errors import UserError

OPEN, CLOSE = "<think>", "</think>"
_OPENED_AGAIN = re.compile(r"</?think>\s*<think>")
_CLOSING = re.compile(f"{CLOSE}|{VEIL.join(CLOSE)}")
_LEFT_OPEN = re.compile(r"<think>\s*\Z")


def with_reasoning_once(template: Template) -> tuple[Template, str]:
    """Rewrite the messages so that the template renders their reasoning once. Also return the rendered text."""
    text, messages = template.render(), template.messages
    answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    if not any(_reasoning(messages[index]) or OPEN in messages[index]["content"] for index in answers):
        return template, text
    prompt = template.render(messages[: answers[-1]], add_generation_prompt=True) if answers[-1] else ""
    opening = match[0] if (match := _LEFT_OPEN.search(prompt[-100:])) else ""

    def changed(change: Callable[[Message], Message], some: list[int]) -> Template:
        chosen = set(some)
        return replace(template, messages=[change(m) if n in chosen else m for n, m in enumerate(messages)])

    forms = [changed(lambda message: _opened(message, opening), answers), changed(_in_fields, answers)]
    if opening:  # the model will reason, whatever the template keeps of that
        forms.append(changed(lambda message: _veiled(message, opening), answers[-1:]))
    once = [(form, text) for form in forms if not opens_twice(form, text := form.render())]
    faithful = [pair for pair in once if not loses_reasoning(pair[0])]
    if not once or (not faithful and not loses_reasoning(template)):
        raise UserError(
            f"The chat template puts tags of its own before the {OPEN} of {template.origin}. Turn its reasoning on "
            f"with {template.encoder.section}.tokenizer.chat_template_kwargs, close the tag, or remove the reasoning."
        )
    return (faithful or once)[0]


def opens_twice(template: Template, text: str) -> bool:
    given = sum(len(_OPENED_AGAIN.findall(message["content"])) for message in template.messages)
    return len(_OPENED_AGAIN.findall(text)) > given


def loses_reasoning(template: Template) -> bool:
    """Whether the template leaves out the reasoning of the last message."""
    *earlier, last = template.messages
    if last["role"] != "assistant" or not _reasoning(last):
        return False
    labelled = {name: f"{last[name]}{MARK}" for name in REASONING_FIELDS if last.get(name)}
    labelled["content"] = _CLOSING.sub(MARK + r"\g<0>", last["content"])
    return MARK not in template.render([*earlier, last | labelled])


def continued(prompt: str, begun: str) -> str:
    """Join a generation prompt and the beginning of an answer, dropping the prompt's <think> as both have one."""
    return _LEFT_OPEN.sub("", prompt) + begun


def _reasoning(message: Message) -> str:
    inline = message["content"].replace(VEIL, "").rpartition(CLOSE)[0].strip().removeprefix(OPEN)
    return str(next(filter(None, map(message.get, REASONING_FIELDS)), inline)).strip()


def _opened(message: Message, opening: str) -> Message:
    """Add the opening tag to content with only the closing one, as written after a prompt that opens the reasoning."""
    content = message["content"]
    return message | {"content": opening + content} if CLOSE in content and OPEN not in content else message


def _in_fields(message: Message) -> Message:
    if not (reasoning := _reasoning(message)) and CLOSE not in message["content"]:
        return message
    return message | dict.fromkeys(REASONING_FIELDS, reasoning) | {"content": _answer(message)}


def _veiled(message: Message, opening: str) -> Message:
    content = _opened(message, opening)["content"]
    if CLOSE not in content and (reasoning := _reasoning(message)):
        content = f"{opening}{reasoning}\n{CLOSE}\n\n{content}"
    plain = {key: value for key, value in message.items() if key not in REASONING_FIELDS}
    return plain | {"content": content.replace(CLOSE, VEIL.join(CLOSE))}


def _answer(message: Message) -> str:
    return message["content"].rpartition(CLOSE)[2].lstrip()
