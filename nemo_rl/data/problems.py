"""Problems for RL: a tokenised prompt, and the columns that a reward may read."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nemo_rl.base import plain_json
from nemo_rl.data import extra_columns
from nemo_rl.data.chat import encode_prompt
from nemo_rl.data.messages import Conversation, Messages
from nemo_rl.data.prepare import Converted
from nemo_rl.data.rows import Row, as_text, is_blank, unwrapped
from nemo_rl.data.shapes import ANSWER_COLUMNS, CONVERSATION_COLUMNS, PROMPT_COLUMNS, ColumnKeys, RowPrompt, read_prompt
from nemo_rl.data.tokenizer import Encoder, check_vocabulary
from nemo_rl.errors import UserError

_PROMPTS = tuple(dict.fromkeys(("prompt", *CONVERSATION_COLUMNS, *PROMPT_COLUMNS)))
_NO_PROMPT = RowPrompt(Conversation([{"role": "user", "content": ""}]), [], False, "", [])


@dataclass(frozen=True)
class Problem:
    prompt: str | Messages
    tokens: NDArray[np.int32]
    answer: str | None
    row: Row
    conversation: Conversation | None = None  # the prompt, for an episode to add to


@dataclass(frozen=True)
class EpisodeRows:
    """How rows are read for episodes of several turns."""

    tools: list[dict[str, Any]] | None = None  # they replace a row's own
    may_lack_prompt: bool = False  # an environment's reset can give it
    for_agent: bool = False  # which makes its own prompts, so that a row may hold anything


@dataclass(frozen=True)
class ProblemConverter:
    """Implements `Converter`."""

    encoder: Encoder = field(repr=False)
    max_length: int
    vocabulary: int
    system_prompt: str | None = None
    needs_answer: bool = False
    has_own_reward: bool = False  # which may read any column
    episodes: EpisodeRows | None = None
    max_prompt: int | None = None

    def convert(self, row: Row, keys: ColumnKeys) -> Converted:
        if self.episodes and self.episodes.for_agent:
            return self._for_agent(row, keys)
        may_be_empty = bool(self.episodes and self.episodes.may_lack_prompt)
        if not (opening := read_prompt(row, keys, _PROMPTS) or (_NO_PROMPT if may_be_empty else None)):
            raise UserError(
                f"{row.origin} has no prompt: {row.listing}. "
                f"Set {keys.section}.input_key, or name the column one of {', '.join(_PROMPTS)}."
            )
        messages, answer = _without_answer(opening, _answer(row, keys))
        if not messages or not (
            may_be_empty or (messages[-1]["content"] if opening.text is None else opening.text).strip()
        ):
            raise UserError(f"{row.origin}: the prompt in {opening.columns!r} is empty. Fill or remove the row.")
        self._check_answer(row, keys, answer)
        conversation = replace(opening.conversation, messages=messages).with_system(self.system_prompt)
        if self.episodes:
            if messages[-1]["role"] == "assistant":
                raise UserError(
                    f"{row.origin}: the prompt ends with the beginning of an answer, which only a single turn can "
                    "continue. Remove that message."
                )
            conversation = replace(conversation, tools=self.episodes.tools or conversation.tools)
        extra_columns.check_no_media(row, extra_columns.unread(row, opening.read), conversation, self.has_own_reward)
        encoded = encode_prompt(self.encoder, conversation, row.origin, self.max_length)
        tokens = encoded.ids
        check_vocabulary(tokens, self.vocabulary, row.origin)
        if len(tokens) >= self.max_length:
            note = f"dropped, as the prompt fills policy.max_total_sequence_length={self.max_length}"
            return Converted(None, 0, [note])
        if len(tokens) > (self.max_prompt or self.max_length):
            return Converted(None, 0, [f"dropped, as the prompt is over data.max_input_seq_length={self.max_prompt}"])
        problem = Problem(opening.text or messages, np.array(tokens, np.int32), answer, row)
        if self.episodes:
            problem = replace(problem, tokens=problem.tokens[:0], conversation=conversation)
        return Converted(_encoded(problem), len(tokens), [*opening.notes, *encoded.notes])

    def _for_agent(self, row: Row, keys: ColumnKeys) -> Converted:
        """The prompt, if the row has one, is only for rewards and stored samples."""
        prompt: str | Messages = ""
        answer = _answer(row, keys)
        with suppress(*() if keys.input else [UserError]):
            if opening := read_prompt(row, keys, _PROMPTS):
                messages, answer = _without_answer(opening, answer)
                prompt = opening.text or messages
        self._check_answer(row, keys, answer)
        return Converted(_encoded(Problem(prompt, np.empty(0, np.int32), answer, row)), 0, [])

    def _check_answer(self, row: Row, keys: ColumnKeys, answer: str | None) -> None:
        if self.needs_answer and answer is None:
            raise UserError(
                f"{row.origin} has no answer for the math reward, as text or a number: {row.listing}. Name the "
                f"column one of {', '.join(ANSWER_COLUMNS)}, set {keys.section}.output_key, or set env.reward to "
                "a function of your own."
            )

    def assemble(self, converted: Iterable[Converted]) -> Iterator[Converted]:
        return iter(converted)

    def decode(self, record: bytes) -> Problem:
        prompt, tokens, answer, columns, origin, conversation = plain_json.loads(record)
        tokens, conversation = np.frombuffer(tokens, np.int32).copy(), conversation and Conversation(**conversation)
        return Problem(prompt, tokens, answer, Row(columns, origin), conversation)


def _encoded(problem: Problem) -> bytes:
    row, conversation = problem.row, problem.conversation and vars(problem.conversation)
    try:
        return plain_json.dumps(
            [problem.prompt, problem.tokens.tobytes(), problem.answer, row.columns, row.origin, conversation]
        )
    except TypeError as error:
        raise UserError(f"{row.origin} has a value that is no plain data ({error}). Remove its column.") from error


def _without_answer(opening: RowPrompt, answer: str | None) -> tuple[Messages, str | None]:
    """A whole conversation may end with the answer, which the model must not see."""
    *earlier, last = messages = opening.conversation.messages
    is_answered = opening.whole and last["role"] == "assistant"
    return (earlier, answer or last["content"].strip() or None) if is_answered else (messages, answer)


def _answer(row: Row, keys: ColumnKeys) -> str | None:
    """None for anything that is not one answer in words or digits."""
    column = row.choose(keys.output, ANSWER_COLUMNS, f"{keys.section}.output_key")
    answer: Any = row.columns[column] if column else None
    if isinstance(verl := unwrapped(row.get("reward_model"), row.origin), dict) and not keys.output:
        answer = verl.get("ground_truth", answer)
    if isinstance(answer, list) and len(answer) == 1:
        answer = answer[0].get("content") if isinstance(answer[0], dict) else answer[0]
    return None if is_blank(answer) else as_text(answer)
