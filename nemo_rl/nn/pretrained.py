"""Opening a transformers model, and what its config says about it."""

import copy
import hashlib
import inspect
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.core_model_loading import revert_weight_conversion
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils.logging import disable_progress_bar

from nemo_rl.errors import UserError, first_line
from nemo_rl.nn.towers import freeze_towers, has_towers, towers
from nemo_rl.packing.balance import FlopsModel

FINGERPRINT_VALUES = 256


def load_config(name: str) -> PreTrainedConfig:
    if (Path(name) / "checkpoint.json").exists() or (Path(name) / "run.json").exists():
        raise UserError(f"{name} is a run or a checkpoint. Make a model of it first: nemo-rl export {name} OUT")
    if (Path(name) / "adapter_config.json").exists():
        raise UserError(f"policy.model_name={name} is an adapter. Give a model with it merged in.")
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot open policy.model_name={name} ({first_line(error)}). Give a model folder or the id "
            "of a model that this machine can download; a gated model needs HF_TOKEN."
        ) from error
    if config.is_encoder_decoder or not (config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or _reads_text(config)):
        raise UserError(f"policy.model_name={name} is a {config.model_type} model. Give a causal LM.")
    if getattr(config, "quantization_config", None):
        raise UserError(f"policy.model_name={name} is quantised. Give the unquantised model.")
    return config


def load_model(name: str, dtype: torch.dtype) -> PreTrainedModel:
    """The whole model, on the CPU, in eval mode, with any towers frozen."""
    disable_progress_bar()
    config = load_config(name)
    try:
        # By default transformers 5.25 fetches kernels from the hub, which sharded copies would not get.
        loaded: Any = _auto_class(config).from_pretrained(
            name, dtype=dtype, attn_implementation=own_attention(config), output_loading_info=True, use_kernels=False
        )
    except Exception as error:  # each weight format has exceptions of its own
        raise UserError(
            f"Cannot load the weights of policy.model_name={name} ({first_line(error)}). "
            "Check that its files are complete."
        ) from error
    model, report = loaded
    if missing := sorted(report["missing_keys"]):
        raise UserError(
            f"policy.model_name={name} has no weights for {', '.join(missing[:3])}, which would start out "
            "random. Give a complete causal LM checkpoint."
        )
    freeze_towers(model)
    return model


