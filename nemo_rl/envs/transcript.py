"""Converts between messages and tokens for one multi-turn episode. `Dialogue` and `Agent` both use it.

Training needs the very token ids that the model sampled, and tokenising their text again may give other ids. So when a
new prompt's text continues an earlier turn, that turn's ids are reused, and only the rest of the text is tokenised.
A prompt that continues no turn, for instance because the template drops old reasoning, starts a new token sequence.
The episode then "forks". The text of a prompt does not tell its images apart, so they are compared as well.
"""

import json
import re
from bisect import insort
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import count, islice

import numpy as np
from numpy.typing import NDArray

from nemo_rl.base.image import Image, Images
from nemo_rl.chat import reasoning
from nemo_rl.chat.images import images_of
from nemo_rl.chat.messages import REASONING_FIELDS, Conversation, Message, Messages, Tools
from nemo_rl.chat.rendering import ORIGIN, EpisodeRenderer, sanitize_text
from nemo_rl.chat.reply_parser import PROMPT_TAIL, ReplyParser, render_turn
from nemo_rl.chat.tokenizer import TOKEN_BREAK, Encoder, check_vocabulary
from nemo_rl.envs.image_intake import ImageIntake
from nemo_rl.envs.single_turn import SingleTurn, Turn
from nemo_rl.errors import UserError
from nemo_rl.rollouts.episode import Episode
from nemo_rl.rollouts.runner import TokenCompleter

UNREADABLE = "(unreadable)"  # replaces the content of a turn that the chat template cannot render in any other form
MAX_COUNTED_TOKENS = 2**18  # how far past the model's context `count_tokens` counts. Tokenising stalls all episodes
_VISIBLE_CHARACTER = re.compile(rf"[^\s{TOKEN_BREAK}]")


class ContextFull(Exception):
    """The prompt leaves no room for a turn."""

    def __init__(self, token_count: int) -> None:
        super().__init__()
        self.token_count = token_count  # a lower bound, since a very long prompt is not tokenised to its end


@dataclass(frozen=True)
class Chat:
    """The model's chat machinery, which all episodes of a run share."""

    encoder: Encoder
    parser: ReplyParser
    turns: SingleTurn  # samples one turn within the length limits
    vocabulary: int  # the model's vocabulary size

    @cached_property
    def images(self) -> ImageIntake:
        return ImageIntake(self.encoder)


@dataclass
class _PromptBuffer:
    """Holds the longest of several prompts that extend one another, so that memory is linear in an episode's length."""

    text: str
    tokens: NDArray[np.int32]
    images: Images


@dataclass(frozen=True)
class Prompt:
    """A rendered and tokenised conversation, stored as a prefix of a shared buffer."""

    buffer: _PromptBuffer
    char_count: int
    token_count: int
    image_count: int
    message_count: int

    @property
    def text(self) -> str:
        return self.buffer.text[: self.char_count]

    @property
    def tokens(self) -> NDArray[np.int32]:
        return self.buffer.tokens[: self.token_count]

    @property
    def images(self) -> Images:
        return self.buffer.images[: self.image_count]

    def has_the_first_of(self, images: list[Image]) -> bool:
        """Whether `images` begin with this prompt's images."""
        return [image_input.image for image_input in self.images] == images[: self.image_count]

    @property
    def fills_buffer(self) -> bool:
        """Whether no other prompt extends this one yet."""
        return self.char_count == len(self.buffer.text) and self.token_count == len(self.buffer.tokens)


@dataclass(frozen=True)
class Reply:
    """One turn of the model, as tokens and as a parsed message."""

    prompt: Prompt
    turn: Turn
    message: Message
    malformed: str | None  # the parser's error, if the turn has a tool call that cannot be parsed
    has_cut_off_call: bool = False  # whether a length limit has ended the turn after it began a tool call
    stop_string: str | None = None  # which of an agent's stop strings has ended the turn

    @property
    def token_count(self) -> int:
        return len(self.turn.completion.tokens)

    @property
    def reasoning(self) -> str | None:
        """The reasoning, if the parser has split it off from the content."""
        return next((str(self.message[name]) for name in REASONING_FIELDS if name in self.message), None)

    @property
    def is_cut_off(self) -> bool:
        return self.turn.is_cut_off


