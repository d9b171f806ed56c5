"""From a row of any shape to an example for SFT."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import compress

from nemo_rl.data.chat import encode_answers, loses_reasoning
from nemo_rl.data.config import SFTDataOptions
from nemo_rl.data.examples import Example, Windows
from nemo_rl.data.messages import Conversation, read_turns
from nemo_rl.data.prepare import Converted
from nemo_rl.data.pretokenised import read_tokens
from nemo_rl.data.rows import Row, as_text, is_blank
from nemo_rl.data.shapes import CONVERSATION_COLUMNS, PROMPT_COLUMNS, REPLY_COLUMNS, Keys, Opening, read_opening
from nemo_rl.data.tokenizer import Encoder, check_vocabulary
from nemo_rl.errors import UserError

NO_TARGETS = "dropped, with no answer or text to learn"
NO_END = "with no token that ends an answer in this chat template, so the model is not taught to stop"
NO_REASONING = "whose last answer has reasoning that this chat template leaves out, so it is not learned"


@dataclass(frozen=True)
class ExampleConverter:
    """Implements `Converter`."""

    encoder: Encoder = field(repr=False)
    max_length: int
    vocabulary: int
    options: SFTDataOptions
    system_prompt: str | None = None
    last_only: bool = False
    everything: bool = False

    def convert(self, row: Row, keys: Keys) -> Converted:
        options = self.options
        if keys.input in (None, "input_ids") and row.get("input_ids") is not None:
            column, next_token = str(row.find("input_ids")), options.packed_loss_mask == "next_token"
            example = read_tokens(row, column, self.vocabulary, next_token, options.inter_document_masking)
            return self._fitted(example, row, f"read as tokens from {column}")

        opening = read_opening(row, keys, (*CONVERSATION_COLUMNS, *PROMPT_COLUMNS))
        reply = row.choose(keys.output, REPLY_COLUMNS, f"{keys.section}.output_key")
        if document := _document_column(row, keys, opening, reply):
            return self._document(row, document)
        if opening is None:
            raise UserError(
                f"{row.origin} has no known shape: {row.listing}. Give messages, conversations, a prompt and its "
                f"completion, text or input_ids, or set {keys.section}.input_key and output_key."
            )
        conversation, columns = _with_reply(row, keys, opening, reply)
        ids, mask = encode_answers(
            self.encoder, conversation.with_system(self.system_prompt), row.origin, self.last_only, self.everything
        )
        check_vocabulary(ids, self.vocabulary, row.origin)
        converted = self._fitted(Example.of(ids, mask), row, f"read as a conversation from {columns}")
        if converted.record is None:
            return converted
        notes = [*converted.notes, *opening.notes]
        if self.encoder.control_ids.isdisjoint(compress(ids, mask)):
            notes.append(NO_END)
        if loses_reasoning(self.encoder, conversation, row.origin):
            notes.append(NO_REASONING)
        return replace(converted, notes=notes)

    def assemble(self, converted: Iterable[Converted]) -> Iterator[Converted]:
        windows = Windows(self.max_length, self.options.inter_document_masking)
        for item in converted:
            if item.joinable and item.record:
                yield from map(_stored, windows.add(Example.from_bytes(item.record)))
            else:
                yield item
        yield from map(_stored, windows.flush())

    def decode(self, record: bytes) -> Example:
        return Example.from_bytes(record)

    def _document(self, row: Row, column: str) -> Converted:
        if is_blank(value := row.columns[column]):
            return Converted(None, 0, [NO_TARGETS])
        if (text := as_text(value)) is None:
            raise UserError(f"{row.origin}: {column!r} must be text.")
        eos = self.encoder.eos or ""
        ids = self.encoder.encode(text if text.rstrip().endswith(eos) else text + eos)
        check_vocabulary(ids, self.vocabulary, row.origin)
        example, note = Example.of(ids, [True] * len(ids)), f"read as a document from {column}"
        if not self.options.join_documents:
            return self._fitted(example, row, note)
        return Converted(example.tokens.tobytes(), 0, [f"{note}, and joined into windows"], joinable=True)

    def _fitted(self, example: Example, row: Row, note: str) -> Converted:
        """Apply the policy for over-long sequences."""
        if not example.mask.any():
            return Converted(None, 0, [NO_TARGETS])
        if (longest := example.longest) <= self.max_length:
            return Converted(example.tokens.tobytes(), longest, [note])
        limit, policy = f"policy.max_total_sequence_length={self.max_length}", self.options.overlong
        if policy == "error":
            raise UserError(f"{row.origin} has {longest} tokens. Raise {limit}, or set data.overlong=drop or truncate.")
        fitting = [s for s in example.sequences() if policy == "truncate" or len(s) <= self.max_length]
        kept = [Example(sequence.tokens[: self.max_length]) for sequence in fitting]
        if not any(sequence.mask.any() for sequence in kept):
            return Converted(None, 0, [f"dropped, as longer than {limit}"])
        outcome = "truncated to" if policy == "truncate" else "with a sequence dropped, as longer than"
        return replace(_stored(Example.joined(kept)), notes=[note, f"{outcome} {limit}"])


def _stored(example: Example) -> Converted:
    return Converted(example.tokens.tobytes(), example.longest)


def _document_column(row: Row, keys: Keys, opening: Opening | None, reply: str | None) -> str | None:
    """`text` counts where the row has nothing else; `input_key` can name another column, or insist on it."""
    if keys.output:
        return None
    if keys.input:
        column = row.choose(keys.input, (), f"{keys.section}.input_key")
        is_prompt = reply is not None or keys.input.lower() in PROMPT_COLUMNS
        is_text = opening is not None and opening.text is not None and not opening.whole
        return column if is_text and (keys.input.lower() == "text" or not is_prompt) else None
    if opening is not None and opening.text != "":
        return row.find("text") if reply is None and opening.text is not None else None
    if (column := row.find("text")) and reply and row.get(*REPLY_COLUMNS) is not None:
        raise UserError(
            f"{row.origin} has {column!r} and {reply!r}. For a prompt and its reply set {keys.section}.input_key "
            "and output_key; for a document set input_key=text alone."
        )
    return column


def _with_reply(row: Row, keys: Keys, opening: Opening, reply: str | None) -> tuple[Conversation, str]:
    """The whole conversation, and the columns that it is from."""
    messages = opening.conversation.messages
    answered = messages[-1]["role"] == "assistant"
    has_own_answers = opening.whole or (keys.input is not None and opening.text is None)
    if has_own_answers and (reply is None or (answered and not keys.output)):
        return opening.conversation, opening.columns
    if reply is None or reply == opening.columns:
        raise UserError(
            f"{row.origin} has {opening.columns!r} but no reply to learn: {row.listing}. "
            f"Set {keys.section}.output_key, or name the column one of {', '.join(REPLY_COLUMNS)}."
        )
    turns = read_turns(row, reply, "assistant")
    if opening.text == "" and turns[0]["content"]:
        raise UserError(f"{row.origin}: the prompt in {opening.columns!r} is empty. Fill or remove the row.")
    if opening.text is None and not opening.whole:  # the answers inside a prompt are context
        messages = [message | {"weight": 0} if message["role"] == "assistant" else message for message in messages]
    return replace(opening.conversation, messages=messages + turns), f"{opening.columns} and {reply}"
