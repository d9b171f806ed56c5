"""Tokenising conversations under any chat template, with a loss weight for each token.

- `encode_prompt` makes a prompt to sample from.
- `encode_answers` renders a conversation once, and weights the tokens of its answers.
- `encode_branches` does the same, but makes several sequences if the template rewrites earlier turns.

An answer is a range of message indices, since the assistant may send several messages in a row. `origin` says where
a conversation is from, for error messages.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import groupby

from nemo_rl.base.image import Images
from nemo_rl.chat import template_reasoning
from nemo_rl.chat.answers import AnswerLocator
from nemo_rl.chat.config import UnrenderedReasoning
from nemo_rl.chat.images import images_of
from nemo_rl.chat.messages import REASONING_FIELDS, Conversation
from nemo_rl.chat.template import Template
from nemo_rl.chat.tokenizer import TOKEN_BREAK, Encoder, WeightedSpan
from nemo_rl.errors import UserError

# Notes for the printed summary of the data. Each is printed after the number of rows that it applies to.
NO_END = "with no token that ends an answer in this chat template, so the model is not taught to stop"
NO_REASONING = "with reasoning that this chat template leaves out, which is dropped"
SPELT = "with the characters of a special token in a message, which stay text"
FORKED = "learned as several sequences, because the chat template rewrites earlier turns"

# Checking whether the template later rewrites an answer costs one rendering. So in a long conversation, only a sample
# of about this many answers is checked at first.
_SAMPLED_ANSWERS = 32


@dataclass(frozen=True)
class Encoded:
    """One tokenised sequence."""

    ids: list[int]
    weights: list[float]  # the loss weight of each token. Empty for a prompt
    notes: list[str]  # remarks on this sequence, for the printed summary of the data
    images: Images = ()  # those that its placeholder tokens stand for


def encode_prompt(encoder: Encoder, conversation: Conversation, origin: str, limit: int | None = None) -> Encoded:
    """Tokenise a conversation as a prompt. A last message of the assistant is left open, for the model to continue.

    Tokenising may stop early once there are more than `limit` tokens.
    Raises `UserError` if the template fails or loses a part of the prompt.
    """
    template = Template.of(encoder, conversation, origin)
    *earlier, last = template.messages
    if last["role"] != "assistant":
        text = template.render(add_generation_prompt=True)
    else:
        text = template.render(continue_final_message=True)
        if template_reasoning.opens_reasoning_twice(template, text):
            prompt = template.render(earlier, add_generation_prompt=True)
            text = template_reasoning.join_prompt_and_answer(prompt, last["content"])
    template.check_whole(text)
    notes = _rendering_notes(encoder, conversation, text)
    images = encoder.image_inputs(images_of(conversation.messages), origin)
    return Encoded(encoder.encode(text, limit), weights=[], notes=notes, images=images)


def encode_answers(
    encoder: Encoder,
    conversation: Conversation,
    origin: str,
    last_only: bool = False,
    everything: bool = False,
    limit: int | None = None,
    reasoning: UnrenderedReasoning = None,
) -> Encoded:
    """Tokenise a conversation as one sequence, with loss weights on the assistant's answers and their end tokens.

    Args:
        encoder: Has the tokenizer and the chat template.
        conversation: What to tokenise.
        origin: Where the conversation is from, for error messages.
        last_only: Learn only the last answer.
        everything: Learn every token, except in messages that have another `weight`.
        limit: Tokenising may stop early once there are more than this many tokens.
        reasoning: What to do with reasoning that the template leaves out of a learned answer.

    Returns:
        The sequence. It has no ids if there is nothing to learn.

    Raises:
        UserError: The template fails on the conversation, or loses a part of it.
    """
    conversation = _without_spelt_end_tokens(encoder, conversation)
    template, text = template_reasoning.with_reasoning_once(Template.of(encoder, conversation, origin))
    answers = _weighted_answers(conversation, origin, last_only, everything)
    if not answers and not everything:
        return Encoded(ids=[], weights=[], notes=[])

    learned: set[int] = set()
    for answer, weight in answers.items():
        if weight:
            learned.update(answer)
    loses_reasoning = bool(template_reasoning.answers_losing_reasoning(template) & learned)
    if loses_reasoning and reasoning != "drop":
        template = template_reasoning.with_reasoning_inline(template, learned, reasoning)
        text = template.render()
        loses_reasoning = False
    template.check_whole(text, learned)

    last = template.messages[-1]
    if last["role"] == "assistant":
        ends = encoder.turn_ends
        text += ends.missing_after_call if "tool_calls" in last else ends.missing_after_text

    spans = _weighted_spans(template, text, answers, everything)
    learned_spans = [(0, len(text))] if everything else [(start, end) for start, end, _ in spans]
    notes = _rendering_notes(encoder, conversation, text)
    if not any(encoder.any_end_pattern.search(text, start, end) for start, end in learned_spans):
        notes.append(NO_END)
    if loses_reasoning:
        notes.append(NO_REASONING)
    ids, weights = encoder.encode_with_weights(text, spans, default_weight=float(everything), limit=limit)
    if everything and encoder.placeholder_ids:
        weights = [
            0 if token in encoder.placeholder_ids else weight for token, weight in zip(ids, weights, strict=True)
        ]
    return Encoded(ids, weights, notes, encoder.image_inputs(images_of(conversation.messages), origin))


def _weighted_answers(conversation: Conversation, origin: str, last_only: bool, everything: bool) -> dict[range, float]:
    """Map each answer that is not empty to its loss weight. Answers of weight 0 are kept only with `everything`."""
    messages = conversation.messages

    def weight_of(index: int) -> float:
        is_learned = everything or index >= conversation.context
        return messages[index].get("weight", 1) if is_learned else 0

    def is_empty(answer: range) -> bool:
        return not any("tool_calls" in messages[index] or messages[index]["content"].strip() for index in answer)

    answers = []
    for role, group in groupby(range(len(messages)), key=lambda index: messages[index]["role"]):
        if role != "assistant":
            continue
        indices = list(group)
        weights = set(map(weight_of, indices))
        if len(weights) > 1:
            raise UserError(f"{origin} has two turns of the assistant in a row, to be learned differently. Join them.")
        answers.append((range(indices[0], indices[-1] + 1), weights.pop()))
    if last_only:
        answers = answers[-1:]
    return {answer: weight for answer, weight in answers if (weight or everything) and not is_empty(answer)}


def _weighted_spans(template: Template, text: str, answers: dict[range, float], everything: bool) -> list[WeightedSpan]:
    """Locate the text whose weight is not the default, which is 1 with `everything` and otherwise 0."""
    other_weights = {
        index: message["weight"]
        for index, message in enumerate(template.messages)
        if message["role"] != "assistant" and message.get("weight", 1) != 1
    }
    if everything:
        answers = {answer: weight for answer, weight in answers.items() if weight != 1}
    if not answers and not other_weights:
        return []

    locator = AnswerLocator(template, text, answers)
    spans = []
    for answer, weight in answers.items():
        spans += [(start, end, weight) for start, end in locator.answer_spans(answer)]
    if everything and other_weights:
        for index, (start, end) in locator.content_spans(other_weights).items():
            spans.append((start, end, other_weights[index]))
    return spans


def _without_spelt_end_tokens(encoder: Encoder, conversation: Conversation) -> Conversation:
    """Strip an end token that the data has as text at the end of an answer.

    The template adds the real token, and the model must not learn to write its characters as well.
    """
    if not encoder.turn_ends.stops:
        return conversation
    end_tokens = [*encoder.turn_ends.stops, *filter(None, [encoder.eos])]

    def strip_end_token(content: str) -> str:
        for token in end_tokens:
            if content.rstrip().endswith(token):
                return content.rstrip().removesuffix(token)
        return content

    messages = [
        message | {"content": strip_end_token(message["content"])} if message["role"] == "assistant" else message
        for message in conversation.messages
    ]
    return replace(conversation, messages=messages)


def _rendering_notes(encoder: Encoder, conversation: Conversation, text: str) -> list[str]:
    notes = [SPELT] if TOKEN_BREAK in text else []
    for name in conversation.options:
        if name not in encoder.template_identifiers:
            notes.append(f"with chat_template_kwargs.{name}, which the template never reads")
    return notes


def encode_branches(
    encoder: Encoder, conversation: Conversation, origin: str, limit: int, reasoning: UnrenderedReasoning = None
) -> list[Encoded]:
    """Tokenise a conversation as one or more sequences (branches), and learn each answer in exactly one.

    Some templates rewrite earlier turns, such as by dropping their reasoning. An answer must be learned as it stood
    when it was the last message. So where the next answer's rendering does not extend that text, a new sequence
    begins. The packer computes the prefix that the sequences share only once.

    The arguments and errors are those of `encode_answers`.
    """
    answers = list(_weighted_answers(conversation, origin, last_only=False, everything=False))
    prefixes = _ConversationPrefixes(encoder, conversation, origin, limit, reasoning)
    if prefixes.is_one_sequence(answers):
        return [encode_answers(encoder, conversation, origin, limit=limit, reasoning=reasoning)]

    branches = []
    first_unlearned = 0
    for number, answer in enumerate(answers[:-1]):
        if not prefixes.keeps_answer(answer, answers[number + 1].stop):
            branch = prefixes.encode(answer.stop, learned=answers[first_unlearned : number + 1])
            branches.append(branch)
            first_unlearned = number + 1
            if not any(branch.weights[:limit]):  # then no later answer fits either
                break
    branches.append(prefixes.encode(answers[-1].stop, learned=answers[first_unlearned:]))
    return branches


@dataclass(frozen=True)
class _ConversationPrefixes:
    """Renders and tokenises a conversation that is cut off after its first `count` messages."""

    encoder: Encoder
    conversation: Conversation
    origin: str
    limit: int
    reasoning: UnrenderedReasoning

    def is_one_sequence(self, answers: list[range]) -> bool:
        """Whether the whole conversation's rendering keeps all these answers as they first stood."""
        count = len(self.conversation.messages)
        if not answers or (len(answers) == 1 and answers[0].stop == count):
            return True
        text = self.render(count)
        if len(answers) >= _SAMPLED_ANSWERS and not self._has_every_answer(text):
            return False
        stride = 1 + len(answers) // _SAMPLED_ANSWERS
        sampled = dict.fromkeys([*answers[::stride], *answers[-2:]])
        return all(self.keeps_answer(answer, count, text) for answer in sampled)

    def render(self, count: int) -> str:
        prefix = replace(self.conversation, messages=self.conversation.messages[:count])
        prefix = _without_spelt_end_tokens(self.encoder, prefix)
        _, text = template_reasoning.with_reasoning_once(Template.of(self.encoder, prefix, self.origin))
        return text

    def encode(self, count: int, learned: Collection[range]) -> Encoded:
        """Tokenise the prefix, with a loss on the `learned` answers alone."""
        learned_indices = set[int]().union(*learned)
        messages = self.conversation.messages[:count]
        for index, message in enumerate(messages):
            if message["role"] == "assistant" and index not in learned_indices:
                messages[index] = message | {"weight": 0}
        prefix = replace(self.conversation, messages=messages)
        return encode_answers(self.encoder, prefix, self.origin, limit=self.limit, reasoning=self.reasoning)

    def keeps_answer(self, answer: range, count: int, text: str | None = None) -> bool:
        """Whether the prefix has `answer`, and all before it, as they stood when `answer` was the last message.

        `text` is the prefix's rendering, if the caller has it.
        """
        if answer.stop == count:
            return True
        try:
            text = text or self.render(count)
            if text.startswith(self.render(answer.stop).rstrip()):
                return True
            original = self.encode(answer.stop, learned=[answer])
        except UserError:  # the template cannot end there, so the longer text is all that there is to go by
            return True

        # The texts differ, but what follows the end of the turn does not matter. Compare up to the answer's end.
        weights = original.weights
        start = next((index for index, weight in enumerate(weights) if weight), len(weights))
        end = next((index for index in range(start, len(weights)) if not weights[index]), len(weights))
        end = min(end, self.limit)
        return self.encoder.encode(text, self.limit)[:end] == original.ids[:end]

    def _has_every_answer(self, text: str) -> bool:
        """Whether `text` has all of the assistant's messages, word for word and in order, each with its reasoning."""
        position = 0
        for message in self.conversation.messages:
            if message["role"] != "assistant":
                continue
            for name in (*REASONING_FIELDS, "content"):
                position = text.find(str(message.get(name) or "").strip(), position)
                if position < 0:
                    return False
        return True
