"""The model families that the Megatron worker trains. This table can be read without importing Megatron.

To add a family, write a file here with a subclass of `base.Family`, and list it in `FAMILIES`. The worker's self-check
then compares it with transformers at each start. A multimodal model is of the family of its language model.
"""

import pkgutil
from typing import TYPE_CHECKING, Any

from nemo_rl.errors import UserError
from nemo_rl.nn import pretrained
from nemo_rl.nn.towers import has_towers, tower_weights
from nemo_rl.policy.megatron.mapping import HEAD, body_of

if TYPE_CHECKING:
    from nemo_rl.policy.megatron.families.base import Family

# The file and class of each family, by the `model_type` of transformers' config of the language model.
FAMILIES = {
    "llama": "llama:Llama",
    "mistral": "mistral:Mistral",
    "qwen2": "qwen2:Qwen2",
    "qwen2_vl_text": "qwen2_vl:Qwen2VL",
    "qwen2_5_vl_text": "qwen2_vl:Qwen2VL",
    "qwen3": "qwen3:Qwen3",
    "qwen3_moe": "qwen3_moe:Qwen3Moe",
    "qwen3_vl_text": "qwen3_vl:Qwen3VL",
    "qwen3_vl_moe_text": "qwen3_vl:Qwen3VLMoe",
    "qwen3_5_text": "qwen3_5:Qwen35",
}
ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def family_of(text_config: Any) -> "Family":
    """The family of a model that `check_supported` has passed, given its language model's transformers config."""
    family_class = pkgutil.resolve_name(f"{__name__}.{FAMILIES[text_config.model_type]}")
    return family_class(text_config)


def check_supported(model_config: Any, section: str = "policy") -> None:
    """Raise UserError if the Megatron worker cannot build the model that has this transformers config."""
    text_config = model_config.get_text_config()
    if text_config.model_type not in FAMILIES:
        subject = "its language model" if has_towers(model_config) else "it"
        reason = f"{subject} is a {text_config.model_type} model, and the mapping covers {', '.join(FAMILIES)}"
        raise unsupported(reason, section)
    rope_type = text_config.rope_parameters["rope_type"]
    if rope_type not in ROPE_TYPES:
        raise unsupported(f"its RoPE is {rope_type}", section)
    if text_config.hidden_act != "silu":
        raise unsupported(f"its activation is {text_config.hidden_act}", section)

    unmapped_endings = ["o_proj.bias", "gate_proj.bias", "up_proj.bias", "down_proj.bias"]
    if pretrained.num_experts(model_config):
        unmapped_endings.append("mlp.gate_proj.weight")  # a dense layer among layers with experts
    model = pretrained.meta_model(model_config)
    body = body_of(model)
    in_towers = tower_weights(model)
    for name, _ in model.named_parameters():
        is_mapped = name == HEAD or (name.startswith(body) and not name.endswith(tuple(unmapped_endings)))
        if not is_mapped and name not in in_towers:
            raise unsupported(f"it has {name}", section)


def unsupported(reason: str, section: str) -> UserError:
    """The error for a model that only the DTensor worker can train."""
    return UserError(
        f"The Megatron worker cannot train this model: {reason}. Set {section}.megatron_cfg.enabled=false, "
        "and the DTensor worker will."
    )
