"""Tiny random image-text models with their families' real processors, and their oracle in plain transformers.

It imports nothing from nemo_rl. The sizes suit vLLM on a CPU.
"""

import io

import numpy as np
import PIL.Image
import torch
import transformers
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

from tests.support import tiny, towers

QWEN_TOKENS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
}
QWEN_MARKER = "<|vision_start|><|image_pad|><|vision_end|>"
FAMILIES = ("idefics3", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3", "llava")
TEXT = towers.TEXT | {"vocab_size": 64}


def template(marker):
    """`tiny.TEMPLATE`, for content that is text or a list of parts."""
    return (
        "<s>{% for m in messages %}{{ m.role[0] }}:{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for part in m.content %}{% if part.type == 'image' %}" + marker + "{% else %}{{ part.text }}{% endif %}"
        "{% endfor %}{% endif %}</s>{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
    )


def _tokenizer(marker, **tokens):
    tokenizer = tiny.tokenizer(template(marker))
    tokenizer.add_special_tokens({"extra_special_tokens": list(tokens.values())})
    core = tokenizer.backend_tokenizer
    return type(tokenizer)(
        tokenizer_object=core,
        chat_template=template(marker),
        **tokenizer.special_tokens_map,
        extra_special_tokens=tokens,
    )


def _idefics3():
    """SmolVLM. An image of more than 16 pixels a side is split into tiles, unless `do_image_splitting` is off."""
    tokens = {"image_token": "<image>", "fake_image_token": "<fake_token_around_image>", "global_token": "<global-img>"}
    tokens |= {f"tile_{row}{column}_token": f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)}
    tokenizer = _tokenizer("<image>", end_of_utterance_token="<end_of_utterance>", **tokens)
    images = transformers.Idefics3ImageProcessor(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
    settings = {"text_config": TEXT | {"model_type": "llama"}, "vision_config": towers.VISION | {"image_size": 16}}
    settings |= {"scale_factor": 2, "image_token_id": tokenizer.image_token_id, "pad_token_id": 0}
    return transformers.Idefics3Processor(images, tokenizer, image_seq_len=4), settings


def _qwen(processor_class, video_class, text, vision, **settings):
    tokenizer = _tokenizer(QWEN_MARKER, **QWEN_TOKENS)
    size = {"shortest_edge": 64, "longest_edge": 1024}
    images = transformers.Qwen2VLImageProcessor(patch_size=4, size=size)
    settings |= {"text_config": text | {"vocab_size": 64}, "vision_config": dict(vision)}
    settings |= {f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in QWEN_TOKENS.items()}
    return processor_class(images, tokenizer, video_class(patch_size=4, size=size)), settings


def _qwen2_5_vl():
    text = TEXT | {"hidden_size": 128, "initializer_range": 0.1}
    text |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5]}}
    vision = {"hidden_size": 32, "intermediate_size": 32, "depth": 2, "num_heads": 1, "patch_size": 4}
    vision |= {"out_hidden_size": 128, "window_size": 16, "fullatt_block_indexes": [1]}
    return _qwen(transformers.Qwen2_5_VLProcessor, transformers.Qwen2VLVideoProcessor, text, vision)


def _qwen3(text, vision, **settings):
    return _qwen(transformers.Qwen3VLProcessor, transformers.Qwen3VLVideoProcessor, text, vision, **settings)


def _gemma3():
    """Its sliding window is shorter than an image."""
    tokens = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer = _tokenizer("<start_of_image>", **tokens)
    images = transformers.Gemma3ImageProcessor(size={"height": 12, "width": 12})
    settings = {"text_config": TEXT | {"sliding_window": 6, "layer_types": towers.LAYER_TYPES}}
    settings |= {
        "vision_config": towers.VISION | {"image_size": 12, "vision_use_head": False},
        "mm_tokens_per_image": 9,
    }
    settings |= {f"{name}_index": tokenizer.convert_tokens_to_ids(token) for name, token in tokens.items()}
    return transformers.Gemma3Processor(images, tokenizer, image_seq_length=9), settings


def _llava():
    tokenizer = _tokenizer("<image>", image_token="<image>")
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 8}, crop_size={"height": 8, "width": 8})
    vision = towers.VISION | {"model_type": "clip_vision_model", "image_size": 8, "num_hidden_layers": 2}
    settings = {"text_config": TEXT | {"model_type": "llama"}, "vision_config": vision}
    settings |= {"image_token_index": tokenizer.image_token_id, "image_seq_length": 4}
    options = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    return transformers.LlavaProcessor(images, tokenizer, **options), settings


# Each gives the family's processor, and the settings of its config.
BUILDERS = {
    "idefics3": _idefics3,
    "qwen2_5_vl": _qwen2_5_vl,
    "qwen3_vl": lambda: _qwen3(towers.QWEN3_VL, towers.DEEPSTACK),
    "qwen3_vl_moe": lambda: _qwen3(*towers.FAMILIES["qwen3_vl_moe"][:2]),
    "qwen3_5_moe": lambda: _qwen3(*towers.FAMILIES["qwen3_5_moe"][:2]),
    "qwen3_5": lambda: _qwen3(towers.QWEN3_5, towers.QWEN_VISION),
    "gemma3": _gemma3,
    "llava": _llava,
}


def save_model(folder, family, seed=0):
    torch.manual_seed(seed)
    processor, settings = BUILDERS[family]()
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(family, **settings))
    text_parameters = {*model.get_decoder().parameters(), *model.get_output_embeddings().parameters()}
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter not in text_parameters and parameter.ndim > 1:
                parameter.normal_(0, 0.1)  # large enough that a wrong image shows
    towers.save_as_published(model, folder, family)
    processor.chat_template = processor.tokenizer.chat_template
    processor.save_pretrained(folder)
    return str(folder)


def picture(seed, width=16, height=16):
    """A PIL image of coloured noise."""
    return PIL.Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def png(seed, width=16, height=16):
    file = io.BytesIO()
    picture(seed, width, height).save(file, "PNG")
    return file.getvalue()


def user(*parts):
    """A user's message, from texts and PIL images."""
    content = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts]
    return {"role": "user", "content": content}


class Oracle:
    """The whole model and its processor in plain transformers, given one sequence at a time with its pixels."""

    def __init__(self, folder, **processor_kwargs):
        self.model = towers.load(folder)
        self.processor = AutoProcessor.from_pretrained(folder)
        self.processor_kwargs = processor_kwargs

    def inputs(self, messages, add_generation_prompt=True):
        text = self.processor.apply_chat_template(messages, add_generation_prompt=add_generation_prompt)
        parts = [part for message in messages if isinstance(message["content"], list) for part in message["content"]]
        images = [part["image"] for part in parts if part["type"] == "image"]
        return dict(self.processor(images=images or None, text=text, return_tensors="pt", **self.processor_kwargs))

    def logits(self, messages, completion):
        """[completion, vocabulary]: the logits that predict each token of a completion of the messages."""
        inputs = self.inputs(messages)
        inputs.pop("attention_mask")
        inputs["input_ids"] = torch.cat([inputs["input_ids"], torch.tensor([completion])], 1)
        for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
            inputs[name] = torch.nn.functional.pad(inputs[name], (0, len(completion)))
        self.model.base_model.rope_deltas = None  # Qwen's models remember the last image's shift of positions
        return self.model(**inputs, use_cache=False).logits[0, -len(completion) - 1 : -1]

    def logprobs(self, messages, completion, banned=()):
        logits = self.logits(messages, completion).index_fill(1, torch.tensor(banned, dtype=torch.long), -torch.inf)
        return logits.log_softmax(-1)[range(len(completion)), completion]
