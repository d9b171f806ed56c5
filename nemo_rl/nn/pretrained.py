"""Loading a transformers model, and reading facts about it from its config.

The driver, the workers and the engines all open models through this file. Quantised files are read as plain weights,
through transformers' dequantisation. A function that takes a `section` raises UserErrors that name that config
section's key, such as `policy.model_name`.
"""

import copy
import hashlib
import inspect
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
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

from nemo_rl.compat.transformers_loading import as_published, checked_fp8_dequantisation
from nemo_rl.errors import UserError, first_line
from nemo_rl.nn.towers import freeze_towers, has_towers, renamer, tower_modules, tower_weights, vision_parameters
from nemo_rl.packing.plan import FlopsModel

FINGERPRINT_VALUES = 256  # how many leading values of each parameter `fingerprint` hashes
SCORE_WEIGHT = "score.weight"  # a sequence classifier's head, of shape [labels, hidden]
EXPERT_COUNT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")  # in various configs
QUANTISATION_METHODS = ("fp8", "mxfp4")
QUANTISATION_REMEDY = "Give the unquantised model that it was made from."
_SCALE_SUFFIX = re.compile(r"_(scale|scale_inv|scales)$")
_LAYER_TYPES_WITHOUT_ATTENTION = ("linear_attention", "mamba", "conv", "moe", "mlp")

type WeightStream = Iterable[tuple[str, torch.Tensor]]


def resolve_name(name: str) -> str:
    """Make a model's path absolute, because a cluster's workers have another working folder. A hub id is unchanged."""
    folder = Path(name).expanduser()
    return str(folder.resolve()) if folder.is_dir() else name


def load_config(name: str, section: str = "policy") -> PreTrainedConfig:
    """The config of the model as it is trained, so without quantisation. Raises unless the model is a causal LM."""
    config, _ = _open_config(name, section)
    return config


def is_quantised(name: str, section: str = "policy") -> bool:
    """Whether the model's files hold quantised weights, which have to be converted as they are read."""
    _, quantisation = _open_config(name, section)
    return bool(quantisation)


def load_model(
    name: str, dtype: torch.dtype, whole: bool = False, tensors: Any = None, section: str = "policy"
) -> PreTrainedModel:
    """Load a model on the CPU, in eval mode, with its *towers* (vision and audio encoders) frozen.

    Args:
        name: The model's folder, or its id on the hub.
        dtype: The dtype of the parameters.
        whole: Include the towers, even where the family's causal LM class leaves them out.
        tensors: A state dict to load in place of the model's files.
        section: The model's config section.

    Raises:
        UserError: If the files are unreadable, or lack a weight or its scales.
    """
    disable_progress_bar()
    config, quantisation = _open_config(name, section)
    model_class = _auto_class(config, whole)
    if tensors is not None:  # an auto class takes no state dict
        model_class = type(meta_model(config, whole))
        if model_class.config_class is type(config.get_text_config()):
            config = config.get_text_config()
    with _dequantising(config, quantisation, name, section):
        try:
            model, report = model_class.from_pretrained(
                name if tensors is None else None,
                config=config,
                state_dict=tensors,
                dtype=dtype,
                attn_implementation=attention_implementation(config),
                output_loading_info=True,
                use_kernels=False,  # or transformers 5.25 fetches some from the hub, which sharded copies would lack
            )
        except Exception as error:  # each weight format raises different exceptions
            raise unreadable_weights(name, error, section) from error
    if missing := sorted(report["missing_keys"]):
        raise UserError(
            f"{section}.model_name={name} has no weights for {', '.join(missing[:3])}, which would start out "
            "random. Give a complete causal LM checkpoint."
        )
    if quantisation:
        _check_scales_were_used(report["unexpected_keys"], model, name, section)
    freeze_towers(model)
    return model


def unreadable_weights(name: str, error: Exception, section: str = "policy") -> UserError:
    """The error to raise when reading a model's files has failed."""
    return UserError(
        f"Cannot load the weights of {section}.model_name={name} ({first_line(error)}). "
        "Check that its files are complete."
    )


