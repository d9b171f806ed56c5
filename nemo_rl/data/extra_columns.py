"""Checks on the columns that a run does not read, which may show that a row would be misread."""

import re
from collections.abc import Iterator
from typing import Any

from nemo_rl.chat.messages import MEDIA, Conversation
from nemo_rl.data.rows import Row, as_text, is_blank, is_flag_or_id, unwrapped
from nemo_rl.data.shapes import CHOSEN_COLUMNS, CONVERSATION_COLUMNS, PROMPT_COLUMNS, REJECTED_COLUMNS, ColumnKeys
from nemo_rl.data.tool_fields import functions_column
from nemo_rl.errors import UserError

_PLACEHOLDER = re.compile(r"<\|?(image|video|audio)")
_MEDIA_COLUMN = re.compile(
    r"((decoded|input|query|question)_)?(image|img|picture|photo|screenshot|video|audio)s?"
    r"(_?(\d+|bytes|base64|data|(path|url|file|name|file_?name)s?))?|multi_modal_(data|inputs)"
)
_MEDIA_VALUE = re.compile(r"data:(image|video|audio)/")
_IMAGE_FILE = re.compile(r".*\.(png|jpe?g|gif|bmp|webp|tiff?|svg)(\?\S*)?", re.IGNORECASE)
# Such a column is a picture if it names an image file. It may also hold a description, or code that draws.
_PICTURE_COLUMN = re.compile(r"image|img|pic|photo|diagram|fig|chart|plot|graph|illustration")
_QUALIFIER = r"(?!(num|n|has|is|correct|gold|best|chosen|rejected)_)([a-z]+_)?"
_SUFFIX = r"s?(_?(\d+|[a-j]|text|list))?"
# Names of what a question is asked about.
_PASSAGE = re.compile(
    rf"{_QUALIFIER}(context|ctx|passage|paragraph|document|doc|article|story|background|evidence|premise|hypothesis"
    rf"|table|schema|instruction|starter_code){_SUFFIX}|((question|problem)_)?body|((pre|post)_)?text"
)
# Names of the answers to choose from. `solution_1` and `answer_1` are not among them, as math sets have those.
_CHOICE = re.compile(
    rf"{_QUALIFIER}(choice|option|ending|candidate){_SUFFIX}|op[a-d]|(answer|ans)_?[a-j]|(answer|ans|sol)\d"
)
# Names of labels, which a prompt never has.
_LABEL = re.compile(r"(.*_)?(id|uuid|idx|index|split|subset|source|dataset|category|lang|language|model)")
_NUMBER = re.compile(r"[-+]?[\d.,]+|true|false", re.IGNORECASE)
_VERDICTS = ("label", "kto_tag")
# They are read with any prompt or conversation.
_CONTEXT = ("system", "system_prompt", "tools", "history", "chat_template_kwargs")


def unread(row: Row, read: list[str]) -> list[str]:
    """The columns with a value that are neither in `read` nor part of every conversation."""
    others = [name for name in row.columns if name not in read and name.strip().lower() not in _CONTEXT]
    return [name for name in others if not is_blank(row.columns[name]) and name != functions_column(row)]


def check_no_media(
    row: Row, others: list[str], conversation: Conversation, keys: ColumnKeys, may_be_for_reward: bool = False
) -> None:
    """Refuse a row with media.

    `data.allow_unused_columns` lets a column pass that only looks like media, or that the user's reward may read
    while no message has a placeholder for it.
    """
    has_placeholder = any(_PLACEHOLDER.search(message["content"]) for message in conversation.messages)
    media = [name for name in others if _is_media(name, unwrapped(row.columns[name], row.origin), has_placeholder)]
    if keys.allow_unused_columns:
        is_for_reward = may_be_for_reward and not has_placeholder
        media = [name for name in media if MEDIA.fullmatch(_normalised(name)) and not is_for_reward]
    if media:
        raise UserError(
            f"{row.origin} has {media[0]!r}, but only text is trained on, so the model would learn to answer without "
            "it. Remove the row, or the column if the text stands alone."
        )


def _is_media(name: str, value: Any, has_placeholder: bool) -> bool:
    if not value:
        return False
    if MEDIA.fullmatch(_normalised(name)) or _MEDIA_COLUMN.fullmatch(_normalised(name)):
        return True
    first = value[0] if isinstance(value, list) else value
    if isinstance(first, dict):
        return first.keys() == {"bytes", "path"}  # how `datasets` stores a picture or a sound
    if not isinstance(first, str):
        return False
    may_be_picture = has_placeholder or _PICTURE_COLUMN.search(name.lower())
    return bool(_MEDIA_VALUE.match(first) or (may_be_picture and _IMAGE_FILE.fullmatch(first.strip())))


