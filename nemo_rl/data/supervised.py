"""The converter for SFT. A row may be a conversation, a prompt with its reply, a document, or token ids."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from nemo_rl.chat.conversation import FORKED, Encoded, encode_answers, encode_branches
from nemo_rl.chat.messages import REASONING_FIELDS, Conversation
from nemo_rl.chat.template_reasoning import REASONING_CHOICES, split_reasoning
from nemo_rl.chat.tokenizer import check_vocabulary
from nemo_rl.chat.values import as_text, is_blank
from nemo_rl.data import unread_columns
from nemo_rl.data.columns import (
    CONVERSATION_COLUMNS,
    PROMPT_COLUMNS,
    REPLY_COLUMNS,
    ColumnKeys,
    RowPrompt,
    check_asks_something,
    check_not_printed_messages,
    read_prompt,
    read_turns,
)
from nemo_rl.data.config import SFTDataOptions
from nemo_rl.data.converter import Converted, TokenizingConverter
from nemo_rl.data.examples import TOKEN_COLUMNS, Example, WindowBuilder, read_tokens
from nemo_rl.data.images import check_no_images, column_images, with_images
from nemo_rl.data.rows import Row, is_flag_or_id
from nemo_rl.data.tool_calls import with_structured_calls
from nemo_rl.errors import UserError

# Notes for the printed summary of the data. Each is printed after the number of rows that it applies to.
NO_TARGETS = "dropped, with no answer or text to learn"
NOT_AN_ANSWER = "with a message marked to be learned that is not the assistant's, and is not learned"


@dataclass(frozen=True)
class ExampleConverter(TokenizingConverter[Example]):
    """Converts each row to an `Example`, recognising its shape from its columns."""

    options: SFTDataOptions
    system_prompt: str | None = None  # for conversations that have no system message
    last_only: bool = False  # learn only a conversation's last answer
    everything: bool = False  # learn every token of a conversation, and not only the answers

    def convert(self, row: Row, keys: ColumnKeys) -> Converted:
        if keys.input_key in (None, "input_ids") and row.get("input_ids") is not None:
            check_no_images(row, keys, self.encoder, shape="token ids")
            return self._convert_tokens(row)

        prompt = read_prompt(row, keys, (*CONVERSATION_COLUMNS, *PROMPT_COLUMNS))
        reply_column = keys.output_column(row, REPLY_COLUMNS)
        document_column = _document_column(row, keys, prompt, reply_column)
        if document_column:
            check_no_images(row, keys, self.encoder, shape="a document")
            converted = self._convert_document(row, document_column)
            return replace(converted, unread=unread_columns.find_unread(row, [document_column]))
        if prompt is None:
            raise UserError(
                f"{row.origin} has no known shape: {row.describe_columns()}. Give messages, conversations, a prompt "
                f"and its completion, text or input_ids, or set {keys.section}.input_key and output_key."
            )
        return self._convert_conversation(row, keys, prompt, reply_column)

    def assemble(self, converted: Iterable[Converted]) -> Iterator[Converted]:
        """Concatenate documents and cut them into fixed-length windows, as in pretraining. Pass other rows through."""
        windows = WindowBuilder(self.limit.window, separate_documents=self.options.inter_document_masking)
        for row in converted:
            if row.joinable and row.record:
                yield from map(as_converted, windows.add(Example.from_bytes(row.record)))
            else:
                yield row
        yield from map(as_converted, windows.flush())

    def decode(self, record: bytes) -> Example:
        return Example.from_bytes(record)

    def _convert_tokens(self, row: Row) -> Converted:
        column = str(row.find("input_ids"))
        example = read_tokens(
            row,
            column,
            vocabulary=self.vocabulary,
            mask_is_shifted=self.options.packed_loss_mask == "next_token",
            separate_sequences=self.options.inter_document_masking,
            section=self.encoder.section,
        )
        self.check_no_placeholders(example.ids, row)
        if not example.mask.any():
            return Converted.dropped(NO_TARGETS)
        unread = unread_columns.find_unread(row, [row.find(name) for name in TOKEN_COLUMNS])
        return replace(self._apply_limit(example, f"read as tokens from {column}"), unread=unread)

    def _convert_document(self, row: Row, column: str) -> Converted:
        value = row.columns[column]
        if is_blank(value):
            return Converted.dropped(NO_TARGETS)
        text = as_text(value)
        if text is None:
            raise UserError(f"{row.origin}: {column!r} must be text.")
        check_not_printed_messages(text, row, column)

        eos = self.encoder.eos or ""
        if not text.rstrip().endswith(eos):
            text += eos
        text = self.encoder.escape_placeholders(text)
        ids = self.encoder.encode(text, limit=None if self.options.join_documents else self.limit.tokens)
        check_vocabulary(ids, self.vocabulary, row.origin, self.encoder.section)
        example = Example.of(ids, [True] * len(ids))
        note = f"read as a document from {column}"
        if not self.options.join_documents:
            return self._apply_limit(example, note)
        return Converted(example.to_bytes(), length=0, notes=[f"{note}, and joined into windows"], joinable=True)

    def _convert_conversation(
        self, row: Row, keys: ColumnKeys, prompt: RowPrompt, reply_column: str | None
    ) -> Converted:
        images, image_column = column_images(row, keys, self.encoder)
        conversation, reply_column = _with_reply(row, keys, prompt, reply_column, has_images=bool(images))
        conversation = with_images(conversation, images, row, self.encoder)
        conversation, reasoning_column = self._with_reasoning_column(conversation, row, keys)
        unread = unread_columns.find_unread(row, [*prompt.columns, reply_column, reasoning_column, image_column])
        unread_columns.check_no_media(row, unread, conversation, keys, self.encoder)
        unread_columns.check_not_labelled_bad(row, unread)
        conversation = conversation.with_system(self.system_prompt)
        unread_columns.check_prompt_is_whole(row, unread, conversation, keys)
        if not keys.keep_tool_text:
            conversation = with_structured_calls(conversation, row, self.encoder)

        branches = self._encode(conversation, row.origin)
        for branch in branches:
            check_vocabulary(branch.ids, self.vocabulary, row.origin, self.encoder.section)
        example = Example.joined([Example.of(branch.ids, branch.weights, images=branch.images) for branch in branches])
        columns = f"{prompt.column_names} and {reply_column}" if reply_column else prompt.column_names
        converted = self._apply_limit(example, f"read as a conversation from {columns}")
        if converted.record is None:
            return converted
        check_asks_something(conversation, row)

        notes = [*converted.notes, *dict.fromkeys(note for branch in branches for note in branch.notes)]
        if len(branches) > 1:
            notes.append(FORKED)
        other_messages = [message for message in conversation.messages if message["role"] != "assistant"]
        if not self.everything and any(message.get("weight") for message in other_messages):
            notes.append(NOT_AN_ANSWER)
        return replace(converted, notes=notes, unread=unread)

    def _encode(self, conversation: Conversation, origin: str) -> list[Encoded]:
        """Tokenise a conversation. It may become several sequences (branches) if the template rewrites past turns."""
        reasoning = self.options.unrendered_reasoning
        if not (self.last_only or self.everything):
            return encode_branches(self.encoder, conversation, origin, self.limit.tokens, reasoning)
        sequence = encode_answers(
            self.encoder,
            conversation,
            origin,
            last_only=self.last_only,
            everything=self.everything,
            limit=self.limit.tokens,
            reasoning=reasoning,
        )
        return [sequence]

    def _with_reasoning_column(
        self, conversation: Conversation, row: Row, keys: ColumnKeys
    ) -> tuple[Conversation, str | None]:
        """Add the text of the row's reasoning column to the last answer, if `data.unrendered_reasoning` is `inline`.

        Returns the conversation, and the column's name if the column was used.
        """
        choice = self.options.unrendered_reasoning
        *earlier, last = conversation.messages
        names = [name for name in REASONING_FIELDS if not is_flag_or_id(row.get(name))]
        column = row.find(*names)
        reasoning = row.get(*names)
        if choice == "drop" or not isinstance(reasoning, str) or last["role"] != "assistant":
            return conversation, None
        reasoning_in_answer, _ = split_reasoning(last)
        if reasoning_in_answer or any(reasoning.strip() in message["content"] for message in conversation.messages):
            return conversation, None
        if choice == "inline":
            return replace(conversation, messages=[*earlier, last | {"reasoning_content": reasoning}]), column
        if keys.output_key or keys.allow_unused_columns:
            return conversation, None
        raise UserError(
            f"{row.origin} has reasoning in the column {column!r}, which is not part of its answer. {REASONING_CHOICES}"
        )

    def _apply_limit(self, example: Example, note: str) -> Converted:
        """Keep an example within the length limit. Drop, truncate or refuse a longer one, as `data.overlong` says."""
        limit = self.limit
        longest = example.longest if len(example) else 0
        if longest <= limit.tokens:
            if not example.mask.any():
                return Converted.dropped(NO_TARGETS)
            return replace(as_converted(example), notes=[note])

        if self.options.overlong == "truncate":
            kept = [sequence.truncated(limit.tokens) for sequence in example.sequences()]
            outcome = f"truncated to {limit.name}"
        elif self.options.overlong == "drop":
            kept = [sequence for sequence in example.sequences() if len(sequence) <= limit.tokens]
            outcome = f"with a sequence dropped, as longer than {limit.name}"
        else:
            return Converted.refused(limit.refusal("are longer than"))
        if not any(sequence.mask.any() for sequence in kept):
            return Converted.dropped(f"dropped, as longer than {limit.name}")
        return replace(as_converted(Example.joined(kept)), notes=[note, outcome])


def as_converted(example: Example) -> Converted:
    """Make an example's record. The record has the paths of any images, which do not make it another row."""
    return Converted(example.to_bytes(), example.longest, identity=example.identity() if example.images else None)


