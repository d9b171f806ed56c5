"""The converter for RL and evaluation. A row becomes a `Problem`: a prompt, and what a reward may read."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nemo_rl.base import plain_json
from nemo_rl.base.image import Images
from nemo_rl.chat.conversation import encode_prompt
from nemo_rl.chat.image_views import replace_images
from nemo_rl.chat.messages import Conversation, Messages, Tools
from nemo_rl.chat.tokenizer import check_vocabulary
from nemo_rl.chat.values import decode_if_json
from nemo_rl.data import unread_columns
from nemo_rl.data.columns import (
    ANSWER_COLUMNS,
    CONVERSATION_COLUMNS,
    PROMPT_COLUMNS,
    ColumnKeys,
    RowPrompt,
    check_not_printed_messages,
    read_prompt,
)
from nemo_rl.data.config import Overlong
from nemo_rl.data.converter import Converted, LengthLimit, TokenizingConverter, json_record
from nemo_rl.data.gold_answers import checked_gold, gold_text
from nemo_rl.data.images import column_images, with_images
from nemo_rl.data.rows import Row
from nemo_rl.data.seeds import reset_arguments
from nemo_rl.data.tool_calls import with_structured_calls
from nemo_rl.errors import UserError

# Where a row's prompt may be, in order of preference.
_PROMPT_COLUMNS = tuple(dict.fromkeys(("prompt", *CONVERSATION_COLUMNS, *PROMPT_COLUMNS)))
_EMPTY_PROMPT = RowPrompt(
    Conversation([{"role": "user", "content": ""}]), columns=[], is_whole_conversation=False, text=""
)
_VERL_COLUMN = "reward_model"  # verl's data sets have the answer there, under `ground_truth`


@dataclass(frozen=True)
class Problem:
    """One prompt to sample from."""

    prompt: str | Messages  # as the row gives it, for rewards and stored samples
    tokens: NDArray[np.int32]  # the rendered prompt. Empty for a multi-turn episode, which renders its prompts itself
    answer: str | None  # the gold answer, if the row has one
    row: Row
    conversation: Conversation | None = None  # the prompt as messages, which a multi-turn episode extends
    dataset: str | None = None  # the name of its data set, if that has one
    section: str = "data.train"  # where the config has its data set, whose reward and limits apply to it
    images: Images = ()  # those of `tokens`


@dataclass(frozen=True)
class EpisodeRows:
    """How rows are read for episodes of several turns."""

    tools: Tools | None = None  # if set, these replace a row's tools
    may_lack_prompt: bool = False  # an environment's reset can give the prompt
    for_agent: bool = False  # an agent makes its prompts itself, so a row may hold anything
    code_reads_rows: bool = False  # an environment or a simulated user may make the task from any column
    for_game: bool = False  # env.gym takes a row's `seed` and `options`


@dataclass(frozen=True)
class ProblemConverter(TokenizingConverter[Problem]):
    """Converts each row to a `Problem`."""

    system_prompt: str | None = None  # for prompts that have no system message
    needs_answer: bool = False  # the math reward is in use, so each row must have a gold answer that it can read
    # Given a row's origin, columns and answer, it raises UserError if a built-in reward could not score the row.
    check_row: Callable[[str, Mapping[str, Any], str | None], None] | None = None
    has_own_reward: bool = False  # the user's code gives rewards, and may read any column
    episodes: EpisodeRows | None = None  # None if an episode is a single turn
    max_prompt: int | None = None  # the value of `data.max_input_seq_length`
    overlong: Overlong = None
    least_room: int = 1  # the fewest tokens that a prompt must leave for its completion
    max_prompt_key: str = "data.max_input_seq_length"
    # What each problem is labelled with. The records do not depend on these two.
    dataset: str | None = field(default=None, repr=False)
    section: str = field(default="data.train", repr=False)

    def convert(self, row: Row, keys: ColumnKeys) -> Converted:
        if self.episodes and self.episodes.for_agent:
            return self._convert_for_agent(row, keys)

        if self.episodes and self.episodes.for_game:
            reset_arguments(row)  # to refuse a wrong row before training starts
        prompt, messages, answer = self._read_prompt_and_answer(row, keys)
        answer, answer_notes = self._check_answer(row, keys, answer)
        conversation = replace(prompt.conversation, messages=messages).with_system(self.system_prompt)
        unread = self._check_unread_columns(row, keys, prompt.columns, conversation)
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
        check_vocabulary(encoded.ids, self.vocabulary, row.origin, self.encoder.section)
        rejection = self._reject_if_too_long(len(encoded.ids))
        if rejection:
            return rejection

        tokens = np.array(encoded.ids, np.int32)
        problem = Problem(prompt.text or messages, tokens, answer, row, images=encoded.images)
        if self.episodes:
            problem = replace(problem, tokens=np.empty(0, np.int32), conversation=conversation, images=())
        digests = [image.digest for image in encoded.images]
        return Converted(
            _to_record(problem),
            length=len(tokens),
            notes=[*encoded.notes, *answer_notes],
            unread=unread,
            # Rows with the same prompt are the same problem, unless the user's code makes the task from the row.
            identity=row.canonical_bytes() if self._code_reads_rows else tokens.tobytes() + "".join(digests).encode(),
            content=None if self._code_reads_rows else _content(row, prompt, messages, digests),
        )

    def decode(self, record: bytes) -> Problem:
        prompt, tokens, answer, columns, origin, conversation, images = plain_json.loads(record)
        return Problem(
            prompt=prompt,
            tokens=np.frombuffer(tokens, np.int32).copy(),
            answer=answer,
            row=Row(columns, origin),
            conversation=Conversation(**conversation) if conversation else None,
            dataset=self.dataset,
            section=self.section,
            images=images,
        )

    @property
    def _code_reads_rows(self) -> bool:
        return bool(self.episodes and self.episodes.code_reads_rows)

    def _read_prompt_and_answer(self, row: Row, keys: ColumnKeys) -> tuple[RowPrompt, Messages, str | None]:
        """Return the row's prompt, the messages of it that the model may see, and the gold answer."""
        may_lack_prompt = bool(self.episodes and self.episodes.may_lack_prompt)
        prompt = read_prompt(row, keys, _PROMPT_COLUMNS)
        if prompt is None:
            if not may_lack_prompt:
                raise UserError(
                    f"{row.origin} has no prompt: {row.describe_columns()}. "
                    f"Set {keys.section}.input_key, or name the column one of {', '.join(_PROMPT_COLUMNS)}. "
                    f"{keys.section}.processor converts rows of any other shape."
                )
            prompt = _EMPTY_PROMPT
        prompt = self._with_images(prompt, row, keys)
        messages, answer = _split_off_answer(prompt, _read_answer(row, keys))
        if messages and (may_lack_prompt or messages[-1]["content"].strip()):
            return prompt, messages, answer
        raise UserError(f"{row.origin}: the prompt in {prompt.column_names!r} is empty. Fill or remove the row.")

    def _with_images(self, prompt: RowPrompt, row: Row, keys: ColumnKeys) -> RowPrompt:
        images, _ = column_images(row, keys, self.encoder)
        return replace(prompt, conversation=with_images(prompt.conversation, images, row, self.encoder))

    def _convert_for_agent(self, row: Row, keys: ColumnKeys) -> Converted:
        """Keep a row of any shape. Its prompt, if it has one, is only for rewards and stored samples."""
        answer = _read_answer(row, keys)
        try:
            prompt = read_prompt(row, keys, _PROMPT_COLUMNS)
            prompt = prompt and self._with_images(prompt, row, keys)
        except UserError:
            if keys.input_key:
                raise
            prompt = None  # the column is only named like a prompt
        shown_prompt: str | Messages = ""
        if prompt:
            messages, answer = _split_off_answer(prompt, answer)
            shown_prompt = prompt.text or messages
        answer, answer_notes = self._check_answer(row, keys, answer)
        problem = Problem(shown_prompt, np.empty(0, np.int32), answer, row)
        return Converted(_to_record(problem), length=0, notes=answer_notes, identity=row.canonical_bytes())

    def _check_answer(self, row: Row, keys: ColumnKeys, answer: str | None) -> tuple[str | None, list[str]]:
        """Return the gold answer as the math reward should read it, with notes. Other rewards may take any value."""
        if self.check_row:
            self.check_row(row.origin, row.columns, answer)
        if self.needs_answer and answer is None:
            raise UserError(
                f"{row.origin} has no answer for the math reward, as text, a number or a list: "
                f"{row.describe_columns()}. Name the column one of {', '.join(ANSWER_COLUMNS)}, set "
                f"{keys.section}.output_key, or set env.reward to a function of your own."
            )
        if answer and self.needs_answer and not row.allow_suspect:
            return checked_gold(answer, row)
        return answer, []

    def _check_unread_columns(
        self, row: Row, keys: ColumnKeys, prompt_columns: list[str], conversation: Conversation
    ) -> list[str]:
        """Refuse unread columns that belong to the prompt. Return the columns that are known to have no effect."""
        answer_column = keys.output_column(row, ANSWER_COLUMNS)
        verl_column = None if keys.output_key else row.find(_VERL_COLUMN)
        _, image_column = column_images(row, keys, self.encoder)
        unread = unread_columns.find_unread(row, [*prompt_columns, answer_column, verl_column, image_column])
        unread_columns.check_no_media(
            row, unread, conversation, keys, self.encoder, may_be_for_reward=self.has_own_reward
        )
        if not self._code_reads_rows:
            unread_columns.check_prompt_is_whole(row, unread, conversation, keys)
        return [] if self.has_own_reward else unread

    def _reject_if_too_long(self, prompt_length: int) -> Converted | None:
        """Drop or refuse a prompt that is too long. None if it fits.

        `data.overlong=truncate` never cuts a prompt. It accepts that the completion may be cut short.
        """
        least_room = 1 if self.overlong == "truncate" else self.least_room
        if self.max_prompt and prompt_length > self.max_prompt:
            limit = LengthLimit.stated(self.max_prompt, self.max_prompt_key)
            refusal = limit.refusal("have a prompt over", truncation=None)
            note = f"dropped, as the prompt is over {limit.name}"
        elif self.limit.tokens - prompt_length < least_room:
            cause = f"have a prompt that leaves its completion fewer than {least_room:,} tokens of"
            refusal = self.limit.refusal(cause, truncation="keep those that leave any room")
            note = f"dropped, as the prompt leaves too little of {self.limit.name}"
        else:
            return None
        return Converted.refused(refusal) if self.overlong in (None, "error") else Converted.dropped(note)


