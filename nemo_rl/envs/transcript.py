"""The turns of one episode: from messages to a prompt that keeps the sampled ids, and from a completion to a message.

Where a prompt's text goes on from an earlier turn, that turn's ids are taken as they are,
and only the rest is tokenised. Otherwise the prompt does not extend the episode's last sequence, and it forks.
"""

import json
import re
from bisect import insort
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count, islice

import numpy as np
from numpy.typing import NDArray

from nemo_rl.chat import reasoning
from nemo_rl.chat.call_formats import Tools
from nemo_rl.chat.call_syntax import render_turn
from nemo_rl.chat.literal import BREAK
from nemo_rl.chat.messages import Conversation, Message, Messages
from nemo_rl.chat.rendering import ORIGIN, Renderer, scrubbed
from nemo_rl.chat.reply_parser import PROMPT_TAIL, ReplyParser
from nemo_rl.chat.tokenizer import Encoder, check_vocabulary
from nemo_rl.chat.turn_ends import REASONING_FIELDS
from nemo_rl.envs.single_turn import SingleTurn, Turn
from nemo_rl.errors import UserError
from nemo_rl.rollouts.episode import Episode
from nemo_rl.rollouts.runner import TokenCompleter

UNREADABLE = "(unreadable)"  # stands for a turn of which the chat template takes nothing
_VISIBLE = re.compile(rf"[^\s{BREAK}]")


class ContextFull(Exception):
    """The prompt leaves no room for a turn."""


@dataclass(frozen=True)
class Chat:
    """What all episodes of a run share."""

    encoder: Encoder
    parser: ReplyParser
    turns: SingleTurn
    vocabulary: int


@dataclass
class _Sequence:
    """The longest of some prompts that extend one another. They share it, so memory grows only with its length."""

    text: str
    tokens: NDArray[np.int32]


@dataclass(frozen=True)
class Prompt:
    sequence: _Sequence
    characters: int
    length: int  # in tokens
    messages: int  # how many it has

    @property
    def text(self) -> str:
        return self.sequence.text[: self.characters]

    @property
    def tokens(self) -> NDArray[np.int32]:
        return self.sequence.tokens[: self.length]


@dataclass(frozen=True)
class Reply:
    prompt: Prompt
    turn: Turn
    message: Message
    malformed: str | None  # why its call could not be parsed

    @property
    def is_cut_off(self) -> bool:
        return self.turn.is_cut_off