def meta_model(config: PreTrainedConfig, whole: bool = False) -> Any:
    """Build the model in float32 on the meta device, so that it takes no memory. `whole` is as for `load_model`."""
    with torch.device("meta"):
        model = _auto_class(config, whole).from_config(
            copy.deepcopy(config), dtype=torch.float32, attn_implementation=attention_implementation(config)
        )
    freeze_towers(model)
    return model


def named_weights(model: torch.nn.Module, remove_duplicate: bool = True) -> dict[str, torch.Tensor]:
    """Parameters and persistent buffers. With `remove_duplicate`, a tied tensor appears only under its first name."""
    persistent = model.state_dict().keys()
    buffers = {
        name: buffer for name, buffer in model.named_buffers(remove_duplicate=remove_duplicate) if name in persistent
    }
    return {**dict(model.named_parameters(remove_duplicate=remove_duplicate)), **buffers}


def as_stored(config: PreTrainedConfig, trains_tower: bool = False) -> Callable[[WeightStream], WeightStream]:
    """Make a function that gives weights the names and shapes that they have in the model's files, as vLLM expects.

    transformers renames some weights as it loads them, and stacks experts. The function drops the towers' weights.

    With `trains_tower`, it takes the names of the whole model, and passes the vision tower's weights on unchanged. They
    are for a `VisionTower`, and not for vLLM.
    """
    model = meta_model(config, whole=trains_tower)
    whole_model = meta_model(config, whole=True)
    rename = renamer(model, whole_model)
    dropped = tower_weights(model)
    unchanged = set(vision_parameters(model)) if trains_tower else set()

    def convert(weights: WeightStream) -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in weights:
            if name in unchanged:
                yield name, tensor
            elif name not in dropped:
                for key, part in revert_weight_conversion(whole_model, {rename(name): tensor}).items():
                    yield key, as_published(config, key, part)

    return convert


def fingerprint(parameters: Iterable[torch.Tensor]) -> str:
    """Hash the first values of each float32 parameter, to tell models apart. Checkpoints store the result."""
    starts = sorted(tensor.detach().flatten()[:FINGERPRINT_VALUES].numpy().tobytes() for tensor in parameters)
    return hashlib.sha256(b"".join(starts)).hexdigest()


def is_recurrent(model: Any) -> bool:
    """Whether the language model mixes tokens outside attention. Recurrent layers are known by their convolution."""
    in_towers = tower_modules(model)
    return any(isinstance(module, torch.nn.Conv1d) and module not in in_towers for module in model.modules())


def is_classifier(config: PreTrainedConfig) -> bool:
    """Whether the files hold a sequence classifier, such as a reward model."""
    return any(name.endswith("ForSequenceClassification") for name in config.architectures or ())


def check_generates(name: str, config: PreTrainedConfig, section: str = "policy") -> None:
    """Raise a UserError unless the model has a language-model head."""
    if is_classifier(config):
        raise UserError(
            f"{section}.model_name={name} is a classifier. Give a causal LM; a reward model goes in env.reward."
        )


def leaves_towers_out(config: PreTrainedConfig) -> bool:
    """Whether the model has towers, but is trained as a class without them."""
    if not (_runs_without_images(config) and config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        return False
    return MODEL_FOR_CAUSAL_LM_MAPPING[type(config)] is not MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]


def auto_class_name(config: PreTrainedConfig) -> str:
    """The name of the transformers auto class that loads the model as it is trained."""
    return _auto_class(config, whole=False).__name__


def attention_implementation(config: PreTrainedConfig) -> str | None:
    """The `attn_implementation` for transformers: None (the default), or eager for a soft cap, which SDPA refuses."""
    return "eager" if _setting(config, "attn_logit_softcapping") else None


