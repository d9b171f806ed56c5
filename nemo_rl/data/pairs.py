"""The converter for preference pairs, which DPO and reward models train on.

A pair is an `Example` of two sequences: the chosen answer and then the rejected one, each after the prompt. A row may
give the answers as text, as messages, as whole conversations, as a ranking of two, or as token ids.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from nemo_rl.batch import Batch
from nemo_rl.chat.config import UnrenderedReasoning
from nemo_rl.chat.conversation import Encoded, encode_answers
from nemo_rl.chat.images import IMAGE_MARK, IMAGE_TAG
from nemo_rl.chat.messages import Conversation, Messages
from nemo_rl.chat.tokenizer import check_vocabulary
from nemo_rl.chat.turn_ends import common_prefix_length
from nemo_rl.chat.values import decode_if_json, is_blank
from nemo_rl.data import unread_columns
from nemo_rl.data.columns import (
    CHOSEN_COLUMNS,
    CONVERSATION_COLUMNS,
    PROMPT_COLUMNS,
    REJECTED_COLUMNS,
    SYSTEM_COLUMNS,
    ColumnKeys,
    RowPrompt,
    check_asks_something,
    has_roles,
    holds_messages,
    read_prompt,
    read_turns,
)
from nemo_rl.data.config import Overlong
from nemo_rl.data.converter import Converted, TokenizingConverter
from nemo_rl.data.examples import Example, read_integers, to_batch
from nemo_rl.data.images import check_no_images, column_images, with_images
from nemo_rl.data.rows import Row
from nemo_rl.data.supervised import as_converted
from nemo_rl.data.tool_calls import with_structured_calls
from nemo_rl.errors import UserError

# Notes for the printed summary of the data. Each is printed after the number of rows that it applies to.
SAME = "dropped, as the two answers are the same"
EMPTY = "dropped, as an answer is empty"
TIED = "dropped, as neither answer is preferred"
DIFFERENT_PROMPTS = "with two different prompts"

_PROMPT_COLUMNS = (*CONVERSATION_COLUMNS, *PROMPT_COLUMNS, "context")
_ANSWER_ID_COLUMNS = ("chosen_ids", "rejected_ids")
_ID_COLUMNS = ("prompt_ids", *_ANSWER_ID_COLUMNS)
_HELPSTEER_COLUMNS = ("response1", "response2", "overall_preference")


def pair_batch(pairs: Sequence[Example]) -> Batch:
    """Join pairs into a batch, in which each pair's chosen sequence comes before its rejected one.

    Each sequence has the columns `episode`, the index of its pair, and `sign`, which is 1 if chosen and -1 if rejected.
    """
    batch = replace(to_batch(pairs), per_target={})
    sequence_indices = torch.arange(2 * len(pairs))
    return batch.with_sequences(episode=sequence_indices // 2, sign=1 - 2 * (sequence_indices % 2))


@dataclass(frozen=True)
class _Answers:
    """Where a row's two answers are."""

    row: Row  # if the row gave a ranking, it is rewritten so that each answer has a column
    columns: tuple[str, str]  # the columns of `row` with the chosen and the rejected answer
    original_columns: list[str]  # the columns that the answers came from, before any rewriting
    is_tie: bool = False

    def blank_count(self) -> int:
        return sum(is_blank(self.row.columns[column]) for column in self.columns)