@dataclass
class Transcript:
    chat: Chat
    complete: TokenCompleter
    replies: list[Reply] = field(default_factory=list)
    _sampled: Episode = field(default_factory=Episode)
    _call_numbers: "count[int]" = field(default_factory=count)
    _longest_first: list[Reply] = field(default_factory=list)  # by their prompts
    _stand_ins: dict[str, str] = field(default_factory=dict)  # content for turns that cannot be rendered

    def __post_init__(self) -> None:
        self._renderer = Renderer(self.chat.encoder, self._stand_in)

    def prompt(self, conversation: Conversation) -> Prompt:
        """Raises `ContextFull`, or a `UserError` if the chat template fails on the conversation or loses any of it."""
        encoder, limit = self.chat.encoder, self.chat.turns.max_length
        text, earlier = self._renderer.render(conversation), None
        for reply in self._longest_first:
            if (rest := self._after(reply, text, conversation.messages)) is not None:
                earlier, new = reply.prompt, [*reply.turn.body, *encoder.encode_after(rest, limit)]
                break
        else:
            new = encoder.encode(text, limit)
        tokens = np.array(new, np.int32)
        if earlier:
            tokens = np.concatenate([earlier.tokens, tokens])
        if len(tokens) >= limit:
            raise ContextFull
        check_vocabulary(new, self.chat.vocabulary, ORIGIN)
        if earlier and (earlier.characters, earlier.length) == (
            len(earlier.sequence.text),
            len(earlier.sequence.tokens),
        ):
            sequence = earlier.sequence
            sequence.text, sequence.tokens = text, tokens
        else:
            sequence = _Sequence(text, tokens)
        return Prompt(sequence, len(text), len(tokens), len(conversation.messages))

    async def reply(
        self, prompt: Prompt, tools: Tools | None, max_tokens: int | None = None, stop: Sequence[str] = ()
    ) -> Reply:
        """Sample a turn. Its message has calls only if there are `tools`, and it ends before any text of `stop`."""
        turns = self.chat.turns
        turn = await turns.take(prompt.tokens, partial(self.complete, stop_strings=stop, is_last=False), max_tokens)
        self._sampled = self._sampled.with_turn(prompt.tokens, turn.completion)
        turn = replace(turn, completion=replace(turn.completion, experts=None))  # which has a row for the whole prompt
        reply = Reply(prompt, turn, {"role": "assistant", "content": turn.text}, None)
        # Half a call may well parse, and must not be run.
        tail, tools = prompt.tokens[-PROMPT_TAIL:].tolist(), None if reply.is_cut_off else tools
        try:
            reply = replace(reply, message=self.chat.parser.parse(tail, turns.unpadded(turn.body), tools))
        except ValueError as error:
            reply = replace(reply, malformed=(str(error) or "It cannot be read.") if tools else None)
        for text in stop:
            reply.message["content"] = reply.message["content"].partition(text)[0]
        for call in reply.message.get("tool_calls", ()):
            call["id"] = f"call{next(self._call_numbers):05}"  # Mistral's templates insist on nine characters
        self.replies.append(reply := replace(reply, message=scrubbed(reply.message)))
        insort(self._longest_first, reply, key=lambda earlier: -earlier.prompt.characters)
        self._find_stand_in(reply.message, tools)
        return reply

    def episode(self, stop_reason: str) -> Episode:
        if not self.replies:
            return Episode(stop_reason=stop_reason, max_new_tokens=self.chat.turns.max_new_tokens)
        lengths, last = [len(reply.turn.completion.tokens) for reply in self.replies], self.replies[-1]
        spare = min(reply.turn.limit - length for reply, length in zip(self.replies, lengths, strict=True))
        # A broken call is no more an answer than a sound one.
        text = "" if last.malformed else reasoning.left_open(last.prompt.text[-1000:]) + last.turn.text
        return replace(
            self._sampled,
            text=text,
            is_text_cut_off=last.is_cut_off,
            stop_reason=stop_reason,
            max_new_tokens=sum(lengths) + spare,
        )

    def _find_stand_in(self, message: Message, tools: Tools | None) -> None:
        """Some templates refuse an empty turn, or one with their own tags. The episode must go on after it."""
        bare = _without_reasoning_fields(message)
        contents = reasoning.reply(message["content"]).strip(), UNREADABLE, ""
        for form in (message, bare, *(bare | {"content": content} for content in contents)):
            try:
                render_turn(self.chat.encoder, form, tools)
            except UserError:
                continue
            if form is not message:  # an agent may send the turn back with or without its reasoning
                self._stand_ins |= dict.fromkeys(map(_stand_in_key, (message, bare)), form["content"])
            return

    def _stand_in(self, message: Message) -> Message:
        content = self._stand_ins.get(_stand_in_key(message)) if message["role"] == "assistant" else None
        return message if content is None else _without_reasoning_fields(message) | {"content": content}

    def _after(self, reply: Reply, text: str, messages: Messages) -> str | None:
        """What follows that turn in the text. None unless the text has the turn's prompt, and then the turn."""
        if not text.startswith(reply.prompt.text):
            return None
        start, said = reply.prompt.characters, scrubbed(reply.turn.text)
        if text.startswith(said, start):
            rest = text[start + len(said) :]
        else:
            # Templates trim an answer, and space a call's JSON in their own way. That is no reason to fork.
            wanted, echoed = (
                "".join(said.split()),
                scrubbed(messages[reply.prompt.messages : reply.prompt.messages + 1]),
            )
            found = list(islice(_VISIBLE.finditer(text, start), len(wanted)))
            if "".join(match[0] for match in found) != wanted or list(map(_meaning, echoed)) != [
                _meaning(reply.message)
            ]:
                return None
            rest = text[found[-1].end() if found else start :].removeprefix(said[len(said.rstrip()) :])
        end = self.chat.turns.decode(reply.turn.completion.tokens[len(reply.turn.body) :].tolist()).strip()
        return rest.lstrip() if end and rest.lstrip().startswith(end) else rest


def _without_reasoning_fields(message: Message) -> Message:
    return {name: value for name, value in message.items() if name not in REASONING_FIELDS}


def _stand_in_key(message: Message) -> str:
    thoughts = [message.get(name) for name in REASONING_FIELDS]
    return json.dumps([message["content"].strip(), "tool_calls" in message, thoughts])


def _meaning(message: Message) -> tuple[str, str]:
    return message["content"].strip(), json.dumps([call["function"] for call in message.get("tool_calls", ())])
