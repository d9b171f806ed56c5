"""Opening a transformers model, and what its config says about it."""

import copy
import hashlib
import inspect
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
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
from nemo_rl.nn import quantised
from nemo_rl.nn.towers import freeze_towers, has_towers, renamer, tower_weights, towers
from nemo_rl.packing.balance import FlopsModel

FINGERPRINT_VALUES = 256
_WITHOUT_ATTENTION = ("linear_attention", "mamba", "conv", "moe", "mlp")  # as kinds of layer

type WeightStream = Iterable[tuple[str, torch.Tensor]]


def located(name: str) -> str:
    """A folder becomes absolute, because a cluster's workers have another working folder."""
    folder = Path(name).expanduser()
    return str(folder.resolve()) if folder.is_dir() else name


def load_config(name: str, section: str = "policy") -> PreTrainedConfig:
    """The config of the model as it is trained, which is never quantised."""
    return _open_config(name, section)[0]


def is_quantised(name: str, section: str = "policy") -> bool:
    """Whether the model's files hold quantised weights, which have to be converted as they are read."""
    return bool(_open_config(name, section)[1])


def _open_config(name: str, section: str) -> tuple[PreTrainedConfig, dict[str, Any]]:
    if (Path(name) / "checkpoint.json").exists() or (Path(name) / "run.json").exists():
        raise UserError(f"{name} is a run or a checkpoint. Make a model of it first: nemo-rl export {name} OUT")
    if (Path(name) / "adapter_config.json").exists():
        raise UserError(f"{section}.model_name={name} is an adapter. Give a model with it merged in.")
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot open {section}.model_name={name} ({first_line(error)}). Give a model folder or the id "
            "of a model that this machine can download; a gated model needs HF_TOKEN."
        ) from error
    if config.is_encoder_decoder or not (config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or _reads_text(config)):
        raise UserError(f"{section}.model_name={name} is a {config.model_type} model. Give a causal LM.")
    if leaves_towers_out(config):  # that class reads the inner config's tie, and the whole model the outer one's
        both = config, config.get_text_config()
        if any(getattr(own, "tie_word_embeddings", False) for own in both):
            both[0].tie_word_embeddings = both[1].tie_word_embeddings = True
    if is_classifier(config):  # its files have no language model's head, so the embedding stands in
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = True
    return config, quantised.take_quantisation(config, name, section)


def is_classifier(config: PreTrainedConfig) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in config.architectures or ())


def check_generates(name: str, config: PreTrainedConfig, section: str = "policy") -> None:
    if is_classifier(config):
        raise UserError(
            f"{section}.model_name={name} is a classifier. Give a causal LM; a reward model goes in env.reward."
        )


def leaves_towers_out(config: PreTrainedConfig) -> bool:
    """Whether the model has towers, but is trained as a class without them."""
    if not (_reads_text(config) and config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        return False
    return MODEL_FOR_CAUSAL_LM_MAPPING[type(config)] is not MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]


def load_model(
    name: str, dtype: torch.dtype, whole: bool = False, tensors: Any = None, section: str = "policy"
) -> PreTrainedModel:
    """The model on the CPU, in eval mode. Its towers are frozen, and some classes leave them out unless `whole`.

    `tensors` stand in for those of its files.
    """
    disable_progress_bar()
    config, quantisation = _open_config(name, section)
    kind = _auto_class(config, whole)
    if tensors is not None:  # which only the model's own class takes
        kind = type(meta_model(config, whole))
        config = config.get_text_config() if kind.config_class is type(config.get_text_config()) else config
    with quantised.dequantising(config, quantisation, name, section):
        try:
            loaded: Any = kind.from_pretrained(
                name if tensors is None else None,
                config=config,
                state_dict=tensors,
                dtype=dtype,
                attn_implementation=own_attention(config),
                output_loading_info=True,
                use_kernels=False,  # or transformers 5.25 fetches some from the hub, which sharded copies would lack
            )
        except Exception as error:  # each weight format has exceptions of its own
            raise UserError(
                f"Cannot load the weights of {section}.model_name={name} ({first_line(error)}). "
                "Check that its files are complete."
            ) from error
    model, report = loaded
    if missing := sorted(report["missing_keys"]):
        raise UserError(
            f"{section}.model_name={name} has no weights for {', '.join(missing[:3])}, which would start out "
            "random. Give a complete causal LM checkpoint."
        )
    if quantisation:
        quantised.check_scales_were_used(report["unexpected_keys"], model, name, section)
    freeze_towers(model)
    return model


