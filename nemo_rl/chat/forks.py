"""Conversations whose chat template rewrites earlier turns, such as by dropping their reasoning.

An answer is learned as it stood when it was the last message. Where the next answer's rendering does not go on from
that, the conversation forks into another sequence, and the packer computes what the two share once.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from nemo_rl.chat import thinking
from nemo_rl.chat.conversation import Encoded, answer_runs, encode_answers, without_typed_ends
from nemo_rl.chat.messages import Conversation
from nemo_rl.chat.template import Template
from nemo_rl.chat.tokenizer import Encoder
from nemo_rl.chat.turn_ends import REASONING_FIELDS
from nemo_rl.data.config import UnrenderedReasoning
from nemo_rl.errors import UserError

FORKED = "learned as several sequences, because the chat template rewrites earlier turns"
PROBES = 32  # each costs a rendering, so a conversation of more answers is first tried at so many


def encode_branches(
    encoder: Encoder, conversation: Conversation, origin: str, limit: int, reasoning: UnrenderedReasoning = None
) -> list[Encoded]:
    """Tokenise a conversation as one or more sequences, in exactly one of which each answer is learned."""
    runs = list(answer_runs(conversation, origin, last_only=False, everything=False))
    cuts, whole = _Cuts(encoder, conversation, origin, limit, reasoning), len(conversation.messages)
    if not runs or (len(runs) == 1 and runs[0].stop == whole):
        return [encode_answers(encoder, conversation, origin, limit=limit, reasoning=reasoning)]
    probes, text = [*runs[:: 1 + len(runs) // PROBES], *runs[-2:]], cuts.text(whole)
    are_enough = len(runs) < PROBES or _has_all_answers(text, conversation)
    if are_enough and all(cuts.goes_on(run, whole, text) for run in dict.fromkeys(probes)):
        return [encode_answers(encoder, conversation, origin, limit=limit, reasoning=reasoning)]

    branches, first = list[Encoded](), 0
    for number, run in enumerate(runs[:-1], 1):
        if not cuts.goes_on(run, runs[number].stop):
            branches.append(cuts.encoded(run.stop, runs[first:number]))
            first = number
            if not any(branches[-1].weights[:limit]):  # then no later answer fits either
                break
    return [*branches, cuts.encoded(runs[-1].stop, runs[first:])]


def _has_all_answers(text: str, conversation: Conversation) -> bool:
    """Word for word and in order, each with its reasoning."""
    at = 0
    for message in conversation.messages:
        if message["role"] == "assistant":
            for name in (*REASONING_FIELDS, "content"):
                if (at := text.find(str(message.get(name) or "").strip(), at)) < 0:
                    return False
    return True


@dataclass(frozen=True)
class _Cuts:
    """The conversation, cut off after `count` messages."""

    encoder: Encoder
    conversation: Conversation
    origin: str
    limit: int
    reasoning: UnrenderedReasoning

    def text(self, count: int) -> str:
        cut = without_typed_ends(self.encoder, replace(self.conversation, messages=self.conversation.messages[:count]))
        return thinking.with_reasoning_once(Template.of(self.encoder, cut, self.origin))[1]

    def encoded(self, count: int, learned: Collection[Sequence[int]]) -> Encoded:
        kept, messages = {index for run in learned for index in run}, self.conversation.messages[:count]
        messages = [m if n in kept or m["role"] != "assistant" else m | {"weight": 0} for n, m in enumerate(messages)]
        return encode_answers(
            self.encoder,
            replace(self.conversation, messages=messages),
            self.origin,
            limit=self.limit,
            reasoning=self.reasoning,
        )

    def goes_on(self, run: range, count: int, text: str | None = None) -> bool:
        """Whether that cut, whose `text` may be known, has the answer and its prompt as they stood at first."""
        if run.stop == count:
            return True
        try:
            if (text := text or self.text(count)).startswith(self.text(run.stop).rstrip()):
                return True
            alone = self.encoded(run.stop, [run])
        except UserError:  # the template cannot end there, so the longer text is all that there is to go by
            return True
        # What follows the end of the turn does not matter.
        later, weights = self.encoder.encode(text, self.limit), alone.weights
        start = next((index for index, weight in enumerate(weights) if weight), len(weights))
        end = min(next((index for index in range(start, len(weights)) if not weights[index]), len(weights)), self.limit)
        return later[:end] == alone.ids[:end]