def max_positions(config: PreTrainedConfig) -> int | None:
    """The longest sequence whose result does not depend on what it is batched with, or None if there is no limit."""
    rope = _setting(config, "rope_parameters") or {}
    if rope.get("rope_type") == "longrope":
        # LongRoPE switches its frequencies for a whole batch once one sequence passes the original length.
        return rope.get("original_max_position_embeddings")
    limit = _setting(config, "max_position_embeddings")
    if limit and rope.get("rope_type") in ("linear", "yarn"):
        original = rope.get("original_max_position_embeddings") or limit
        return max(limit, int(original * (rope.get("factor") or 1)))
    return limit if limit and limit > 0 else None


def logit_scale(config: PreTrainedConfig) -> float:
    """The factor by which the model multiplies its head's output."""
    multiplier = _setting(config, "logit_scale", "lm_head_multiplier") or 1
    divisor = _setting(config, "logits_scaling") or 1
    return multiplier / divisor


def logit_soft_cap(config: PreTrainedConfig) -> float | None:
    """The cap in `tanh(logits / cap) * cap`, or None if the model does not cap its logits."""
    return _setting(config, "final_logit_softcapping", "logits_soft_cap")


def num_experts(config: PreTrainedConfig) -> int:
    """The number of routed experts in a layer, or 0 for a dense model."""
    if getattr(config.get_text_config(), "enable_moe_block", True) is False:
        return 0
    return _setting(config, *EXPERT_COUNT_KEYS) or 0


def experts_per_token(config: PreTrainedConfig) -> int:
    """The router's top k, or 0 for a dense model."""
    if not num_experts(config):
        return 0
    return _setting(config, "num_experts_per_tok", "top_k_experts", "moe_topk", "moe_top_k", "moe_k") or 1


def head_dim(config: PreTrainedConfig) -> int:
    """The size of an attention head. If layers differ, it is the largest."""
    hidden = _setting(config, "hidden_size") or 1
    heads = _setting(config, "num_attention_heads") or 1
    return _setting(config, "head_dim") or hidden // heads


def layer_configs(config: PreTrainedConfig) -> list[PreTrainedConfig]:
    """The language model's config for each layer. Where layers differ, transformers refuses to give a single value."""
    text_config = config.get_text_config()
    if text_config.is_heterogeneous:
        return list(text_config.per_layer_config)
    return [text_config] * (_setting(text_config, "num_hidden_layers") or 1)


def flops_model(config: PreTrainedConfig) -> FlopsModel:
    """Estimate the model's FLOPs, counting every layer as a transformer layer whose attention, if any, is full."""
    hidden = _setting(config, "hidden_size") or 1
    layer_types = getattr(config.get_text_config(), "layer_types", None) or ()
    per_token = 0.0
    per_pair = 0.0
    for index, layer in enumerate(layer_configs(config)):
        heads = _setting(layer, "num_attention_heads") or 1
        kv_heads = _setting(layer, "num_key_value_heads") or heads
        head_size = head_dim(layer)
        attention_weights = 2 * hidden * head_size * (heads + kv_heads)

        expert_size = _setting(layer, "moe_intermediate_size") if num_experts(layer) else None
        mlp_size = expert_size or _setting(layer, "intermediate_size")
        mlp_weights = 3 * hidden * mlp_size * (experts_per_token(layer) or 1) if mlp_size else 8 * hidden**2

        per_token += 2 * (attention_weights + mlp_weights)
        if index >= len(layer_types) or layer_types[index] not in _LAYER_TYPES_WITHOUT_ATTENTION:
            per_pair += 4 * heads * head_size
    return FlopsModel(per_token, per_pair, per_target=2.0 * hidden * (_setting(config, "vocab_size") or 0))


def _setting(config: PreTrainedConfig, *names: str) -> Any:
    """The value of the first of `names` that the language model's config sets. If layers differ, it is the largest."""
    text_config = config.get_text_config()
    value: Any
    for name in names:
        if name in (text_config.per_layer_attributes or ()):
            by_layer = [getattr(layer, name, None) for layer in text_config.per_layer_config]
            values = [layer_value for layer_value in by_layer if layer_value]
            value = values[0] if values and isinstance(values[0], dict) else values
        else:
            value = getattr(text_config, name, None)
        if value:
            return max(value) if isinstance(value, list) else value
    return None


