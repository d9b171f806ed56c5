"""The turns of one episode: from messages to a prompt that keeps the sampled ids, and from a completion to a message.

Each prompt is rendered whole. Where its text goes on from an earlier turn, that turn's ids are taken as they are,
and only the rest is tokenised. Otherwise the prompt does not extend the episode's last sequence, and it forks.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nemo_rl.data.literal import BREAK
from nemo_rl.data.messages import Conversation, Message
from nemo_rl.data.template import MARK, VEIL, Template
from nemo_rl.data.tokenizer import Encoder, check_vocabulary
from nemo_rl.envs.replies import PROMPT_TAIL, ReplyParser, Tools
from nemo_rl.envs.single_turn import SingleTurn, Turn
from nemo_rl.rewards.reasoning import left_open
from nemo_rl.rollouts.episode import Episode
from nemo_rl.rollouts.runner import Complete

ORIGIN = "the conversation"
_NO_TEXT = re.compile(f"[\ud800-\udfff{MARK}{BREAK}{VEIL}]")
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


@dataclass(frozen=True)
class Prompt:
    text: str
    tokens: NDArray[np.int32]
    messages: int  # how many it has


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
    complete: Complete
    replies: list[Reply] = field(default_factory=list)
    _sampled: Episode = field(default_factory=Episode)
    _call_numbers: "count[int]" = field(default_factory=count)

    def prompt(self, conversation: Conversation) -> Prompt:
        """Raises `ContextFull`, or a `UserError` if the chat template fails on the conversation or loses any of it."""
        encoder, limit = self.chat.encoder, self.chat.turns.max_length
        messages = scrubbed(conversation.messages)
        template = Template.of(
            encoder, replace(conversation, messages=messages, tools=scrubbed(conversation.tools)), ORIGIN
        )
        template.check_whole(text := template.render(add_generation_prompt=True))
        for reply in sorted(self.replies, key=lambda own: -len(own.prompt.text)):
            if (rest := self._after(reply, text, messages)) is not None:
                tokens = [*reply.prompt.tokens.tolist(), *reply.turn.body, *encoder.encode_after(rest, limit)]
                break
        else:
            tokens = encoder.encode(text, limit)
        if len(tokens) >= limit:
            raise ContextFull
        check_vocabulary(tokens, self.chat.vocabulary, ORIGIN)
        return Prompt(text, np.array(tokens, np.int32), len(messages))

    async def reply(
        self, prompt: Prompt, tools: Tools | None, max_tokens: int | None = None, stop: Sequence[str] = ()
    ) -> Reply:
        """Sample a turn. Its message has calls only if there are `tools`, and it ends before any text of `stop`."""
        turns = self.chat.turns
        turn = await turns.take(prompt.tokens, partial(self.complete, stop_strings=stop, is_last=False), max_tokens)
        reply = Reply(prompt, turn, {"role": "assistant", "content": turn.text}, None)
        try:
            # Half a call may well parse, and must not be run.
            tail, tools = prompt.tokens[-PROMPT_TAIL:].tolist(), None if reply.is_cut_off else tools
            reply = replace(reply, message=self.chat.parser.parse(tail, turns.unpadded(turn.body), tools))
        except ValueError as error:
            reply = replace(reply, malformed=str(error))
        for text in stop:
            reply.message["content"] = reply.message["content"].partition(text)[0]
        for call in reply.message.get("tool_calls", ()):
            call["id"] = f"call{next(self._call_numbers):05}"  # Mistral's templates insist on nine characters
        self.replies.append(reply := replace(reply, message=scrubbed(reply.message)))
        self._sampled = self._sampled.with_turn(prompt.tokens, turn.completion)
        return reply

    def episode(self, stop_reason: str) -> Episode:
        if not self.replies:
            return Episode(stop_reason=stop_reason, max_new_tokens=self.chat.turns.max_new_tokens)
        lengths, last = [len(own.turn.completion.tokens) for own in self.replies], self.replies[-1]
        spare = min(own.turn.limit - length for own, length in zip(self.replies, lengths, strict=True))
        text = left_open(last.prompt.text[-1000:]) + last.turn.text
        return replace(
            self._sampled,
            text=text,
            is_text_cut_off=last.is_cut_off,
            stop_reason=stop_reason,
            max_new_tokens=sum(lengths) + spare,
        )

    def _after(self, reply: Reply, text: str, messages: list[Message]) -> str | None:
        """What follows that turn in the text. None unless the text has the turn's prompt, and then the turn."""
        start, said = len(reply.prompt.text), scrubbed(reply.turn.text)
        if not text.startswith(reply.prompt.text):
            return None
        if text.startswith(said, start):
            rest = text[start + len(said) :]
        else:
            # Templates trim an answer, and space a call's JSON in their own way. That is no reason to fork.
            wanted, echoed = "".join(said.split()), messages[reply.prompt.messages : reply.prompt.messages + 1]
            found = list(islice(_VISIBLE.finditer(text, start), len(wanted)))
            if "".join(own[0] for own in found) != wanted or list(map(_meaning, echoed)) != [_meaning(reply.message)]:
                return None
            rest = text[found[-1].end() if found else start :].removeprefix(said[len(said.rstrip()) :])
        end = self.chat.turns.decode(reply.turn.completion.tokens[len(reply.turn.body) :].tolist()).strip()
        return rest.lstrip() if end and rest.lstrip().startswith(end) else rest


def scrubbed(value: Any) -> Any:
    """A copy in which U+FFFD stands for what is no character: half a surrogate pair, or one of our own marks."""
    if isinstance(value, str):
        return _NO_TEXT.sub("\ufffd", value)
    if isinstance(value, dict):
        return {scrubbed(key): scrubbed(item) for key, item in value.items()}
    return list(map(scrubbed, value)) if isinstance(value, list) else value


def _meaning(message: Message) -> tuple[str, str]:
    return message["content"].strip(), json.dumps([call["function"] for call in message.get("tool_calls", ())])