def check_prompt_is_whole(row: Row, others: list[str], conversation: Conversation, keys: ColumnKeys) -> None:
    """Refuse a row with a passage, choices or a second prompt that the model would not see.

    A user who has chosen the columns, with `input_key` or by naming them in the template, is taken at their word.
    """
    if keys.allow_unused_columns or keys.input or (keys.template and keys.template.columns(row)):
        return
    parts = [name for name in others if _is_prompt_part(row, name)]
    if not parts:
        return
    messages = conversation.messages
    asked = messages[:-1] if messages[-1]["role"] == "assistant" else messages
    seen = " ".join(word for message in asked for word in message["content"].split())
    missing = [name for name in parts if not all(text in seen for text in _texts(row.columns[name], row))]
    if missing:
        fields = " ".join(f"{{{name}}}" for name in missing)
        raise UserError(
            f"{row.origin} has {' and '.join(map(repr, missing))} beside its prompt, which the model would not see. To "
            f"show it, add \"data.prompt_template='{fields} {{}}'\" with both pairs of quotes. If the prompt stands "
            f"alone, name its column in {keys.section}.input_key, or set data.allow_unused_columns=true."
        )


def _is_prompt_part(row: Row, column: str) -> bool:
    name, value = _normalised(column), row.columns[column]
    is_lettered = re.fullmatch("[a-j]", name) and all(map(row.find, "abc"))
    if is_lettered or _CHOICE.fullmatch(name) or name in PROMPT_COLUMNS:  # these may well be a number, or "yes"
        return True
    if not _PASSAGE.fullmatch(name) or _is_reference(unwrapped(value, row.origin)):
        return False
    return not (name == "text" and _repeats_prompt(row, column))


def _is_reference(value: Any) -> bool:
    """Whether a value is a flag, an id or a list of ids, in place of a passage. A list of numbers may be data."""
    if isinstance(value, list):
        return all(is_flag_or_id(item) and not _NUMBER.fullmatch(str(item)) for item in value)
    return is_flag_or_id(value)


def _repeats_prompt(row: Row, column: str) -> bool:
    """Whether a column has the row's prompt in it, as Alpaca's `text` has the whole example."""
    text = " ".join(_texts(row.columns[column], row))
    prompts = (list(_texts(row.get(name), row)) for name in (*CONVERSATION_COLUMNS, *PROMPT_COLUMNS))
    return any(max(parts, key=len) in text for parts in prompts if parts)


def could_be_prompts(row: Row, others: list[str]) -> list[str]:
    """The columns that hold more than a number, or a label of one word."""

    def could_be_prompt(name: str) -> bool:
        texts = [text for text in _texts(row.columns[name], row) if not _NUMBER.fullmatch(text)]
        return any(" " in text or not _LABEL.fullmatch(_normalised(name)) for text in texts)

    return list(filter(could_be_prompt, others))


def _texts(value: Any, row: Row) -> Iterator[str]:
    """Every text and number in a value, with single spaces between its words."""
    value = unwrapped(value, row.origin)
    if isinstance(value, dict):
        value = [item for key, item in value.items() if key not in ("role", "from", "type", "label")]
    if isinstance(value, list):
        for item in value:
            yield from _texts(item, row)
    elif not is_blank(value) and (text := as_text(value)):
        yield " ".join(text.split())


def _normalised(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def check_is_wanted(row: Row, others: list[str]) -> None:
    """Refuse a row labelled as a bad answer. A 0 counts only in KTO's shape, as elsewhere it may name a class."""
    for name in others:
        value, lowered = str(row.columns[name]).strip().lower(), name.strip().lower()
        is_kto = lowered == "kto_tag" or row.find("completion") is not None
        if lowered in _VERDICTS and (value == "false" or (is_kto and value in ("0", "0.0"))):
            raise UserError(
                f"{row.origin} has {name!r} {value}, which marks an answer to avoid, and SFT would learn it. Keep only "
                "the rows where it is true, or rename the column if it means something else."
            )


def check_no_preference(row: Row, section: str) -> None:
    """Refuse a row that lacks its last answer because it is a preference pair."""
    if (name := row.find(*CHOSEN_COLUMNS, *REJECTED_COLUMNS)) and row.get(name.strip().lower()) is not None:
        raise UserError(
            f"{row.origin} is a preference pair: its last answer is in {name!r}, not in the conversation. To learn the "
            f"better answer, set {section}.output_key={row.find(*CHOSEN_COLUMNS) or name}. To learn from both, run dpo."
        )
