"""Checks on the columns that a run does not read, which may show that a row would be misread."""

import re

from nemo_rl.data.messages import MEDIA, Conversation
from nemo_rl.data.rows import Row, is_blank, unwrapped
from nemo_rl.data.shapes import CHOSEN_COLUMNS, REJECTED_COLUMNS
from nemo_rl.errors import UserError

_PLACEHOLDER = re.compile(r"<\|?(image|video|audio)")
_VERDICTS = ("label", "kto_tag")
# They are read with any prompt or conversation.
_CONTEXT = ("system", "system_prompt", "tools", "history", "chat_template_kwargs")


def unread(row: Row, read: list[str]) -> list[str]:
    """The columns with a value that are neither in `read` nor part of every conversation."""
    others = [name for name in row.columns if name not in read and name.strip().lower() not in _CONTEXT]
    return [name for name in others if not is_blank(row.columns[name])]


def check_no_media(row: Row, others: list[str], conversation: Conversation, may_be_for_reward: bool = False) -> None:
    """Refuse a row with media. A user's reward may read such a column, if no message has a placeholder for it."""
    media = [name for name in others if MEDIA.fullmatch(name.strip().lower()) and unwrapped(row.columns[name], "")]
    if media and (not may_be_for_reward or any(_PLACEHOLDER.search(m["content"]) for m in conversation.messages)):
        raise UserError(
            f"{row.origin} has {media[0]!r}, but only text is trained on, so the model would learn to answer without "
            "it. Remove the row, or the column if the text stands alone."
        )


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
