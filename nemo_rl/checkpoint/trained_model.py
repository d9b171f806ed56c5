"""The model of a checkpoint, with what its starting model has to supply: a base for an adapter, or towers."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.conversion_mapping import get_model_conversion_mapping

from nemo_rl.base.streams import warn
from nemo_rl.checkpoint.folder import STATE, Checkpoint
from nemo_rl.errors import UserError
from nemo_rl.nn import pretrained
from nemo_rl.nn.config import LoRAConfig
from nemo_rl.nn.lora import FACTORS, target_layers, with_adapter
from nemo_rl.nn.reward_head import SCORE_WEIGHT, add_score_head, as_classifier
from nemo_rl.nn.towers import has_towers, renamer, tower_weights
from nemo_rl.policy.stored import MODEL, as_user_error, read_into, stored_tensors

_REMEDY = "Give the model that the run started from as --base-model."


def trained_model(checkpoint: Checkpoint, config: PreTrainedConfig, lora: LoRAConfig, base_model: str | None) -> Any:
    """In float32, and with LoRA inside peft's wrapper. `base_model` says where the starting model has moved to."""
    source = base_model or checkpoint.record.starting_model
    if lora.enabled:
        return _adapted(checkpoint, config, lora, source)
    if has_towers(config):
        return _with_towers(checkpoint, config, source, is_given=bool(base_model))
    return _as_saved(checkpoint, config)


def reward_model(checkpoint: Checkpoint, model: Any, pad_id: int | None) -> Any:
    """The classifier of a trained model that has no adapter left, with the checkpoint's scalar head."""
    add_score_head(model, _weights(checkpoint, SCORE_WEIGHT)[SCORE_WEIGHT])
    return as_classifier(model, pad_id)


def _weights(checkpoint: Checkpoint, prefix: str = "") -> dict[str, Tensor]:
    folder = str(checkpoint.path / STATE)
    with as_user_error(f"Cannot read the checkpoint in {folder}"):
        stored = {key: entry for key, entry in stored_tensors(folder).items() if key.startswith(MODEL + prefix)}
        weights = {key: torch.empty(entry.size, dtype=entry.properties.dtype) for key, entry in stored.items()}
        read_into(weights, folder, alone=True)
    return {key.removeprefix(MODEL): tensor for key, tensor in weights.items()}


def _as_saved(checkpoint: Checkpoint, config: PreTrainedConfig) -> Any:
    model, weights = pretrained.skeleton(config), _weights(checkpoint)
    if weights.pop(SCORE_WEIGHT, None) is not None:  # a reward model has stored no other head
        model.set_output_embeddings(nn.Identity())
    first = {parameter: name for name, parameter in model.named_parameters()}
    aliases = {name: first[p] for name, p in model.named_parameters(remove_duplicate=False) if name != first[p]}
    if aliases.keys() & weights.keys():  # the starting model had two tensors where its config ties them
        model.config.tie_word_embeddings, model.all_tied_weights_keys = False, {}
    parameters = {name: nn.Parameter(weights[name]) for name in (*first.values(), *aliases) if name in weights}
    tied = {alias: parameters[name] for alias, name in aliases.items()}
    model.load_state_dict(weights | tied | parameters, assign=True)
    return model


def _with_towers(checkpoint: Checkpoint, config: PreTrainedConfig, source: str, is_given: bool) -> Any:
    """The starting model with the trained tensors in it. A checkpoint lacks the towers, or has them as it computed."""
    trained = pretrained.skeleton(config)
    try:
        model = _base(checkpoint, config, source, "The towers are not trained")
    except UserError as error:
        if is_given:
            raise
        if pretrained.leaves_towers_out(config):
            warn(f"Exporting the language model alone. {error}")
        model = _as_saved(checkpoint, config)
        if has_towers(model.config):  # or transformers would leave out a prefix of the tower's, which vLLM needs
            model._weight_conversions = get_model_conversion_mapping(model, add_legacy=False)
        return model
    rename, own, frozen = renamer(trained, model), model.state_dict(), tower_weights(trained)
    folder = str(checkpoint.path / STATE)
    with as_user_error(f"Cannot read the checkpoint in {folder}"):
        names = {key.removeprefix(MODEL) for key in stored_tensors(folder) if key.startswith(MODEL)}
        read_into({MODEL + name: own[rename(name)] for name in names - frozen - {SCORE_WEIGHT}}, folder, alone=True)
    return model


def _adapted(checkpoint: Checkpoint, config: PreTrainedConfig, lora: LoRAConfig, source: str) -> Any:
    base = _base(checkpoint, config, source, "The checkpoint holds only an adapter")
    trained = pretrained.skeleton(config)
    rename, layers, weights = renamer(trained, base), target_layers(trained, lora), _weights(checkpoint)
    wrapped = with_adapter(base, lora, targets=[rename(layer) for layer in layers])
    for name in (layer + factor for layer in layers for factor in FACTORS):
        base.get_parameter(rename(name)).data.copy_(weights[name])
    return wrapped


def _base(checkpoint: Checkpoint, config: PreTrainedConfig, source: str, why: str) -> Any:
    """Load the model that the run started from, with its towers if its files have them."""
    try:
        try:
            base = pretrained.load_model(source, torch.float32, whole=True)
        except UserError as error:
            if not pretrained.leaves_towers_out(config):
                raise
            base = pretrained.load_model(source, torch.float32)
            warn(f"Exporting the language model alone. {error}")
    except UserError as error:
        raise UserError(f"{why}, and {source} does not load. {_REMEDY}") from error
    unseen = tower_weights(base) if pretrained.leaves_towers_out(config) else set()
    seen = (parameter for name, parameter in base.named_parameters() if name not in unseen)
    if pretrained.fingerprint(seen) != checkpoint.record.starting_weights:
        raise UserError(f"{source} has other weights than the run started from. {_REMEDY}")
    return base