@dataclass(frozen=True)
class PairConverter(TokenizingConverter[Example]):
    """Converts each row to a pair. The targets are the tokens of the answers, unless `for_scores` is set."""

    overlong: Overlong = None
    system_prompt: str | None = None  # for conversations that have no system message
    chosen_key: str | None = None
    rejected_key: str | None = None
    for_scores: bool = False  # for a reward model: each sequence has one target, right after the token to score
    pad_id: int | None = None  # with `for_scores`, this token is stripped from the end before scoring
    unrendered_reasoning: UnrenderedReasoning = None

    def convert(self, row: Row, keys: ColumnKeys) -> Converted:
        if not (self.chosen_key or self.rejected_key) and _is_tokenised(row):
            check_no_images(row, keys, self.encoder, shape="token ids")
            return self._convert_ids(row)
        answers = self._find_answers(row)
        if answers.is_tie:
            return Converted.dropped(TIED)
        if answers.blank_count():
            return Converted.dropped(EMPTY)
        images, image_column = column_images(row, keys, self.encoder)
        found = _read_conversations(answers, keys, has_images=bool(images))
        if found is None:
            check_no_images(row, keys, self.encoder, shape="two plain texts")
            return self._convert_plain_texts(answers, keys)

        conversations, prompt = found
        columns = [*prompt.columns, *answers.original_columns]
        conversations = [with_images(conversation, images, row, self.encoder) for conversation in conversations]
        unread = unread_columns.find_unread(row, [*columns, image_column])
        unread_columns.check_no_media(row, unread, conversations[0], keys, self.encoder)
        conversations = [conversation.with_system(self.system_prompt) for conversation in conversations]
        check_asks_something(conversations[0], row)
        unread_columns.check_prompt_is_whole(row, unread, conversations[0], keys)
        if not keys.keep_tool_text:
            conversations = [with_structured_calls(conversation, row, self.encoder) for conversation in conversations]
        sides = [
            encode_answers(self.encoder, side, row.origin, limit=self.limit.tokens, reasoning=self.unrendered_reasoning)
            for side in conversations
        ]
        return self._make_pair(sides, row, [f"read as a pair from {', '.join(columns)}", *prompt.notes], unread)

    def decode(self, record: bytes) -> Example:
        return Example.from_bytes(record)

    @property
    def configured_columns(self) -> tuple[str | None, ...]:
        return self.chosen_key, self.rejected_key

    def _find_answers(self, row: Row) -> _Answers:
        chosen = row.choose(self.chosen_key, CHOSEN_COLUMNS, "data.chosen_key")
        rejected = row.choose(self.rejected_key, REJECTED_COLUMNS, "data.rejected_key")
        if chosen and rejected:
            answers = _Answers(row, (chosen, rejected), [chosen, rejected])
            # A table with rows of several shapes has blank columns for the other shapes.
            return answers if answers.blank_count() < 2 else _read_ranking(row) or answers
        ranking = _read_ranking(row)
        if ranking:
            return ranking
        raise UserError(
            f"{row.origin} is no preference pair: {row.describe_columns()}. Give prompt, chosen and rejected; chosen "
            "and rejected as whole conversations; or context and completions; or set data.chosen_key and "
            "data.rejected_key."
        )

    def _convert_ids(self, row: Row) -> Converted:
        if any(row.get(name) is None for name in _ANSWER_ID_COLUMNS):
            return Converted.dropped(EMPTY)
        if row.get("prompt_ids") is None and row.get(*_PROMPT_COLUMNS) is not None:
            raise UserError(
                f"{row.origin} has its answers as tokens, but {row.find(*_PROMPT_COLUMNS)!r} as text. Give prompt_ids."
            )
        columns = [str(row.find(name)) for name in _ID_COLUMNS if row.get(name) is not None]
        *prompts, chosen, rejected = (read_integers(row, column).tolist() for column in columns)
        prompt = prompts[0] if prompts else []
        self.check_no_placeholders(prompt + chosen + rejected, row)
        sides = [_with_targets_from(prompt + answer, len(prompt)) for answer in (chosen, rejected)]
        unread = unread_columns.find_unread(row, columns)
        return self._make_pair(sides, row, [f"read as tokens from {', '.join(columns)}"], unread)

    def _convert_plain_texts(self, answers: _Answers, keys: ColumnKeys) -> Converted:
        """Convert two texts that each begin with the prompt, in whatever form. No chat template is applied."""
        row = answers.row
        chosen, rejected = (read_turns(row, column, "assistant")[0]["content"] for column in answers.columns)
        unread = unread_columns.find_unread(row, answers.original_columns)
        no_prompt = f"{row.origin} has no prompt: {row.describe_columns()}. Set {keys.section}.input_key"
        if not chosen[: common_prefix_length(chosen, rejected)].strip():
            raise UserError(f"{no_prompt}.")
        if not keys.allow_unused_columns:
            unread_columns.check_no_media(row, unread, Conversation([]), keys, self.encoder)
            candidates = unread_columns.possible_prompts(row, unread)
            if candidates:
                raise UserError(
                    f"{no_prompt} if {candidates[0]!r} or another column is the prompt. If both answers begin with "
                    "it, set data.allow_unused_columns=true."
                )
        if self.system_prompt or keys.template or keys.system_key or row.get(*SYSTEM_COLUMNS):
            raise UserError(
                f"{row.origin} has two plain texts, which take no system message and no data.prompt_template. Give "
                "the prompt a column of its own."
            )

        eos = self.encoder.eos or ""
        chosen, rejected = self.encoder.escape_placeholders([chosen, rejected])
        chosen_ids = self.encoder.encode(chosen.removesuffix(eos) + eos, self.limit.tokens)
        rejected_ids = self.encoder.encode(rejected.removesuffix(eos) + eos, self.limit.tokens)
        # Each side keeps at least one target.
        prompt_length = min(common_prefix_length(chosen_ids, rejected_ids), len(chosen_ids) - 1, len(rejected_ids) - 1)
        sides = [_with_targets_from(ids, prompt_length) for ids in (chosen_ids, rejected_ids)]
        note = f"read as plain text from {', '.join(answers.original_columns)}, whose common opening is the prompt"
        return self._make_pair(sides, row, [note], unread)

    def _make_pair(self, sides: Sequence[Encoded], row: Row, notes: list[str], unread: list[str]) -> Converted:
        """Apply the length limit to the chosen and the rejected side, and drop a pair that would teach nothing."""
        limit = self.limit
        for side in sides:
            check_vocabulary(side.ids, self.vocabulary, row.origin, self.encoder.section)
        is_too_long = any(len(side.ids) > limit.tokens for side in sides)
        if is_too_long:
            if self.overlong in (None, "error"):
                return Converted.refused(limit.refusal("are longer than"))
            notes = [*notes, f"truncated to {limit.name}"]

        sequences = [Example.of(side.ids, side.weights, images=side.images).truncated(limit.tokens) for side in sides]
        has_empty_answer = not all(sequence.mask.any() for sequence in sequences)
        if self.for_scores and not has_empty_answer:
            sequences = [self._sequence_to_score(sequence) for sequence in sequences]
        are_same = np.array_equal(sequences[0].ids, sequences[1].ids) and sequences[0].images == sequences[1].images
        if is_too_long and (has_empty_answer or are_same or self.overlong == "drop"):
            return Converted.dropped(f"dropped, as longer than {limit.name}")
        if has_empty_answer or are_same:
            return Converted.dropped(EMPTY if has_empty_answer else SAME)

        longest = max(map(len, sequences))
        if self.for_scores:
            longest -= 1  # the placeholder target is no input of the model
        else:
            notes = [*notes, *dict.fromkeys(note for side in sides for note in side.notes)]
        return replace(as_converted(Example.joined(sequences)), length=longest, notes=notes, unread=unread)

    def _sequence_to_score(self, sequence: Example) -> Example:
        """End a sequence with a placeholder target, so that the model's output is taken at the token before it.

        That token is the last that is not padding, which is where transformers' classifiers take their score.
        """
        ids = sequence.ids.tolist()
        while len(ids) > 1 and ids[-1] == self.pad_id:
            ids.pop()
        return replace(Example.of([*ids, 0], [0.0] * len(ids) + [1.0]), images=sequence.images)


