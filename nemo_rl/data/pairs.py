"""Preference pairs as tokens. A pair is an `Example` of two sequences, the chosen and then the rejected."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np
import torch

from nemo_rl.batch import Batch
from nemo_rl.chat.config import UnrenderedReasoning
from nemo_rl.chat.conversation import Encoded, encode_answers
from nemo_rl.chat.messages import Conversation, check_asks_something, read_turns
from nemo_rl.chat.tokenizer import Encoder, check_vocabulary
from nemo_rl.chat.turn_ends import common_length
from nemo_rl.data import extra_columns
from nemo_rl.data.config import Overlong
from nemo_rl.data.examples import Example, to_batch
from nemo_rl.data.length import LengthLimit
from nemo_rl.data.pair_shapes import PROMPTS, SHAPES, Sides, ranked_sides, read_conversations
from nemo_rl.data.prepare import Converted
from nemo_rl.data.pretokenised import read_integers
from nemo_rl.data.rows import Row, is_blank
from nemo_rl.data.shapes import CHOSEN_COLUMNS, REJECTED_COLUMNS, ColumnKeys
from nemo_rl.data.tool_text import with_structured_calls
from nemo_rl.errors import UserError

SAME, EMPTY = "dropped, as the two answers are the same", "dropped, as an answer is empty"
TIED = "dropped, as neither answer is preferred"
_IDS = ("prompt_ids", "chosen_ids", "rejected_ids")


@dataclass(frozen=True)
class PairConverter:
    """Implements `Converter`. The targets are an answer's tokens, or `for_scores` one after the token to score."""

    reads_usual_columns: ClassVar[bool] = True

    encoder: Encoder = field(repr=False)
    limit: LengthLimit
    vocabulary: int
    overlong: Overlong = None
    system_prompt: str | None = None
    chosen_key: str | None = None
    rejected_key: str | None = None
    for_scores: bool = False
    pad_id: int | None = None  # which is never scored
    unrendered_reasoning: UnrenderedReasoning = None

    def convert(self, row: Row, keys: ColumnKeys) -> Converted:
        if not (self.chosen_key or self.rejected_key) and _is_tokenised(row):
            return self._of_ids(row)
        if (sides := self._sides(row)).is_tie:
            return Converted(None, 0, [TIED])
        if any(is_blank(sides.row.columns[column]) for column in (sides.chosen, sides.rejected)):
            return Converted(None, 0, [EMPTY])
        if not (found := read_conversations(sides, keys)):
            return self._of_texts(sides, keys)
        conversations, prompt = found
        unread = extra_columns.unread(row, [*prompt.read, *sides.read])
        extra_columns.check_no_media(row, unread, conversations[0], keys)
        conversations = [conversation.with_system(self.system_prompt) for conversation in conversations]
        check_asks_something(conversations[0], row)
        extra_columns.check_prompt_is_whole(row, unread, conversations[0], keys)
        if not keys.keep_tool_text:
            conversations = [with_structured_calls(conversation, row, self.encoder) for conversation in conversations]
        both = [
            encode_answers(self.encoder, side, row.origin, limit=self.limit.tokens, reasoning=self.unrendered_reasoning)
            for side in conversations
        ]
        note = f"read as a pair from {', '.join([*prompt.read, *sides.read])}"
        return self._fitted(both, row, [note, *prompt.notes], unread)

    def assemble(self, converted: Iterable[Converted]) -> Iterator[Converted]:
        return iter(converted)

    def decode(self, record: bytes) -> Example:
        return Example.from_bytes(record)

    def _sides(self, row: Row) -> Sides:
        chosen = row.choose(self.chosen_key, CHOSEN_COLUMNS, "data.chosen_key")
        rejected = row.choose(self.rejected_key, REJECTED_COLUMNS, "data.rejected_key")
        named = Sides(row, chosen, rejected, [chosen, rejected]) if chosen and rejected else None
        if named and not all(is_blank(row.columns[column]) for column in named.read):
            return named
        if sides := ranked_sides(row) or named:  # a table of several shapes has blank columns of the others
            return sides
        raise UserError(
            f"{row.origin} is no preference pair: {row.listing}. Give {SHAPES}; or set data.chosen_key and "
            "data.rejected_key."
        )

    def _of_ids(self, row: Row) -> Converted:
        read = [str(row.find(name)) for name in _IDS if row.get(name) is not None]
        if any(row.get(name) is None for name in _IDS[1:]):
            return Converted(None, 0, [EMPTY])
        if len(read) == 2 and (prompt_column := row.find(*PROMPTS)) and row.get(*PROMPTS) is not None:
            raise UserError(f"{row.origin} has its answers as tokens, but {prompt_column!r} as text. Give prompt_ids.")
        *prompt, chosen, rejected = (read_integers(row, column).tolist() for column in read)
        opening = prompt[0] if prompt else []
        both = [Encoded(opening + own, [0.0] * len(opening) + [1.0] * len(own), []) for own in (chosen, rejected)]
        return self._fitted(both, row, [f"read as tokens from {', '.join(read)}"], extra_columns.unread(row, read))

    def _of_texts(self, sides: Sides, keys: ColumnKeys) -> Converted:
        """Each text has the prompt in it, in whatever form, so no template is applied."""
        row, eos = sides.row, self.encoder.eos or ""
        texts = [read_turns(row, column, "assistant")[0]["content"] for column in (sides.chosen, sides.rejected)]
        unread, opening = extra_columns.unread(row, sides.read), texts[0][: common_length(*texts)]
        no_prompt = f"{row.origin} has no prompt: {row.listing}. Set {keys.section}.input_key"
        if not opening.strip():
            raise UserError(f"{no_prompt}.")
        if not keys.allow_unused_columns:
            extra_columns.check_no_media(row, unread, Conversation([]), keys)
            if candidates := extra_columns.could_be_prompts(row, unread):
                raise UserError(
                    f"{no_prompt} if {candidates[0]!r} or another column is the prompt. If both answers begin with "
                    "it, set data.allow_unused_columns=true."
                )
        if self.system_prompt or keys.template or keys.system or row.get("system", "system_prompt"):
            raise UserError(
                f"{row.origin} has two plain texts, which take no system message and no data.prompt_template. Give "
                "the prompt a column of its own."
            )
        ids = [self.encoder.encode(text.removesuffix(eos) + eos, self.limit.tokens) for text in texts]
        shared = min(common_length(*ids), *(len(own) - 1 for own in ids))
        both = [Encoded(own, [0.0] * shared + [1.0] * (len(own) - shared), []) for own in ids]
        note = f"read as plain text from {', '.join(sides.read)}, whose common opening is the prompt"
        return self._fitted(both, row, [note], unread)

    def _fitted(self, both: Sequence[Encoded], row: Row, notes: list[str], unread: list[str]) -> Converted:
        limit = self.limit.name
        for side in both:
            check_vocabulary(side.ids, self.vocabulary, row.origin, self.encoder.section)
        if is_long := max(len(side.ids) for side in both) > self.limit.tokens:
            if self.overlong in (None, "error"):
                return Converted(None, 0, too_long=self.limit.refusal("are longer than"))
            notes = [*notes, f"truncated to {limit}"]
        sequences = [Example.of(side.ids[: self.limit.tokens], side.weights[: self.limit.tokens]) for side in both]
        is_empty = not all(own.mask.any() for own in sequences)
        if self.for_scores and not is_empty:
            sequences = [self._scored(own.ids.tolist()) for own in sequences]
        is_same = np.array_equal(sequences[0].ids, sequences[1].ids)
        if is_long and (is_empty or is_same or self.overlong == "drop"):
            return Converted(None, 0, [f"dropped, as longer than {limit}"])
        if is_empty or is_same:
            return Converted(None, 0, [EMPTY if is_empty else SAME])
        notes = [*notes, *dict.fromkeys(note for side in both for note in side.notes if not self.for_scores)]
        longest = max(map(len, sequences)) - self.for_scores
        return Converted(Example.joined(sequences).tokens.tobytes(), longest, notes, unread=unread)

    def _scored(self, ids: list[int]) -> Example:
        """Up to the token at which transformers' classifiers score: the last that is not padding."""
        while len(ids) > 1 and ids[-1] == self.pad_id:
            ids.pop()
        return Example.of([*ids, 0], [0.0] * len(ids) + [1.0])


def _is_tokenised(row: Row) -> bool:
    """A row that has its answers as text too is read as tokens only if it has all three."""
    if row.get(*CHOSEN_COLUMNS, *REJECTED_COLUMNS) is None:
        return row.get(*_IDS[1:]) is not None
    return all(row.get(name) is not None for name in _IDS)


def pair_batch(pairs: Sequence[Example]) -> Batch:
    """With the columns that `PairLoss` reads, and a `weight` that makes its sum the mean over the pairs."""
    batch, numbers = replace(to_batch(pairs), per_target={}), torch.arange(2 * len(pairs))
    return batch.with_sequences(episode=numbers // 2, sign=1 - 2 * (numbers % 2))