def _content(row: Row, prompt: RowPrompt, messages: Messages, image_digests: list[str]) -> bytes:
    """The row's prompt before any template, with the row's earlier messages and its images."""
    question = messages[-1:] if prompt.is_whole_conversation else [row.columns[name] for name in prompt.columns]
    content = [messages[:-1], question, *image_digests]
    return json_record(replace_images(content, str) if image_digests else content, row)


def _to_record(problem: Problem) -> bytes:
    row = problem.row
    conversation = vars(problem.conversation) if problem.conversation else None
    fields = [problem.prompt, problem.tokens.tobytes(), problem.answer, row.columns, row.origin, conversation]
    return json_record([*fields, problem.images], row)


def _split_off_answer(prompt: RowPrompt, answer: str | None) -> tuple[Messages, str | None]:
    """Return the messages without a final reply, which the model must not see, and the gold answer.

    The gold answer is `answer`, or else the text of the removed reply.
    """
    messages = prompt.conversation.messages
    if not prompt.ends_with_reply:
        return messages, answer
    return messages[:-1], answer or messages[-1]["content"].strip() or None


def _read_answer(row: Row, keys: ColumnKeys) -> str | None:
    """Read the row's gold answer. None if it is missing, or is not text, a number or a list of answers."""
    column = keys.output_column(row, ANSWER_COLUMNS)
    answer: Any = row.columns[column] if column else None
    if column and isinstance(answer, str):
        check_not_printed_messages(answer, row, column)
    verl_reward = decode_if_json(row.get(_VERL_COLUMN), row.origin)
    if isinstance(verl_reward, dict) and not keys.output_key:
        answer = verl_reward.get("ground_truth", answer)
    if row.allow_suspect and isinstance(answer, list) and len(answer) == 1 and isinstance(answer[0], str):
        answer = answer[0]  # as written, and not decoded
    return gold_text(answer)
