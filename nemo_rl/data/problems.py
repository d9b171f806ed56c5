"""Problems for RL: a tokenised prompt, and the columns that a reward may read."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from nemo_rl.base import plain_json
from nemo_rl.chat.conversation import encode_prompt
from nemo_rl.chat.messages import Conversation, Messages, check_not_printed_messages
from nemo_rl.chat.tokenizer import Encoder, check_vocabulary
from nemo_rl.data import extra_columns
from nemo_rl.data.config import Overlong
from nemo_rl.data.gold_answers import checked_gold, gold_text
from nemo_rl.data.length import LengthLimit
from nemo_rl.data.prepare import Converted
from nemo_rl.data.rows import Row, unwrapped
from nemo_rl.data.shapes import ANSWER_COLUMNS, CONVERSATION_COLUMNS, PROMPT_COLUMNS, ColumnKeys, RowPrompt, read_prompt
from nemo_rl.data.tool_text import with_structured_calls
from nemo_rl.errors import UserError

_PROMPTS = tuple(dict.fromkeys(("prompt", *CONVERSATION_COLUMNS, *PROMPT_COLUMNS)))
_NO_PROMPT = RowPrompt(Conversation([{"role": "user", "content": ""}]), [], False, "")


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
    code_reads_rows: bool = False  # an environment or a simulated user may make the task from any column


@dataclass(frozen=True)
class ProblemConverter:
    """Implements `Converter`."""

    reads_usual_columns: ClassVar[bool] = True

    encoder: Encoder = field(repr=False)
    limit: LengthLimit
    vocabulary: int
    system_prompt: str | None = None
    needs_answer: bool = False
    has_own_reward: bool = False  # which may read any column
    episodes: EpisodeRows | None = None
    max_prompt: int | None = None
    overlong: Overlong = None
    least_room: int = 1  # tokens that a prompt must leave for its completion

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
        answer, answer_notes = self._checked_answer(row, keys, answer)
        conversation = replace(opening.conversation, messages=messages).with_system(self.system_prompt)
        unread = self._checked_unread_columns(row, keys, opening.read, conversation)
        if not keys.keep_tool_text:
            conversation = with_structured_calls(conversation, row, self.encoder)
        if self.episodes:
            if messages[-1]["role"] == "assistant":
                raise UserError(
                    f"{row.origin}: the prompt ends with the beginning of an answer, which only a single turn can "
                    "continue. Remove that message."
                )
            conversation = replace(conversation, tools=self.episodes.tools or conversation.tools)
        encoded = encode_prompt(self.encoder, conversation, row.origin, self.limit.tokens)
        tokens = encoded.ids
        check_vocabulary(tokens, self.vocabulary, row.origin, self.encoder.section)
        if unfit := self._unfit(len(tokens)):
            return unfit
        problem = Problem(opening.text or messages, np.array(tokens, np.int32), answer, row)
        if self.episodes:
            problem = replace(problem, tokens=problem.tokens[:0], conversation=conversation)
        # Rows with one prompt are one problem to the model, unless the user's code makes the task from the row.
        identity = np.array(tokens, np.int32).tobytes()
        if self.episodes and self.episodes.code_reads_rows:
            identity = _all_columns(row)
        return Converted(
            _encoded(problem), len(tokens), [*encoded.notes, *answer_notes], unread=unread, identity=identity
        )

    def _checked_unread_columns(
        self, row: Row, keys: ColumnKeys, read: list[str], conversation: Conversation
    ) -> list[str]:
        """Refuse columns that belong to the prompt. Return the columns that have no effect, as far as is known."""
        answer_column = row.choose(keys.output, ANSWER_COLUMNS, f"{keys.section}.output_key")
        verl_column = None if keys.output else row.find("reward_model")
        unread = extra_columns.unread(row, [*read, *filter(None, [answer_column, verl_column])])
        extra_columns.check_no_media(row, unread, conversation, keys, self.has_own_reward)
        if not (self.episodes and self.episodes.code_reads_rows):
            extra_columns.check_prompt_is_whole(row, unread, conversation, keys)
        return [] if self.has_own_reward else unread

    def _unfit(self, length: int) -> Converted | None:
        """What becomes of a prompt of so many tokens, if it is too long. `truncate` cuts its completion, never it."""
        least_room = 1 if self.overlong == "truncate" else self.least_room
        if self.max_prompt and length > self.max_prompt:
            limit = LengthLimit.stated(self.max_prompt, "data.max_input_seq_length")
            refusal, note = limit.refusal("have a prompt over", truncation=None), f"is over {limit.name}"
        elif self.limit.tokens - length < least_room:
            cause = f"have a prompt that leaves its completion fewer than {least_room:,} tokens of"
            refusal = self.limit.refusal(cause, truncation="keep those that leave any room")
            note = f"leaves too little of {self.limit.name}"
        else:
            return None
        if self.overlong in (None, "error"):
            return Converted(None, 0, too_long=refusal)
        return Converted(None, 0, [f"dropped, as the prompt {note}"])

    def _for_agent(self, row: Row, keys: ColumnKeys) -> Converted:
        """The prompt, if the row has one, is only for rewards and stored samples."""
        prompt: str | Messages = ""
        answer = _answer(row, keys)
        with suppress(*() if keys.input else [UserError]):
            if opening := read_prompt(row, keys, _PROMPTS):
                messages, answer = _without_answer(opening, answer)
                prompt = opening.text or messages
        answer, answer_notes = self._checked_answer(row, keys, answer)
        problem = Problem(prompt, np.empty(0, np.int32), answer, row)
        return Converted(_encoded(problem), 0, answer_notes, identity=_all_columns(row))

    def _checked_answer(self, row: Row, keys: ColumnKeys, answer: str | None) -> tuple[str | None, list[str]]:
        """The gold answer as the math reward reads it, with notes. A reward of the user's may take any value."""
        if self.needs_answer and answer is None:
            raise UserError(
                f"{row.origin} has no answer for the math reward, as text, a number or a list: {row.listing}. "
                f"Name the column one of {', '.join(ANSWER_COLUMNS)}, set {keys.section}.output_key, or set "
                "env.reward to a function of your own."
            )
        if answer and self.needs_answer and not row.may_be_suspect:
            return checked_gold(answer, row)
        return answer, []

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


def _all_columns(row: Row) -> bytes:
    return json.dumps(sorted(row.columns.items()), default=str).encode()


def _without_answer(opening: RowPrompt, answer: str | None) -> tuple[Messages, str | None]:
    """A whole conversation may end with the answer, which the model must not see."""
    *earlier, last = messages = opening.conversation.messages
    is_answered = opening.whole and last["role"] == "assistant"
    return (earlier, answer or last["content"].strip() or None) if is_answered else (messages, answer)


def _answer(row: Row, keys: ColumnKeys) -> str | None:
    """None for anything that is neither an answer in words or digits, nor a list of them."""
    column = row.choose(keys.output, ANSWER_COLUMNS, f"{keys.section}.output_key")
    answer: Any = row.columns[column] if column else None
    if column and isinstance(answer, str):
        check_not_printed_messages(answer, row, column)
    if isinstance(verl := unwrapped(row.get("reward_model"), row.origin), dict) and not keys.output:
        answer = verl.get("ground_truth", answer)
    if row.may_be_suspect and isinstance(answer, list) and len(answer) == 1 and isinstance(answer[0], str):
        answer = answer[0]  # as written, and not decoded
    return gold_text(answer)
