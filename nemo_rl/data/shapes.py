"""Recognising what a row holds from the names of its columns."""

from dataclasses import dataclass
from pathlib import Path
from string import Formatter

from nemo_rl.data.messages import Conversation, Messages, holds_messages, read_options, read_tools, read_turns
from nemo_rl.data.rows import Row, as_text, is_blank, unwrapped
from nemo_rl.errors import UserError, first_line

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
    template: str | None = None  # for `str.format`, with the first user message


@dataclass(frozen=True)
class RowPrompt:
    """A row's prompt, or its whole conversation."""

    conversation: Conversation
    read: list[str]  # the columns that it is from
    whole: bool  # whether a last turn by the assistant is the reply, and not the beginning of one
    text: str | None  # the prompt, if the row gives it as text
    notes: list[str]

    @property
    def columns(self) -> str:
        return " + ".join(self.read)


def read_prompt(row: Row, keys: ColumnKeys, usual: tuple[str, ...]) -> RowPrompt | None:
    """Read the prompt from `input_key` or else one of the `usual` columns. None if the row has none of those."""
    if (column := row.choose(keys.input, usual, f"{keys.section}.input_key")) is None:
        return None
    name, listed = column.strip().lower(), holds_messages(row, column)
    if name in CONVERSATION_COLUMNS and not listed and not is_blank(row.columns[column]):
        raise UserError(f'{row.origin}: {column!r} must be a list of {{"role": ..., "content": ...}}, in JSON.')
    messages, text, notes, read = read_turns(row, column, "user"), None, [], [column]
    system = row.choose(keys.system, ("system", "system_prompt"), "data.system_key")
    if not listed:
        text = messages[0]["content"]
        for part in _PARTS:
            other = row.find(part)
            if not other or other.strip().lower() == name or row.get(part) is None or other in (keys.output, system):
                continue
            extra = as_text(row.columns[other])
            # A column called `prompt`, or one that the user chose, is the whole prompt.
            if extra is None or name == "prompt" or (keys.input and name != "instruction"):
                notes += [] if extra and extra in text else [f"with a column {other} that is not part of the prompt"]
            else:
                text = f"{extra}\n\n{text}" if part == "instruction" else f"{text}\n\n{extra}"
                read.append(other)
        messages = [*_history(row), {"role": "user", "content": text}]
    if keys.template and (asked := next((own for own in messages if own["role"] == "user"), {})).get("content"):
        asked["content"] = keys.template.format(asked["content"])
        text = text and messages[-1]["content"]
    system = read_turns(row, system, "system")[0]["content"] if system else None
    conversation = Conversation(messages, read_tools(row), read_options(row)).with_system(system or None)
    return RowPrompt(conversation, read, name in CONVERSATION_COLUMNS, text, notes)


def read_template(given: str) -> str:
    """`data.prompt_template` is text with one `{}`, or a file of that."""
    try:
        template = given if "{" in given else Path(given).expanduser().read_text("utf-8-sig")
        fields = [(name, form) for _, name, form, _ in Formatter().parse(template) if name is not None]
    except (OSError, ValueError) as error:
        raise UserError(
            f"data.prompt_template is neither text with {{}} nor a readable file of that ({first_line(error)})."
        ) from error
    if fields != [("", "")]:
        raise UserError("data.prompt_template needs one {} for the prompt. Write other braces twice: \\boxed{{}}.")
    return template


def _history(row: Row) -> Messages:
    """Read Alpaca's `history`, which has earlier turns as pairs of question and answer."""
    if not (pairs := unwrapped(row.get("history"), row.origin)):
        return []
    if not isinstance(pairs, list) or any(not isinstance(p, list) or list(map(type, p)) != [str, str] for p in pairs):
        raise UserError(f"{row.origin}: 'history' must be a list of [question, answer] pairs.")
    roles = ("user", "assistant")
    return [{"role": role, "content": text} for pair in pairs for role, text in zip(roles, pair, strict=True)]