def named_weights(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Parameters and persistent buffers. A tied tensor appears once, under its first name."""
    persistent = model.state_dict().keys()
    buffers = {name: buffer for name, buffer in model.named_buffers() if name in persistent}
    return {**dict(model.named_parameters()), **buffers}


def as_stored(model: Any, weights: Iterable[tuple[str, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
    """Convert weights to the names and shapes in `model`'s files. transformers renames some, and stacks experts."""
    for name, tensor in weights:
        yield from revert_weight_conversion(model, {name: tensor}).items()


def skeleton(config: PreTrainedConfig) -> Any:
    """Build the model in float32 on the meta device, so that it takes no memory."""
    with torch.device("meta"):
        attention = own_attention(config)
        model = _auto_class(config).from_config(
            copy.deepcopy(config), dtype=torch.float32, attn_implementation=attention
        )
    freeze_towers(model)
    return model


def fingerprint(parameters: Iterable[torch.Tensor]) -> str:
    """Hash the first values of each float32 parameter, to tell models apart. Checkpoints store the result."""
    starts = sorted(tensor.detach().flatten()[:FINGERPRINT_VALUES].numpy().tobytes() for tensor in parameters)
    return hashlib.sha256(b"".join(starts)).hexdigest()


def is_recurrent(model: Any) -> bool:
    """Whether tokens reach each other outside attention, through a state or a convolution."""
    stateful = getattr(model, "_is_stateful", False)
    unreached = {inner for tower in towers(model) for inner in tower.modules()}
    return stateful or any(isinstance(own, torch.nn.Conv1d) and own not in unreached for own in model.modules())


def own_attention(config: PreTrainedConfig) -> str | None:
    """Choose eager attention for a model with a soft cap: transformers 5.17's SDPA ignores one, and 5.25's raises."""
    return "eager" if _first(config, "attn_logit_softcapping") else None


def max_positions(config: PreTrainedConfig) -> int | None:
    """The longest sequence whose result does not depend on what it is batched with.

    LongRoPE switches its frequencies for a whole batch once one sequence passes the original length.
    """
    rope = _first(config, "rope_parameters") or {}
    if rope.get("rope_type") == "longrope":
        return rope.get("original_max_position_embeddings")
    limit = _first(config, "max_position_embeddings")
    if limit and rope.get("rope_type") in ("linear", "yarn"):
        original = rope.get("original_max_position_embeddings") or limit
        return max(limit, int(original * (rope.get("factor") or 1)))
    return limit if limit and limit > 0 else None


def logit_scale(config: PreTrainedConfig) -> float:
    return (_first(config, "logit_scale", "lm_head_multiplier") or 1) / (_first(config, "logits_scaling") or 1)


def logit_soft_cap(config: PreTrainedConfig) -> float | None:
    return _first(config, "final_logit_softcapping", "logits_soft_cap")


def num_experts(config: PreTrainedConfig) -> int:
    """The routed experts of a layer, or 0 for a dense model."""
    if getattr(config.get_text_config(), "enable_moe_block", True) is False:
        return 0
    return _first(config, "num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts") or 0


def experts_per_token(config: PreTrainedConfig) -> int:
    names = "num_experts_per_tok", "top_k_experts", "moe_topk", "moe_top_k", "moe_k"
    return (_first(config, *names) or 1) if num_experts(config) else 0


def head_dim(config: PreTrainedConfig) -> int:
    """The size of an attention head; the largest, where layers differ."""
    hidden, heads = _first(config, "hidden_size") or 1, _first(config, "num_attention_heads") or 1
    return _first(config, "head_dim") or hidden // heads


def layer_configs(config: PreTrainedConfig) -> list[PreTrainedConfig]:
    """The language model's config as each layer sees it. transformers refuses to read one value where they differ."""
    text = config.get_text_config()
    return list(text.per_layer_config) if text.is_heterogeneous else [text] * (_first(text, "num_hidden_layers") or 1)


def flops_model(config: PreTrainedConfig) -> FlopsModel:
    """Estimate the model's FLOPs, counting every layer as a full-attention transformer layer."""
    hidden, per_token, per_pair = _first(config, "hidden_size") or 1, 0.0, 0.0
    for layer in layer_configs(config):
        heads, dim = _first(layer, "num_attention_heads") or 1, head_dim(layer)
        kv_heads = _first(layer, "num_key_value_heads") or heads
        inner = (num_experts(layer) and _first(layer, "moe_intermediate_size")) or _first(layer, "intermediate_size")
        mlp = 3 * hidden * inner * (experts_per_token(layer) or 1) if inner else 8 * hidden**2
        per_token += 2 * (2 * hidden * dim * (heads + kv_heads) + mlp)
        per_pair += 4 * heads * dim
    return FlopsModel(per_token, per_pair, per_target=2.0 * hidden * (_first(config, "vocab_size") or 0))


def _reads_text(config: PreTrainedConfig) -> bool:
    """Whether this is an image-text model that also runs without an image."""
    if not (has_towers(config) and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING):
        return False
    images = inspect.signature(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)].forward).parameters.get(
        "pixel_values"
    )
    return images is None or images.default is None


def _auto_class(config: PreTrainedConfig) -> Any:
    """The causal class comes first, though it may leave towers out: checkpoints hold tensors under its names."""
    is_causal = config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    return AutoModelForCausalLM if is_causal else AutoModelForImageTextToText


def _first(config: PreTrainedConfig, *names: str) -> Any:
    """The first of these settings that the model has; of one with a value per layer, the largest."""
    text = config.get_text_config()
    for name in names:
        if name in (text.per_layer_attributes or ()):
            values = [value for layer in text.per_layer_config if (value := getattr(layer, name, None))]
            value = values[0] if values and isinstance(values[0], dict) else values
        else:
            value = getattr(text, name, None)
        if value:
            return max(value) if isinstance(value, list) else value
    return None
