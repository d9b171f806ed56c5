"""Conversations through any chat template: their tokens, and how much each of those is learned.

The tokens are those of the whole conversation rendered once. `forks.py` splits one whose template rewrites its history.
"""

from dataclasses import dataclass, replace
from itertools import groupby

from nemo_rl.chat import thinking
from nemo_rl.chat.answers import AnswerLocator
from nemo_rl.chat.literal import BREAK
from nemo_rl.chat.messages import Conversation
from nemo_rl.chat.template import Template
from nemo_rl.chat.tokenizer import Encoder
from nemo_rl.chat.unrendered_reasoning import lost_reasoning, with_reasoning_inline
from nemo_rl.data.config import UnrenderedReasoning
from nemo_rl.errors import UserError

NO_END = "with no token that ends an answer in this chat template, so the model is not taught to stop"
NO_REASONING = "with reasoning that this chat template leaves out, which is dropped"
SPELT = "with the characters of a special token in a message, which stay text"


@dataclass(frozen=True)
class Encoded:
    ids: list[int]
    weights: list[float]  # of each token's loss
    notes: list[str]  # what the user should know


def encode_prompt(encoder: Encoder, conversation: Conversation, origin: str, limit: int | None = None) -> Encoded:
    """Tokenise a prompt, leaving a last assistant turn open to continue. Past `limit` tokens, ids may be missing."""
    template = Template.of(encoder, conversation, origin)
    *earlier, last = template.messages
    if last["role"] != "assistant":
        text = template.render(add_generation_prompt=True)
    elif thinking.opens_twice(template, text := template.render(continue_final_message=True)):
        text = thinking.continued(template.render(earlier, add_generation_prompt=True), last["content"])
    template.check_whole(text)
    return Encoded(encoder.encode(text, limit), [], _notes(template, conversation, text))


def encode_answers(
    encoder: Encoder,
    conversation: Conversation,
    origin: str,
    last_only: bool = False,
    everything: bool = False,
    limit: int | None = None,
    reasoning: UnrenderedReasoning = None,
) -> Encoded:
    """Tokenise a conversation with loss weights: no ids if nothing is learned, and perhaps none past `limit`."""
    conversation = without_typed_ends(encoder, conversation)
    template, text = thinking.with_reasoning_once(Template.of(encoder, conversation, origin))
    answers = answer_runs(conversation, origin, last_only, everything)
    if not answers and not everything:
        return Encoded([], [], [])
    to_learn = {index for run, weight in answers.items() if weight for index in run}
    loses_reasoning = bool(lost_reasoning(template) & to_learn)
    if loses_reasoning and reasoning != "drop":
        template, loses_reasoning = with_reasoning_inline(template, to_learn, reasoning), False
        text = template.render()
    messages, ends = template.messages, encoder.turn_ends
    template.check_whole(text, to_learn)
    if messages[-1]["role"] == "assistant":
        text += ends.missing_after_call if "tool_calls" in messages[-1] else ends.missing_after_text

    others = {n: m["weight"] for n, m in enumerate(messages) if m["role"] != "assistant" and m.get("weight", 1) != 1}
    if everything:  # only what a row marks differs from the rest
        answers = {run: weight for run, weight in answers.items() if weight != 1}
    spans: list[tuple[int, int, float]] = []
    if answers or others:
        locator = AnswerLocator(template, text, answers)
        spans = [(*span, weight) for run, weight in answers.items() for span in locator.answer(run)]
        spans += [(*span, others[n]) for n, span in locator.contents(others).items()] if everything and others else []
    notes = _notes(template, conversation, text)
    learned = [(0, len(text))] if everything else [(start, end) for start, end, _ in spans]
    if not any(encoder.end_pattern.search(text, *span) for span in learned):
        notes.append(NO_END)
    if loses_reasoning:
        notes.append(NO_REASONING)
    return Encoded(*encoder.encode_spans(text, spans, float(everything), limit), notes)


def answer_runs(conversation: Conversation, origin: str, last_only: bool, everything: bool) -> dict[range, float]:
    """Map each run of assistant messages to its loss weight. With `everything`, also runs that are not learned."""
    messages, answers = conversation.messages, {}
    for by_assistant, members in groupby(range(len(messages)), lambda index: messages[index]["role"] == "assistant"):
        run = list(members)
        weights = {messages[n].get("weight", 1) * (everything or n >= conversation.context) for n in run}
        if by_assistant and len(weights) > 1:
            raise UserError(f"{origin} has two turns of the assistant in a row, to be learned differently. Join them.")
        if by_assistant:
            answers[range(run[0], run[-1] + 1)] = weights.pop()
    chosen = list(answers.items())[-1 if last_only else 0 :]
    return {
        run: w
        for run, w in chosen
        if (w or everything) and any("tool_calls" in messages[n] or messages[n]["content"].strip() for n in run)
    }


def without_typed_ends(encoder: Encoder, conversation: Conversation) -> Conversation:
    """Strip an end token that the data spells after an answer. The template adds one; the model must not spell it."""

    def bare(content: str) -> str:
        typed = next(filter(content.rstrip().endswith, (*encoder.turn_ends.stops, encoder.eos or "")), "")
        return content.rstrip().removesuffix(typed) if typed else content

    if not encoder.turn_ends.stops:
        return conversation
    messages = [m | {"content": bare(m["content"])} if m["role"] == "assistant" else m for m in conversation.messages]
    return replace(conversation, messages=messages)


def _notes(template: Template, conversation: Conversation, text: str) -> list[str]:
    unread = [name for name in conversation.options if name not in template.encoder.template_words]
    notes = [f"with chat_template_kwargs.{name}, which the template never reads" for name in unread]
    return [SPELT] * (BREAK in text) + notes