def _with_targets_from(ids: list[int], start: int) -> Encoded:
    """Make a sequence whose tokens from position `start` on are the targets."""
    return Encoded(ids, weights=[0.0] * start + [1.0] * (len(ids) - start), notes=[])


def _is_tokenised(row: Row) -> bool:
    """Whether to read a row as token ids. A row that also has its answers as text must have `prompt_ids` for that."""
    if row.get(*CHOSEN_COLUMNS, *REJECTED_COLUMNS) is None:
        return row.get(*_ANSWER_ID_COLUMNS) is not None
    return all(row.get(name) is not None for name in _ID_COLUMNS)


def _read_ranking(row: Row) -> _Answers | None:
    """Read NeMo RL's `completions`, or HelpSteer's two responses. In both, the lower rank is preferred."""
    completions_column = row.find("completions")
    helpsteer_columns = list(filter(None, map(row.find, _HELPSTEER_COLUMNS)))
    if completions_column:
        columns = [completions_column]
        completions = _read_completions(row, completions_column)
        first, second = (completion["completion"] for completion in completions)
        given_ranks = [completion.get("rank") for completion in completions]
    elif len(helpsteer_columns) == len(_HELPSTEER_COLUMNS):
        columns = helpsteer_columns
        first, second, preference = (row.columns[column] for column in columns)
        given_ranks = [preference, 0]  # a negative preference is for the first response
    else:
        return None

    try:
        first_rank, second_rank = map(float, given_ranks)
    except (TypeError, ValueError, OverflowError):
        first_rank = second_rank = math.nan
    if math.isnan(first_rank) or math.isnan(second_rank):
        raise UserError(f"{row.origin}: {columns[-1]!r} must rank the two answers with numbers.")
    chosen, rejected = (first, second) if first_rank < second_rank else (second, first)
    rewritten = replace(row, columns=row.columns | {"chosen": chosen, "rejected": rejected})
    return _Answers(rewritten, ("chosen", "rejected"), columns, is_tie=first_rank == second_rank)