class Transcript:
    """The model's turns in one episode. For each, call `prompt` and then `reply`. At the end, call `episode`."""

    def __init__(self, chat: Chat, complete: TokenCompleter) -> None:
        self.chat = chat
        self.complete = complete
        self.replies: list[Reply] = []
        self._replies_by_length: list[Reply] = []  # the longest prompt first
        self._episode = Episode()  # the token sequences so far
        self._call_numbers = count()
        self._substitutes: dict[str, str] = {}  # content for turns that the template refuses; see `_substitute_key`
        # A method here would make a cycle, which keeps the episode's images until a full garbage collection.
        self._renderer = EpisodeRenderer(chat.encoder, partial(_renderable, self._substitutes))

    def prompt(self, conversation: Conversation) -> Prompt:
        """Render and tokenise a conversation, reusing the tokens of the longest earlier turn that it continues.

        Raises:
            ContextFull: There is no room for another turn.
            UserError: The chat template fails on the conversation, or loses a part of it.
        """
        encoder = self.chat.encoder
        max_length = self.chat.turns.max_length
        text = self._renderer.render(conversation)
        images = images_of(conversation.messages)
        earlier, new_tokens = self._tokenise(text, conversation.messages, images, max_length)
        tokens = np.array(new_tokens, np.int32)
        if earlier:
            tokens = np.concatenate([earlier.tokens, tokens])
        if len(tokens) >= max_length:
            raise ContextFull(len(tokens))
        check_vocabulary(new_tokens, self.chat.vocabulary, ORIGIN)
        known_images = earlier.images if earlier else ()
        image_inputs = known_images + encoder.image_inputs(images[len(known_images) :], ORIGIN)
        if earlier and earlier.fills_buffer:
            buffer = earlier.buffer
            buffer.text = text
            buffer.tokens = tokens
            buffer.images = image_inputs
        else:
            buffer = _PromptBuffer(text, tokens, image_inputs)
        return Prompt(
            buffer,
            char_count=len(text),
            token_count=len(tokens),
            image_count=len(images),
            message_count=len(conversation.messages),
        )

    def count_tokens(self, conversation: Conversation) -> int:
        """Return the length that `prompt` would give, even past the model's context, and change nothing.

        Raises:
            ContextFull: The prompt is more than `MAX_COUNTED_TOKENS` longer than the context.
            UserError: As for `prompt`.
        """
        limit = self.chat.turns.max_length + MAX_COUNTED_TOKENS
        text = EpisodeRenderer(self.chat.encoder, self._renderer.stand_in).render(conversation)
        earlier, new_tokens = self._tokenise(text, conversation.messages, images_of(conversation.messages), limit)
        token_count = len(new_tokens) + (earlier.token_count if earlier else 0)
        if token_count > limit:
            raise ContextFull(token_count)
        return token_count

    async def reply(
        self, prompt: Prompt, tools: Tools | None, max_tokens: int | None = None, stop: Sequence[str] = ()
    ) -> Reply:
        """Sample a turn, add it to the episode, and parse it.

        Args:
            prompt: A result of `prompt`.
            tools: The tools on offer. Without any, tool calls are not parsed.
            max_tokens: An agent's limit, in addition to the run's.
            stop: Strings that end the turn. The message's content ends before them.
        """
        turns = self.chat.turns
        complete = partial(self.complete, stop_strings=stop, is_last=False, images=prompt.images)
        turn = await turns.sample_turn(prompt.tokens, complete, max_tokens)
        self._episode = self._episode.with_turn(prompt.tokens, turn.completion, prompt.images)
        # `experts`, the MoE routing for router replay, has a row for every token of the prompt. The episode has it now,
        # and a copy in each turn would take quadratic memory.
        turn = replace(turn, completion=replace(turn.completion, experts=None))

        prompt_tail, body = prompt.tokens[-PROMPT_TAIL:].tolist(), turns.without_padding(turn.body)
        has_cut_off_call = bool(turn.is_cut_off and tools and self.chat.parser.has_begun_call(prompt_tail, body, tools))
        if turn.is_cut_off:  # half a tool call may well parse, and must not be run
            tools = None
        malformed = None
        try:
            message = self.chat.parser.parse(prompt_tail, body, tools)
        except ValueError as error:
            message = {"role": "assistant", "content": turn.text}
            if tools:
                malformed = str(error) or "It cannot be read."
        for stop_string in stop:
            message["content"] = message["content"].partition(stop_string)[0]
        for call in message.get("tool_calls", ()):
            call["id"] = f"call{next(self._call_numbers):05}"  # Mistral's templates insist on nine characters

        found = [string for string in stop if string in turn.text] if turn.stop_reason == "stop_string" else []
        first_found = min(found, key=turn.text.index, default=None)
        reply = Reply(prompt, turn, sanitize_text(message), malformed, has_cut_off_call, first_found)
        self.replies.append(reply)
        insort(self._replies_by_length, reply, key=lambda other: -other.prompt.char_count)
        self._choose_substitute(reply.message, tools)
        return reply

    def episode(self, stop_reason: str) -> Episode:
        """Return the finished episode, without its score."""
        if not self.replies:
            return Episode(stop_reason=stop_reason, max_new_tokens=self.chat.turns.max_new_tokens)
        sampled_count = sum(reply.token_count for reply in self.replies)
        least_room_left = min(reply.turn.limit - reply.token_count for reply in self.replies)
        last = self.replies[-1]
        # A malformed tool call is no more an answer than a valid one.
        text = "" if last.malformed else reasoning.unclosed_reasoning_tag(last.prompt.text[-1000:]) + last.turn.text
        return replace(
            self._episode,
            text=text,
            is_text_cut_off=last.is_cut_off,
            stop_reason=stop_reason,
            max_new_tokens=sampled_count + least_room_left,
        )

    def _tokenise(
        self, text: str, messages: Messages, images: list[Image], limit: int
    ) -> tuple[Prompt | None, list[int]]:
        """Return the prompt of the longest earlier turn that `text` continues, if any, and the tokens that follow it.

        Tokenising may stop early once there are more than `limit` new tokens.
        """
        for reply in self._replies_by_length:
            rest = self._text_after(reply, text, messages)
            if rest is not None and reply.prompt.has_the_first_of(images):
                return reply.prompt, [*reply.turn.body, *self.chat.encoder.encode_after(rest, limit)]
        return None, self.chat.encoder.encode(text, limit)

    def _choose_substitute(self, message: Message, tools: Tools | None) -> None:
        """If the chat template refuses a turn of the model, find content that it accepts in later prompts.

        Some templates refuse an empty turn, or one that contains the template's tags. The episode must still go on.
        """
        stripped = _without_reasoning_fields(message)
        candidates = [message, stripped]
        for content in (reasoning.strip_reasoning(message["content"]).strip(), UNREADABLE, ""):
            candidates.append(stripped | {"content": content})
        for candidate in candidates:
            try:
                render_turn(self.chat.encoder, candidate, tools)
            except UserError:
                continue
            if candidate is not message:  # an agent may send the turn back with or without its reasoning
                self._substitutes[_substitute_key(message)] = candidate["content"]
                self._substitutes[_substitute_key(stripped)] = candidate["content"]
            return

    def _text_after(self, reply: Reply, text: str, messages: Messages) -> str | None:
        """If `text` begins with the reply's prompt and then the reply, return the rest of it. Otherwise return None."""
        if not text.startswith(reply.prompt.text):
            return None
        start = reply.prompt.char_count
        sampled = sanitize_text(reply.turn.text)
        if text.startswith(sampled, start):
            rest = text[start + len(sampled) :]
        else:
            # Templates trim an answer, and space a call's JSON differently. That is no reason to fork, so compare
            # again without whitespace. The parsed message must be the same too, as whitespace may matter inside it.
            expected = "".join(sampled.split())
            found = list(islice(_VISIBLE_CHARACTER.finditer(text, start), len(expected)))
            if "".join(match[0] for match in found) != expected:
                return None
            index = reply.prompt.message_count
            if index >= len(messages):
                return None
            if _content_and_calls(sanitize_text(messages[index])) != _content_and_calls(reply.message):
                return None
            end = found[-1].end() if found else start
            trailing_whitespace = sampled[len(sampled.rstrip()) :]
            rest = text[end:].removeprefix(trailing_whitespace)
        # The sampled end-of-turn token must come right after the turn's body, so drop any whitespace before it.
        end_of_turn = self.chat.turns.decode(reply.turn.completion.tokens[len(reply.turn.body) :].tolist()).strip()
        return rest.lstrip() if end_of_turn and rest.lstrip().startswith(end_of_turn) else rest


def _renderable(substitutes: dict[str, str], message: Message) -> Message:
    """Return the message as it goes to the chat template: with its substitute content, if it has any."""
    content = substitutes.get(_substitute_key(message)) if message["role"] == "assistant" else None
    return message if content is None else _without_reasoning_fields(message) | {"content": content}


def _without_reasoning_fields(message: Message) -> Message:
    return {name: value for name, value in message.items() if name not in REASONING_FIELDS}


def _substitute_key(message: Message) -> str:
    """Return a key that identifies a turn of the model, even after an agent has sent it back in a request."""
    thoughts = [message.get(name) for name in REASONING_FIELDS]
    return json.dumps([message["content"].strip(), "tool_calls" in message, thoughts])


def _content_and_calls(message: Message) -> tuple[str, str]:
    return message["content"].strip(), json.dumps([call["function"] for call in message.get("tool_calls", ())])
