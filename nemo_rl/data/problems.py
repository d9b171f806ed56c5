"""Problems for RL: a tokenised prompt, and the columns that a reward may read."""

import pickle
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nemo_rl.data import extra_columns
from nemo_rl.data.chat import encode_prompt
from nemo_rl.data.messages import Messages
from nemo_rl.data.prepare import Converted
from nemo_rl.data.rows import Row, as_text, is_blank, unwrapped
from nemo_rl.data.shapes import ANSWER_COLUMNS, CONVERSATION_COLUMNS, PROMPT_COLUMNS, ColumnKeys, read_prompt
from nemo_rl.data.tokenizer import Encoder, check_vocabulary
from nemo_rl.errors import UserError

_PROMPTS = tuple(dict.fromkeys(("prompt", *CONVERSATION_COLUMNS, *PROMPT_COLUMNS)))


@dataclass(frozen=True)
class Problem:
    prompt: str | Messages
    tokens: NDArray[np.int32]
    answer: str | None
    row: Row


@dataclass(frozen=True)
class ProblemConverter:
    """Implements `Converter`."""

    encoder: Encoder = field(repr=False)
    max_length: int
    vocabulary: int
    system_prompt: str | None = None
    needs_answer: bool = False
    has_own_reward: bool = False  # which may read any column

    def convert(self, row: Row, keys: ColumnKeys) -> Converted:
        if not (opening := read_prompt(row, keys, _PROMPTS)):
            raise UserError(
                f"{row.origin} has no prompt: {row.listing}. "
                f"Set {keys.section}.input_key, or name the column one of {', '.join(_PROMPTS)}."
            )
        messages, answer = opening.conversation.messages, _answer(row, keys)
        if opening.whole and messages[-1]["role"] == "assistant":  # the model must not see it
            messages, answer = messages[:-1], answer or messages[-1]["content"].strip() or None
        if not messages or not (messages[-1]["content"] if opening.text is None else opening.text).strip():
            raise UserError(f"{row.origin}: the prompt in {opening.columns!r} is empty. Fill or remove the row.")
        if self.needs_answer and answer is None:
            raise UserError(
                f"{row.origin} has no answer for the math reward, as text or a number: {row.listing}. Name the "
                f"column one of {', '.join(ANSWER_COLUMNS)}, set {keys.section}.output_key, or set env.reward to "
                "a function of your own."
            )
        conversation = replace(opening.conversation, messages=messages).with_system(self.system_prompt)
        extra_columns.check_no_media(row, extra_columns.unread(row, opening.read), conversation, self.has_own_reward)
        encoded = encode_prompt(self.encoder, conversation, row.origin, self.max_length)
        tokens = encoded.ids
        check_vocabulary(tokens, self.vocabulary, row.origin)
        if len(tokens) >= self.max_length:
            note = f"dropped, as the prompt fills policy.max_total_sequence_length={self.max_length}"
            return Converted(None, 0, [note])
        problem = Problem(opening.text or messages, np.array(tokens, np.int32), answer, Row(row.columns, row.origin))
        return Converted(pickle.dumps(problem), len(tokens), [*opening.notes, *encoded.notes])

    def assemble(self, converted: Iterable[Converted]) -> Iterator[Converted]:
        return iter(converted)

    def decode(self, record: bytes) -> Problem:
        return pickle.loads(record)


def _answer(row: Row, keys: ColumnKeys) -> str | None:
    """None for anything that is not one answer in words or digits."""
    column = row.choose(keys.output, ANSWER_COLUMNS, f"{keys.section}.output_key")
    answer: Any = row.columns[column] if column else None
    if isinstance(verl := unwrapped(row.get("reward_model"), row.origin), dict) and not keys.output:
        answer = verl.get("ground_truth", answer)
    if isinstance(answer, list) and len(answer) == 1:
        answer = answer[0].get("content") if isinstance(answer[0], dict) else answer[0]
    return None if is_blank(answer) else as_text(answer)
