"""Recognising what a row holds from the names of its columns."""

from collections.abc import Sequence
from dataclasses import dataclass

from nemo_rl.chat.messages import (
    Conversation,
    Messages,
    has_roles,
    holds_messages,
    read_options,
    read_tools,
    read_turns,
)
from nemo_rl.data.prompt_template import PromptTemplate
from nemo_rl.data.rows import Row, as_text, is_blank, unwrapped
from nemo_rl.errors import UserError

CONVERSATION_COLUMNS = ("messages", "conversations", "conversation")
PROMPT_COLUMNS = ("prompt", "question", "problem", "query", "instruction", "input")
# SFT prefers a worked solution to the bare answer, and a reward the other way round.
REPLY_COLUMNS = ("completion", "response", "output", "solution", "answer", "target")
ANSWER_COLUMNS = ("answer", "ground_truth", "expected_answer", "solution", "output", "target", "completion", "response")
# Further parts of a prompt, as in Alpaca, Dolly and SQuAD.
_PARTS = ("instruction", "context", "input")
KNOWN_COLUMNS = (*CONVERSATION_COLUMNS, *PROMPT_COLUMNS, *REPLY_COLUMNS, *ANSWER_COLUMNS, "text", "input_ids")
CHOSEN_COLUMNS = ("chosen", "chosen_response", "response_chosen")
REJECTED_COLUMNS = ("rejected", "rejected_response", "response_rejected")


@dataclass(frozen=True)
class ColumnKeys:
    """A config section's name, with its `input_key` and `output_key`, and the `data` section's keys for prompts."""

    section: str
    input: str | None = None
    output: str | None = None
    system: str | None = None
    template: PromptTemplate | None = None  # for the first user message
    allow_unused_columns: bool = False
    keep_tool_text: bool = False


@dataclass(frozen=True)
class RowPrompt:
    """A row's prompt, or its whole conversation."""

    conversation: Conversation
    read: list[str]  # the columns that it is from
    whole: bool  # whether a last turn by the assistant is the reply, and not the beginning of one
    text: str | None  # the prompt, if the row gives it as text
    notes: Sequence[str] = ()

    @property
    def columns(self) -> str:
        return " + ".join(self.read)


def read_prompt(row: Row, keys: ColumnKeys, usual: tuple[str, ...]) -> RowPrompt | None:
    """Read the prompt from `input_key` or else one of the `usual` columns. None if the row has none of those."""
    system = row.choose(keys.system, ("system", "system_prompt"), "data.system_key")
    text: str | None
    if keys.template and not keys.template.wraps_prompt:
        read, whole = _template_columns(row, keys), False
        if keys.input and (column := row.choose(keys.input, (), f"{keys.section}.input_key")) not in read:
            raise UserError(f"{row.origin}: data.prompt_template leaves out the prompt in {column!r}. Add {{}} for it.")
        text = "" if all(is_blank(row.columns[name]) for name in read) else keys.template.fill(row)
        messages = [*_history(row), {"role": "user", "content": text}]
    else:
        if (column := _prompt_column(row, keys, usual)) is None:
            return None
        named, whole = _template_columns(row, keys), column.strip().lower() in CONVERSATION_COLUMNS
        listed = holds_messages(row, column)
        if whole and not listed and not is_blank(row.columns[column]):
            raise UserError(f'{row.origin}: {column!r} must be a list of {{"role": ..., "content": ...}}, in JSON.')
        messages, text, read = read_turns(row, column, "user"), None, [column]
        if not listed:
            text, read = _with_parts(row, keys, column, messages[0]["content"], [keys.output, system, *named])
            messages = [*_history(row), {"role": "user", "content": text}]
        asked = next((message for message in messages if message["role"] == "user"), {})
        if keys.template and asked.get("content"):
            asked["content"] = keys.template.fill(row, asked["content"])
            text, read = text and messages[-1]["content"], list(dict.fromkeys([*read, *named]))
    conversation = Conversation(messages, read_tools(row, keys.keep_tool_text), read_options(row))
    system_text = read_turns(row, system, "system")[0]["content"] if system else None
    return RowPrompt(conversation.with_system(system_text or None), read, whole, text)


def _prompt_column(row: Row, keys: ColumnKeys, usual: tuple[str, ...]) -> str | None:
    """A column that is only named like a conversation, such as one of ids, gives way to a real prompt."""
    column = row.choose(keys.input, usual, f"{keys.section}.input_key")
    if column is None or keys.input or column.strip().lower() not in CONVERSATION_COLUMNS:
        return column
    others = tuple(name for name in usual if name != column.strip().lower())
    if row.get(*others) is None or has_roles(row, column):
        return column
    return _prompt_column(row, keys, others)


def _with_parts(row: Row, keys: ColumnKeys, column: str, text: str, taken: list[str | None]) -> tuple[str, list[str]]:
    """Join the further parts of a prompt to its `text`, except the `taken` columns. Also return all that were read."""
    name, read = column.strip().lower(), [column]
    # A column called `prompt`, or one that the user chose, is the whole prompt.
    if name == "prompt" or (keys.input and name != "instruction"):
        return text, read
    for part in _PARTS:
        other = row.find(part)
        if other and part != name and other not in taken and (extra := as_text(row.get(part))) is not None:
            text = f"{extra}\n\n{text}" if part == "instruction" else f"{text}\n\n{extra}"
            read.append(other)
    return text, read


def _template_columns(row: Row, keys: ColumnKeys) -> list[str]:
    """The columns that `data.prompt_template` names. The answer may not be one, as `\\boxed{answer}` would make it."""
    columns = list(dict.fromkeys(keys.template.columns(row).values())) if keys.template else []
    for column in columns:
        usual = (ANSWER_COLUMNS, REPLY_COLUMNS, CHOSEN_COLUMNS, REJECTED_COLUMNS)
        if column in (row.choose(keys.output, names, f"{keys.section}.output_key") for names in usual):
            raise UserError(
                f"{row.origin}: data.prompt_template would show the model its answer, {column!r}. Write literal "
                f"braces twice, or set {keys.section}.output_key if the answer is in another column."
            )
    return columns


def _history(row: Row) -> Messages:
    """Read Alpaca's `history`, which has earlier turns as pairs of question and answer."""
    if not (pairs := unwrapped(row.get("history"), row.origin)):
        return []
    if not isinstance(pairs, list) or any(not isinstance(p, list) or list(map(type, p)) != [str, str] for p in pairs):
        raise UserError(f"{row.origin}: 'history' must be a list of [question, answer] pairs.")
    roles = ("user", "assistant")
    return [{"role": role, "content": text} for pair in pairs for role, text in zip(roles, pair, strict=True)]
