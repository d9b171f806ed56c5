"""A tiny model that calls a tool more often than not, and its chat templates."""

from string import printable

import torch
from tokenizers import AddedToken, Tokenizer, decoders, models
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from tests.support import tiny

SPECIAL = ["<|end|>", "<|pad|>", "<|system|>", "<|user|>", "<|assistant|>", "<|tool|>"]
ADDED = ["<tool_call>", "</tool_call>", "<think>", "</think>"]
# The model can sample these, but no text encodes to them: so it shows if ids are encoded again.
CALL, TIGHT_CALL = '{"name": "add", "arguments": {"a": 1, "b": 2}}', '{"name":"add","arguments":{"a":3,"b":4}}'
WORDS = [CALL, TIGHT_CALL, "hmm", "well", "yes", "no "]
VOCABULARY = [*SPECIAL, *ADDED, *WORDS, *printable, "\ufffd"]

_TOOLS = "{% if tools %}<|system|>{{ tools | map(attribute='function.name') | join(',') }}<|end|>{% endif %}"
_CALLS = "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
_TURNS = "{% for m in messages %}<|{{ m.role }}|>CONTENT" + _CALLS + "<|end|>{% endfor %}"
_PROMPT = "{% if add_generation_prompt %}<|assistant|>{% endif %}"
KEEPS_HISTORY = _TOOLS + _TURNS.replace("CONTENT", "{{ m.content | trim }}") + _PROMPT
DROPS_REASONING = (
    _TOOLS + _TURNS.replace("CONTENT", "{{ m.content if loop.last else m.content.split('</think>')[-1] }}") + _PROMPT
)
# It refuses an empty message, an exclamation mark, and text beside a call. It renders only a turn's first call.
FUSSY = (
    "{% for m in messages if '!' in m.content or (m.content | length > 0) == ('tool_calls' in m) %}"
    "{{ raise_exception('Not that.') }}{% endfor %}"
) + KEEPS_HISTORY.replace("in m.tool_calls", "in (m.tool_calls or [])[:1]")

_ACTS = ["<tool_call>", "<tool_call>", "yes", "no "]
FOLLOWS = {"<|assistant|>": ["<think>", *_ACTS], "<think>": ["hmm", "well"], "hmm": ["</think>"], "well": ["</think>"]}
FOLLOWS |= {"</think>": _ACTS, "<tool_call>": [CALL, TIGHT_CALL], CALL: ["</tool_call>"], TIGHT_CALL: ["</tool_call>"]}
FOLLOWS |= {"</tool_call>": ["<|end|>"], "yes": ["<|end|>"], "no ": ["<|end|>"]}


def tokenizer(template=KEEPS_HISTORY):
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(VOCABULARY)}, [], unk_token="\ufffd"))
    core.decoder = decoders.Fuse()
    core.add_special_tokens(SPECIAL)
    core.add_tokens([AddedToken(token, normalized=False) for token in ADDED])
    ends = {"eos_token": SPECIAL[0], "pad_token": SPECIAL[1]}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **ends)


def save_model(folder, template=KEEPS_HISTORY, positions=1024):
    """Each token is followed by one of `FOLLOWS`. Its random layers let the whole context sway which."""
    tiny.save_model(
        folder, "llama", vocab_size=len(VOCABULARY), hidden_size=128, tie_word_embeddings=False, eos_token_id=0,
        pad_token_id=1, bos_token_id=None, max_position_embeddings=positions, initializer_range=0.05,
    )  # fmt: skip
    tokenizer(template).save_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder)
    with torch.no_grad():
        model.model.embed_tokens.weight.copy_(16 * torch.eye(len(VOCABULARY), 128))
        for token, followers in FOLLOWS.items():
            row = VOCABULARY.index(token)
            for follower in followers:
                model.lm_head.weight[VOCABULARY.index(follower), row] = 2 + 0.07 * followers.count(follower)
    model.save_pretrained(folder)
    return str(folder)