def _open_config(name: str, section: str) -> tuple[PreTrainedConfig, dict[str, Any]]:
    """Return the model's config without quantisation, and its quantisation settings, which may be empty."""
    if (Path(name) / "adapter_config.json").exists():
        raise UserError(f"{section}.model_name={name} is an adapter. Give a model with it merged in.")
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot open {section}.model_name={name} ({first_line(error)}). Give a model folder, a run's "
            "folder, or the id of a model that this machine can download; a gated model needs HF_TOKEN."
        ) from error
    is_causal = config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    if config.is_encoder_decoder or not (is_causal or _runs_without_images(config)):
        raise UserError(f"{section}.model_name={name} is a {config.model_type} model. Give a causal LM.")

    both_configs = (config, config.get_text_config())
    # A class without the towers reads `tie_word_embeddings` from the text config, and the whole model from the outer
    # config, so the two must agree.
    is_tied = leaves_towers_out(config) and any(getattr(part, "tie_word_embeddings", False) for part in both_configs)
    # A classifier's files have no language-model head, so the embedding stands in for it.
    if is_tied or is_classifier(config):
        for part in both_configs:
            part.tie_word_embeddings = True

    quantisation = remove_quantisation(config)
    method = quantisation.get("quant_method")
    if quantisation and method not in QUANTISATION_METHODS:
        raise UserError(
            f"{section}.model_name={name} is quantised with {method or 'an unnamed method'}, and only "
            f"{' and '.join(QUANTISATION_METHODS)} can be read as trainable weights. {QUANTISATION_REMEDY}"
        )
    return config, quantisation


def remove_quantisation(config: PreTrainedConfig) -> dict[str, Any]:
    """Remove the config's `quantization_config`, and return it. It is empty for a plain model."""
    outer = vars(config).pop("quantization_config", None)
    inner = vars(config.get_text_config()).pop("quantization_config", None)
    return outer or inner or {}


@contextmanager
def _dequantising(config: PreTrainedConfig, quantisation: dict[str, Any], name: str, section: str) -> Iterator[None]:
    """Within the block, `from_pretrained` with this config turns quantised files into plain weights."""
    if not quantisation:
        yield
        return
    config.quantization_config = quantisation | {"dequantize": True}
    with checked_fp8_dequantisation() as unscaled_weights:
        yield
    if unscaled_weights:
        raise UserError(
            f"{section}.model_name={name} has no weight_scale_inv for {unscaled_weights[0]}. {QUANTISATION_REMEDY}"
        )


def _check_scales_were_used(unused_keys: Collection[str], model: torch.nn.Module, name: str, section: str) -> None:
    """Raise a UserError if loading left a weight's quantisation scales unused.

    transformers loads a quantised tensor unscaled if its scales have a name that transformers does not know.
    """
    weight_names = model.state_dict().keys()
    for key in sorted(unused_keys):
        weight_name = _SCALE_SUFFIX.sub("", key)
        if weight_name != key and weight_name in weight_names:
            raise UserError(
                f"{section}.model_name={name} has scales that cannot be applied, such as {key}. {QUANTISATION_REMEDY}"
            )


def _runs_without_images(config: PreTrainedConfig) -> bool:
    """Whether this is an image-text model that also takes text alone."""
    if not (has_towers(config) and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING):
        return False
    model_class: Any = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
    images = inspect.signature(model_class.forward).parameters.get("pixel_values")
    return images is None or images.default is None


def _auto_class(config: PreTrainedConfig, whole: bool) -> Any:
    """The transformers auto class that builds this model. `whole` is as for `load_model`.

    The causal LM class is preferred, though it may leave towers out, because checkpoints use its tensor names.
    """
    is_causal = config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not (whole and leaves_towers_out(config))
    return AutoModelForCausalLM if is_causal else AutoModelForImageTextToText