def _read_completions(row: Row, column: str) -> list[Any]:
    entries = decode_if_json(row.columns[column], row.origin)
    if not isinstance(entries, list) or not all(isinstance(entry, dict) and "completion" in entry for entry in entries):
        raise UserError(f'{row.origin}: {column!r} must be a list of {{"rank": ..., "completion": ...}}.')
    if len(entries) != 2:
        raise UserError(f"{row.origin} has {len(entries)} completions. Give a row for each pair.")
    return entries


def _read_conversations(
    answers: _Answers, keys: ColumnKeys, has_images: bool
) -> tuple[list[Conversation], RowPrompt] | None:
    """Return the chosen and the rejected conversation, each with the prompt as its `context`, and that prompt.

    Returns None for two plain texts with no prompt column.
    """
    row = answers.row
    replies = [read_turns(row, column, "assistant") for column in answers.columns]
    if any(reply[0]["role"] in ("system", "developer", "user") for reply in replies):
        return _read_whole_conversations(answers, keys, replies)

    prompt = read_prompt(row, keys, _PROMPT_COLUMNS)
    if prompt is None:
        if any(holds_messages(row, column) for column in answers.columns):
            raise UserError(f"{row.origin} has no prompt: {row.describe_columns()}. Set {keys.section}.input_key.")
        return None
    if prompt.text is not None and not prompt.text.strip() and not has_images:
        raise UserError(f"{row.origin}: the prompt in {prompt.column_names!r} is empty. Fill or remove the row.")
    if prompt.ends_with_reply:  # the conversation repeats one of the answers, so prefer a column of the prompt alone
        prompt = read_prompt(row, keys, PROMPT_COLUMNS) or prompt
    messages = prompt.conversation.messages
    conversations = [
        replace(prompt.conversation, messages=messages + reply, context=len(messages)) for reply in replies
    ]
    return conversations, prompt


def _read_whole_conversations(
    answers: _Answers, keys: ColumnKeys, replies: list[Messages]
) -> tuple[list[Conversation], RowPrompt]:
    """Read answers that each begin with the prompt. A prompt column, if the row has one, must only repeat it."""
    row = answers.row
    chosen, rejected = (read_prompt(row, replace(keys, input_key=column), usual=()) for column in answers.columns)
    assert chosen is not None and rejected is not None
    if any(reply[0]["role"] == "assistant" for reply in replies):
        raise UserError(f"{row.origin}: one answer is a whole conversation, and the other is not. Give both alike.")
    conversations = [chosen.conversation, rejected.conversation]

    prompt = read_prompt(row, keys, _comparable_prompt_columns(row))
    for column, conversation in zip(answers.columns, conversations, strict=True):
        if prompt and not _begins_with(conversation, prompt):
            raise UserError(
                f"{row.origin}: {column!r} is a whole conversation that does not begin with {prompt.column_names!r}. "
                "Give the answers alone, or remove the prompt."
            )

    context = common_prefix_length(chosen.conversation.messages[:-1], rejected.conversation.messages[:-1])
    shares_a_question = any(message["role"] == "user" for message in chosen.conversation.messages[:context])
    prompt_columns = prompt.columns if prompt else []
    template_columns = chosen.columns[1:]  # the first column is the answer's
    shared_prompt = replace(
        chosen, columns=prompt_columns + template_columns, notes=[] if shares_a_question else [DIFFERENT_PROMPTS]
    )
    return [replace(conversation, context=context) for conversation in conversations], shared_prompt


def _comparable_prompt_columns(row: Row) -> tuple[str, ...]:
    """List the prompt columns that whole conversations can be checked against: those with messages or plain text."""

    def is_comparable(name: str) -> bool:
        column = row.find(name)
        if column is None:
            return False
        if has_roles(row, column):
            return holds_messages(row, column)
        return name not in CONVERSATION_COLUMNS and isinstance(row.columns[column], str)

    return tuple(filter(is_comparable, _PROMPT_COLUMNS))


def _begins_with(conversation: Conversation, prompt: RowPrompt) -> bool:
    """Whether a conversation agrees with the row's prompt column.

    A prompt given as messages must be the start of the conversation. A prompt given as text must contain, or be part
    of, one of the user's messages, as either may have a template around the question.
    """
    if prompt.text is None:
        messages = prompt.conversation.messages
        if prompt.ends_with_reply:
            messages = messages[:-1]
        return messages == conversation.messages[: len(messages)]
    text = _without_image_places(prompt.text)
    questions = [_without_image_places(turn["content"]) for turn in conversation.messages if turn["role"] == "user"]
    return any(text in question or question in text for question in questions)


def _without_image_places(text: str) -> str:
    return text.replace(IMAGE_MARK, "").replace(IMAGE_TAG, "").strip()
