"""Recognising a preference pair in a row, as two conversations."""

from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from nemo_rl.chat.messages import Conversation, has_roles, holds_messages, read_turns
from nemo_rl.data.rows import Row, unwrapped
from nemo_rl.data.shapes import CONVERSATION_COLUMNS, PROMPT_COLUMNS, ColumnKeys, RowPrompt, read_prompt
from nemo_rl.errors import UserError

PROMPTS = (*CONVERSATION_COLUMNS, *PROMPT_COLUMNS, "context")
SHAPES = "prompt, chosen and rejected; chosen and rejected as whole conversations; or context and completions"


@dataclass(frozen=True)
class Sides:
    """The columns of the two answers, in a row that may have been rewritten to have them."""

    row: Row
    chosen: str
    rejected: str
    read: list[str]  # of the row as it was given
    is_tie: bool = False


def ranked_sides(row: Row) -> Sides | None:
    """NeMo RL's `completions`, or HelpSteer's two responses. In both, the lower number is preferred."""
    ranked: list[tuple[Any, Any]]
    if column := row.find("completions"):
        entries, read = unwrapped(row.columns[column], row.origin), [column]
        if not isinstance(entries, list) or not all(isinstance(own, dict) and "completion" in own for own in entries):
            raise UserError(f'{row.origin}: {column!r} must be a list of {{"rank": ..., "completion": ...}}.')
        if len(entries) != 2:
            raise UserError(f"{row.origin} has {len(entries)} completions. Give a row for each pair.")
        ranked = [(own.get("rank"), own["completion"]) for own in entries]
    elif len(read := list(filter(None, map(row.find, ("response1", "response2", "overall_preference"))))) == 3:
        ranked = [(row.columns[read[2]], row.columns[read[0]]), (0, row.columns[read[1]])]
    else:
        return None
    try:
        ranks = [float(rank) for rank, _ in ranked]
    except (TypeError, ValueError, OverflowError):
        ranks = [float("nan")]
    if any(rank != rank for rank in ranks):
        raise UserError(f"{row.origin}: {read[-1]!r} must rank the two answers with numbers.")
    (_, chosen), (_, rejected) = ranked if ranks[0] < ranks[1] else ranked[::-1]
    rewritten = replace(row, columns=row.columns | {"chosen": chosen, "rejected": rejected})
    return Sides(rewritten, "chosen", "rejected", read, is_tie=ranks[0] == ranks[1])


def read_conversations(sides: Sides, keys: ColumnKeys) -> tuple[list[Conversation], RowPrompt] | None:
    """Both conversations, each with the prompt as its `context`. None for two texts with no prompt."""
    row, columns = sides.row, (sides.chosen, sides.rejected)
    answers = [read_turns(row, column, "assistant") for column in columns]
    if not any(turns[0]["role"] in ("system", "developer", "user") for turns in answers):
        prompt = read_prompt(row, keys, PROMPTS)
        if prompt is None and any(holds_messages(row, own) for own in columns):
            raise UserError(f"{row.origin} has no prompt: {row.listing}. Set {keys.section}.input_key.")
        if prompt is None:
            return None
        if prompt.text is not None and not prompt.text.strip():
            raise UserError(f"{row.origin}: the prompt in {prompt.columns!r} is empty. Fill or remove the row.")
        if prompt.whole and prompt.conversation.messages[-1]["role"] == "assistant":  # it repeats an answer
            prompt = read_prompt(row, keys, PROMPT_COLUMNS) or prompt
        opening = prompt.conversation
        context = len(opening.messages)
        return [replace(opening, messages=opening.messages + turns, context=context) for turns in answers], prompt

    # Whole conversations, which a column of the prompt only repeats.
    wholes = [own for column in columns if (own := read_prompt(row, replace(keys, input=column), ()))]
    if any(turns[0]["role"] == "assistant" for turns in answers):
        raise UserError(f"{row.origin}: one answer is a whole conversation, and the other is not. Give both alike.")
    both = [whole.conversation for whole in wholes]
    prompt = read_prompt(row, keys, _comparable_prompts(row))
    for column, conversation in zip(columns, both, strict=True):
        if prompt and not _begins_with(conversation, prompt):
            raise UserError(
                f"{row.origin}: {column!r} is a whole conversation that does not begin with {prompt.columns!r}. Give "
                "the answers alone, or remove the prompt."
            )
    turns = zip(both[0].messages[:-1], both[1].messages[:-1], strict=False)
    context = len(list(takewhile(lambda pair: pair[0] == pair[1], turns)))
    notes = ["with two different prompts"] * all(own["role"] != "user" for own in both[0].messages[:context])
    found = replace(wholes[0], read=[*(prompt.read if prompt else []), *wholes[0].read[1:]], notes=notes)
    return [replace(own, context=context) for own in both], found


def _comparable_prompts(row: Row) -> tuple[str, ...]:
    """The columns that whole conversations can be checked against: messages, or a prompt's text."""

    def is_comparable(name: str) -> bool:
        column = row.find(name)
        if column is None:
            return False
        if has_roles(row, column):
            return holds_messages(row, column)
        return name not in CONVERSATION_COLUMNS and isinstance(row.columns[column], str)

    return tuple(filter(is_comparable, PROMPTS))


def _begins_with(conversation: Conversation, prompt: RowPrompt) -> bool:
    """A column of text may be any of the questions, or have a template around them."""
    if prompt.text is None:
        asked = prompt.conversation.messages
        asked = asked[:-1] if prompt.whole and asked[-1]["role"] == "assistant" else asked
        return asked == conversation.messages[: len(asked)]
    questions, text = (
        [own["content"].strip() for own in conversation.messages if own["role"] == "user"],
        prompt.text.strip(),
    )
    return any(text in own or own in text for own in questions)