def named_weights(model: torch.nn.Module, remove_duplicate: bool = True) -> dict[str, torch.Tensor]:
    """Parameters and persistent buffers. A tied tensor appears once, under its first name."""
    persistent = model.state_dict().keys()
    buffers = {
        name: buffer for name, buffer in model.named_buffers(remove_duplicate=remove_duplicate) if name in persistent
    }
    return {**dict(model.named_parameters(remove_duplicate=remove_duplicate)), **buffers}


def as_stored(config: PreTrainedConfig) -> Callable[[WeightStream], WeightStream]:
    """Make a function that drops the towers' weights, and gives the others the names and shapes of the model's files.

    transformers renames some as it loads them, and stacks experts.
    """
    model, whole = meta_model(config), meta_model(config, whole=True)
    rename, dropped = renamer(model, whole), tower_weights(model)

    def convert(weights: WeightStream) -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in weights:
            if name not in dropped:
                for key, part in revert_weight_conversion(whole, {rename(name): tensor}).items():
                    yield key, as_published(config, key, part)

    return convert


def as_published(config: PreTrainedConfig, name: str, tensor: torch.Tensor) -> torch.Tensor:
    """transformers 5.25 transposes Qwen3-VL's experts as it loads them, and not back. vLLM reads only the original."""
    is_turned = config.model_type == "qwen3_vl_moe" and ".mlp.experts." in name
    return tensor.transpose(1, 2).contiguous() if is_turned else tensor


def meta_model(config: PreTrainedConfig, whole: bool = False) -> Any:
    """Build the model in float32 on the meta device, so that it takes no memory."""
    with torch.device("meta"):
        model = _auto_class(config, whole).from_config(
            copy.deepcopy(config), dtype=torch.float32, attn_implementation=own_attention(config)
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
    """Choose eager attention for a model with a soft cap: transformers' SDPA raises an error for one."""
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
    """Estimate the model's FLOPs, counting every layer as a transformer layer whose attention, if any, is full."""
    hidden, per_token, per_pair = _first(config, "hidden_size") or 1, 0.0, 0.0
    kinds = getattr(config.get_text_config(), "layer_types", None) or ()
    for number, layer in enumerate(layer_configs(config)):
        heads, dim = _first(layer, "num_attention_heads") or 1, head_dim(layer)
        kv_heads = _first(layer, "num_key_value_heads") or heads
        inner = (num_experts(layer) and _first(layer, "moe_intermediate_size")) or _first(layer, "intermediate_size")
        mlp = 3 * hidden * inner * (experts_per_token(layer) or 1) if inner else 8 * hidden**2
        per_token += 2 * (2 * hidden * dim * (heads + kv_heads) + mlp)
        per_pair += 0 if number < len(kinds) and kinds[number] in _WITHOUT_ATTENTION else 4 * heads * dim
    return FlopsModel(per_token, per_pair, per_target=2.0 * hidden * (_first(config, "vocab_size") or 0))


def _reads_text(config: PreTrainedConfig) -> bool:
    """Whether this is an image-text model that also runs without an image."""
    if not (has_towers(config) and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING):
        return False
    whole: Any = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
    images = inspect.signature(whole.forward).parameters.get("pixel_values")
    return images is None or images.default is None


def _auto_class(config: PreTrainedConfig, whole: bool) -> Any:
    """The causal class comes first, though it may leave towers out: checkpoints hold tensors under its names."""
    is_causal = config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not (whole and leaves_towers_out(config))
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
