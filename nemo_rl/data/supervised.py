"""From a row of any shape to an example for SFT."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import ClassVar

from nemo_rl.chat.conversation import encode_answers
from nemo_rl.chat.forks import FORKED, encode_branches
from nemo_rl.chat.messages import Conversation, check_asks_something, check_not_printed_messages, read_turns
from nemo_rl.chat.tokenizer import Encoder, check_vocabulary
from nemo_rl.chat.unrendered_reasoning import with_reasoning_column
from nemo_rl.data import extra_columns
from nemo_rl.data.config import SFTDataOptions
from nemo_rl.data.examples import Example, Windows
from nemo_rl.data.length import LengthLimit
from nemo_rl.data.prepare import Converted
from nemo_rl.data.pretokenised import read_tokens
from nemo_rl.data.rows import Row, as_text, is_blank
from nemo_rl.data.shapes import CONVERSATION_COLUMNS, PROMPT_COLUMNS, REPLY_COLUMNS, ColumnKeys, RowPrompt, read_prompt
from nemo_rl.data.tool_text import with_structured_calls
from nemo_rl.errors import UserError

NO_TARGETS = "dropped, with no answer or text to learn"
NOT_AN_ANSWER = "with a message marked to be learned that is not the assistant's, and is not learned"
_TOKEN_COLUMNS = (
    *("input_ids", "labels", "loss_mask", "completion_mask", "assistant_masks"),
    *("attention_mask", "position_ids", "seq_start_id", "seq_lengths"),
)


@dataclass(frozen=True)
class ExampleConverter:
    """Implements `Converter`."""

    reads_usual_columns: ClassVar[bool] = True

    encoder: Encoder = field(repr=False)
    limit: LengthLimit
    vocabulary: int
    options: SFTDataOptions
    system_prompt: str | None = None
    last_only: bool = False
    everything: bool = False

    def convert(self, row: Row, keys: ColumnKeys) -> Converted:
        options = self.options
        if keys.input in (None, "input_ids") and row.get("input_ids") is not None:
            column, next_token = str(row.find("input_ids")), options.packed_loss_mask == "next_token"
            example = read_tokens(row, column, self.vocabulary, next_token, options.inter_document_masking)
            if not example.mask.any():
                return Converted(None, 0, [NO_TARGETS])
            unread = extra_columns.unread(row, list(filter(None, map(row.find, _TOKEN_COLUMNS))))
            return replace(self._fitted(example, f"read as tokens from {column}"), unread=unread)

        prompt = read_prompt(row, keys, (*CONVERSATION_COLUMNS, *PROMPT_COLUMNS))
        reply = row.choose(keys.output, REPLY_COLUMNS, f"{keys.section}.output_key")
        if document := _document_column(row, keys, prompt, reply):
            return replace(self._document(row, document), unread=extra_columns.unread(row, [document]))
        if prompt is None:
            raise UserError(
                f"{row.origin} has no known shape: {row.listing}. Give messages, conversations, a prompt and its "
                f"completion, text or input_ids, or set {keys.section}.input_key and output_key."
            )
        return self._conversation(row, keys, prompt, reply)

    def assemble(self, converted: Iterable[Converted]) -> Iterator[Converted]:
        windows = Windows(self.limit.window, self.options.inter_document_masking)
        for item in converted:
            if item.joinable and item.record:
                yield from map(_stored, windows.add(Example.from_bytes(item.record)))
            else:
                yield item
        yield from map(_stored, windows.flush())

    def decode(self, record: bytes) -> Example:
        return Example.from_bytes(record)

    def _conversation(self, row: Row, keys: ColumnKeys, prompt: RowPrompt, reply: str | None) -> Converted:
        conversation, reply = _with_reply(row, keys, prompt, reply)
        reasoning = self.options.unrendered_reasoning
        conversation, reasoning_column = with_reasoning_column(conversation, row, keys, reasoning)
        unread = extra_columns.unread(row, [*prompt.read, *filter(None, [reply, reasoning_column])])
        extra_columns.check_no_media(row, unread, conversation, keys)
        extra_columns.check_is_wanted(row, unread)
        conversation = conversation.with_system(self.system_prompt)
        extra_columns.check_prompt_is_whole(row, unread, conversation, keys)
        if not keys.keep_tool_text:
            conversation = with_structured_calls(conversation, row, self.encoder)
        if self.last_only or self.everything:
            masks = self.last_only, self.everything
            branches = [encode_answers(self.encoder, conversation, row.origin, *masks, self.limit.tokens, reasoning)]
        else:
            branches = encode_branches(self.encoder, conversation, row.origin, self.limit.tokens, reasoning)
        for encoded in branches:
            check_vocabulary(encoded.ids, self.vocabulary, row.origin, self.encoder.section)
        note = f"read as a conversation from {prompt.columns}{f' and {reply}' if reply else ''}"
        converted = self._fitted(Example.joined([Example.of(branch.ids, branch.weights) for branch in branches]), note)
        if converted.record is None:
            return converted
        check_asks_something(conversation, row)
        notes = [*converted.notes, *dict.fromkeys(note for branch in branches for note in branch.notes)]
        notes += [FORKED] * (len(branches) > 1)
        if not self.everything and any(m["role"] != "assistant" and m.get("weight") for m in conversation.messages):
            notes.append(NOT_AN_ANSWER)
        return replace(converted, notes=notes, unread=unread)

    def _document(self, row: Row, column: str) -> Converted:
        if is_blank(value := row.columns[column]):
            return Converted(None, 0, [NO_TARGETS])
        if (text := as_text(value)) is None:
            raise UserError(f"{row.origin}: {column!r} must be text.")
        check_not_printed_messages(text, row, column)
        eos = self.encoder.eos or ""
        limit = None if self.options.join_documents else self.limit.tokens
        ids = self.encoder.encode(text if text.rstrip().endswith(eos) else text + eos, limit)
        check_vocabulary(ids, self.vocabulary, row.origin, self.encoder.section)
        example, note = Example.of(ids, [True] * len(ids)), f"read as a document from {column}"
        if not self.options.join_documents:
            return self._fitted(example, note)
        return Converted(example.tokens.tobytes(), 0, [f"{note}, and joined into windows"], joinable=True)

    def _fitted(self, example: Example, note: str) -> Converted:
        """Keep an example that fits. Drop, truncate or refuse a longer one, as `data.overlong` says."""
        if (longest := example.longest if len(example) else 0) <= self.limit.tokens:
            if not example.mask.any():
                return Converted(None, 0, [NO_TARGETS])
            return Converted(example.tokens.tobytes(), longest, [note])
        limit, policy = self.limit.name, self.options.overlong
        if policy in (None, "error"):
            return Converted(None, 0, too_long=self.limit.refusal("are longer than"))
        fitting = [s for s in example.sequences() if policy == "truncate" or len(s) <= self.limit.tokens]
        kept = [Example(sequence.tokens[: self.limit.tokens]) for sequence in fitting]
        if not any(sequence.mask.any() for sequence in kept):
            return Converted(None, 0, [f"dropped, as longer than {limit}"])
        outcome = "truncated to" if policy == "truncate" else "with a sequence dropped, as longer than"
        return replace(_stored(Example.joined(kept)), notes=[note, f"{outcome} {limit}"])


def _stored(example: Example) -> Converted:
    return Converted(example.tokens.tobytes(), example.longest)


def _document_column(row: Row, keys: ColumnKeys, prompt: RowPrompt | None, reply: str | None) -> str | None:
    """Name the column to read as a document: `text` if the row has nothing else, or the one in `input_key`."""
    if keys.output:
        return None
    if keys.input:
        column = row.choose(keys.input, (), f"{keys.section}.input_key")
        is_prompt = reply is not None or keys.input.lower() in PROMPT_COLUMNS
        is_text = prompt is not None and prompt.text is not None and not prompt.whole
        return column if is_text and (keys.input.lower() == "text" or not is_prompt) else None
    if prompt is not None and prompt.text != "":
        return row.find("text") if reply is None and prompt.text is not None else None
    if (column := row.find("text")) and reply and row.get(*REPLY_COLUMNS) is not None:
        raise UserError(
            f"{row.origin} has {column!r} and {reply!r}. For a prompt and its reply set {keys.section}.input_key "
            "and output_key; for a document set input_key=text alone."
        )
    return column


def _with_reply(row: Row, keys: ColumnKeys, prompt: RowPrompt, reply: str | None) -> tuple[Conversation, str | None]:
    """Append the reply to the prompt. Also return its column, or None if the conversation had its own answers."""
    messages = prompt.conversation.messages
    answered = messages[-1]["role"] == "assistant"
    has_own_answers = prompt.whole or (keys.input is not None and prompt.text is None)
    if not (answered and has_own_answers) and not keys.output and (reply is None or is_blank(row.columns[reply])):
        extra_columns.check_no_preference(row, keys.section)
    if has_own_answers and (reply is None or (answered and not keys.output)):
        return prompt.conversation, None
    if reply is None or reply == prompt.columns:
        raise UserError(
            f"{row.origin} has {prompt.columns!r} but no reply to learn: {row.listing}. "
            f"Set {keys.section}.output_key, or name the column one of {', '.join(REPLY_COLUMNS)}."
        )
    turns = read_turns(row, reply, "assistant")
    if prompt.text == "" and turns[0]["content"]:
        raise UserError(f"{row.origin}: the prompt in {prompt.columns!r} is empty. Fill or remove the row.")
    if len(turns) > len(messages) and turns[: len(messages)] == messages:  # the reply repeats its prompt
        turns = turns[len(messages) :]
    context = len(messages) if prompt.text is None and not prompt.whole else 0
    return replace(prompt.conversation, messages=messages + turns, context=context), reply