def _document_column(row: Row, keys: ColumnKeys, prompt: RowPrompt | None, reply_column: str | None) -> str | None:
    """Return the column to read as a plain document, or None if the row is to be read as a conversation.

    The column is the one that `input_key` names. Without that key it is `text`, unless the row has messages, or a
    prompt with a reply.
    """
    if keys.output_key:
        return None
    if keys.input_key:
        column = keys.input_column(row)
        name = keys.input_key.lower()
        is_prompt = reply_column is not None or name in PROMPT_COLUMNS
        is_text = prompt is not None and prompt.text is not None and not prompt.is_whole_conversation
        return column if is_text and (name == "text" or not is_prompt) else None

    column = row.find("text")
    if prompt is not None and prompt.text != "":
        is_text_without_reply = prompt.text is not None and reply_column is None
        return column if is_text_without_reply else None
    if column and reply_column and row.get(*REPLY_COLUMNS) is not None:
        raise UserError(
            f"{row.origin} has {column!r} and {reply_column!r}. For a prompt and its reply set "
            f"{keys.section}.input_key and output_key; for a document set input_key=text alone."
        )
    return column


def _with_reply(
    row: Row, keys: ColumnKeys, prompt: RowPrompt, reply_column: str | None, has_images: bool
) -> tuple[Conversation, str | None]:
    """Append the reply to the prompt. Also return the reply's column, or None if the conversation needed no reply."""
    messages = prompt.conversation.messages
    is_given_as_messages = prompt.text is None
    may_end_with_reply = prompt.is_whole_conversation or (keys.input_key is not None and is_given_as_messages)
    is_answered = may_end_with_reply and messages[-1]["role"] == "assistant"
    has_reply = reply_column is not None and not is_blank(row.columns[reply_column])
    if not is_answered and not has_reply and not keys.output_key:
        unread_columns.check_no_preference(row, keys.section)
    if (may_end_with_reply and reply_column is None) or (is_answered and not keys.output_key):
        return prompt.conversation, None
    if reply_column is None or reply_column == prompt.column_names:
        raise UserError(
            f"{row.origin} has {prompt.column_names!r} but no reply to learn: {row.describe_columns()}. "
            f"Set {keys.section}.output_key, or name the column one of {', '.join(REPLY_COLUMNS)}."
        )

    reply = read_turns(row, reply_column, "assistant")
    if prompt.text == "" and reply[0]["content"] and not has_images:
        raise UserError(f"{row.origin}: the prompt in {prompt.column_names!r} is empty. Fill or remove the row.")
    if len(reply) > len(messages) and reply[: len(messages)] == messages:  # the reply repeats its prompt
        reply = reply[len(messages) :]
    # If the prompt is a list of messages, its assistant turns are context and are not learned. If it is text, any
    # earlier turns come from an Alpaca-style `history` column, and their answers are learned.
    num_context_messages = len(messages) if is_given_as_messages and not prompt.is_whole_conversation else 0
    return replace(prompt.conversation, messages=messages + reply, context=num_context_messages), reply_column
