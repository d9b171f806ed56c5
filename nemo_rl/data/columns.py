"""Recognising a row's columns by their names, and reading them as a prompt, messages or tools.

The converters for RL, SFT and preference pairs share this module. The grader's processes import it, so it imports no
heavy library.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from string import Formatter
from typing import Any, Self

from nemo_rl.base.image import Image
from nemo_rl.chat.messages import (
    ROLES,
    Conversation,
    Messages,
    Tools,
    as_openai_tool,
    check_template_options,
    read_message,
)
from nemo_rl.chat.values import as_text, decode_if_json, is_blank, without_nulls
from nemo_rl.data.rows import MAX_MESSAGES, Row
from nemo_rl.errors import UserError, first_line

# The usual names of each kind of column, in order of preference.
CONVERSATION_COLUMNS = ("messages", "conversations", "conversation")
PROMPT_COLUMNS = ("prompt", "question", "problem", "query", "instruction", "input")
# SFT learns a reply, and prefers a worked solution to the bare answer. A reward prefers the bare answer.
REPLY_COLUMNS = ("completion", "response", "output", "solution", "answer", "target")
ANSWER_COLUMNS = ("answer", "ground_truth", "expected_answer", "solution", "output", "target", "completion", "response")
CHOSEN_COLUMNS = ("chosen", "chosen_response", "response_chosen")
REJECTED_COLUMNS = ("rejected", "rejected_response", "response_rejected")
SYSTEM_COLUMNS = ("system", "system_prompt")
IMAGE_COLUMNS = ("images", "image")
KNOWN_COLUMNS = (*CONVERSATION_COLUMNS, *PROMPT_COLUMNS, *REPLY_COLUMNS, *ANSWER_COLUMNS, "text", "input_ids")
# The columns whose messages may have images.
MESSAGE_COLUMNS = (*KNOWN_COLUMNS, *CHOSEN_COLUMNS, *REJECTED_COLUMNS, *SYSTEM_COLUMNS, "context", "completions")
# Further parts of a prompt, as in Alpaca, Dolly and SQuAD.
_PROMPT_PART_COLUMNS = ("instruction", "context", "input")

_TEMPLATE_KEY = "data.prompt_template"
# An object with any of these sets of keys is a message.
_MESSAGE_KEYS = ({"role", "content"}, {"role", "tool_calls"}, {"role", "function_call"}, {"from", "value"})
# These three patterns recognise messages, or their text parts, as Python prints them, in any kind of quotes.
_PRINTED_OPENING = re.compile(r"""(?:[\s\[("']|array|list)*\{\s*\\?["']""")
_PRINTED_ROLE = re.compile(rf"""["'](role|from|type)\\?["']\s*:\s*\\?["']({"|".join(ROLES)}|text)\\?["']""", re.I)
_PRINTED_CONTENT = re.compile(r"""["'](content|value|text|tool_calls|function_call)\\?["']\s*:""")
_ROLE_KEY = re.compile(r"""["'](role|from)\\?["']\s*:""")


@dataclass(frozen=True)
class PromptTemplate:
    """The value of `data.prompt_template`: text with `{}` for a row's prompt, and `{name}` for one of its columns."""

    text: str

    @classmethod
    def read(cls, text_or_path: str) -> Self:
        """Check a template, after reading it from a file if the argument has no brace."""
        try:
            text = text_or_path if "{" in text_or_path else Path(text_or_path).expanduser().read_text("utf-8-sig")
            parts = list(Formatter().parse(text))
        except (OSError, ValueError) as error:
            raise UserError(
                f"{_TEMPLATE_KEY} is neither text with {{}} nor a readable file of that ({first_line(error)})."
            ) from error
        names = [name for _, name, _, _ in parts if name is not None]
        has_formatting = any(format_spec or conversion for _, _, format_spec, conversion in parts)
        if not names or names.count("") > 1 or has_formatting:
            raise UserError(
                f"{_TEMPLATE_KEY} needs one {{}} for the prompt, or names of columns, as in {{context}}. Write other "
                "braces twice: \\boxed{{}}."
            )
        return cls(text)

    @property
    def wraps_prompt(self) -> bool:
        """Whether it has `{}`. If not, the columns that it names are the whole prompt."""
        return any(name == "" for _, name in self._parts)

    def columns(self, row: Row) -> dict[str, str]:
        """Map each name in the template to the row's column. Raises `UserError` if the row lacks one."""
        return {name: str(row.choose(name, (), _TEMPLATE_KEY)) for _, name in self._parts if name}

    def fill(self, row: Row, prompt: str = "") -> str:
        """Put the prompt and the row's columns into the template."""
        values = {name: _format_column(row, column) for name, column in self.columns(row).items()}
        values[""] = prompt
        return "".join(literal if name is None else literal + values[name] for literal, name in self._parts)

    @cached_property
    def _parts(self) -> list[tuple[str, str | None]]:
        """Each stretch of literal text, with the name of the field that follows it, if one does."""
        return [(literal, name) for literal, name, _, _ in Formatter().parse(self.text)]


def holds_images(value: Any) -> bool:
    """Whether a column's value is an `Image` or a list of them, as it is once `images.py` has read the row."""
    return isinstance(value[0] if isinstance(value, list) and value else value, Image)


def _format_column(row: Row, column: str) -> str:
    """Format a value for a prompt: text as it is, a list of texts one to a line, and anything else as JSON."""
    value = row.columns[column]
    if is_blank(value):
        return ""
    decoded = decode_if_json(value, row.origin)
    if holds_images(value):
        raise UserError(f"{row.origin}: {_TEMPLATE_KEY} names {column!r}, which has an image. Write <image> instead.")
    if isinstance(decoded, list):
        lines = [as_text(member) for member in decoded]
        if None not in lines:
            return "\n".join(map(str, lines))
    return as_text(value) or json.dumps(value, ensure_ascii=False, default=str)


@dataclass(frozen=True)
class ColumnKeys:
    """The config keys that say how the columns of one source's rows are read."""

    section: str  # "data.train" or "data.validation", for error messages
    input_key: str | None = None
    output_key: str | None = None
    system_key: str | None = None
    template: PromptTemplate | None = None  # `data.prompt_template`, applied to the first user message
    allow_unused_columns: bool = False
    keep_tool_text: bool = False
    image_key: str | None = None
    fetch_image_urls: bool = False

    def image_column(self, row: Row) -> str | None:
        """Return the column for the row's images. A row without images may lack it, even if `image_key` names it."""
        if self.image_key is None:
            return row.find(*IMAGE_COLUMNS)
        return row.find(self.image_key.strip().lower()) if self.image_key else None

    def input_column(self, row: Row, usual: Sequence[str] = ()) -> str | None:
        """Return the column that `input_key` names, or else the first of the `usual` columns that the row has."""
        return row.choose(self.input_key, usual, f"{self.section}.input_key")

    def output_column(self, row: Row, usual: Sequence[str]) -> str | None:
        """Return the column that `output_key` names, or else the first of the `usual` columns that the row has."""
        return row.choose(self.output_key, usual, f"{self.section}.output_key")


@dataclass(frozen=True)
class RowPrompt:
    """A row's prompt, or its whole conversation."""

    conversation: Conversation
    columns: list[str]  # the columns that it was read from
    is_whole_conversation: bool  # if so, a final assistant message is a whole reply, and not a reply's start
    text: str | None  # the prompt, if the row gives it as text and not as messages
    notes: Sequence[str] = ()  # for the data's summary

    @property
    def column_names(self) -> str:
        """The columns, as messages to the user name them."""
        return " + ".join(self.columns)

    @property
    def ends_with_reply(self) -> bool:
        """Whether the last message is the assistant's complete reply."""
        return self.is_whole_conversation and self.conversation.messages[-1]["role"] == "assistant"


def read_prompt(row: Row, keys: ColumnKeys, usual: tuple[str, ...]) -> RowPrompt | None:
    """Read a row's prompt with its system message, history, tools and template options.

    The prompt is in the column that `input_key` names, or else in one of the `usual` ones. Returns None if the row
    has none of them.
    """
    system_column = row.choose(keys.system_key, SYSTEM_COLUMNS, "data.system_key")
    text: str | None
    if keys.template and not keys.template.wraps_prompt:
        columns = _template_columns(row, keys)
        if keys.input_key:
            column = keys.input_column(row)
            if column not in columns:
                raise UserError(f"{row.origin}: {_TEMPLATE_KEY} leaves out the prompt in {column!r}. Add {{}} for it.")
        is_whole_conversation = False
        text = "" if all(is_blank(row.columns[name]) for name in columns) else keys.template.fill(row)
        messages = [*_read_history(row), {"role": "user", "content": text}]
    else:
        column = _prompt_column(row, keys, usual)
        if column is None:
            return None
        is_whole_conversation = column.strip().lower() in CONVERSATION_COLUMNS
        messages, text, columns = _read_prompt_column(row, keys, column, system_column)

    conversation = Conversation(messages, read_tools(row, as_written=keys.keep_tool_text), read_options(row))
    if system_column:
        system_text = read_turns(row, system_column, "system")[0]["content"]
        conversation = conversation.with_system(system_text or None)
    return RowPrompt(conversation, columns, is_whole_conversation, text)


def _prompt_column(row: Row, keys: ColumnKeys, usual: tuple[str, ...]) -> str | None:
    """Choose the prompt's column.

    A column that is named like a conversation but has no messages, such as a column of ids, is skipped if another
    of the `usual` columns has a value.
    """
    column = keys.input_column(row, usual)
    if column is None or keys.input_key or column.strip().lower() not in CONVERSATION_COLUMNS:
        return column
    others = tuple(name for name in usual if name != column.strip().lower())
    if row.get(*others) is None or has_roles(row, column):
        return column
    return _prompt_column(row, keys, others)


def _read_prompt_column(
    row: Row, keys: ColumnKeys, column: str, system_column: str | None
) -> tuple[Messages, str | None, list[str]]:
    """Read the prompt in `column`, and apply the template. Return the messages, `RowPrompt.text` and its columns."""
    template_columns = _template_columns(row, keys)
    is_messages = holds_messages(row, column)
    if column.strip().lower() in CONVERSATION_COLUMNS and not is_messages and not is_blank(row.columns[column]):
        raise UserError(f'{row.origin}: {column!r} must be a list of {{"role": ..., "content": ...}}, in JSON.')

    messages = read_turns(row, column, "user")
    text = None
    columns = [column]
    if not is_messages:
        excluded = [keys.output_key, system_column, *template_columns]
        text, columns = _join_prompt_parts(row, keys, column, messages[0]["content"], excluded)
        messages = [*_read_history(row), {"role": "user", "content": text}]

    first_question = next((message for message in messages if message["role"] == "user"), None)
    image_column = keys.image_column(row)
    has_images = image_column is not None and holds_images(row.columns[image_column])
    if keys.template and first_question and (first_question["content"] or has_images):
        first_question["content"] = keys.template.fill(row, first_question["content"])
        if text is not None:
            text = messages[-1]["content"]
        columns = list(dict.fromkeys([*columns, *template_columns]))
    return messages, text, columns


def _join_prompt_parts(
    row: Row, keys: ColumnKeys, column: str, text: str, excluded: list[str | None]
) -> tuple[str, list[str]]:
    """Join further parts, such as Alpaca's `input`, to the `text` of `column`. Return the text and its columns."""
    name = column.strip().lower()
    columns = [column]
    # A column called `prompt`, or one that the user chose, is the whole prompt.
    if name == "prompt" or (keys.input_key and name != "instruction"):
        return text, columns
    for part in _PROMPT_PART_COLUMNS:
        part_column = row.find(part)
        if not part_column or part == name or part_column in excluded:
            continue
        part_text = as_text(row.get(part))
        if part_text is not None:
            text = f"{part_text}\n\n{text}" if part == "instruction" else f"{text}\n\n{part_text}"
            columns.append(part_column)
    return text, columns


def _template_columns(row: Row, keys: ColumnKeys) -> list[str]:
    """List the columns that `data.prompt_template` names.

    Refuse a template that names the answer's column, as `\\boxed{answer}` does by accident.
    """
    if not keys.template:
        return []
    columns = list(dict.fromkeys(keys.template.columns(row).values()))
    for column in columns:
        for usual in (ANSWER_COLUMNS, REPLY_COLUMNS, CHOSEN_COLUMNS, REJECTED_COLUMNS):
            if column == keys.output_column(row, usual):
                raise UserError(
                    f"{row.origin}: {_TEMPLATE_KEY} would show the model its answer, {column!r}. Write literal "
                    f"braces twice, or set {keys.section}.output_key if the answer is in another column."
                )
    return columns


def _read_history(row: Row) -> Messages:
    """Read Alpaca's `history`, which has earlier turns as pairs of question and answer."""
    pairs = decode_if_json(row.get("history"), row.origin)
    if not pairs:
        return []

    def is_pair_of_texts(pair: Any) -> bool:
        return isinstance(pair, list) and list(map(type, pair)) == [str, str]

    if not isinstance(pairs, list) or not all(map(is_pair_of_texts, pairs)):
        raise UserError(f"{row.origin}: 'history' must be a list of [question, answer] pairs.")
    messages = []
    for question, answer in pairs:
        messages += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return messages


def read_turns(row: Row, column: str, role: str) -> Messages:
    """Read a column as messages. Plain text becomes one message of `role`. Raises `UserError` for anything else."""
    value = row.columns[column]
    if holds_messages(row, column):
        turns = _decode_messages(value, row.origin)
        if len(turns) > MAX_MESSAGES:
            raise UserError(f"{row.origin} has more than {MAX_MESSAGES:,} messages. Split or remove the row.")
        return [
            read_message(turn, f"{row.origin}, message {number} of {column!r}", row.null_filled, row.folder)
            for number, turn in enumerate(turns, 1)
        ]
    if isinstance(value, dict) and isinstance(value.get("text"), list):  # SQuAD's answers, of which the first is taken
        value = next(iter(value["text"]), None)
    text = "" if is_blank(value) else as_text(value)
    if text is None:
        raise UserError(f'{row.origin}: {column!r} must be text, or a list of {{"role": ..., "content": ...}}.')
    check_not_printed_messages(text, row, column)
    return [{"role": role, "content": text}]


def holds_messages(row: Row, column: str) -> bool:
    """Whether a column can be read as messages. False for other JSON text, such as a structured answer."""
    value = row.columns[column]
    turns = _decode_messages(value, row.origin)
    if not isinstance(turns, list) or not turns:
        return False
    first = decode_if_json(turns[0], row.origin)
    if not isinstance(first, dict):
        return False
    return isinstance(value, list) or any(keys <= first.keys() for keys in _MESSAGE_KEYS)


def has_roles(row: Row, column: str) -> bool:
    """Whether a column is meant as messages, however well or badly they are written."""
    return bool(_ROLE_KEY.search(str(row.columns[column])))


def _decode_messages(value: Any, origin: str) -> Any:
    """Decode a column's JSON, and wrap a single message in a list."""
    decoded = decode_if_json(value, origin)
    if not isinstance(decoded, dict):
        return decoded
    speakers = [decoded[key] for key in ("role", "from") if key in decoded]
    is_message = speakers and (isinstance(value, dict) or str(speakers[0]).lower() in ROLES)
    return [decoded] if is_message else decoded


def check_not_printed_messages(text: str, row: Row, column: str) -> None:
    """Refuse a cell with messages that are not valid JSON, such as pandas writes. They would be learned as text."""
    is_like_messages = _PRINTED_OPENING.match(text) and _PRINTED_ROLE.search(text) and _PRINTED_CONTENT.search(text)
    if is_like_messages and not row.allow_suspect and isinstance(decode_if_json(text, row.origin), str):
        raise UserError(
            f"{row.origin}: {column!r} holds messages as Python prints them, or as broken JSON. Save them as JSON; "
            'in pandas, with to_json(orient="records", lines=True).'
        )


def check_asks_something(conversation: Conversation, row: Row) -> None:
    """Refuse a conversation in which all messages but the assistant's are empty."""
    prompts = [message["content"] for message in conversation.messages if message["role"] != "assistant"]
    if prompts and not any(map(str.strip, prompts)) and not row.allow_suspect:
        raise UserError(f"{row.origin}: every message of the user is empty. Fill or remove the row.")


def read_options(row: Row) -> dict[str, Any]:
    """Read the `chat_template_kwargs` of a row or a request. The texts "true" and "false" become booleans."""
    given = decode_if_json(row.get("chat_template_kwargs"), row.origin) or {}
    if not isinstance(given, dict):
        raise UserError(
            f"{row.origin}: 'chat_template_kwargs' must be an object, such as {{\"enable_thinking\": false}}."
        )
    booleans = {"true": True, "false": False}
    options = {name: booleans.get(str(value).lower(), value) for name, value in given.items()}
    check_template_options(options, row.origin)
    return without_nulls(options)


def read_tools(row: Row, as_written: bool = False) -> Tools | None:
    """Read the `tools` of a row or a request. Unless `as_written`, convert each to OpenAI's form, as a server does."""
    given = decode_if_json(row.get("tools"), row.origin)
    if not given:
        return None
    tools = [decode_if_json(tool, row.origin) for tool in given] if isinstance(given, list) else [given]
    if not all(isinstance(tool, dict) and isinstance(tool.get("function") or tool, dict) for tool in tools):
        raise UserError(f"{row.origin}: 'tools' must be a list of JSON schemas.")
    meaningful_nulls = () if row.null_filled else ("default", "const")
    tools = [without_nulls(tool, keep=meaningful_nulls) for tool in tools]
    return tools if as_written else [as_openai_tool(tool, row.origin) for tool in tools]
