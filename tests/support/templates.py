"""Chat templates with the habits of real ones, and a base model that has their tokens but ends with another."""

from itertools import groupby
from string import printable

import torch
from tokenizers import AddedToken, Tokenizer, decoders, models
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from tests.support import tiny

SPECIAL = ["<|endoftext|>", "<|pad|>", "<|start|>", "<|end|>", "<|return|>", "<|user|>", "<|assistant|>", "<|tool|>"]
SPECIAL += ["<think>", "</think>"]
ADDED = ["<call>", "</call>"]
VOCABULARY = [*SPECIAL, *ADDED, *printable]


def _loop(turn, prompt):
    """Make a template that renders `turn` for each message `m`, and `prompt` as its generation prompt."""
    return "{% for m in messages %}" + turn + "{% endfor %}{% if add_generation_prompt %}" + prompt + "{% endif %}"


_ARGUMENTS = "{{ c.function.name }}{{ c.function.arguments.values() | join }}"
_CALLS = "{% for c in m.tool_calls %}<call>" + _ARGUMENTS + "</call>{% endfor %}"
_ASKS = "{% if m.role == 'user' %}<|user|>{{ m.content }}<|assistant|>"

CHATML = _loop("<|start|>{{ m.role[0] }}:{{ m.content }}<|end|>{{ '\\n' }}", "<|start|>a:")
# Nothing closes a turn but the token of the next role.
NEXT_ROLE = _loop("<|{{ m.role }}|>{{ m.content }}" + _CALLS, "<|assistant|>")
# <|end|> closes reasoning and earlier turns. Only a message's first call is rendered, and its name heads the result.
TWO_ENDS = "{% set ns = namespace(name='') %}" + _loop(
    "{% if m.role == 'tool' %}{{ ns.name }}{{ m.content }}<|end|>{% elif m.tool_calls %}{% set c = m.tool_calls[0] %}"
    "{% set ns.name = c.function.name %}a" + _ARGUMENTS + "<|tool|>{% else %}{{ m.role[0] }}"
    "{% if m.thinking and loop.last %}{{ m.thinking }}<|end|>{% endif %}{{ m.content }}"
    "{{ '<|return|>' if loop.last and m.role == 'assistant' else '<|end|>' }}{% endif %}",
    "a",
)
# A call's result is part of the assistant's turn, and the text beside the call follows it.
RESULT_INSIDE = _loop(
    _ASKS + "{% elif m.role == 'assistant' %}" + _CALLS + "{% if m.tool_calls %}<|tool|>"
    "{% if not loop.last %}{{ loop.nextitem.content }};{% endif %}{% endif %}"
    "{% if m.content %}{{ m.content }}<|end|>{% endif %}{% endif %}",
    "",
)
# It takes reasoning from a field alone, and writes the tags itself.
READS_FIELD = _loop(
    _ASKS + "{{ '</think>' if enable_thinking is false else '<think>' }}{% else %}"
    "{% if enable_thinking is not false %}{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}<|end|>{% endif %}",
    "",
)
# Its generation prompt opens the reasoning, which it drops from every answer.
OPENS_REASONING = _loop(_ASKS + "{% else %}{{ m.content.split('</think>')[-1] }}<|end|>{% endif %}", "<think>")


def save_model(folder, template=CHATML, says=None):
    """Save a tiny model with `VOCABULARY`. It follows each token in `says` with the next, whatever came before."""
    tiny.save_model(
        folder, "llama", vocab_size=len(VOCABULARY), hidden_size=128, tie_word_embeddings=False, eos_token_id=0,
        pad_token_id=1, bos_token_id=None, max_position_embeddings=2048, num_hidden_layers=1,
    )  # fmt: skip
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(VOCABULARY)}, []))
    core.decoder = decoders.Fuse()
    core.add_special_tokens(SPECIAL)
    core.add_tokens([AddedToken(token, normalized=False) for token in ADDED])
    ends = {"eos_token": SPECIAL[0], "pad_token": SPECIAL[1]}
    PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **ends).save_pretrained(folder)
    if says:
        model = AutoModelForCausalLM.from_pretrained(folder)
        ids = [VOCABULARY.index(token) for token in says]
        with torch.no_grad():
            for parameter in (*model.model.layers.parameters(), model.lm_head.weight):
                parameter.zero_()
            model.model.embed_tokens.weight.copy_(torch.eye(len(VOCABULARY), 128))
            model.lm_head.weight[ids[1:], ids[:-1]] = 10.0
        model.save_pretrained(folder)
    return str(folder)


def shown(ids, mask=None):
    """Show ids as text, with targets in brackets, and added tokens in guillemets to tell them from their spelling."""
    if mask is None:
        mask = [False] * len(ids)
    parts = []
    for is_target, run in groupby(zip(ids, mask, strict=True), lambda pair: pair[1]):
        tokens = [VOCABULARY[token_id] for token_id, _ in run]
        text = "".join(f"«{token.strip('<|>')}»" if len(token) > 1 else token for token in tokens)
        parts.append(f"[{text}]" if is_target else text)
    return "".join(parts)
