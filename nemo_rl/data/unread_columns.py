"""Checks on the columns that a converter does not read, which may show that a row would be misread.

A passage, a picture or a verdict in such a column changes what the row means. Training without it would teach the
wrong thing, so the row is refused, with advice on what to do. The patterns for column names match a name as
`_normalised` returns it.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from nemo_rl.base.image import Image
from nemo_rl.chat.messages import MEDIA_KEY, Conversation
from nemo_rl.chat.tokenizer import Encoder
from nemo_rl.chat.values import as_text, decode_if_json, is_blank
from nemo_rl.data.columns import (
    CHOSEN_COLUMNS,
    CONVERSATION_COLUMNS,
    PROMPT_COLUMNS,
    REJECTED_COLUMNS,
    SYSTEM_COLUMNS,
    ColumnKeys,
)
from nemo_rl.data.rows import Row, is_flag_or_id
from nemo_rl.data.tool_calls import functions_column
from nemo_rl.errors import UserError

_MEDIA_PLACEHOLDER = re.compile(r"<\|?(image|video|audio)")
_MEDIA_COLUMN = re.compile(
    r"((decoded|input|query|question)_)?(image|img|picture|photo|screenshot|video|audio)s?"
    r"(_?(\d+|bytes|base64|data|(path|url|file|name|file_?name)s?))?|multi_modal_(data|inputs)"
)
_MEDIA_DATA_URL = re.compile(r"data:(image|video|audio)/")
_IMAGE_FILE = re.compile(r".*\.(png|jpe?g|gif|bmp|webp|tiff?|svg)(\?\S*)?", re.IGNORECASE)
# Such a column is a picture if it names an image file. It may also hold a description, or code that draws.
_PICTURE_COLUMN = re.compile(r"image|img|pic|photo|diagram|fig|chart|plot|graph|illustration")
# An optional word before a name, as in `source_document`, except a word that makes it a count, a flag or an answer.
_QUALIFIER = r"(?!(num|n|has|is|correct|gold|best|chosen|rejected)_)([a-z]+_)?"
# A plural or a numbering after a name, as in `option_b`.
_SUFFIX = r"s?(_?(\d+|[a-j]|text|list))?"
# Names of what a question is asked about.
_PASSAGE_COLUMN = re.compile(
    rf"{_QUALIFIER}(context|ctx|passage|paragraph|document|doc|article|story|background|evidence|premise|hypothesis"
    rf"|table|schema|instruction|starter_code){_SUFFIX}|((question|problem)_)?body|((pre|post)_)?text"
)
# Names of the answers to choose from. `solution_1` and `answer_1` are not among them, as math sets have those.
_CHOICE_COLUMN = re.compile(
    rf"{_QUALIFIER}(choice|option|ending|candidate){_SUFFIX}|op[a-d]|(answer|ans)_?[a-j]|(answer|ans|sol)\d"
)
# Names of columns with metadata, such as an id or a category, which are not names for a prompt.
_LABEL_COLUMN = re.compile(r"(.*_)?(id|uuid|idx|index|split|subset|source|dataset|category|lang|language|model)")
_NUMBER = re.compile(r"[-+]?[\d.,]+|true|false", re.IGNORECASE)
# These columns may say whether the row's answer is good or bad.
_VERDICT_COLUMNS = ("label", "kto_tag")
# These are read with any prompt or conversation.
_ALWAYS_READ_COLUMNS = (*SYSTEM_COLUMNS, "tools", "history", "chat_template_kwargs")


def find_unread(row: Row, read: Sequence[str | None]) -> list[str]:
    """List the columns with a value that are neither in `read` nor read with every conversation."""
    others = [name for name in row.columns if name not in read and name.strip().lower() not in _ALWAYS_READ_COLUMNS]
    return [name for name in others if not is_blank(row.columns[name]) and name != functions_column(row)]


def check_no_media(
    row: Row,
    unread: list[str],
    conversation: Conversation,
    keys: ColumnKeys,
    encoder: Encoder,
    may_be_for_reward: bool = False,
) -> None:
    """Refuse a row that has an image, a video or a sound in one of its `unread` columns.

    `data.allow_unused_columns` lets a column pass that only looks like media. With `may_be_for_reward`, it also lets
    real media pass, which the user's reward may read, as long as no message has a placeholder for it.
    """
    has_placeholder = any(_MEDIA_PLACEHOLDER.search(message["content"]) for message in conversation.messages)
    media = [name for name in unread if _holds_media(row, name, has_placeholder)]
    if keys.allow_unused_columns:
        if may_be_for_reward and not has_placeholder:
            return
        media = [name for name in media if MEDIA_KEY.fullmatch(_normalised(name))]
    if not media:
        return
    if "video" in _normalised(media[0]) or "audio" in _normalised(media[0]):
        cause = "video and audio are not supported"
        remedy = "Remove the row, or the column if the text stands alone."
    elif encoder.image_processor is None:
        cause = f"the {encoder.section} reads only text"
        remedy = (
            f"Set {encoder.section}.model_name to an image-text model, or remove the column if the text stands alone."
        )
    else:
        cause = "that is not its image column"
        remedy = f"Name it in {keys.section}.image_key, list all images in one column, or remove the column."
        if may_be_for_reward and not has_placeholder:
            remedy += " If only your reward reads it, set data.allow_unused_columns=true."
    raise UserError(f"{row.origin} has {media[0]!r}, but {cause}, so the model would answer without it. {remedy}")


def _holds_media(row: Row, column: str, has_placeholder: bool) -> bool:
    value = decode_if_json(row.columns[column], row.origin)
    if not value:
        return False
    name = _normalised(column)
    if MEDIA_KEY.fullmatch(name) or _MEDIA_COLUMN.fullmatch(name):
        return True
    first = value[0] if isinstance(value, list) else value
    if isinstance(first, dict):
        return first.keys() == {"bytes", "path"}  # how `datasets` stores a picture or a sound
    if not isinstance(first, str):
        return isinstance(first, Image)
    may_be_picture = has_placeholder or _PICTURE_COLUMN.search(name)
    return bool(_MEDIA_DATA_URL.match(first) or (may_be_picture and _IMAGE_FILE.fullmatch(first.strip())))


def check_prompt_is_whole(row: Row, unread: list[str], conversation: Conversation, keys: ColumnKeys) -> None:
    """Refuse a row whose `unread` columns have a passage, choices or a second prompt that the model would not see.

    A user who has chosen the columns, with `input_key` or by naming them in the template, is taken at their word.
    """
    if keys.allow_unused_columns or keys.input_key or (keys.template and keys.template.columns(row)):
        return
    parts = [name for name in unread if _is_prompt_part(row, name)]
    if not parts:
        return
    messages = conversation.messages
    prompt_messages = messages[:-1] if messages[-1]["role"] == "assistant" else messages
    prompt_text = _single_spaced(" ".join(message["content"] for message in prompt_messages))

    def is_in_prompt(column: str) -> bool:
        return all(text in prompt_text for text in _texts_in(row.columns[column], row.origin))

    missing = [name for name in parts if not is_in_prompt(name)]
    if missing:
        fields = " ".join(f"{{{name}}}" for name in missing)
        raise UserError(
            f"{row.origin} has {' and '.join(map(repr, missing))} beside its prompt, which the model would not see. To "
            f"show it, add \"data.prompt_template='{fields} {{}}'\" with both pairs of quotes. If the prompt stands "
            f"alone, name its column in {keys.section}.input_key, or set data.allow_unused_columns=true."
        )


def _is_prompt_part(row: Row, column: str) -> bool:
    name = _normalised(column)
    is_lettered_choice = re.fullmatch("[a-j]", name) and all(row.find(letter) for letter in "abc")
    if is_lettered_choice or _CHOICE_COLUMN.fullmatch(name) or name in PROMPT_COLUMNS:
        return True  # whatever the value, since a choice may well be a number, or "yes"
    if not _PASSAGE_COLUMN.fullmatch(name) or _is_reference(decode_if_json(row.columns[column], row.origin)):
        return False
    return not (name == "text" and _repeats_prompt(row, column))


def _is_reference(value: Any) -> bool:
    """Whether a value is a flag, an id or a list of ids, in place of a passage. A list of numbers may be data."""
    if isinstance(value, list):
        return all(is_flag_or_id(member) and not _NUMBER.fullmatch(str(member)) for member in value)
    return is_flag_or_id(value)


def _repeats_prompt(row: Row, column: str) -> bool:
    """Whether a column has the row's prompt in it, as Alpaca's `text` has the whole example."""
    text = " ".join(_texts_in(row.columns[column], row.origin))
    for name in (*CONVERSATION_COLUMNS, *PROMPT_COLUMNS):
        prompt_texts = list(_texts_in(row.get(name), row.origin))
        if prompt_texts and max(prompt_texts, key=len) in text:
            return True
    return False


def possible_prompts(row: Row, unread: list[str]) -> list[str]:
    """List the `unread` columns that could be a prompt.

    This leaves out columns with only numbers, and metadata columns such as `id` whose values are single words.
    """

    def could_be_prompt(column: str) -> bool:
        texts = [text for text in _texts_in(row.columns[column], row.origin) if not _NUMBER.fullmatch(text)]
        is_named_as_label = _LABEL_COLUMN.fullmatch(_normalised(column))
        return any(" " in text or not is_named_as_label for text in texts)

    return list(filter(could_be_prompt, unread))


def check_not_labelled_bad(row: Row, unread: list[str]) -> None:
    """Refuse an SFT row that is labelled as a bad answer.

    The label false always means bad. The label 0 means bad only in a row of KTO's format; elsewhere it is a class.
    """
    for column in unread:
        name = column.strip().lower()
        if name not in _VERDICT_COLUMNS:
            continue
        value = str(row.columns[column]).strip().lower()
        is_kto = name == "kto_tag" or row.find("completion") is not None
        if value == "false" or (is_kto and value in ("0", "0.0")):
            raise UserError(
                f"{row.origin} has {column!r} {value}, which marks an answer to avoid, and SFT would learn it. Keep "
                "only the rows where it is true, or rename the column if it means something else."
            )


def check_no_preference(row: Row, section: str) -> None:
    """Refuse an SFT row that lacks its last answer because it is a preference pair."""
    if row.get(*CHOSEN_COLUMNS, *REJECTED_COLUMNS) is None:
        return
    column = row.find(*CHOSEN_COLUMNS, *REJECTED_COLUMNS)
    raise UserError(
        f"{row.origin} is a preference pair: its last answer is in {column!r}, not in the conversation. To learn the "
        f"better answer, set {section}.output_key={row.find(*CHOSEN_COLUMNS) or column}. To learn from both, run dpo."
    )


def _texts_in(value: Any, origin: str) -> Iterator[str]:
    """Yield every text and number inside a value, with single spaces. Skip keys such as `role` and `label`."""
    value = decode_if_json(value, origin)
    if isinstance(value, dict):
        value = [member for key, member in value.items() if key not in ("role", "from", "type", "label")]
    if isinstance(value, list):
        for member in value:
            yield from _texts_in(member, origin)
    elif not is_blank(value):
        text = as_text(value)
        if text:
            yield _single_spaced(text)


def _single_spaced(text: str) -> str:
    return " ".join(text.split())


def _normalised(column: str) -> str:
    """Return a column's name in lower case, with underscores for spaces and hyphens."""
    return re.sub(r"[\s-]+", "_", column.strip().lower())
