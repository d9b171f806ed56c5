"""Tiny random models with a vision tower, saved as such models are published. Their sizes suit vLLM on a CPU."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.support import tiny

TEXT = tiny.BASE | tiny.BLOCK | {"head_dim": 32}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_interleaved": True}
QWEN3_VL = TEXT | {"rope_parameters": MROPE | {"mrope_section": [6, 5, 5]}}
QWEN3_5 = (
    TEXT
    | {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 4}
    | {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
    | {"rope_parameters": MROPE | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.25}}
)
LAYER_TYPES = ["sliding_attention", "full_attention"]

VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1, "patch_size": 4}
QWEN_VISION = {"hidden_size": 32, "intermediate_size": 32, "depth": 1, "num_heads": 1, "patch_size": 4}
QWEN_VISION |= {"out_hidden_size": 32, "num_position_embeddings": 4}
DEEPSTACK = QWEN_VISION | {"deepstack_visual_indexes": [0]}

# The language model, the tower, and the settings of the whole.
FAMILIES = {
    "qwen3_5": (QWEN3_5 | {"tie_word_embeddings": True}, QWEN_VISION, {"tie_word_embeddings": True}),
    "qwen3_5_moe": (QWEN3_5 | EXPERTS | {"shared_expert_intermediate_size": 32}, QWEN_VISION, {}),
    "qwen3_vl": (QWEN3_VL, DEEPSTACK, {}),
    "qwen3_vl_moe": (QWEN3_VL | EXPERTS | {"norm_topk_prob": True, "moe_intermediate_size": 64}, DEEPSTACK, {}),
    "gemma3": (
        TEXT | {"sliding_window": 8, "layer_types": LAYER_TYPES},
        VISION | {"image_size": 8, "vision_use_head": False},
        {"mm_tokens_per_image": 4},
    ),
    "gemma4": (
        TEXT
        | {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "sliding_window": 8, "layer_types": 2 * LAYER_TYPES}
        | {"global_head_dim": 64, "vocab_size_per_layer_input": 50, "hidden_size_per_layer_input": 8},
        VISION | {"num_key_value_heads": 1, "head_dim": 32, "position_embedding_size": 8},
        {},
    ),
    "mistral3": (
        TEXT | {"model_type": "mistral", "sliding_window": None},
        VISION | {"model_type": "pixtral", "image_size": 8, "head_dim": 32},
        {"tie_word_embeddings": False},
    ),
    "llama4": (
        TEXT
        | {
            "intermediate_size": 32,
            "intermediate_size_mlp": 48,
            "num_local_experts": 2,
            "interleave_moe_layer_step": 2,
        },
        VISION | {"image_size": 8, "vision_output_dim": 32, "projector_input_dim": 32, "projector_output_dim": 32},
        {},
    ),
}
PROCESSOR = {"preprocessor_config.json": {"do_resize": False}, "processor_config.json": {"patch_size": 4}}


def save_model(folder, family, seed=0):
    torch.manual_seed(seed)
    text, vision, settings = FAMILIES[family]
    config = AutoConfig.for_model(family, text_config=dict(text), vision_config=dict(vision), **settings)
    save_as_published(AutoModelForImageTextToText.from_config(config), folder, family)
    tiny.tokenizer().save_pretrained(folder)
    for file, content in PROCESSOR.items():
        Path(folder, file).write_text(json.dumps(content))
    return str(folder)


def save_as_published(model, folder, family):
    model.save_pretrained(folder)
    weights = dict(
        _as_published(family, name, tensor) for name, tensor in load_file(f"{folder}/model.safetensors").items()
    )
    save_file(weights, f"{folder}/model.safetensors", {"format": "pt"})


def _as_published(family, name, tensor):
    """transformers saves a new model in a form that vLLM does not read."""
    if family == "gemma3":
        name = name.replace("vision_tower.", "vision_tower.vision_model.")
    if family == "qwen3_vl_moe" and ".experts." in name:
        tensor = tensor.transpose(1, 2)
    return name, tensor.clone().contiguous()


def load(folder):
    """The whole model, in plain transformers."""
    return AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()
