"""A tiny model that calls a tool more often than not, and its chat templates."""

from string import printable

import torch
import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from tests.support import tiny, towers

SPECIAL = ["<|end|>", "<|pad|>", "<|system|>", "<|user|>", "<|assistant|>", "<|tool|>"]
ADDED = ["<tool_call>", "</tool_call>", "<think>", "</think>"]
# The model can sample these, but no text encodes to them: so it shows if ids are encoded again.
CALL, TIGHT_CALL = '{"name": "add", "arguments": {"a": 1, "b": 2}}', '{"name":"add","arguments":{"a":3,"b":4}}'
WORDS = [CALL, TIGHT_CALL, "hmm", "well", "yes", "no "]
VOCABULARY = [*SPECIAL, *ADDED, *WORDS, *printable, "\ufffd"]
IMAGE = "<image>"  # the one further token of the model that reads images

_TOOLS = "{% if tools %}<|system|>{{ tools | map(attribute='function.name') | join(',') }}<|end|>{% endif %}"
_CALLS = "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
_TURNS = "{% for m in messages %}<|{{ m.role }}|>CONTENT" + _CALLS + "<|end|>{% endfor %}"
_PROMPT = "{% if add_generation_prompt %}<|assistant|>{% endif %}"
KEEPS_HISTORY = _TOOLS + _TURNS.replace("CONTENT", "{{ m.content | trim }}") + _PROMPT
DROPS_REASONING = (
    _TOOLS + _TURNS.replace("CONTENT", "{{ m.content if loop.last else m.content.split('</think>')[-1] }}") + _PROMPT
)
# It prints the tools' schemas and the ids that results answer, and takes reasoning from a field.
_REASONING = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
PRINTS_EVERYTHING = (
    _TOOLS.replace("map(attribute='function.name') | join(',')", "tojson")
    + _TURNS.replace("CONTENT", _REASONING + "{{ m.name }}{{ m.tool_call_id }}{{ m.content }}")
    + _PROMPT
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


def tokenizer(template=KEEPS_HISTORY, **options):
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(VOCABULARY)}, [], unk_token="\ufffd"))
    core.decoder = decoders.Fuse()
    core.add_special_tokens(SPECIAL)
    core.add_tokens([AddedToken(token, normalized=False) for token in ADDED])
    ends = {"eos_token": SPECIAL[0], "pad_token": SPECIAL[1]}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **ends, **options)


def save_model(folder, template=KEEPS_HISTORY, positions=1024):
    """Each token is followed by one of `FOLLOWS`. Its random layers let the whole context sway which."""
    tiny.save_model(
        folder, "llama", vocab_size=len(VOCABULARY), hidden_size=128, tie_word_embeddings=False, eos_token_id=0,
        pad_token_id=1, bos_token_id=None, max_position_embeddings=positions, initializer_range=0.05,
    )  # fmt: skip
    tokenizer(template).save_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder)
    _teach_followers(model)
    model.save_pretrained(folder)
    return str(folder)


def save_image_model(folder):
    """The same model inside a LLaVA, in which an image is four tokens `IMAGE`."""
    parts = "{% for part in m.content %}{{ '" + IMAGE + "' if part.type == 'image' else part.text }}{% endfor %}"
    content = "{% if m.content is string %}{{ m.content }}{% else %}" + parts + "{% endif %}"
    template = _TOOLS + _TURNS.replace("CONTENT", content) + _PROMPT
    text_tokenizer = tokenizer(template, extra_special_tokens={"image_token": IMAGE})
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 8}, crop_size={"height": 8, "width": 8})
    options = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    transformers.LlavaProcessor(images, text_tokenizer, chat_template=template, **options).save_pretrained(folder)

    text = towers.TEXT | {"model_type": "llama", "vocab_size": len(VOCABULARY) + 1, "hidden_size": 128}
    text |= {"eos_token_id": 0, "pad_token_id": 1, "bos_token_id": None, "max_position_embeddings": 1024}
    vision = towers.VISION | {"model_type": "clip_vision_model", "image_size": 8, "num_hidden_layers": 2}
    config = transformers.LlavaConfig(
        text_config=text | {"initializer_range": 0.05, "tie_word_embeddings": False},
        vision_config=vision,
        image_token_index=len(VOCABULARY),
        image_seq_length=4,
        tie_word_embeddings=False,
    )
    torch.manual_seed(0)
    model = transformers.LlavaForConditionalGeneration(config)
    _teach_followers(model)
    model.save_pretrained(folder)
    return str(folder)


@torch.no_grad()
def _teach_followers(model):
    embeddings = model.get_input_embeddings().weight
    embeddings.copy_(16 * torch.eye(*embeddings.shape))
    for token, followers in FOLLOWS.items():
        row = VOCABULARY.index(token)
        for follower in followers:
            model.lm_head.weight[VOCABULARY.index(follower), row] = 2 + 0.07 * followers.count(follower)
